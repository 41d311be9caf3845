"""What a traced method gets in place of tensors. It may do to them only what the operators' formulas do."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from fusedops.patching.recognition.algebra import ACTIVATIONS, Expression, atom, inverse_rms


class Unrecognised(Exception):
    """Ends a trace. The message says what the code did."""


@dataclass
class Run:
    """What the symbols of one trace share."""

    dtype: torch.dtype  # of the input
    autocast: tuple[str, torch.dtype] | None  # its device type and dtype
    depends_on_dtypes: bool = False
    rounds_to: torch.dtype | None = None  # a cast that loses some of the input's precision
    norm_width: int | None = None
    failure: str | None = None  # kept here, since the code may catch the exception
    serials: "itertools.count[int]" = field(default_factory=itertools.count)

    def fail(self, reason: str) -> NoReturn:
        self.failure = self.failure or reason
        raise Unrecognised(reason)


@dataclass
class _Storage:
    is_given: bool = False  # the caller's, or a parameter's
    writes: int = 0


class Symbol:
    """Every public name is one of a tensor's, so what tracing needs of a symbol is in functions beside it."""

    def __init__(
        self, run: Run, expression: Expression, dtype: torch.dtype | None, storage: _Storage | None = None
    ) -> None:
        """`dtype` is None where it depends on the lists of a GPU's autocast."""
        self._run, self._expression, self._dtype, self._storage = run, expression, dtype, storage or _Storage()
        self._writes = self._storage.writes

    @property
    def dtype(self) -> torch.dtype:
        self._run.depends_on_dtypes = True
        return self._dtype or self._run.fail("it reads a dtype that autocast chooses")

    def __getattr__(self, name: str) -> Any:
        if name.removesuffix("_") not in _METHODS:
            self._run.fail(f"it uses a tensor's `{name}`")
        return lambda *args, **kwargs: _call_method(name, self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self._run.fail(f"it sets a tensor's `{name}`")
        object.__setattr__(self, name, value)


def given(run: Run, expression: Expression, dtype: torch.dtype) -> Symbol:
    return Symbol(run, expression, dtype, _Storage(is_given=True))


def value_of(x: Symbol) -> Expression:
    if x._writes != x._storage.writes:
        x._run.fail("it reads a tensor after writing to what may be an alias")
    return x._expression


def dtype_of(x: Symbol) -> torch.dtype | None:
    return x._dtype


def linear(x: Symbol, path: str) -> Symbol:
    autocast = x._run.autocast
    return Symbol(x._run, atom("linear", value_of(x), path), autocast[1] if autocast else x._dtype)


def layer_norm(x: Symbol, path: str) -> Symbol:
    return Symbol(x._run, atom("layer_norm", value_of(x), path), _dtype_after_autocast(x))


def dropout(x: Symbol, source: str | float, inplace: bool = False) -> Symbol:
    """`source` is a rate, or the path of a layer that has one. Out of training the result is `x` itself."""
    dropped = Symbol(x._run, atom("dropout", value_of(x), (next(x._run.serials), source)), x._dtype, x._storage)
    return _write(x, dropped) if inplace else dropped


def _write(target: Symbol, value: Symbol) -> Symbol:
    if target._storage.is_given:
        target._run.fail("it writes to its input or a parameter")
    target._expression = value_of(value)
    target._writes = target._storage.writes = target._storage.writes + 1
    return target


def _dtype_after_autocast(x: Symbol) -> torch.dtype | None:
    autocast = x._run.autocast
    return None if autocast and autocast[0] != "cpu" and x._dtype != torch.float32 else x._dtype


def _operand(x: Symbol, other: Any) -> Expression | float:
    if isinstance(other, Symbol):
        return value_of(other)
    if type(other) not in (int, float) or not math.isfinite(other):
        x._run.fail(f"it does arithmetic with a {type(other).__name__}")
    return float(other)


def _arithmetic(function: Callable[[Expression, Any], Expression]) -> Callable[[Any, Any], Symbol]:
    def apply(x: Symbol, other: Any) -> Symbol:
        dtype = x._dtype
        if isinstance(other, Symbol):
            dtype = dtype and other._dtype and torch.promote_types(dtype, other._dtype)
        return Symbol(x._run, function(value_of(x), _operand(x, other)), dtype)

    return apply


def _elementwise(function: Callable[[Expression], Expression]) -> Callable[..., Symbol]:
    def apply(input: Symbol, inplace: bool = False) -> Symbol:
        result = Symbol(input._run, function(value_of(input)), input._dtype)
        return _write(input, result) if inplace else result

    return apply


def _power(input: Symbol, exponent: float) -> Symbol:
    if type(exponent) not in (int, float):
        input._run.fail("it raises to the power of a tensor")
    return Symbol(input._run, value_of(input) ** exponent, _dtype_after_autocast(input))


def _cast(x: Symbol, dtype: Any) -> Symbol:
    """Casts are left out of the expression, since the kernels work in at least the precision of their input."""
    run = x._run
    dtype = dtype.dtype if isinstance(dtype, Symbol) else dtype
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1):
        run.fail(f"it converts a tensor to {dtype if isinstance(dtype, torch.dtype) else 'something but a dtype'}")
    run.depends_on_dtypes = True
    if torch.promote_types(run.dtype, dtype) != dtype and not (run.autocast and dtype == run.autocast[1]):
        run.rounds_to = dtype
    return Symbol(run, value_of(x), dtype, x._storage if x._dtype in (dtype, None) else None)


