"""The second half of a block's proof: runs the real method, and records what its calls of torch compute.

The input has no rows, and the calls get empty tensors in place of the weights. So this costs nothing, draws no random
number and changes nothing, on any device. Reading a size or a value is not among the rules below, and ends the run.
"""

import math
import numbers
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedops._torch import storage_identity, version_of
from fusedops.patching.originals import is_torchs
from fusedops.patching.patterns.algebra import ACTIVATIONS, INPUT, Expression, Unrecognised, atom

T = TypeVar("T")


class Dtypes(NamedTuple):
    input: torch.dtype
    autocast: torch.dtype | None
    is_on_gpu: bool


@dataclass
class Recording:
    dtypes: Dtypes
    width: int
    value: Expression = INPUT
    dtype: torch.dtype | None = None  # of the result
    layers: int = 0  # the calls of linear layers, dropout and layer norms
    depends_on_dtypes: bool = False
    saves_input: set[str] = field(default_factory=set)  # the calls that were given the input itself, and may keep it


def in_new_thread(function: Callable[[], T]) -> T:
    """Calls it on a new thread, away from the caller's autocast, grad mode, checkpointing, transforms and modes."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def record(method: Callable[..., Any], values: list[Any], recording: Recording) -> None:
    """`values` are those of the method's facts: the module first, and every tensor that it can reach."""

    def run() -> None:
        recorder = Recorder(values, recording)
        with recorder:
            result = method(values[0], recorder.input)
        if not isinstance(result, Tensor) or result.shape[:-1] != recorder.input.shape[:-1]:
            raise Unrecognised("it does not return one tensor, with a row for each of its input's")
        recording.value, recording.dtype = recorder.operand(result), result.dtype

    try:
        in_new_thread(run)
    except Unrecognised:
        raise
    except Exception as error:  # from the method, or from a rule that lacks one of the call's arguments
        recording.depends_on_dtypes = True
        raise Unrecognised(f"recording it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}") from None


