"""Drop-ins for functions of `torch.nn.functional`, with the same signatures, defaults and results."""

from fusedops.ops.dropout import dropout
from fusedops.ops.rms_norm import rms_norm
from fusedops.ops.sdpa import scaled_dot_product_attention

__all__ = ["dropout", "rms_norm", "scaled_dot_product_attention"]
