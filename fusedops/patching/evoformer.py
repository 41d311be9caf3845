"""The gated attention of OpenFold and its descendants, registered as any user's block would be."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.nn._attention_call import (
    ROUNDING_LINEARS,
    AttentionCall,
    linears_of,
    module_obstacle,
    unknown_option,
    vendor_flag,
)
from fusedops.ops._attention import broadcasts
from fusedops.patching.registering import register_block, registration_of
from fusedops.policy.guards import call_obstacle, definer, is_autocast
from fusedops.policy.limits import gate_attention_obstacle
from fusedops.policy.outcomes import Declined

# Protenix's token attention takes one bias, which may lack the heads' axis, in place of `biases`.
_WITH_ONE_BIAS = "protenix.model.modules.primitives.Attention"
_CLASSES = (
    "transformers.models.esm.modeling_esmfold.EsmFoldAttention",
    "openfold.model.primitives.Attention",
    "openfold3.core.model.primitives.attention.Attention",
    "protenix.model.triangular.layers.Attention",
    _WITH_ONE_BIAS,
)


def register_if_known(cls: type) -> None:
    """The classes are known by name, so that none of their libraries has to be imported."""
    for base in cls.__mro__:
        if f"{base.__module__}.{base.__qualname__}" in _CLASSES and registration_of(base) is None:
            register_block(base, _fused, example=_example)


def _heads(module: nn.Module) -> int:
    return module.num_heads if definer(module) == _WITH_ONE_BIAS else module.no_heads  # type: ignore[return-value]


def _example(module: Any) -> tuple[Any, ...]:
    q_x, kv_x = torch.empty(2, 3, module.linear_q.in_features), torch.empty(2, 5, module.linear_k.in_features)
    bias = torch.empty(2, _heads(module), 3, 5)
    return q_x, kv_x, bias if definer(module) == _WITH_ONE_BIAS else [torch.empty(2, 1, 1, 5), bias]


def _fused(module: Any, *args: Any, **kwargs: Any) -> Any:
    code, stock, linears = type(module).forward.__code__, definer(module), linears_of(module)
    options = {**dict(zip(code.co_varnames[1 : code.co_argcount], args, strict=False)), **kwargs}
    q_x, kv_x = options.pop("q_x", None), options.pop("kv_x", None)
    if obstacle := module_obstacle(module, stock, linears, in_call=True) or call_obstacle(q_x) or call_obstacle(kv_x):
        return Declined(obstacle)
    given = options.pop("attn_bias" if stock == _WITH_ONE_BIAS else "biases", None)
    if given is None:
        biases: Any = ()
    elif stock == _WITH_ONE_BIAS:
        biases = [given.unsqueeze(-3) if isinstance(given, Tensor) and given.dim() != q_x.dim() + 1 else given]
    else:
        biases = given if isinstance(given, (list, tuple)) else [None]  # the original alone may consume an iterator
    rounds = q_x.dtype == torch.bfloat16 and all(definer(linear) in ROUNDING_LINEARS for linear in linears.values())
    call = AttentionCall(linears, q_x, kv_x, biases, _heads(module), rounds)
    if obstacle := _call_obstacle(call, options):
        return Declined(obstacle)
    # The operator saves its inputs, which the caller may go on to change unless the stock code saves them too.
    if call.is_recorded() and (is_autocast(q_x) or not all(each.weight.requires_grad for each in linears.values())):
        call.q_x = q_x.clone()
        call.kv_x = call.q_x if kv_x is q_x else kv_x.clone()
    return call.fused()


def _call_obstacle(call: AttentionCall, options: dict[str, Any]) -> str | None:
    if option := unknown_option(options):
        return f"it was called with `{option}`"
    if any(isinstance(bias, Tensor) and not bias.is_floating_point() for bias in call.biases):
        return "a bias is not floating-point"  # the original adds it; the operator would mask by it
    if obstacle := call.tensors_obstacle():
        return obstacle
    if call.q_x.dim() < 2 or call.kv_x.dim() < 2:
        return "its input has fewer than 2 dimensions"
    scores = (*call.leading_shape(), call.heads, call.q_x.shape[-2], call.kv_x.shape[-2])
    if not all(broadcasts(bias.shape, scores) for bias in call.biases):
        return "a bias does not broadcast to the scores"
    slower = gate_attention_obstacle(call.q_x, call.dtype(), call.is_recorded(), vendor_flag(options))
    return slower or call.device_obstacle(patched=True)
