"""Trains a feed-forward block whose hidden width is sharded over the processes.

torchrun --standalone --nproc-per-node=2 examples/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist

# The optimizer imports this. Imported after init_process_group it keeps the group alive, and gloo may abort at exit.
import torch.distributed.nn
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops

WIDTH, HIDDEN, DROPOUT, STEPS = 64, 256, 0.1, 40


class ShardedFeedForward(nn.Module):
    """This rank's share of `whole`. The second bias and the norm are replicated, and need no all-reduce."""

    def __init__(self, whole: fusedops.nn.FeedForward, group: dist.ProcessGroup) -> None:
        super().__init__()

        def share(parameter: Tensor, dim: int) -> nn.Parameter:
            return nn.Parameter(parameter.detach().tensor_split(group.size(), dim)[group.rank()].clone())

        self.weight1, self.bias1 = share(whole.linear1.weight, 0), share(whole.linear1.bias, 0)
        self.weight2, self.bias2 = share(whole.linear2.weight, 1), whole.linear2.bias
        self.norm, self.group = whole.norm2, group

    def forward(self, x: Tensor) -> Tensor:
        return fusedops.fused_feedforward(
            x,
            self.weight1.t(),
            self.weight2.t(),
            self.bias1,
            self.bias2,
            ln2_scale=self.norm.weight,
            ln2_bias=self.norm.bias,
            dropout1_rate=DROPOUT,
            dropout2_rate=DROPOUT,
            activation="gelu",
            training=self.training,
            process_group=self.group,
        )


def main() -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)  # every rank needs the same weights to take its share of, and the same data
    block = ShardedFeedForward(fusedops.nn.FeedForward(WIDTH, HIDDEN), dist.group.WORLD).to(device)
    x = torch.randn(8, 32, WIDTH).to(device)
    optimizer = torch.optim.Adam(block.parameters(), lr=1e-2)
    for step in range(STEPS + 1):
        optimizer.zero_grad()
        out = block(x)
        loss = F.mse_loss(out, x.roll(1, -1))
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step:2}: loss {loss.item():.3f}")

    outputs = [torch.empty_like(out) for _ in range(dist.get_world_size())]
    dist.all_gather(outputs, out.detach())
    if dist.get_rank() == 0:
        spread = max((other - out).abs().max().item() for other in outputs)
        print(f"the {len(outputs)} ranks' outputs differ by at most {spread}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