class Recorder(TorchFunctionMode):
    def __init__(self, values: list[Any], recording: Recording) -> None:
        self.recording = recording
        self.input = torch.empty(0, 2, recording.width, dtype=recording.dtypes.input)
        self._known: dict[int, tuple[Tensor, Expression]] = {id(self.input): (self.input, INPUT)}
        self._blanks: dict[int, Tensor] = {}
        for index, value in enumerate(values):
            if isinstance(value, Tensor) and id(value) not in self._blanks:
                blank = torch.ones(value.shape, dtype=value.dtype, device="meta" if value.dim() > 1 else "cpu")
                self._blanks[id(value)] = blank
                self._known[id(blank)] = blank, atom("parameter", None, index)
        self._given = {storage_identity(tensor) for tensor, _ in self._known.values()}

    def operand(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._known:
            raise Unrecognised("it uses a tensor that is not part of the module")
        return self._known[id(value)][1] if isinstance(value, Tensor) else value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [self._blanks.get(id(value), value) for value in args]
        kwargs = {key: self._blanks.get(id(value), value) for key, value in (kwargs or {}).items()}
        name = getattr(function, "__name__", "") if is_torchs(function) else repr(function)
        name = function.__self__.__name__ if name == "__get__" else name.strip("_")
        if name == "dtype":
            self.recording.depends_on_dtypes = True
            return function(*args)
        if name in ("size", "view") and _is_in_conv1d(sys._getframe(1)):  # which flattens the rows, and undoes that
            result = function(*args, **kwargs)
            return self._remember(result, self.operand(args[0])) if name == "view" else result
        if name not in _RULES:
            raise Unrecognised(f"it uses `{name}`")
        value = _RULES[name](*map(self.operand, args), **{key: self.operand(each) for key, each in kwargs.items()})
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        uses_input = storage_identity(self.input) in map(storage_identity, tensors)
        if uses_input and (len(tensors) > 1 or name not in ("mul", "div")):
            self.recording.saves_input.add(name)
        if name in _LAYERS and value is not self.operand(tensors[0]):
            self.recording.layers += 1
        if name in ("linear", "addmm"):
            return self._remember(self._product(name, *args, **kwargs), value)
        version = version_of(tensors[0])
        result = function(*args, **kwargs)
        if name == "chunk":
            return tuple(self._remember(half, each) for half, each in zip(result, value, strict=True))
        if version_of(tensors[0]) != version or kwargs.get("inplace"):
            self._check_write(tensors, name)
        elif result is tensors[0] and value is not self.operand(result):  # dropout returns an empty input itself
            result = result.clone()
        return self._remember(self._checked_dtype(name, result), value)

    def _remember(self, tensor: Tensor, value: Expression) -> Tensor:
        self._known[id(tensor)] = tensor, value
        return tensor

    def _product(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        x, weight = (
            (args[1], args[2].t()) if name == "addmm" else (args[0], kwargs["weight"] if len(args) < 2 else args[1])
        )
        if weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
            raise Unrecognised("its layers' widths do not fit each other")
        return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=self.recording.dtypes.autocast or x.dtype)

    def _check_write(self, tensors: list[Tensor], name: str) -> None:
        storage = storage_identity(tensors[0])
        if storage in self._given:
            raise Unrecognised("it writes to its input or to a parameter")
        self.recording.depends_on_dtypes |= len(tensors) > 1  # the result is not promoted
        aliases = [key for key, (each, _) in self._known.items() if storage_identity(each) == storage]
        for key in aliases:
            if key != id(tensors[0]):  # it has changed too, so any use of it must end the run
                self._blanks[key] = self._known.pop(key)[0]

    def _checked_dtype(self, name: str, result: Tensor) -> Tensor:
        """Casts are left out of the expression, since the kernels work in at least the precision of their input."""
        given, autocast, is_on_gpu = self.recording.dtypes
        if name in _CASTS:
            self.recording.depends_on_dtypes = True
            if not result.is_floating_point() or torch.promote_types(given, result.dtype) != result.dtype:
                raise Unrecognised(f"it rounds {given} to {result.dtype}")
        is_widened = autocast is not None and is_on_gpu and name in _WIDENED_ON_GPU and result.itemsize == 2
        return result.float() if is_widened else result


def _is_in_conv1d(frame: Any) -> bool:
    """transformers' linear layer with a transposed weight."""
    names = ("size", "nf", "torch", "addmm", "bias", "view", "weight")
    return bool(frame.f_globals.get("__name__") == "transformers.pytorch_utils" and frame.f_code.co_names == names)


def _number(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise Unrecognised("a rate, an epsilon or an exponent is not a plain number")
    return float(value)


def _operand(value: Any) -> Expression | float:
    return value if isinstance(value, Expression) else _number(value)


def _index(tensor: Expression | None) -> int | None:
    """Where this parameter stands among the values of the facts."""
    if tensor is not None and not tensor.as_atom("parameter"):
        raise Unrecognised("it computes a weight")
    return None if tensor is None else next(tensor.atoms()).detail  # type: ignore[return-value]


def _linear(input: Expression, weight: Expression, bias: Expression | None = None) -> Expression:
    return atom("linear", input, (_index(weight), _index(bias), True))


def _layer_norm(input: Expression, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    if len(normalized_shape) != 1 or _number(eps) < 0:
        raise Unrecognised("its layer norm is not one of the last dimension")
    return atom("layer_norm", input, (_index(weight), _index(bias), _number(eps)))


def _dropout(input: Expression, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Expression:
    return atom("dropout", input, _number(p)) if _number(p) > 0 and training else input


def _mean(input: Expression, dim: Any = None, keepdim: bool = False) -> Expression:
    if dim not in (-1, (-1,), [-1]) or keepdim is not True:
        raise Unrecognised("it takes a mean other than that of the last dimension")
    return atom("mean", input)


def _chunk(input: Expression, chunks: int, dim: int = 0) -> tuple[Expression, Expression]:
    if (chunks, dim) != (2, -1):
        raise Unrecognised("it splits a tensor other than into the halves of its last dimension")
    return atom("half", input, 0), atom("half", input, 1)


def _cast(input: Expression, dtype: Any = torch.float32) -> Expression:
    if not isinstance(dtype, (torch.dtype, Expression)):
        raise Unrecognised("it moves a tensor")
    return input


_CASTS = ("to", "type", "type_as", "float")
_LAYERS = ("linear", "addmm", "dropout", "layer_norm")
_WIDENED_ON_GPU = ("pow", "square", "rsqrt", "reciprocal", "rdiv", "layer_norm")  # by its autocast

# By the name of a function or a method, in place or not: the expression of its result.
_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda input, other: input + _operand(other),
    "sub": lambda input, other: input - _operand(other),
    "rsub": lambda input, other: input * -1 + _operand(other),
    "mul": lambda input, other: input * _operand(other),
    "div": lambda input, other: input * _operand(other) ** -1,
    "rdiv": lambda input, other: input**-1 * _operand(other),
    "neg": lambda input: input * -1,
    "pow": lambda input, exponent: input ** _number(exponent),
    "square": lambda input: input**2,
    "sqrt": lambda input: input**0.5,
    "rsqrt": lambda input: input**-0.5,
    "reciprocal": lambda input: input**-1,
    "sigmoid": lambda input: atom("sigmoid", input),
    "tanh": lambda input: atom("tanh", input),
    "erf": lambda input: atom("erf", input),
    "relu": lambda input, inplace=False: ACTIVATIONS["relu"](input),
    "silu": lambda input, inplace=False: ACTIVATIONS["silu"](input),
    "gelu": lambda input, approximate="none": ACTIVATIONS["gelu_tanh" if approximate == "tanh" else "gelu"](input),
    "linear": _linear,
    "addmm": lambda bias, input, weight: atom("linear", input, (_index(weight), _index(bias), False)),
    "layer_norm": _layer_norm,
    "dropout": _dropout,
    "mean": _mean,
    "chunk": _chunk,
    "contiguous": lambda input: input,
    **dict.fromkeys(_CASTS, _cast),
}
