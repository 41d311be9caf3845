"""The chamfer distance between two batches of point clouds, with no matrix of distances in memory."""

from torch import Tensor

import fusedops


@fusedops.fuse("x: [B, I, D], y: [B, J, D] -> [B]")
def chamfer(x: Tensor, y: Tensor) -> Tensor:
    distances = ((x.unsqueeze(2) - y.unsqueeze(1)) ** 2).sum(dim=-1)
    to_y, _ = distances.min(dim=2)
    to_x, _ = distances.min(dim=1)
    return to_y.mean(dim=1) + to_x.mean(dim=1)
