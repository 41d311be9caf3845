"""What a Map or a Scan runs: one pass of its function, wired to an op's slots.

include/fusedops/detail/elementwise/passes.h defines the passes.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

# The first dimension of every tensor of the ops that serve vmap. No author's name has two underscores.
BATCH = "vmap__"


class Pass(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    TANGENT = 2
    SECOND = 3

    @property
    def derivatives(self) -> int:
        return (0, 1, 1, 2)[self.value]


class Precision(NamedTuple):
    """What the declared dtypes say of the function's numbers. src/elementwise/arrange.cpp explains each field."""

    has_float64: bool
    has_long_integers: bool
    integer_states: int
    open_states: int


@dataclass(frozen=True)
class Nest:
    """`reads` and `writes` name a slot for each number of the pass. None reads as zero, and is not written.

    The function's first `states` values and results are a scan's states.
    """

    function: str
    values: int
    results: int
    states: int
    time: str | None
    reversed: bool
    runs: Pass
    reads: tuple[str | None, ...]
    writes: tuple[str | None, ...]
    precision: Precision
    mapped: bool = False


def tangent_name(name: str) -> str:
    return f"{name}__tangent"
