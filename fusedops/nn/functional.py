"""Drop-ins for functions of `torch.nn.functional`, with the same signatures, defaults and results."""

from fusedops.ops.rms_norm import rms_norm

__all__ = ["rms_norm"]
