"""What an operator gives the harness.

An operator joins with a module `benchmarks/<operator>.py` that defines

    WORKLOADS: list[Workload]                   the named rows, with their targets
    GROWTH: list[tuple[Shape, Shape]]           a usual shape, and the same with one size ten times as large
    random_shape(rng: random.Random) -> Shape   a realistic shape for the sweep, which trains; or None
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

FUSED = "fusedops"
EAGER = "eager"
FASTEST = "fastest"
FLOOR = "floor"


@dataclass(frozen=True)
class Setting:
    """How a shape is run. `dropout` is off in inference, and while results are compared."""

    device: torch.device
    dtype: torch.dtype
    train: bool
    dropout: bool

    def randn(self, *size: int, scale: float = 1.0) -> Tensor:
        """A random tensor that needs a gradient in training."""
        return (torch.randn(size) * scale).to(self.device, self.dtype).requires_grad_(self.train)


@dataclass(frozen=True)
class Problem:
    """One computation written several ways. Each is called as `f(*inputs)` and returns one tensor.

    The functions close over the same `parameters`. Training differentiates with respect to every input and parameter
    that requires grad. The peers "compiled" and "ort" are derived from `eager`; `others` holds any further ones.
    """

    inputs: Sequence[Tensor]
    parameters: Sequence[Tensor]
    fused: Callable[..., Tensor]
    eager: Callable[..., Tensor]
    others: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    has_dropout: bool = False


class Shape(Protocol):
    """The sizes of a problem, usually a frozen dataclass. `str(shape)` is printed."""

    def flops(self) -> float:
        """The matrix-product FLOPs of one forward pass."""

    def build(self, setting: Setting) -> Problem:
        """Makes the tensors. torch's generator has been seeded."""


@dataclass(frozen=True)
class Workload:
    """A shape, its peers and its targets.

    `targets` maps a peer's name, or "fastest", to the speed-up wanted over it, and "floor" to the largest multiple of
    the floor. `saved_targets` maps peers to the largest share of their saved-for-backward memory. Both hold for `dtype`
    on two threads with the best instruction set; in any other setting the target is to match eager.
    """

    name: str
    shape: Shape
    train: bool
    peers: Sequence[str] = (EAGER,)
    targets: Mapping[str, float] = field(default_factory=lambda: {EAGER: 1.0})
    saved_targets: Mapping[str, float] = field(default_factory=dict)
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def flops(self) -> float:
        """Each forward product has two more of its size in the backward pass."""
        return self.shape.flops() * (3 if self.train else 1)


def near_floor(multiple: float) -> dict[str, float]:
    """The targets of a row that is mostly matrix products."""
    return {FASTEST: 1, FLOOR: multiple}