def _mean(input: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    if dim not in (-1, (-1,), [-1]) or keepdim is not True:
        input._run.fail("it takes a mean other than that of the last dimension")
    return Symbol(input._run, atom("mean", value_of(input)), input._dtype)


def _chunk(input: Symbol, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
    if (chunks, dim) != (2, -1):
        input._run.fail("it splits a tensor other than into the halves of its last dimension")
    return tuple(Symbol(input._run, atom("half", value_of(input), i), input._dtype, input._storage) for i in (0, 1))


def _gelu(input: Symbol, approximate: str = "none") -> Symbol:
    return _elementwise(ACTIVATIONS[{"none": "gelu", "tanh": "gelu_tanh"}[approximate]])(input)


def _dropout_function(input: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False) -> Symbol:
    if type(p) not in (int, float) or not 0 <= p <= 1:
        input._run.fail("its dropout rate is not a plain number from 0 to 1")
    return dropout(input, float(p), inplace) if training and p > 0 else input


def _rms_norm(input: Symbol, normalized_shape: Any, weight: Symbol | None = None, eps: float | None = None) -> Symbol:
    run, x = input._run, value_of(input)
    if len(normalized_shape) != 1:
        run.fail("it normalises more than the last dimension")
    run.norm_width = normalized_shape[0]
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    scale = 1.0 if weight is None else value_of(weight)
    return Symbol(run, x * inverse_rms(x, eps) * scale, _dtype_after_autocast(input))


_METHODS: dict[str, Callable[..., Any]] = {
    "add": _arithmetic(lambda a, b: a + b),
    "sub": _arithmetic(lambda a, b: a - b),
    "mul": _arithmetic(lambda a, b: a * b),
    "div": _arithmetic(lambda a, b: a * b**-1),
    "neg": _elementwise(lambda x: x * -1),
    "pow": _power,
    "square": lambda input: _power(input, 2),
    "sqrt": _elementwise(lambda x: x**0.5),
    "rsqrt": lambda input: _power(input, -0.5),
    "reciprocal": lambda input: _power(input, -1),
    "relu": _elementwise(ACTIVATIONS["relu"]),
    "sigmoid": _elementwise(lambda x: atom("sigmoid", x)),
    "tanh": _elementwise(lambda x: atom("tanh", x)),
    "erf": _elementwise(lambda x: atom("erf", x)),
    "mean": _mean,
    "chunk": _chunk,
    "to": _cast,
    "type": _cast,
    "type_as": _cast,
    "float": lambda x: _cast(x, torch.float32),
    "contiguous": lambda x: Symbol(x._run, value_of(x), x._dtype, x._storage),
}

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): method for name, method in _METHODS.items() if callable(vars(torch).get(name))},
    F.relu: _METHODS["relu"],
    F.sigmoid: _METHODS["sigmoid"],
    F.tanh: _METHODS["tanh"],
    F.silu: _elementwise(ACTIVATIONS["silu"]),
    F.gelu: _gelu,
    F.dropout: _dropout_function,
    F.rms_norm: _rms_norm,
}


def _call_method(name: str, x: Symbol, /, *args: Any, **kwargs: Any) -> Any:
    result = _METHODS[name.removesuffix("_")](x, *args, **kwargs)
    return _write(x, result) if name.endswith("_") else result


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args: _call_method(name, x, *args)


def _refusal(reason: str) -> Callable[..., Any]:
    return lambda x, *args: x._run.fail(reason)


_OPERATORS = {
    **{f"__{name}__": _method(name) for name in ("add", "sub", "mul", "pow", "neg")},
    **{f"__i{name}__": _method(f"{name}_") for name in ("add", "sub", "mul", "pow")},
    "__truediv__": _method("div"),
    "__itruediv__": _method("div_"),
    "__radd__": _method("add"),
    "__rmul__": _method("mul"),
    "__rsub__": lambda x, other: -x + other,
    "__rtruediv__": lambda x, other: x**-1 * other,
    **{f"__{name}__": _refusal("it compares a tensor") for name in ("bool", "eq", "ne", "lt", "le", "gt", "ge")},
    **{f"__{name}__": _refusal("it indexes a tensor") for name in ("getitem", "setitem", "len", "iter")},
    **{f"__{name}__": _refusal("it multiplies matrices itself") for name in ("matmul", "rmatmul")},
}
for _name, _operator in _OPERATORS.items():
    setattr(Symbol, _name, _operator)
