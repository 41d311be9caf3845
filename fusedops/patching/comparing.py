"""Runs a user's own step on a stock and a patched copy of a model."""

import contextlib
import copy
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path

from fusedops.patching import patch, unpatch
from fusedops.patching.logits import DROPS_LOGITS
from fusedops.patching.report import PatchReport, summary
from fusedops.patching.watching import Watch
from fusedops.testing._memory import MIB, peak_bytes
from fusedops.testing._timing import median_ratio, take_turns

_SHORTEST_TURN = 0.1  # seconds

_Tensors = dict[str, dict[Any, Tensor]]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. `seconds` and `peak_bytes` have the keys "stock" and "patched"."""

    differences: dict[str, float]  # of "results" and "gradients": the largest, over the largest value
    in_eval_mode: bool  # whether those were taken in eval mode, because the step draws random numbers
    seconds: dict[str, float]
    speedup: float
    peak_bytes: dict[str, int]  # empty on a device whose memory cannot be followed
    fused: dict[str, str]  # by module: what ran on our kernels
    unfused: dict[str, str]  # by module: why the rest did not

    def __repr__(self) -> str:
        agreement = ", ".join(f"{what} differ by {value:.1e}" for what, value in self.differences.items())
        lines = [f"fusedops.compare: {agreement or 'the step gave no tensor and no gradient to compare'}"]
        if self.in_eval_mode:
            lines[0] += " (in eval mode, since the two draw different dropout masks)"
        stock, patched = (self.seconds[kind] * 1e3 for kind in ("stock", "patched"))
        lines.append(f"  time    stock {stock:.2f} ms, patched {patched:.2f} ms: {self.speedup:.2f}x as fast")
        if self.peak_bytes:
            stock, patched = (self.peak_bytes[kind] / MIB for kind in ("stock", "patched"))
            lines.append(f"  memory  stock {stock:.1f} MiB, patched {patched:.1f} MiB at the peak, beyond the weights")
        lines += [f"  fused   {line}" for line in summary(self.fused) or ["nothing"]]
        lines += [f"  unfused {line}" for line in summary(self.unfused)]
        return "\n".join(lines)


def compare(
    model: nn.Module, step: Callable[[Any], Any], *, keep_logits: bool | None = None, rounds: int = 5
) -> Comparison:
    """Prints how a patched copy of `model` agrees with a stock one, how fast it is, and what ran fused.

    The model and torch's random state are left as they were. Its device must have room for two more copies.

    Args:
        step: takes a model and runs it, with `backward()` if training is what matters. The tensors that it returns are
            compared, and so are the gradients that it leaves.
        keep_logits: as for `patch`.
        rounds: how often the two take turns. The speed-up is the median of the ratios within rounds.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare: model must be a torch.nn.Module, got {type(model).__name__}")
    if not callable(step):
        raise TypeError(f"compare: step must be a function of a model, got {type(step).__name__}")
    if not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"compare: rounds must be a whole number from 1 up, got {rounds!r}")
    device = next((weight.device for weight in model.parameters() if not weight.is_cpu), torch.device("cpu"))
    if device.type == "meta":
        raise ValueError("compare: the model's weights are on the meta device, where nothing is computed")
    models = {"stock": copy.deepcopy(model), "patched": copy.deepcopy(model)}
    unpatch(models["stock"])
    report = patch(models["patched"], keep_logits=keep_logits)
    steps = {kind: functools.partial(_run, step, each, device) for kind, each in models.items()}

    with _same_random_numbers(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fusedops.* runs unfused")  # the result says so
        differences, in_eval_mode = _agreement(models, steps, device)
        with Watch(models["patched"]) as watch:
            steps["patched"]()
        steps["stock"]()
        for each in models.values():
            each.zero_grad()
        peaks = {kind: peak_bytes(run, device) for kind, run in steps.items() if device.type in ("cpu", "cuda")}
        times = take_turns(steps, device=device, rounds=rounds, turn=_SHORTEST_TURN, label="compare")
    seconds = {kind: statistics.median(each) for kind, each in times.items()}
    speedup = median_ratio(times["stock"], times["patched"])
    result = Comparison(differences, in_eval_mode, seconds, speedup, peaks, *_verdicts(report, watch))
    print(result)
    return result


def _run(step: Callable[[Any], Any], model: nn.Module, device: torch.device) -> Any:
    model.zero_grad()
    result = step(model)
    if device.type not in ("cpu", "cuda"):
        torch.accelerator.synchronize(device)
    return result


def _same_random_numbers(device: torch.device) -> Any:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _agreement(
    models: dict[str, nn.Module], steps: dict[str, Any], device: torch.device
) -> tuple[dict[str, float], bool]:
    def outcome(kind: str) -> tuple[_Tensors, bool]:
        with _same_random_numbers(device):
            before = _random_state(device)
            leaves = tree_flatten_with_path(steps[kind]())[0]
            is_random = not torch.equal(before, _random_state(device))
        results = {path: torch.as_tensor(x).detach() for path, x in leaves if isinstance(x, (Tensor, float))}
        gradients = {name: x.grad for name, x in models[kind].named_parameters() if x.grad is not None}
        return {"results": results, "gradients": gradients}, is_random

    stock, is_random = outcome("stock")
    in_eval_mode = is_random and any(module.training for module in models["stock"].modules())
    with contextlib.ExitStack() as modes:
        if in_eval_mode:
            models["stock"].load_state_dict(models["patched"].state_dict())  # the step may have changed it
            for each in models.values():
                modes.enter_context(_without_dropout(each))
            stock, _ = outcome("stock")
        patched, _ = outcome("patched")
    if patched["results"].keys() != stock["results"].keys() and _drops_logits(models["patched"]):
        stock["results"] = {path: x for path, x in stock["results"].items() if path in patched["results"]}
    return {
        what: _difference(patched[what], stock[what]) for what in stock if stock[what] or patched[what]
    }, in_eval_mode


def _drops_logits(model: nn.Module) -> bool:
    return any(DROPS_LOGITS in vars(module) for module in model.modules())


@contextlib.contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    """Eval mode, even if the step calls `train()`. cuDNN's recurrences have no backward there, so get a rate of 0."""
    modes = {module: module.training for module in model.modules()}
    rates = {module: module.dropout for module in modes if isinstance(module, nn.RNNBase)}
    model.eval()
    for module in rates:
        module.train().dropout = 0.0
    vars(model)["train"] = lambda mode=True: model
    try:
        yield
    finally:
        del vars(model)["train"]
        for module, training in modes.items():
            module.training = training
        for module, rate in rates.items():
            module.dropout = rate


def _difference(got: dict[Any, Tensor], expected: dict[Any, Tensor]) -> float:
    """Infinite where only one has a tensor, or a NaN."""
    if got.keys() != expected.keys() or any(got[key].shape != x.shape for key, x in expected.items()):
        return math.inf
    error = largest = 0.0
    for key, x in expected.items():
        a, b = (each.to_dense().cpu().to(torch.promote_types(x.dtype, torch.float32)) for each in (got[key], x))
        if b.numel():
            same = (a == b) | (a.isnan() & b.isnan())
            error = max(error, (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max().item())
            largest = max(largest, b.abs().nan_to_num(0, 0).max().item())
    return error / largest if largest else error


def _verdicts(report: PatchReport, watch: Watch) -> tuple[dict[str, str], dict[str, str]]:
    fused: dict[str, list[str]] = {}
    unfused: dict[str, list[str]] = {}
    for (name, what), outcomes in watch.outcomes.items():
        for obstacle in outcomes:
            (unfused if obstacle else fused).setdefault(name, []).append(
                f"{what}, because {obstacle}" if obstacle else what
            )
    seen = {name for name, _ in watch.outcomes}
    rest = {**dict.fromkeys(report.fused, "the step did not call it"), **report.skipped}
    unfused |= {name: [reason] for name, reason in rest.items() if name not in seen}
    return {name: ", ".join(each) for name, each in fused.items()}, {
        name: "; ".join(each) for name, each in unfused.items()
    }
