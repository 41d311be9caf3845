"""Which tensors a drop-in may hand to a kernel. It passes any other on to torch's own function."""

from typing import Any

import torch

from fusedops._torch import TRACING_TENSORS

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, *TRACING_TENSORS)
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_plain(tensor: Any) -> bool:
    """Dense, and no subclass with arithmetic of its own, such as a DTensor."""
    return type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided and not tensor.is_nested


def is_plain_on_cpu(tensor: Any) -> bool:
    return is_plain(tensor) and tensor.is_cpu and tensor.dtype in KERNEL_DTYPES
