"""Runs a module's `linear_q`, `linear_k`, `linear_v`, `linear_g` and `linear_o` as one fused operator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.ops._attention import MAX_BATCH_AXES, MAX_BIASES
from fusedops.ops.gate_attention import gate_attention
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import (
    LINEAR,
    call_obstacle,
    child_obstacle,
    definer,
    dtype_obstacle,
    global_hook_obstacle,
    is_autocast,
    unusual_tensor,
    weight_and_bias,
    weights_obstacle,
)

# Arguments with which OpenFold and its descendants choose how attention is computed. None changes what is computed.
_VENDOR_FLAGS = (
    "use_deepspeed_evo_attention",
    "use_cuequivariance_attention",
    "use_cueq_triangle_kernels",
    "use_triton_triangle_kernels",
    "use_flash",
)
_KERNEL_OPTIONS = (
    *_VENDOR_FLAGS,
    "use_memory_efficient_kernel",
    "use_high_precision",
    "use_lma",
    "lma_q_chunk_size",
    "lma_kv_chunk_size",
    "triangle_attention",
    "inplace_safe",
    "chunk_size",
    "inf",
)

_ROLES = {"linear_q": "query", "linear_k": "key", "linear_v": "value", "linear_o": "out", "linear_g": "gate"}
# These round their weights to bfloat16 for an input of that dtype.
ROUNDING_LINEARS = (
    "openfold.model.primitives.Linear",
    "openfold3.core.model.primitives.linear.Linear",
    "protenix.model.triangular.layers.OpenfoldLinear",
)
# Beside that, they differ from nn.Linear only when given a `precision`.
_LINEARS = (LINEAR, *ROUNDING_LINEARS, "protenix.model.modules.primitives.Linear")


def unknown_option(options: dict[str, Any]) -> str | None:
    """The first of a call's further arguments that could change its result."""
    for name, value in options.items():
        # OpenFold always passes its mask as `flash_mask` too, and reads that only under `use_flash`.
        is_unread = name == "flash_mask" and not options.get("use_flash")
        if name not in _KERNEL_OPTIONS and value is not None and not is_unread:
            return name
    return None


def vendor_flag(options: dict[str, Any]) -> str | None:
    for name in _VENDOR_FLAGS:
        if options.get(name):
            return name
    return None if options.get("triangle_attention", "torch") == "torch" else "triangle_attention"


def linears_of(module: Any) -> dict[str, Any]:
    linears = {name: getattr(module, name, None) for name in _ROLES}
    if linears["linear_g"] is None:
        del linears["linear_g"]
    return linears


def module_obstacle(module: nn.Module, stock: str, linears: dict[str, Any], in_call: bool) -> str | None:
    """`stock` is the full name of the class whose methods the operator computes."""
    for helper in ("_prep_qkv", "_wrap_up"):
        if definer(module, helper) != stock:
            return f"`{helper}` is overridden"
    for name, linear in linears.items():
        if obstacle := child_obstacle(name, linear, _LINEARS) or weights_obstacle(name, linear, in_call):
            return obstacle
        if linear.__dict__.get("precision") is not None:
            return f"`{name}` has a precision of its own"
    return global_hook_obstacle()


@dataclass
class AttentionCall:
    linears: dict[str, Any]
    q_x: Any
    kv_x: Any
    biases: Sequence[Any]
    heads: int
    rounds_weights: bool  # to bfloat16, for an input of that dtype

    def tensors_obstacle(self) -> str | None:
        for x, name in ((self.q_x, "linear_q"), (self.kv_x, "linear_k")):
            if obstacle := call_obstacle(x):
                return obstacle
            if x.is_nested:
                return "its input is nested"
            if not self._rounds() and (obstacle := dtype_obstacle(x, weight_and_bias(self.linears[name])[0])):
                return obstacle
        if self.q_x.dim() - 2 > MAX_BATCH_AXES:
            return f"its input has more than {MAX_BATCH_AXES} leading dimensions"
        if len(self.biases) > MAX_BIASES:
            return f"it has more than {MAX_BIASES} biases"
        for bias in self.biases:
            if not isinstance(bias, Tensor):
                return "a bias is not a tensor"
            if kind := unusual_tensor(bias, may_be_mask=True):
                return f"a bias is {kind}"
            if bias.device != self.q_x.device:
                return f"a bias is on {bias.device}"
        return None

    def device_obstacle(self, patched: bool) -> str | None:
        return device_obstacle("gate_attention", self.q_x, self.dtype(), patched=patched, load=True)

    def dtype(self) -> torch.dtype:
        """That of the products."""
        return torch.get_autocast_dtype(self.q_x.device.type) if is_autocast(self.q_x) else self.q_x.dtype

    def is_recorded(self) -> bool:
        parameters = [tensor for linear in self.linears.values() for tensor in weight_and_bias(linear)]
        tensors = (self.q_x, self.kv_x, *self.biases, *parameters)
        return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)

    def leading_shape(self) -> Sequence[int]:
        own, other = self.q_x.shape[:-2], self.kv_x.shape[:-2]
        return own if own == other else torch.broadcast_shapes(own, other)

    def fused(self) -> Tensor:
        q_x, kv_x, rounds = self.q_x, self.kv_x, self._rounds()
        if q_x.shape[:-2] != kv_x.shape[:-2]:
            leading = self.leading_shape()
            q_x, kv_x = q_x.expand(*leading, -1, -1), kv_x.expand(*leading, -1, -1)
        parameters = {
            f"{_ROLES[name]}_{kind}": tensor.bfloat16() if rounds and tensor is not None else tensor
            for name, linear in self.linears.items()
            for kind, tensor in zip(("weight", "bias"), weight_and_bias(linear), strict=True)
        }
        return gate_attention(q_x, kv_x, score_biases=self.biases, num_heads=self.heads, **parameters)

    def _rounds(self) -> bool:
        both = self.q_x.dtype == torch.bfloat16 and getattr(self.kv_x, "dtype", None) == torch.bfloat16
        return self.rounds_weights and both and not is_autocast(self.q_x)
