"""An op's declaration, from `fuse`'s text and the function's parameters."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusedops.fusing.sizes import REST, Size, fixed, named
from fusedops.meta import DeclarationError, OpMeta, Slot
from fusedops.meta.errors import choices
from fusedops.meta.keywords import statement_of
from fusedops.meta.names import RESERVED_OPS, check_name
from fusedops.meta.parse import parse_library
from fusedops.meta.shapes import Dim

# Each doubles the traces, and may double the code.
MAX_BOOLEAN_ATTRIBUTES = 4
MAX_DIMENSIONS = 8
_TYPES = {"bool": "bool", "int": "int64_t", "float": "double"}
_DTYPES = (None, "acc", "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Signature:
    """The texts are as FUSEDOPS_OP takes them. `shapes` are by slot."""

    meta: OpMeta
    attribute_texts: list[str]
    shapes: dict[str, tuple[Size, ...]]
    # In order: each size's name, and the input and dimension that give its value once the earlier ones are known.
    solutions: list[tuple[str, Slot, int]]


def parse_signature(text: str, function: Callable[..., Any], file: str, line: int) -> Signature:
    """Raises DeclarationError."""
    try:
        return _parse(text, function, file, line)
    except DeclarationError as error:
        message = re.sub(r"^.*FUSEDOPS_OP\(\w+\): ", "", str(error)) if error.file else str(error)
        raise DeclarationError(f"fuse: {message}", file, line) from None


def _parse(text: str, function: Callable[..., Any], file: str, line: int) -> Signature:
    left, arrow, right = text.partition("->")
    inputs, outputs = _slot_texts(left), _slot_texts(right)
    if not (arrow and inputs and outputs):
        raise DeclarationError(f'the shapes are written as "x: [N, D], w: [D] -> [N]", got {text!r}')
    if marked := next((each for each in (*inputs, *outputs) if re.match(r"\w+\s*\(", each)), None):
        raise DeclarationError(f"its slots are plain tensors, with no marker: {marked}")
    inputs = [each if "[" in each else f"{each}{'' if ':' in each else ':'}[...]" for each in inputs]
    for at, each in enumerate(outputs):
        if "[" not in each:
            raise DeclarationError(f"the output {each!r} needs a shape, such as [N, D], [...] or []")
        outputs[at] = each if ":" in each else f"out{at if len(outputs) > 1 else ''}: {each}"
    parameters = inspect.signature(function).parameters.values()
    attributes = [_attribute_text(each) for each in parameters if each.kind == each.KEYWORD_ONLY]
    statement = statement_of(
        "op", _name_of(function), {"inputs": inputs, "outputs": outputs, "attrs": attributes}, file, line
    )
    (meta,) = parse_library([statement]).values()

    taken = [str(each.replace(annotation=each.empty)) for each in parameters if each.kind != each.KEYWORD_ONLY]
    if taken != (declared := [slot.name for slot in meta.inputs]):
        raise DeclarationError(
            f"the function takes {choices(taken)}, but the declared inputs are {choices(declared)}. "
            "Attributes come after a `*`, as in `*, eps: float = 1e-5`"
        )
    if sum(attr.type == "bool" for attr in meta.attrs) > MAX_BOOLEAN_ATTRIBUTES:
        raise DeclarationError(f"it may have at most {MAX_BOOLEAN_ATTRIBUTES} attributes of type bool")
    for slot in (*meta.inputs, *meta.outputs):
        if slot.dtype not in _DTYPES:
            raise DeclarationError(
                f"`{slot.name}` cannot have the dtype {slot.dtype}; the choices are {choices(filter(None, _DTYPES))}"
            )
        if slot.dtype in (None, "acc") and not any(each.shares_dtype for each in meta.inputs):
            raise DeclarationError(
                f"every input declares its dtype, so `{slot.name}` must name one too, such as float32[...]"
            )
    shapes = {slot.name: _shape_of(slot) for slot in (*meta.inputs, *meta.outputs)}
    return Signature(meta, attributes, shapes, _solve(meta, shapes))


def _slot_texts(text: str) -> list[str]:
    return [each.strip() for each in re.split(r",(?![^\[]*\])", " ".join(text.split())) if each.strip()]


def _name_of(function: Callable[..., Any]) -> str:
    """Python allows more names than torch.ops does."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", getattr(function, "__name__", "")).strip("_")
    try:
        check_name(name, "op", RESERVED_OPS)
    except DeclarationError:
        return f"fused_{name}".strip("_")
    return name


def _attribute_text(parameter: inspect.Parameter) -> str:
    annotation = parameter.annotation
    spelled = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    if spelled not in _TYPES:
        raise DeclarationError(f"annotate the attribute `{parameter.name}` as float, int or bool")
    text, default = f"{parameter.name}: {_TYPES[spelled]}", parameter.default
    if default is parameter.empty:
        return f"Required({text})"
    if not isinstance(default, {"bool": bool, "int": int, "float": int | float}[spelled]):
        raise DeclarationError(f"the attribute `{parameter.name}` is a {spelled}, but its default is {default!r}")
    return f"{text} = {repr({'bool': bool, 'int': int, 'float': float}[spelled](default)).lower()}"


def _shape_of(slot: Slot) -> tuple[Size, ...]:
    assert slot.shape
    sizes = [_size_of(dim, slot) for dim in slot.shape.dims]
    if slot.shape.ellipsis_at is not None:
        sizes.insert(slot.shape.ellipsis_at, REST)
    if len(sizes) > MAX_DIMENSIONS:
        raise DeclarationError(f"`{slot.name}` may declare at most {MAX_DIMENSIONS} dimensions: gather some as `...`")
    return tuple(sizes)


def _size_of(dim: Dim, slot: Slot) -> Size:
    stack: list[Size] = []
    for step in dim:
        if isinstance(step, int) or step.isidentifier():
            stack.append(fixed(step) if isinstance(step, int) else named(step))
            continue
        b, a = stack.pop(), stack.pop()
        if step == "//" or (step == "*" and a.terms and b.terms):
            raise DeclarationError(f"the sizes of `{slot.name}` may be only sums of multiples, such as 2*D or D + H")
        stack.append(
            a + b if step == "+" else a - b if step == "-" else a.times(b.constant) if a.terms else b.times(a.constant)
        )
    return stack[0]


def _solve(meta: OpMeta, shapes: dict[str, tuple[Size, ...]]) -> list[tuple[str, Slot, int]]:
    known = {"...", *(attr.name for attr in meta.attrs)}
    dims = [(slot, dim, size) for slot in meta.inputs for dim, size in enumerate(shapes[slot.name])]
    solutions = []
    for slot, dim, size in sorted(dims, key=lambda entry: len(entry[2].terms)) * 2:
        if len(unknown := dict(size.terms).keys() - known) == 1:
            known |= unknown
            solutions.append((unknown.pop(), slot, dim))
    for name, shape in shapes.items():
        if unknown := {each for size in shape for each, _ in size.terms} - known:
            raise DeclarationError(f"no input or int attribute gives the size {min(unknown)} of `{name}`")
    return solutions
