"""RetinaNet's focal loss (Lin et al., 2017), which gives easy examples less weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops


@fusedops.fuse("logits: [...], targets: [...] -> loss: []")
def focal_loss(logits: Tensor, targets: Tensor, *, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    p = torch.sigmoid(logits)
    missed = torch.lerp(p, 1 - p, targets)
    balance = alpha * targets + (1 - alpha) * (1 - targets)
    return (balance * missed**gamma * entropy).mean()
