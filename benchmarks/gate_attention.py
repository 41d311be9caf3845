"""Gated attention. `python -m benchmarks.gate_attention` prints its peak memory against the sequence length."""

import argparse
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from benchmarks.harness.memory import peak_bytes
from benchmarks.harness.workload import Problem, Setting, Workload, near_floor


@dataclass(frozen=True)
class Size:
    """Merged projections and a padding mask, with `rows` sequences that share a pair bias."""

    rows: int
    length: int
    width: int
    heads: int
    head_width: int
    gated: bool = True
    pair_bias: bool = True

    def __str__(self) -> str:
        sizes = f"M {self.rows}, R {self.length}, Q {self.width}, H {self.heads}, C {self.head_width}"
        return sizes + ", no gate" * (not self.gated) + ", no pair bias" * (not self.pair_bias)

    def flops(self) -> float:
        per_channel = (4 + self.gated) * self.width + 2 * self.length
        return 2.0 * self.rows * self.length * self.heads * self.head_width * per_channel

    def build(self, setting: Setting) -> Problem:
        heads, head_width, width = self.heads, self.head_width, self.width
        qkv_weight = setting.randn(3, heads, head_width, width, scale=width**-0.5)
        gate_weight = setting.randn(width, heads, head_width, scale=width**-0.5)
        gate_bias = setting.randn(heads, head_width)
        out_weight = setting.randn(heads, head_width, width, scale=(heads * head_width) ** -0.5)
        out_bias = setting.randn(width)
        lengths = torch.randint(self.length * 3 // 4, self.length, (1, self.rows, 1, 1, 1)) + 1
        mask = torch.where(torch.arange(self.length) < lengths, 0.0, -1e9).to(setting.device, setting.dtype)
        inputs = [setting.randn(1, self.rows, self.length, width), mask]
        if self.pair_bias:
            inputs.append(setting.randn(1, 1, heads, self.length, self.length))

        def fused(x: Tensor, mask: Tensor, pair_bias: Tensor | None = None) -> Tensor:
            return fusedops.fused_gate_attention(
                x,
                qkv_weight=qkv_weight,
                gate_linear_weight=gate_weight,
                gate_linear_bias=gate_bias,
                out_linear_weight=out_weight,
                out_linear_bias=out_bias,
                nonbatched_bias=pair_bias,
                attn_mask=mask,
                has_gating=self.gated,
            )

        def unfused(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def run(x: Tensor, *biases: Tensor) -> Tensor:
                qkv = F.linear(x, qkv_weight.flatten(0, 2)).unflatten(-1, (3, heads, head_width))
                q, k, v = (part.transpose(-2, -3) for part in qkv.unbind(-3))
                attended = attend(q, k, v, *biases).transpose(-2, -3).flatten(-2)
                if self.gated:
                    attended = attended * F.linear(x, gate_weight.flatten(1).T, gate_bias.flatten()).sigmoid()
                return F.linear(attended, out_weight.flatten(0, 1).T, out_bias)

            return run

        parameters = [qkv_weight, out_weight, out_bias, *([gate_weight, gate_bias] if self.gated else [])]
        return Problem(inputs, parameters, fused, eager=unfused(_attend), others={"sdpa": unfused(_attend_with_sdpa)})


def _attend(q: Tensor, k: Tensor, v: Tensor, *biases: Tensor) -> Tensor:
    scores = (q / math.sqrt(q.shape[-1])) @ k.transpose(-1, -2)
    for bias in biases:
        scores += bias
    return scores.softmax(-1) @ v


def _attend_with_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pair_bias: Tensor | None = None) -> Tensor:
    """torch's fused kernels take only four dimensions, and one mask."""
    bias = mask if pair_bias is None else mask + pair_bias
    return F.scaled_dot_product_attention(*(tensor.squeeze(0) for tensor in (q, k, v, bias))).unsqueeze(0)


def _triangle(length: int) -> Size:
    return Size(rows=length, length=length, width=128, heads=4, head_width=32)


_PEERS = ("eager", "compiled", "sdpa")
_MSA = Size(rows=32, length=256, width=256, heads=8, head_width=32)
_EXTRA_MSA = Size(rows=64, length=256, width=64, heads=8, head_width=8)

WORKLOADS = [
    Workload("attn-train-msa", _MSA, True, _PEERS, near_floor(1.25)),
    Workload("attn-train-triangle", _triangle(192), True, _PEERS, near_floor(1.3), saved_targets={"eager": 0.45}),
    Workload("attn-train-extra", _EXTRA_MSA, True, _PEERS, near_floor(2.1)),
    Workload("attn-infer-triangle", _triangle(192), False, _PEERS, near_floor(1.25)),
    *(
        Workload(
            f"attn-train-triangle-{length}",
            _triangle(length),
            True,
            _PEERS,
            {"compiled": 2, "fastest": 1},
            device="cuda",
            dtype=torch.bfloat16,
        )
        for length in (256, 383, 512)
    ),
]

GROWTH = [
    (replace(_triangle(128), rows=16), replace(_triangle(128), rows=160)),
    (replace(_triangle(128), rows=4), replace(_triangle(1280), rows=4)),
]


def random_shape(rng: random.Random) -> Size:
    """From one short sequence to hundreds of them, or a single long one, with up to 4 million scores."""
    length = round(math.exp(rng.uniform(math.log(4), math.log(1024))))
    heads = rng.choice([1, 2, 4, 4, 8, 12, 16])
    head_width = rng.choice([8, 16, 20, 24, 32, 32, 48, 64, 128])
    heads = max(1, min(heads, 768 // head_width, 2**22 // length**2))
    width = rng.choice([heads * head_width, 64, 100, 128, 256, 384])
    size = Size(1, length, width, heads, head_width, gated=rng.random() < 0.8, pair_bias=rng.random() < 0.7)
    most_rows = max(1, min(10_000 // length, 2**22 // (heads * length**2), 1e9 // size.flops()))
    return replace(size, rows=round(most_rows ** rng.choice([0, 0.5, 1, 1])))


def _peak_mebibytes(size: Size, device: torch.device, train: bool, peer: str) -> float:
    problem = size.build(Setting(device, torch.float32, train, dropout=False))
    leaves = [tensor for tensor in (*problem.inputs, *problem.parameters) if tensor.requires_grad]

    def step() -> None:
        out = getattr(problem, peer)(*problem.inputs)
        if train:
            torch.autograd.grad(out.sum(), leaves)

    return peak_bytes(step, device) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description="Peak memory of gated attention, in MiB beyond its inputs.")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rows", type=int, default=16)
    options = parser.parse_args()
    print(f"M {options.rows}, Q 128, H 4, C 32, float32; training also holds the pair bias's gradient\n")
    print("| R | Pair bias | Train | Train, less that gradient | Eager | Inference | Eager |")
    print("|---" * 7 + "|")
    for length in (128, 256, 512, 1024):
        size = replace(_triangle(length), rows=options.rows)
        pair_bias = size.heads * length**2 * 4 / 2**20
        train, *others = (
            _peak_mebibytes(size, options.device, train, peer) for train in (True, False) for peer in ("fused", "eager")
        )
        print(f"| {length} |", *(f"{value:.1f} |" for value in (pair_bias, train, train - pair_bias, *others)))


if __name__ == "__main__":
    main()
