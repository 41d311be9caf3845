"""Drop-in layers on the fused operators."""

from fusedops.nn.gru import GRU

__all__ = ["GRU"]
