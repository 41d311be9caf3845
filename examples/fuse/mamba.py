"""Trains transformers' Mamba on a scan of our own, which `register_block` puts into the stock model."""

import copy
import statistics
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MambaConfig, MambaForCausalLM
from transformers.models.mamba.modeling_mamba import MambaMixer

import fusedops


@fusedops.fuse("u: [B, T, D], dt: [B, T, D], a: [D, N], b: [B, T, N], c: [B, T, N] -> [B, T, D]")
def selective_scan(u: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    def step(h: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        u_t, dt_t, b_t, c_t = inputs
        h = torch.exp(dt_t[..., None] * a) * h + (dt_t * u_t)[..., None] * b_t[:, None]
        return h, (h * c_t[:, None]).sum(-1)

    return fusedops.scan(step, u.new_zeros(u.shape[0], *a.shape), (u, F.softplus(dt), b, c), dim=1)[1]


def mixer(module: MambaMixer, x: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **rest: Any) -> Any:
    """`MambaMixer.forward`, for a whole sequence. Generation, which keeps its state in a cache, is left to that."""
    if cache is not None or rest.get("cache_params") is not None:
        return NotImplemented

    def masked(x: Tensor) -> Tensor:
        return x if attention_mask is None else x * attention_mask[..., None].to(x.dtype)

    u, gate = module.in_proj(masked(x)).chunk(2, dim=-1)
    u = masked(module.act(module.conv1d(u.mT)[..., : x.shape[1]].mT))
    dt, b, c = module.x_proj(u).split([module.time_step_rank, module.ssm_state_size, module.ssm_state_size], dim=-1)
    wide = torch.promote_types(module.A_log.dtype, torch.float32)  # for a model in a half type, or under autocast
    y = selective_scan(*(each.to(wide) for each in (u, module.dt_proj(dt), -module.A_log.to(wide).exp(), b, c)))
    return module.out_proj(((y + u * module.D) * F.silu(gate)).to(x.dtype))


fusedops.register_block(MambaMixer, mixer, example=lambda module: [torch.empty(2, 5, module.hidden_size)])


def main() -> None:
    """Two layers of mamba-130m's size, with random weights."""
    stock = MambaForCausalLM(MambaConfig(vocab_size=1024, hidden_size=768, num_hidden_layers=2)).train()
    models = {"stock": stock, "patched": copy.deepcopy(stock)}
    print(fusedops.patch(models["patched"]))
    times: dict[str, list[float]] = {kind: [] for kind in models}
    for tokens in torch.randint(1024, (5, 2, 128)):
        for kind, model in models.items():
            model.zero_grad()
            start = time.perf_counter()
            model(tokens, labels=tokens).loss.backward()
            times[kind].append(time.perf_counter() - start)
    print(", ".join(f"{kind} {statistics.median(seconds) * 1e3:.0f} ms a step" for kind, seconds in times.items()))
    pairs = zip(*(model.parameters() for model in models.values()), strict=True)
    print(f"gradients differ by {max((a.grad - b.grad).norm() / a.grad.norm() for a, b in pairs):.0e} of their norm")


if __name__ == "__main__":
    main()
