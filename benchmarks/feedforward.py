"""The feed-forward's workloads: erf gelu, `nn.Linear` weights and post-LN unless a sweep says otherwise."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload, near_floor

DROPOUT_RATE = 0.1


@dataclass(frozen=True)
class Size:
    rows: int
    width: int
    hidden: int
    activation: str = "gelu"
    pre_layer_norm: bool = False
    linear_layout: bool = True  # weights stored [out, in], as nn.Linear has them

    def __str__(self) -> str:
        notes = [self.activation] * (self.activation != "gelu") + ["pre-LN"] * self.pre_layer_norm
        return ", ".join(
            [f"{self.rows} rows", f"{self.width} -> {self.hidden}", *notes] + ["[in, out]"] * (not self.linear_layout)
        )

    def flops(self) -> float:
        return 4 * self.rows * self.width * self.hidden

    def build(self, setting: Setting) -> Problem:
        def weight(inputs: int, outputs: int) -> Tensor:
            shape = (outputs, inputs) if self.linear_layout else (inputs, outputs)
            return setting.randn(*shape, scale=inputs**-0.5)

        w1, w2 = weight(self.width, self.hidden), weight(self.hidden, self.width)
        b1, b2, scale, shift = (setting.randn(size) for size in (self.hidden, self.width, self.width, self.width))
        activate = getattr(F, self.activation)

        def fused(x: Tensor) -> Tensor:
            weights = (w1.t(), w2.t()) if self.linear_layout else (w1, w2)
            return fusedops.fused_feedforward(
                x,
                *weights,
                b1,
                b2,
                scale,
                shift,
                scale,
                shift,
                DROPOUT_RATE,
                DROPOUT_RATE,
                self.activation,
                pre_layer_norm=self.pre_layer_norm,
                training=setting.dropout,
            )

        def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return F.linear(x, weight, bias) if self.linear_layout else torch.addmm(bias, x, weight)

        def eager(x: Tensor) -> Tensor:
            a = F.layer_norm(x, (self.width,), scale, shift) if self.pre_layer_norm else x
            hidden = F.dropout(activate(linear(a, w1, b1)), DROPOUT_RATE, setting.dropout)
            z = x + F.dropout(linear(hidden, w2, b2), DROPOUT_RATE, setting.dropout)
            return z if self.pre_layer_norm else F.layer_norm(z, (self.width,), scale, shift)

        x = setting.randn(self.rows, self.width)
        return Problem([x], [w1, w2, b1, b2, scale, shift], fused, eager, has_dropout=setting.dropout)


BERT = Size(1024, 768, 3072)
TRAINING_PEERS = ("eager", "compiled")
INFERENCE_PEERS = ("eager", "compiled", "ort")

WORKLOADS = [
    Workload("ffn-train-bert", BERT, True, TRAINING_PEERS, near_floor(1.12), saved_targets={"eager": 0.4}),
    Workload("ffn-train-small", Size(4096, 256, 1024), True, TRAINING_PEERS, near_floor(1.25)),
    Workload("ffn-infer-bert", BERT, False, INFERENCE_PEERS, near_floor(1.07)),
    Workload("ffn-infer-short", Size(16, 384, 1536), False, INFERENCE_PEERS, {"fastest": 1}),
    Workload(
        "ffn-gpu-train-large",
        Size(16384, 1024, 4096),
        True,
        TRAINING_PEERS,
        {"fastest": 1},
        saved_targets={"fastest": 0.6},
        device="cuda",
        dtype=torch.bfloat16,
    ),
    Workload(
        "ffn-gpu-train-small", Size(512, 256, 1024), True, targets={"eager": 1.5}, device="cuda", dtype=torch.bfloat16
    ),
]

GROWTH = [(Size(1024, 256, 1024), Size(10240, 256, 1024)), (Size(512, 256, 1024), Size(512, 256, 10240))]

SWEEP_WIDTHS = (24, 32, 50, 64, 100, 128, 144, 192, 257, 300, 312, 384, 512, 640, 768, 1000, 1024)
SWEEP_FLOPS = 1.5e9  # keeps a call to a few milliseconds


def random_shape(rng: random.Random) -> Size:
    rows = round(math.exp(rng.uniform(0, math.log(10_000))))
    width = rng.choice([width for width in SWEEP_WIDTHS if 16 * rows * width**2 <= SWEEP_FLOPS])
    hidden = int(width * rng.choice((2, 8 / 3, 4, 4)))
    return Size(rows, width, hidden, rng.choice(("gelu", "silu")), rng.random() < 0.5, rng.random() < 0.75)
