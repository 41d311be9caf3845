"""Runs the user's function on tensors that have only a shape, and answers each of its calls of torch from a table."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from fusedops._torch import is_forward_mode_enabled
from fusedops.fusing.arrays import Array
from fusedops.fusing.context import Context, Unsupported, active, current, is_users
from fusedops.fusing.functions import FUNCTIONS, METHODS, elementwise, views
from fusedops.fusing.numbers import shape_of
from fusedops.fusing.sizes import shape_text
from fusedops.fusing.trees import mapped

# A loop of fixed length is unrolled. Real operators make under 200 calls, and 2,000 take minutes to compile.
MAX_CALLS = 2000

_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
_ADVICE = {
    "gather take index_select cross_entropy nll_loss embedding": "compare the index with arange, and sum "
    "torch.where(match, x, 0)",
    "cummax cummin logcumsumexp": "write it with fusedops.scan",
    "flatten unflatten": "declare the dimensions apart, and reshape outside the function",
    "rand randn rand_like randn_like randint dropout bernoulli": "draw the numbers outside, and pass them as an input",
    "item tolist numpy": "keep the value in a tensor",
}


def _refuse(name: str) -> NoReturn:
    short = name.rpartition(".")[2]
    if short in ("__setitem__", "requires_grad_") or (short.endswith("_") and not short.endswith("__")):
        raise Unsupported(
            f"fuse does not support {name}, which writes in place: make a new tensor, as with torch.where"
        )
    advice = next((text for names, text in _ADVICE.items() if short in names.split()), None)
    raise Unsupported(
        f"fuse does not support {name}: {advice or 'write it with others, or call it outside the function'}"
    )


class Traced(torch.Tensor):
    """A real subclass, so that isinstance and torch's argument checks accept it. Its own storage is empty."""

    _array: Array
    _name: str
    _step: object
    _origin: tuple[str, int]

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            return super().__getattribute__(name)
        if name in _PROPERTIES:
            return _answer(name, _PROPERTIES[name], (self,), {})
        if name not in METHODS:
            _refuse(f"Tensor.{name}")
        return lambda *args, **kwargs: _answer(*METHODS[name], (self, *args), kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"traced tensor({shape_text(self._array.shape)}, {self._array.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __bool__(self) -> bool:
        raise Unsupported("Python cannot branch on a tensor's value here: use torch.where")

    def __len__(self) -> int:
        size = self.shape[0]
        if not isinstance(size, int):
            raise Unsupported("len() needs a number, and this size has none while tracing: write x.shape[0]")
        return size

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    __hash__ = object.__hash__


_PROPERTIES: dict[str, Callable[[Array], Any]] = {
    "shape": lambda x: shape_of(x.shape),
    "dtype": lambda x: x.dtype,
    "device": lambda x: torch.device("cpu"),
    "ndim": views.rank,
    "T": views.reversed_dims,
    "mT": lambda x: views.transpose(x, -2, -1),
    "data": elementwise.detach,
}


def _define_operator(name: str) -> None:
    setattr(Traced, name, lambda *args: _answer(*METHODS[name], args, {}))


def _define_in_place(name: str, sign: str) -> None:
    def refuse(*_: Any) -> NoReturn:
        raise Unsupported(f"fuse does not support `{sign}=`, which writes in place: write a = a {sign} b")

    setattr(Traced, f"__i{name}__", refuse)


for _name in METHODS:
    if _name.startswith("__"):
        _define_operator(_name)
for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**", "and": "&", "or": "|"}.items():
    _define_in_place(_name, _sign)


def wrap(array: Array, name: str) -> Traced:
    tensor = Traced()
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame):
        frame = frame.f_back
    tensor._origin = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
    tensor._array, tensor._name, tensor._step = array, name, current().step
    return tensor


def unwrap(tensor: torch.Tensor) -> Array:
    if not (isinstance(tensor, Traced) and "_array" in vars(tensor)):
        raise Unsupported(
            "the function uses a tensor that is not one of its inputs, or one from an autograd.Function. "
            "Declare it as an input, or make it inside the function"
        )
    if tensor._step not in (None, current().step):
        raise Unsupported("a tensor from a scan's step is used outside that step: return it in the carry or in ys")
    return tensor._array


def _answer(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Records one call of torch, and gives its result from the table's `function`."""
    context = current()
    if torch.is_grad_enabled() != context.is_grad_enabled or not is_forward_mode_enabled():
        raise Unsupported(
            "fuse cannot see the backward of an autograd.Function. For a surrogate gradient, write "
            "hard + (soft - soft.detach())"
        )
    if len(context.calls) >= MAX_CALLS:
        raise Unsupported(f"the function makes more than {MAX_CALLS} calls of torch: write its loop with fusedops.scan")
    if kwargs.get("out") is not None:
        raise Unsupported("fuse does not support out=: use the result")
    # Private and absent keywords differ between releases of torch, and would change the op's name.
    kwargs = {_ALIASES.get(key, key): value for key, value in kwargs.items() if key[0] != "_" and value is not None}
    given = [args, sorted(kwargs.items())]
    args, pairs = mapped(lambda value: unwrap(value) if isinstance(value, torch.Tensor) else value, given)
    spelled = mapped(lambda value: [value._name] if isinstance(value, Traced) else value, given)
    context.calls.append(f"{name}{spelled}{'' if context.is_grad_enabled else ' without gradient'}")
    context.is_in_call = True
    try:
        result = function(*args, **dict(pairs))
    except TypeError:
        try:
            inspect.signature(function).bind(*args, **dict(pairs))
        except TypeError as error:
            raise Unsupported(
                f"fuse does not support {name.rpartition('.')[2]} with these arguments: {error}"
            ) from None
        raise
    finally:
        context.is_in_call = False
    names = (f"{len(context.calls)}.{position}" for position in range(sys.maxsize))

    def wrapped(value: Any) -> Any:
        if not isinstance(value, Array):
            return value
        # A cast to its own dtype returns the very tensor, which keeps its gradient even under no_grad.
        is_same = name.startswith("Tensor.") and value is args[0] and not kwargs.get("copy")
        return wrap(value if context.is_grad_enabled or is_same else elementwise.detach(value), next(names))

    return mapped(wrapped, result)


class _Tracer(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        context = current()
        name = getattr(function, "__name__", "")
        if name == "_set_grad_enabled" and not context.is_in_call:
            context.is_grad_enabled = args[0]
        elif not context.is_in_call and function not in (torch.device, torch.promote_types):
            if function not in FUNCTIONS:
                for value in args:
                    if isinstance(value, torch.Tensor):
                        unwrap(value)
                _refuse(resolve_name(function) or name)
            return _answer(*FUNCTIONS[function], args, kwargs or {})
        return function(*args, **(kwargs or {}))


@contextmanager
def tracing() -> Iterator[Context]:
    token = active.set(context := Context())
    try:
        with torch.inference_mode(False), torch.enable_grad(), _Tracer():
            yield context
    finally:
        active.reset(token)
