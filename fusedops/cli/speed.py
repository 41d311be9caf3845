"""The end of `doctor --check`: each built-in op's training step against torch's, on one device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.ops import _feedforward_formula, _trials
from fusedops.ops._proof import dtypes_for
from fusedops.ops._sources import Gpu
from fusedops.ops._trials import Trial
from fusedops.testing._timing import race


def run(device: torch.device, gpu: Gpu | None) -> None:
    for trial, peer in _races(scale=8 if gpu else 1):
        dtype = torch.bfloat16 if gpu and torch.bfloat16 in dtypes_for(gpu, trial.op) else torch.float32
        arguments, leaves = trial.placed(device, dtype)
        functions = {"ours": getattr(torch.ops.fusedops, trial.op), "torch": peer}
        steps = {name: _step(function, arguments, list(leaves.values())) for name, function in functions.items()}
        seconds = race(steps, device=device, rounds=3, label=trial.op)
        print(
            f"{device}: {trial.op}, {trial.detail}, {str(dtype).removeprefix('torch.')}: trains in "
            f"{1e3 * seconds['ours']:.2f} ms, {seconds['torch'] / seconds['ours']:.2f}x the speed of eager torch",
            flush=True,
        )


def _races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    """A formula stands for torch, except where torch has something faster."""
    yield _trials.feedforward(1024 * scale, 512, 2048), _torch_feedforward
    trial = _trials.attention(16 * scale, 256, 256, 128, heads=4, head_width=32)
    yield trial, trial.formula
    trial = _trials.gru(list(range(18, 50)), 128)
    yield trial, trial.formula
    yield _trials.gru_layer(64, 32, 128, 128), _TorchLayer(128, 128, bidirectional=True)


def _step(function: Callable[..., Any], arguments: dict[str, Any], leaves: list[Tensor]) -> Callable[[], object]:
    if isinstance(function, torch.nn.Module):
        leaves = [*leaves, *function.to(leaves[0].device, leaves[0].dtype).parameters()]

    def step() -> object:
        outputs = function(**arguments)
        out = outputs if isinstance(outputs, Tensor) else outputs[0]
        return torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)

    step()
    return step


def _torch_feedforward(**arguments: Any) -> Tensor:
    """The formula imitates the kernels' random bits, at a cost that torch's dropout does not have."""
    linear, dropout = torch.nn.functional.linear, torch.nn.functional.dropout
    x, activate = arguments["x"], _feedforward_formula.ACTIVATIONS[arguments["activation"]]
    hidden = activate(linear(x, arguments["linear1_weight"].T, arguments["linear1_bias"]))
    y = linear(dropout(hidden, arguments["dropout1_rate"]), arguments["linear2_weight"].T, arguments["linear2_bias"])
    total = x + dropout(y, arguments["dropout2_rate"])
    return torch.nn.functional.layer_norm(total, x.shape[-1:], arguments["ln2_scale"], arguments["ln2_bias"])


class _TorchLayer(torch.nn.GRU):
    """With parameters of its own, which it lays out for cuDNN."""

    def forward(self, input: Tensor, hx: Tensor, **_: Tensor) -> Any:  # type: ignore[override]
        return super().forward(input, hx)
