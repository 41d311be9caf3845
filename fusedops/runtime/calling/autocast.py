"""Autocast for kernel ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops._torch import OpOverload, without_key
from fusedops.meta import OpMeta
from fusedops.runtime.calling.tensor_checks import check_storage
from fusedops.runtime.calling.values import map_tensors

AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def autocast_kernel(meta: OpMeta, op: OpOverload, device_type: str) -> Callable[..., Any]:
    """Even with no policy, autocast is turned off inside the op: it would change the dtypes in a kernel's own calls."""
    disabled = without_key(AUTOCAST_KEYS[device_type])
    castable = [index for index, slot in enumerate(meta.inputs) if meta.autocast and slot.dtype is None]

    def run(*args: Any) -> Any:
        dtype = torch.get_autocast_dtype(device_type) if meta.autocast == "lower" else torch.float32

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

        if castable:
            check_storage(meta, args)
        cast_args = list(args)
        for index in castable:
            slot = meta.inputs[index]
            if slot.shares_dtype or not slot.host:
                cast_args[index] = map_tensors(cast, args[index])
        with disabled():
            return op(*cast_args)

    return run
