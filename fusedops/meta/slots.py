"""Parses an operator's tensor inputs and outputs."""

from collections.abc import Collection
from dataclasses import dataclass

from fusedops.meta.errors import DeclarationError, choices
from fusedops.meta.names import RESERVED_ARGUMENTS, check_name
from fusedops.meta.shapes import Shape, parse_shape

# torch's names, with their values in the C++ enum ScalarType.
DTYPE_CODES = {
    "bool": 11,
    "uint8": 0,
    "uint16": 27,
    "uint32": 28,
    "uint64": 29,
    "int8": 1,
    "int16": 2,
    "int32": 3,
    "int64": 4,
    "float8_e5m2": 23,
    "float8_e4m3fn": 24,
    "float8_e5m2fnuz": 25,
    "float8_e4m3fnuz": 26,
    "float16": 5,
    "bfloat16": 15,
    "float32": 6,
    "float64": 7,
    "complex32": 8,
    "complex64": 9,
    "complex128": 10,
}
DTYPE_NAMES = (*DTYPE_CODES, "any", "acc")


@dataclass(frozen=True)
class Slot:
    """A tensor, or a list of them. `Grad(Grad("x"))` has the base "x" and the grad depth 2."""

    base: str
    grad_depth: int = 0
    optional: bool = False
    is_list: bool = False
    host: bool = False
    saved: bool = False
    dtype: str | None = None
    shape: Shape | None = None
    dtype_attr: str | None = None  # the attribute that gives an output its dtype; `dtype` is then "any"
    state: str | None = None  # of a scan, whose Initial or Final value this is
    broadcasts: bool = False  # in a Map with no shapes

    @property
    def name(self) -> str:
        return "Grad(" * self.grad_depth + self.base + ")" * self.grad_depth

    @property
    def shares_dtype(self) -> bool:
        return self.dtype is None and (self.shape is not None or self.broadcasts)

    @property
    def is_discrete(self) -> bool:
        return self.dtype is not None and self.dtype.startswith(("bool", "int", "uint"))

    @property
    def has_leading_ellipsis(self) -> bool:
        return self.shape is not None and self.shape.ellipsis_at == 0

    @property
    def cpp_type(self) -> str:
        held = "std::vector<Tensor>" if self.is_list else "Tensor"
        return f"std::optional<{held}>" if self.optional else held


def parse_slot(field: str, dtype_attrs: Collection[str] = ()) -> Slot:
    """Parse "Marker Marker |name: dtype[shape]", which is how a library records a slot."""
    marker_text, _, text = field.partition("|")
    markers = marker_text.split()
    name, has_spec, spec = text.partition(":")
    name = name.strip()
    check_name(name, "tensor", RESERVED_ARGUMENTS)
    for marker in markers:
        if marker != "Grad" and markers.count(marker) > 1:
            raise DeclarationError(f"`{name}` is wrapped in {marker} twice")
    if "Required" in markers:
        raise DeclarationError(f"`{name}` is marked Required, which is for attributes")

    dtype, bracket, dims = spec.partition("[")
    dtype = dtype.strip()
    if (dtype or (has_spec and not bracket)) and dtype not in (*DTYPE_NAMES, *dtype_attrs):
        raise DeclarationError(
            f"`{name}` has the unknown dtype {dtype!r}; the dtypes are {choices(DTYPE_NAMES)}, and for an output the "
            "name of a ScalarType attribute"
        )
    end = next((marker.lower() for marker in markers if marker in ("Initial", "Final")), None)
    return Slot(
        base=f"{end}_{name}" if end else name,
        state=name if end else None,
        grad_depth=markers.count("Grad"),
        optional="Optional" in markers,
        is_list="Vec" in markers,
        host="Host" in markers,
        saved="Saved" in markers,
        dtype="any" if dtype in dtype_attrs else dtype or None,
        dtype_attr=dtype if dtype in dtype_attrs else None,
        shape=parse_shape(bracket + dims) if bracket else None,
    )
