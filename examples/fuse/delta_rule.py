"""DeltaNet's recurrence. The state is a matrix, and the backward pass keeps it for only a few of the steps."""

import torch
from torch import Tensor

import fusedops


@fusedops.fuse("q: [T, B, K], k: [T, B, K], v: [T, B, V], beta: [T, B] -> [T, B, V]")
def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    def step(state: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        q_t, k_t, v_t, beta_t = inputs
        error = v_t - torch.einsum("bk,bkv->bv", k_t, state)
        state = state + k_t[:, :, None] * (beta_t[:, None] * error)[:, None, :]
        return state, torch.einsum("bk,bkv->bv", q_t, state)

    empty = q.new_zeros(q.shape[1], q.shape[2], v.shape[2])
    return fusedops.scan(step, empty, (q, k, v, beta))[1]
