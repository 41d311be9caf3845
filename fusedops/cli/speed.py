"""The end of `doctor --check`: each built-in op's training step against torch's, on one device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.build.backends import Gpu
from fusedops.ops._sources import operator_names
from fusedops.ops._trial import races
from fusedops.testing._timing import race


def run(device: torch.device, gpu: Gpu | None) -> None:
    for trial, peer in races(8 if gpu else 1, *operator_names(device.type)):
        dtype = torch.bfloat16 if gpu and torch.bfloat16 in trial.dtypes_on(gpu) else torch.float32
        arguments, leaves = trial.placed(device, dtype)
        functions = {"ours": getattr(torch.ops.fusedops, trial.op), "torch": peer}
        steps = {name: _step(function, arguments, list(leaves.values())) for name, function in functions.items()}
        seconds = race(steps, device=device, rounds=3, label=trial.op)
        print(
            f"{device}: {trial.op}, {trial.detail}, {str(dtype).removeprefix('torch.')}: trains in "
            f"{1e3 * seconds['ours']:.2f} ms, {seconds['torch'] / seconds['ours']:.2f}x the speed of eager torch",
            flush=True,
        )


def _step(function: Callable[..., Any], arguments: dict[str, Any], leaves: list[Tensor]) -> Callable[[], object]:
    if isinstance(function, torch.nn.Module):
        leaves = [*leaves, *function.to(leaves[0].device, leaves[0].dtype).parameters()]

    def step() -> object:
        outputs = function(**arguments)
        out = outputs if isinstance(outputs, Tensor) else outputs[0]
        return torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)

    step()
    return step
