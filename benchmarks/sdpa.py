"""Scaled dot-product attention, on transposed views of [batch, length, heads, width] as in a model."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload, near_floor


@dataclass(frozen=True)
class Size:
    """A mask hides the last eighth of the keys from every second sequence, and is stored for every query."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int = 64
    dropout: float = 0.0
    masked: bool = False
    causal: bool = False

    def __str__(self) -> str:
        options = f", dropout {self.dropout}" * bool(self.dropout) + ", mask" * self.masked + ", causal" * self.causal
        heads = f"{self.heads} on {self.key_heads} heads of {self.width}"
        return f"batch {self.batch}, {heads}, {self.queries} x {self.keys}{options}"

    def flops(self) -> float:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.width / (1 + self.causal)

    def build(self, setting: Setting) -> Problem:
        query = setting.randn(self.batch, self.queries, self.heads, self.width)
        key, value = (setting.randn(self.batch, self.keys, self.key_heads, self.width) for _ in range(2))
        mask = None
        if self.masked:
            mask = torch.ones(self.batch, 1, self.queries, self.keys, dtype=torch.bool, device=setting.device)
            mask[1::2, :, :, self.keys - self.keys // 8 :] = False
        rate = self.dropout if setting.dropout else 0.0

        def around(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
                return attend(q, k, v, mask, rate, self.causal, enable_gqa=self.heads > self.key_heads).transpose(1, 2)

            return run

        fused = around(fusedops.nn.functional.scaled_dot_product_attention)
        eager = around(torch.nn.functional.scaled_dot_product_attention)
        return Problem([query, key, value], [], fused, eager, has_dropout=self.dropout > 0)


PEERS = ("eager", "compiled")

WORKLOADS = [
    Workload("sdpa-train-dropout", Size(2, 12, 12, 512, 512, dropout=0.1, masked=True), True, PEERS, near_floor(1.6)),
    Workload("sdpa-train-causal", Size(1, 9, 3, 1024, 1024, causal=True), True, PEERS, near_floor(1.45)),
    Workload("sdpa-infer-long", Size(1, 6, 6, 1500, 1500), False, (*PEERS, "ort"), near_floor(1.2)),
    # The tracing exporter cannot give ONNX Runtime grouped heads.
    Workload("sdpa-infer-decode", Size(1, 9, 3, 1, 2048), False, PEERS, {"fastest": 1.3}),
]

GROWTH = [
    (Size(1, 4, 4, 256, 256, dropout=0.1), Size(1, 4, 4, 2560, 2560, dropout=0.1)),
    (Size(2, 8, 2, 128, 128, causal=True), Size(20, 8, 2, 128, 128, causal=True)),
]

SWEEP_FLOPS = 1e9  # keeps a call to some tens of milliseconds


def random_shape(rng: random.Random) -> Size:
    while True:
        key_heads, keys = rng.choice([1, 2, 3, 4, 8, 12]), rng.choice([16, 50, 77, 128, 197, 256, 512, 1000, 2048])
        queries, hiding = rng.choice([keys, keys, keys, 1, 20]), rng.random()
        size = Size(
            rng.choice([1, 1, 2, 8, 32]),
            key_heads * rng.choice([1, 1, 1, 4]),
            key_heads,
            queries,
            keys,
            width=rng.choice([16, 32, 40, 64, 64, 80, 128]),
            dropout=rng.choice([0.0, 0.1]),
            masked=hiding < 0.35,
            causal=hiding > 0.65 and queries == keys,
        )
        if size.flops() <= SWEEP_FLOPS:
            return size
