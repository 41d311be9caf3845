"""Trains a small ESMFold trunk block and a GRU sequence model, stock beside patched."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.esm.configuration_esm import TrunkConfig
from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

import fusedops

STEPS = 10


def compare(stock: nn.Module, loss_of: Callable[[nn.Module], Tensor]) -> None:
    patched = copy.deepcopy(stock)
    print(fusedops.patch(patched))
    for kind, model in (("stock", stock), ("patched", patched)):
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        losses, times = [], []
        for _ in range(STEPS):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = loss_of(model)
            loss.backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
            losses.append(loss.item())
        print(f"{kind}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {statistics.median(times) * 1e3:.0f} ms a step")


def learn_distances(residues: int = 32) -> None:
    """The pair state learns the distances along a random chain."""
    config = TrunkConfig(sequence_state_dim=64, pairwise_state_dim=32, sequence_head_width=16, pairwise_head_width=8)
    sequence, pairs = torch.randn(1, residues, 64), torch.randn(1, residues, residues, 32)
    chain = torch.randn(1, residues, 3).cumsum(1)
    distances = torch.cdist(chain, chain).log1p()
    block = EsmFoldTriangularSelfAttentionBlock(config)
    compare(block, lambda model: F.mse_loss(model(sequence, pairs)[1][..., 0], distances))


def learn_waves(length: int = 100, batch: int = 16) -> None:
    """A GRU predicts the next sample of sine waves."""
    waves = (torch.arange(length + 1)[:, None, None] * torch.rand(batch, 1) / 2).sin()
    model = nn.ModuleDict({"gru": nn.GRU(1, 64, num_layers=2), "head": nn.Linear(64, 1)})
    compare(model, lambda model: F.mse_loss(model.head(model.gru(waves[:-1])[0]), waves[1:]))


if __name__ == "__main__":
    torch.manual_seed(0)
    learn_distances()
    learn_waves()
