"""A physics-informed network that solves u'' = -pi^2 sin(pi t), with u(0) = u(1) = 0. The solution is sin(pi t).

The loss holds a second derivative, so training takes a third. The activation has only a forward kernel.
"""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

import fusedops
from fusedops.composite import tanh_grad, unbroadcast

WIDTH, POINTS, STEPS = 16, 32, 300

ops = fusedops.load("pinn_example", [Path(__file__).with_suffix(".cpp")])


@ops.bias_tanh.set_grad
def bias_tanh_grad(bias: Tensor, out: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    grad_sum = tanh_grad(out, grad_out)
    return grad_sum, unbroadcast(grad_sum, bias.shape)


class Solution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.ModuleList([nn.Linear(1, WIDTH), nn.Linear(WIDTH, WIDTH)])
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, t: Tensor) -> Tensor:
        features = t
        for layer in self.hidden:
            features = ops.bias_tanh(features @ layer.weight.T, layer.bias)
        return t * (1 - t) * self.head(features)  # zero at both ends


def derivative(u: Tensor, t: Tensor) -> Tensor:
    return torch.autograd.grad(u.sum(), t, create_graph=True)[0]


torch.manual_seed(0)
model = Solution()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
t = torch.linspace(0, 1, POINTS).unsqueeze(1).requires_grad_()
exact = torch.sin(math.pi * t.detach())
for step in range(STEPS + 1):
    optimizer.zero_grad()
    u = model(t)
    loss = (derivative(derivative(u, t), t) + math.pi**2 * exact).square().mean()
    loss.backward()
    optimizer.step()
    error = (u - exact).abs().max().item()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.2e}, largest error {error:.1e}")
