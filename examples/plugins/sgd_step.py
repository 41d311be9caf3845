"""An optimizer step that updates lists of tensors in place."""

import copy
from pathlib import Path

import torch

import fusedops

ops = fusedops.load("sgd_example", [Path(__file__).with_suffix(".cpp")])

model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
twin = copy.deepcopy(model)
optimizer = torch.optim.SGD(twin.parameters(), lr=0.02, momentum=0.9)
params = list(model.parameters())
velocities = [torch.zeros_like(param) for param in params]
x = torch.randn(64, 4)
target = x.sum(1, keepdim=True).sin()

for step in range(31):
    loss = (model(x) - target).square().mean()
    grads = torch.autograd.grad(loss, params)
    with torch.no_grad():
        ops.sgd_step(params, velocities, grads, torch.tensor(0.02))
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

    optimizer.zero_grad()
    (twin(x) - target).square().mean().backward()
    optimizer.step()

torch.testing.assert_close(params, list(twin.parameters()), rtol=1e-4, atol=1e-5)
fusedops.testing.check_op(ops.sgd_step, [param.detach() for param in params], velocities, grads, torch.tensor(0.02))
