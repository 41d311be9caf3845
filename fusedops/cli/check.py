"""`doctor --check`: each built-in kernel against its formula, forward and backward, on this machine's devices."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.ops import _feedforward_formula, gate_attention
from fusedops.ops._builtin import uses_formula
from fusedops.ops.gru import gru_formula, gru_layer_formula

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_FLOAT64_TOLERANCE = 1e-10
_HOST_ARGUMENTS = ("lengths", "batch_sizes")


@dataclass(frozen=True)
class _Trial:
    op: str
    detail: str
    formula: Callable[..., Any]
    arguments: dict[str, Any]


def run() -> bool:
    """Prints a line for each trial on each device, and returns whether all passed."""
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    passed = True
    for device in devices:
        if uses_formula(torch.empty(0, device=device)):
            print(f"{device}: skipped, since FUSEDOPS_USE_FORMULA turns its kernels off")
        else:
            passed &= _check_device(device)
    return passed


def _check_device(device: torch.device) -> bool:
    passed = True
    for trial in _trials():
        title = f"{device}: {trial.op}, {trial.detail}"
        try:
            faults = [fault for dtype in _DTYPES for fault in _faults(trial, device, dtype)]
        except (RuntimeError, OSError, ValueError) as error:
            # A missing compiler or a faulted GPU would fail every later trial in the same way.
            print(f"{title}: FAILED\n{error}", flush=True)
            return False
        print(f"{title}: {'FAILED' if faults else 'ok'}", *faults, sep="\n    ", flush=True)
        passed &= not faults
    return passed


def _faults(trial: _Trial, device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    """Against float64, a kernel may be twice as far off as the formula in its dtype, plus a few roundings."""
    got = _results(getattr(torch.ops.fusedops, trial.op), trial.arguments, device, dtype)
    unfused = _results(trial.formula, trial.arguments, device, dtype)
    for name, exact in _results(trial.formula, trial.arguments, torch.device("cpu"), torch.float64).items():
        error, unfused_error = (((result[name] - exact).norm() / exact.norm()).item() for result in (got, unfused))
        allowed = 2 * unfused_error + max(4 * torch.finfo(dtype).eps, _FLOAT64_TOLERANCE)
        if not error <= allowed:
            yield f"{dtype}: {name} has a relative error of {error:.2g}, where {allowed:.2g} is allowed"


def _results(
    function: Callable[..., Any], arguments: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The output and every gradient, in float64 on the CPU."""
    leaves: dict[str, Tensor] = {}

    def place(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [place(name, item) for item in value]
        if not isinstance(value, Tensor) or name in _HOST_ARGUMENTS:
            return value
        if not value.is_floating_point():
            return value.to(device)
        return leaves.setdefault(f"the gradient of {name}", value.to(device, dtype, copy=True).requires_grad_())

    outputs = function(**{name: place(name, value) for name, value in arguments.items()})
    out = outputs.flatten() if isinstance(outputs, Tensor) else torch.cat([output.flatten() for output in outputs])
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    gradients = torch.autograd.grad(out, list(leaves.values()), upstream)
    results = {"the output": out.detach(), **dict(zip(leaves, gradients, strict=True))}
    return {name: result.to("cpu", torch.float64) for name, result in results.items()}


def _trials() -> Iterator[_Trial]:
    """The sizes span several tiles, with a ragged edge, and differ enough to take each kernel's different paths."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int, fan_in: int = 1) -> Tensor:
        return torch.randn(shape, generator=generator) / math.sqrt(fan_in)

    for rows, norm, activation in ((5, "ln1", "silu"), (150, "ln2", "gelu")):
        arguments: dict[str, Any] = {
            "x": randn(rows, 72),
            "linear1_weight": randn(72, 300, fan_in=72),
            "linear2_weight": randn(72, 300, fan_in=300).T,
            "linear1_bias": randn(300),
            "linear2_bias": randn(72),
            **{norm: True, f"{norm}_scale": randn(72), f"{norm}_bias": randn(72)},
            **{"dropout1_rate": 0.5, "dropout1_scale": 2.0, "dropout2_rate": 0.2, "dropout2_scale": 1.25},
            "seed": torch.tensor([11, 12]),
            "activation": activation,
        }
        yield _Trial("feedforward", f"{rows} rows", _feedforward_formula.feedforward, arguments)

    for head_width in (12, 64):
        arguments = {
            "query": randn(2, 70, 24),
            "key": randn(2, 83, 24),
            **{f"{name}_weight": randn(2 * head_width, 24, fan_in=24) for name in ("query", "key", "value", "gate")},
            **{f"{name}_bias": randn(2 * head_width) for name in ("query", "value", "gate")},
            "key_bias": None,  # the softmax cancels it, so its gradient is nothing but rounding
            "out_weight": randn(24, 2 * head_width, fan_in=2 * head_width),
            "out_bias": randn(24),
            "score_masks": [randn(2, 1, 1, 83) < 1],
            "score_biases": [randn(2, 70, 83)],
            "num_heads": 2,
        }
        yield _Trial("gate_attention", f"head width {head_width}", gate_attention.formula, arguments)

    for width in (40, 520):
        arguments = {
            "input": randn(9, 3 * width),
            "lengths": torch.tensor([2, 0, 4, 3]),
            "weight": randn(width, 3 * width, fan_in=width),
            "bias": randn(1, 3 * width),
            "h0": randn(4, width),
        }
        yield _Trial("gru", f"width {width}", gru_formula, arguments)

    arguments = {"input": randn(6, 7, 10), "hx": randn(2, 7, 40)}
    for way in ("", "_reverse"):
        arguments |= {f"weight_ih{way}": randn(120, 10, fan_in=10), f"weight_hh{way}": randn(120, 40, fan_in=40)}
        arguments |= {f"bias_ih{way}": randn(120), f"bias_hh{way}": randn(120)}
    yield _Trial("gru_layer", "both directions", gru_layer_formula, arguments)
