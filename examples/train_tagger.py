"""Trains a bidirectional LSTM tagger on ragged sequences, stock beside patched.

A token's tag says whether the same symbol occurs within the two tokens before it, after it, on both sides or on none.
"""

import argparse
import copy
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import fusedops

SYMBOLS, TAGS, REACH = 4, 4, 2
BATCH, SHORTEST, LONGEST = 32, 10, 120


class Tagger(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, width)
        self.lstm = nn.LSTM(width, width, bidirectional=True)
        self.head = nn.Linear(2 * width, TAGS)

    def forward(self, tokens: PackedSequence) -> Tensor:
        states, _ = self.lstm(tokens._replace(data=self.embedding(tokens.data)))
        return self.head(states.data)


def tags_of(tokens: Tensor) -> Tensor:
    windows = F.pad(tokens, (REACH, REACH), value=-1).unfold(0, 2 * REACH + 1, 1) == tokens[:, None]
    return windows[:, :REACH].any(1) + 2 * windows[:, -REACH:].any(1)


def random_batch() -> tuple[PackedSequence, Tensor]:
    lengths = torch.randint(SHORTEST, LONGEST + 1, [BATCH]).sort(descending=True).values
    sentences = [torch.randint(SYMBOLS, [length]) for length in lengths.tolist()]
    return pack_sequence(sentences), pack_sequence([tags_of(tokens) for tokens in sentences]).data


def train(model: nn.Module, batches: list[tuple[PackedSequence, Tensor]]) -> str:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    losses, times = [], []
    for tokens, tags in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), tags)
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    return f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, {statistics.median(times) * 1e3:.0f} ms a step"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    torch.manual_seed(0)
    stock, batches = Tagger(), [random_batch() for _ in range(steps)]
    patched = copy.deepcopy(stock)
    print(fusedops.patch(patched))
    print(f"stock: {train(stock, batches)}")
    print(f"patched: {train(patched, batches)}")
