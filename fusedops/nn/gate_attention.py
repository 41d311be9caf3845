"""A drop-in for the gated attention of OpenFold, OpenFold3, Protenix and ESMFold."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fusedops.nn._attention_call import (
    AttentionCall,
    linears_of,
    module_obstacle,
    unknown_option,
)
from fusedops.ops.gate_attention.formula import attend, split_heads
from fusedops.policy import outcomes
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import is_autocast, weight_and_bias
from fusedops.policy.tools import call_as_fx_leaf, is_fx_leaf, refuse_script, wants_stock_code

_NAME = f"{__name__}.GateAttention"


class GateAttention(nn.Module):
    """OpenFold's `Attention` and `EsmFoldAttention`, with the same arguments, parameters and results.

    It computes the formula of `fusedops.fused_gate_attention`, with the children `linear_q`, `linear_k`, `linear_v`,
    `linear_g` and `linear_o`. It is initialised as in AlphaFold, with `linear_o` at zero. Which children have a bias
    differs by model:

    | Checkpoint | Arguments |
    |---|---|
    | OpenFold, ESMFold | the defaults |
    | OpenFold3; Protenix's triangle attention | `g_bias=False, o_bias=False` |
    | Protenix's token attention | `q_bias=True, g_bias=False, o_bias=False` |

    As in OpenFold, a bfloat16 input on float32 weights runs in bfloat16. The methods `_prep_qkv` and `_wrap_up`, which
    OpenFold's MSA attention calls for `_chunk_logits`, are there too, but are not fused.

    Args:
        c_q, c_k, c_v: the widths of the inputs. Keys and values both come from `kv_x`, so `c_k` equals `c_v`.
        c_hidden: the width of one head.
        no_heads: the number of heads.
        gating: whether there is a `linear_g`.
        q_bias, k_bias, v_bias, g_bias, o_bias: whether that linear layer has a bias.
    """

    def __init__(
        self,
        c_q: int,
        c_k: int,
        c_v: int,
        c_hidden: int,
        no_heads: int,
        gating: bool = True,
        *,
        q_bias: bool = False,
        k_bias: bool = False,
        v_bias: bool = False,
        g_bias: bool = True,
        o_bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if c_k != c_v:
            raise ValueError(f"GateAttention: c_k and c_v are both the width of kv_x, got {c_k} and {c_v}")
        if c_hidden < 1 or no_heads < 1:
            raise ValueError(f"GateAttention: c_hidden and no_heads must be positive, got {c_hidden} and {no_heads}")
        super().__init__()
        self.c_q, self.c_k, self.c_v, self.c_hidden, self.no_heads = c_q, c_k, c_v, c_hidden, no_heads
        self.gating = gating
        width = c_hidden * no_heads
        self.linear_q = nn.Linear(c_q, width, q_bias, device, dtype)
        self.linear_k = nn.Linear(c_k, width, k_bias, device, dtype)
        self.linear_v = nn.Linear(c_v, width, v_bias, device, dtype)
        self.linear_o = nn.Linear(width, c_q, o_bias, device, dtype)
        self.linear_g = nn.Linear(c_q, width, g_bias, device, dtype) if gating else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """AlphaFold's initialisation: the gate starts mostly open, and the layer's output at zero."""
        for linear in (self.linear_q, self.linear_k, self.linear_v):
            nn.init.xavier_uniform_(linear.weight)
            _fill(linear.bias, 0.0)
        _fill(self.linear_o.weight, 0.0)
        _fill(self.linear_o.bias, 0.0)
        if self.linear_g is not None:
            _fill(self.linear_g.weight, 0.0)
            _fill(self.linear_g.bias, 1.0)

    def forward(
        self, q_x: Tensor, kv_x: Tensor, biases: Sequence[Tensor] | None = None, **kernel_options: Any
    ) -> Tensor:
        """Attends from `q_x` to `kv_x`.

        Args:
            q_x: `[*, Q, c_q]`. The result has the same shape.
            kv_x: `[*, K, c_k]`.
            biases: up to 16 tensors that broadcast to the scores, `[*, no_heads, Q, K]`. They are not expanded, and can
                get gradients. A boolean one is a mask, in which True keeps a key.
            **kernel_options: OpenFold's keywords that choose a kernel, such as `use_lma`. They are ignored, except that
                `use_flash=True` applies `flash_mask`, `[*, K]`, in which 0 hides a key.
        """
        if is_fx_leaf(self, q_x):
            return call_as_fx_leaf(self, q_x, kv_x, biases, **kernel_options)
        flash_mask = kernel_options.pop("flash_mask", None)
        if option := unknown_option(kernel_options):
            raise TypeError(f"GateAttention: `{option}` is not supported; masks and biases go in `biases`")
        if isinstance(biases, Tensor):
            raise TypeError("GateAttention: biases must be a list of tensors, got one tensor")
        for name, x, width in (("q_x", q_x, self.c_q), ("kv_x", kv_x, self.c_k)):
            if x.dim() < 2 or x.shape[-1] != width:
                raise ValueError(f"GateAttention: {name} must have shape [*, length, {width}], got {list(x.shape)}")
        biases = list(biases or ())
        if flash_mask is not None and kernel_options.get("use_flash"):
            biases.append(flash_mask[..., None, None, :] != 0)
        if wants_stock_code(patched=False):
            return self._unfused(q_x, kv_x, biases)
        call = AttentionCall(linears_of(self), q_x, kv_x, biases, self.no_heads, rounds_weights=True)
        if obstacle := outcomes.as_in_first_run(self, GateAttention._call_obstacle, call):
            out = self._unfused(q_x, kv_x, biases)
            outcomes.note_unfused(self, obstacle, GateAttention._obstacle)
            return out
        outcomes.note_block(self, None)
        return call.fused()

    def _obstacle(self) -> str | None:
        linears = linears_of(self)
        if obstacle := module_obstacle(self, _NAME, linears, in_call=False):
            return obstacle
        weight = weight_and_bias(linears["linear_q"])[0]
        return device_obstacle("gate_attention", weight, weight.dtype, patched=False, load=False)

    def _call_obstacle(self, call: AttentionCall) -> str | None:
        obstacle = module_obstacle(self, _NAME, call.linears, in_call=True)
        return obstacle or call.tensors_obstacle() or call.device_obstacle(patched=False)

    def _unfused(self, q_x: Tensor, kv_x: Tensor, biases: Sequence[Tensor]) -> Tensor:
        return self._wrap_up(attend(*self._prep_qkv(q_x, kv_x), biases), q_x)

    # OpenFold's MSA attention calls these two itself, around an attention of its own, when it chunks the logits.

    def _prep_qkv(self, q_x: Tensor, kv_x: Tensor, apply_scale: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, each [*, H, length, c_hidden]."""
        projections = (self.linear_q, q_x), (self.linear_k, kv_x), (self.linear_v, kv_x)
        q, k, v = (split_heads(_project(linear, x), self.no_heads) for linear, x in projections)
        return q / math.sqrt(self.c_hidden) if apply_scale else q, k, v

    def _wrap_up(self, o: Tensor, q_x: Tensor) -> Tensor:
        """Gates o [*, Q, H, c_hidden], and projects it to [*, Q, c_q]."""
        attended = o.flatten(-2)
        if self.linear_g is not None:
            attended = attended * _project(self.linear_g, q_x).sigmoid()
        return _project(self.linear_o, attended)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script(self, patched=False)

    def extra_repr(self) -> str:
        return f"c_hidden={self.c_hidden}, no_heads={self.no_heads}"


def _project(linear: nn.Module, x: Tensor) -> Tensor:
    """OpenFold's linear layers round their weights for a bfloat16 input. Autocast makes a child of any class do so."""
    if x.dtype != torch.bfloat16 or x.is_meta or is_autocast(x):
        return linear(x)
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        return linear(x)


def _fill(parameter: Tensor | None, value: float) -> None:
    if parameter is not None:
        nn.init.constant_(parameter, value)
