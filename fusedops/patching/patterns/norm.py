"""An RMS norm: `x / sqrt(mean(x**2) + epsilon) * (weight + offset)`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusedops.ops.rms_norm import ops
from fusedops.patching.patterns.algebra import INPUT, Unrecognised, atom, inverse_rms
from fusedops.patching.recording import Recording


@dataclass(frozen=True)
class RMSNorm:
    """For one dtype of the input. `weight` is an index among the values of the facts."""

    operator: ClassVar[str] = "rms_norm"

    epsilon: float
    weight: int | None
    width: int | None
    offset: int
    dtype: torch.dtype  # of the result
    keeps_input: bool  # whether the stock code saves its input itself for the backward pass

    @property
    def tensors(self) -> tuple[int, ...]:
        return () if self.weight is None else (self.weight,)

    def obstacle(self, values: list[Any], x: Tensor) -> str | None:
        if self.width not in (None, x.shape[-1]):
            return "its input is not as wide as its weight"
        return None

    def run(self, values: list[Any], x: Tensor) -> Tensor:
        weight = None if self.weight is None else values[self.weight]
        if weight is not None and self.offset:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + self.offset
        wide = x.dtype if x.dtype is self.dtype else torch.promote_types(x.dtype, self.dtype)
        is_saved = torch.is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad))
        # The caller may go on to change an input that the stock code does not keep.
        if wide != x.dtype or (is_saved and not (self.keeps_input and x.requires_grad and x.is_contiguous())):
            x = x.to(wide, copy=True)
        out: Tensor = ops.rms_norm(x, weight, self.epsilon)
        return out if out.dtype == self.dtype else out.to(self.dtype)


def match(recording: Recording, values: list[Any]) -> RMSNorm:
    recording.depends_on_dtypes = True
    value, keeps_input = recording.value, not recording.saves_input.isdisjoint(("pow", "square", "mul"))
    root = next((each.argument for each in value.atoms() if each.kind == "power"), None)
    if root is not None and recording.dtype is not None and (epsilon := root.constant_term()) >= 0:
        is_double = torch.float64 in (recording.dtype, recording.dtypes.input)
        normalised = INPUT * inverse_rms(INPUT, epsilon)
        if value == normalised:
            return RMSNorm(epsilon, None, None, 0, recording.dtype, keeps_input)
        for index, weight in enumerate(values):
            fits = isinstance(weight, Tensor) and weight.shape == (recording.width,)
            # The kernel takes float64 for both or for neither.
            for offset in (0, 1) if fits and (weight.dtype == torch.float64) == is_double else ():
                if value == normalised * (atom("parameter", None, index) + offset):
                    return RMSNorm(epsilon, index, recording.width, offset, recording.dtype, keeps_input)
    raise Unrecognised("it computes something that no operator does")
