"""What users can store from 0.3.0 on. It is apart from subjects.py, which the first release imports too."""

import torch
from torch import nn

import fusedops
from tests.released.subjects import parameters, randn

# The library that NestCalls calls: the release's examples of a Map and a Scan.
nests = None


def use_nests(ops):
    global nests
    nests = ops


def load_nests(release):
    sources = [release / "examples/plugins/snake.cpp", release / "examples/plugins/lif.cpp"]
    return fusedops.load("released_nests", sources, extra_cflags=["-O0"])


@fusedops.fuse("x: [T, B, H], w: [H, H] -> [T, B, H], [T, B]")
def recurrence(x, w, *, gain: float = 1.0):
    def step(h, x_t):
        h = torch.tanh(x_t + gain * h @ w)
        return h, h

    _, states = fusedops.scan(step, torch.zeros_like(x[0]), x)
    return states, states.logsumexp(-1)


class NestCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = parameters(alpha=8, decay=8)

    def forward(self, x):
        return nests.lif(nests.snake(x, self.weights["alpha"]), self.weights["decay"])


class FuseCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = parameters(w=(8, 8))
        self.op = recurrence

    def forward(self, x):
        return self.op(x, self.weights["w"], gain=0.5)


def subjects():
    return {"plugin_nests": (NestCalls(), randn(3, 5, 8)), "fuse": (FuseCalls(), randn(3, 5, 8))}


def frozen_models():
    """By name: a frozen model, and its input. They have no gradients, and cannot be float64."""
    return {f"frozen_{weights}": (_frozen(weights), torch.randn(3, 5, 32)) for weights in (None, "int8")}


def _frozen(weights):
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval().requires_grad_(False)
    fusedops.freeze(model, weights=weights)
    return model
