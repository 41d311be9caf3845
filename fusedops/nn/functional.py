"""Drop-ins for functions of `torch.nn.functional`, with the same signatures, defaults and results."""

from fusedops.ops.cross_entropy import cross_entropy
from fusedops.ops.cross_entropy.linear import linear_cross_entropy
from fusedops.ops.dropout import dropout
from fusedops.ops.rms_norm import rms_norm
from fusedops.ops.sdpa import scaled_dot_product_attention

__all__ = ["cross_entropy", "dropout", "linear_cross_entropy", "rms_norm", "scaled_dot_product_attention"]
