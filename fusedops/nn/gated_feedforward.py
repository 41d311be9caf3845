"""The feed-forward of Llama and its kin."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusedops.nn._feedforward_block import FeedForwardBlock
from fusedops.nn._shards import keep_own_shard, may_drop, seeded, summed
from fusedops.nn.feedforward import _activation_layer
from fusedops.ops._dropout import draw_seeds
from fusedops.ops._sharding import Share
from fusedops.policy.tools import refuse_script

_BLOCK = FeedForwardBlock("gate_proj", "down_proj", "act_fn", "dropout", up="up_proj")


class GatedFeedForward(nn.Module):
    """SwiGLU, GeGLU or ReGLU, with the `state_dict` of transformers' `LlamaMLP`.

        out = down_proj(dropout(act_fn(gate_proj(x)) * up_proj(x)))

    It maps `[..., d_model]` to the same shape, with `fusedops.fused_gated_feedforward`.

    Args:
        d_model, dim_feedforward: the widths of the input and of the hidden layer.
        activation: "silu", "gelu", "gelu_tanh" or "relu", or a function or module. Only those four are fused.
        bias: whether the three linear layers have biases.
        process_group: the ranks among which `dim_feedforward` is divided. Each holds its part of `gate_proj`, of
            `up_proj` and of `down_proj.weight`, passes the same input, and gets the same result.
    """

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int,
        dropout: float = 0.0,
        activation: str | Callable[[Tensor], Tensor] = "silu",
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.gate_proj = nn.Linear(d_model, dim_feedforward, **options)
        self.up_proj = nn.Linear(d_model, dim_feedforward, **options)
        self.down_proj = nn.Linear(dim_feedforward, d_model, **options)
        self.act_fn = _activation_layer("GatedFeedForward", activation)
        self.dropout = nn.Dropout(dropout)
        layers = (self.gate_proj, self.up_proj), self.down_proj
        self._group = None if process_group is None else keep_own_shard("GatedFeedForward", *layers, process_group)

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        return None if self._group is None else self._group.group

    def forward(self, x: Tensor) -> Tensor:
        return _BLOCK.run(self, type(self)._unfused, x, self.process_group)

    def _obstacle(self) -> str | None:
        return _BLOCK.obstacle(self)

    def _unfused(self, x: Tensor) -> Tensor:
        group = self.process_group
        x = x if group is None else Share.apply(x, group)
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        if group is None:
            out: Tensor = self.down_proj(self.dropout(hidden))
            return out
        # As in the operator, ranks that were seeded alike still draw different masks.
        seed = int(draw_seeds(1, x.device)) if may_drop(self.dropout) else 0
        with seeded(x.device, seed + group.rank()):
            hidden = self.dropout(hidden)
        return summed(self.down_proj, hidden, group)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script(self, patched=False)
