"""Pieces of C++ that statements and kernels both spell."""

from collections.abc import Iterator
from contextlib import contextmanager

from fusedops.fusing.memory import Access
from fusedops.fusing.schedule import Loop
from fusedops.fusing.sizes import ZERO, Axis


class Lines:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = ""

    def add(self, *lines: str) -> None:
        self.lines += [self._indent + line for line in lines]

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.add(f"{head} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.add("}" + tail)


def wants(outputs: int) -> str:
    return f"call.wants({outputs:#x})"


def begin(axis: Axis, window: dict[Axis, Loop]) -> str:
    return f"range{window[axis].number}.begin" if axis in window else "0"


def extent(axis: Axis, window: dict[Axis, Loop]) -> str:
    return f"range{window[axis].number}.size()" if axis in window else axis.size.cpp


def pointer(access: Access) -> str:
    """To its first element within the current blocks."""
    offsets = [access.layer] if access.layer else []
    for dim, (offset, axis) in enumerate(access.index):
        terms = [offset.cpp] if offset != ZERO else []
        if axis in access.window and dim not in access.buffer.blocked:
            terms.append(begin(axis, access.window))
        offsets.append(" + ".join(terms) or "0")
    return f"{access.buffer.name}.at({', '.join(offsets)})"


def stride(access: Access, axis: Axis) -> str:
    dim = next((dim for dim, position in enumerate(access.index) if position.axis == axis), None)
    if dim is None or dim == len(access.index) - 1:
        return "0" if dim is None else "1"
    return f"{access.buffer.name}.stride({dim + bool(access.layer)})"
