"""The feed-forward with its hidden width sharded over a process group: fused halves around one all-reduce each way."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedops.ops import _masks
from fusedops.ops._dropout import product_size
from fusedops.ops._sharding import Share, Sum, check_group
from fusedops.runtime.calling.operator import OpLibrary

_SEED_BYTES = 8


def _sum_and_agree(partial: Tensor, seed: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor]:
    """The sum of `partial`, and rank 0's `seed`, which rides along as bytes: every dtype holds those exactly."""
    shifts = torch.arange(0, 8 * _SEED_BYTES, 8, device=seed.device)
    digits = ((seed >> shifts) & 0xFF) * int(dist.get_rank(group) == 0)
    total = Sum.apply(torch.cat((partial.flatten(), digits.to(partial.dtype))), group)
    return total[:-_SEED_BYTES].view(partial.shape), (total[-_SEED_BYTES:].long() << shifts).sum()


def feedforward(
    ops: OpLibrary,
    group: "dist.ProcessGroup",
    x: Tensor,
    *,
    linear2_bias: Tensor | None,
    ln1_scale: Tensor | None,
    ln1_bias: Tensor | None,
    ln2_scale: Tensor | None,
    ln2_bias: Tensor | None,
    seed: Tensor | None,
    dropout2_rate: float,
    dropout2_scale: float,
    ln1: bool,
    ln2: bool,
    ln1_epsilon: float,
    ln2_epsilon: float,
    add_residual: bool,
    **sharded: Any,
) -> Tensor:
    """`ops.feedforward` over the group. The arguments that it does not name are those of each rank's own part."""
    check_group("fused_feedforward", group)
    a = ops.dropout_add_norm(x, ln=True, ln_scale=ln1_scale, ln_bias=ln1_bias, ln_epsilon=ln1_epsilon) if ln1 else x
    own_seed = None
    if seed is not None and sharded["dropout1_rate"] > 0:
        own_seed = seed + dist.get_rank(group)
        if not _masks.takes_seeds(x):
            count = product_size(x, sharded["linear1_weight"])
            own_seed = _masks.from_seed(own_seed[0], count, sharded["dropout1_rate"])
    partial = ops.feedforward(Share.apply(a, group), seed=own_seed, add_residual=False, **sharded)
    if seed is not None and dropout2_rate > 0:
        y, common_seed = _sum_and_agree(partial, seed[1], group)
        if not _masks.takes_seeds(x):
            common_seed = _masks.from_seed(common_seed, y.numel(), dropout2_rate)
    else:
        y, common_seed = Sum.apply(partial, group), None
    out: Tensor = ops.dropout_add_norm(
        y,
        bias=linear2_bias,
        residual=x if add_residual else None,
        ln_scale=ln2_scale,
        ln_bias=ln2_bias,
        seed=common_seed,
        dropout_rate=dropout2_rate,
        dropout_scale=dropout2_scale,
        ln=ln2,
        ln_epsilon=ln2_epsilon,
    )
    return out
