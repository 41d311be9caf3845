"""Runs a module's `linear_q`, `linear_k`, `linear_v`, `linear_g` and `linear_o` as one fused operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.nn._bypass import LINEAR, call_obstacle, child_obstacle, definer, warn_unfused, weights_obstacle
from fusedops.ops.gate_attention import gate_attention

# Arguments with which OpenFold and its descendants choose how attention is computed. None changes what is computed.
KERNEL_OPTIONS = (
    "use_memory_efficient_kernel",
    "use_deepspeed_evo_attention",
    "use_cuequivariance_attention",
    "use_cueq_triangle_kernels",
    "use_triton_triangle_kernels",
    "use_high_precision",
    "use_flash",
    "use_lma",
    "lma_q_chunk_size",
    "lma_kv_chunk_size",
    "triangle_attention",
    "inplace_safe",
    "chunk_size",
    "inf",
)

_ROLES = {"linear_q": "query", "linear_k": "key", "linear_v": "value", "linear_o": "out", "linear_g": "gate"}
# Beside nn.Linear, those that differ from it only when given a `precision`, or an input of another dtype.
_LINEARS = (
    LINEAR,
    "openfold.model.primitives.Linear",
    "openfold3.core.model.primitives.linear.Linear",
    "protenix.model.modules.primitives.Linear",
    "protenix.model.triangular.layers.OpenfoldLinear",
)


def unknown_option(options: dict[str, Any]) -> str | None:
    """The first of a call's further arguments that could change its result, such as a `flash_mask`."""
    for name, value in options.items():
        if name not in KERNEL_OPTIONS and value is not None:
            return name
    return None


def _linears(module: Any) -> dict[str, Any]:
    linears = {name: getattr(module, name, None) for name in _ROLES}
    if linears["linear_g"] is None:
        del linears["linear_g"]
    return linears


def _linears_obstacle(linears: dict[str, Any], in_call: bool) -> str | None:
    for name, linear in linears.items():
        if obstacle := child_obstacle(name, linear, _LINEARS) or weights_obstacle(name, linear, in_call):
            return obstacle
        if linear.__dict__.get("precision") is not None:
            return f"`{name}` has a precision of its own"
    return None


def try_fused(module: nn.Module, q_x: Tensor, kv_x: Tensor, biases: Sequence[Tensor], heads: int) -> Tensor | None:
    """The attention's result; or None, with a warning, if the children have to be called."""
    linears = _linears(module)
    obstacle = (
        _linears_obstacle(linears, in_call=True)
        or call_obstacle(q_x, linears["linear_q"].weight)
        or call_obstacle(kv_x, linears["linear_k"].weight)
    )
    if obstacle:
        warn_unfused(module, obstacle)
        return None
    if q_x.shape[:-2] != kv_x.shape[:-2]:
        leading = torch.broadcast_shapes(q_x.shape[:-2], kv_x.shape[:-2])
        q_x, kv_x = q_x.expand(*leading, -1, -1), kv_x.expand(*leading, -1, -1)
    parameters = {
        f"{_ROLES[name]}_{kind}": getattr(linear, kind)
        for name, linear in linears.items()
        for kind in ("weight", "bias")
    }
    return gate_attention(q_x, kv_x, score_biases=biases, num_heads=heads, **parameters)


@dataclass(frozen=True)
class AttentionBlock:
    """OpenFold's `Attention`, or a class modelled on it."""

    stock: str  # the full name of the class
    heads: str = "no_heads"
    # Protenix's token attention takes one bias by this name, which may lack the heads' axis, in place of `biases`.
    single_bias: str | None = None
    method: str = "forward"

    def obstacle(self, module: nn.Module) -> str | None:
        return self._own_obstacle(module) or _linears_obstacle(_linears(module), in_call=False)

    def run(self, module: nn.Module, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for `original`, the module's own method."""
        code = original.__code__
        options = {**dict(zip(code.co_varnames[1 : code.co_argcount], args, strict=False)), **kwargs}
        q_x, kv_x = options.pop("q_x", None), options.pop("kv_x", None)
        biases = self._pop_biases(options, q_x)
        out = None
        if obstacle := self._own_obstacle(module):
            warn_unfused(module, obstacle)
        elif option := unknown_option(options):
            warn_unfused(module, f"it was called with `{option}`")
        elif not all(bias.is_floating_point() for bias in biases):
            warn_unfused(module, "a bias is not floating-point")  # the original adds it; the operator would mask by it
        else:
            out = try_fused(module, q_x, kv_x, biases, getattr(module, self.heads))
        return original(module, *args, **kwargs) if out is None else out

    def _pop_biases(self, options: dict[str, Any], q_x: Tensor) -> Sequence[Tensor]:
        given = options.pop(self.single_bias or "biases", None)
        if given is None:
            return ()
        if self.single_bias is None:
            return given
        return [given if given.dim() == q_x.dim() + 1 else given.unsqueeze(-3)]

    def _own_obstacle(self, module: Any) -> str | None:
        for helper in ("_prep_qkv", "_wrap_up"):
            if definer(module, helper) != self.stock:
                return f"`{helper}` is overridden"
        if module.linear_g is None:
            return None
        return child_obstacle("sigmoid", module.sigmoid, ("torch.nn.modules.activation.Sigmoid",))
