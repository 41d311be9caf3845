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
from torch.overrides import TorchFunctionMode

from fusedops._torch import tree_flatten_with_path, tree_leaves, tree_map
from fusedops.patching import patch, recurrent, unpatch
from fusedops.patching.originals import really_called
from fusedops.patching.report import report_on, summary
from fusedops.policy import outcomes
from fusedops.runtime.calling.overlap import overlaps_itself
from fusedops.testing._memory import MIB, peak_bytes
from fusedops.testing._timing import median_ratio, take_turns

_SHORTEST_TURN = 0.1  # seconds

_Tensors = dict[str, dict[Any, Tensor]]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured.

    Attributes:
        differences: for the step's "results" and for the "gradients": the largest difference, over the largest value.
        errors: for those that differ: how far "stock" and "patched" each are from the stock model in float64.
        in_eval_mode: whether those were taken in eval mode, as they are on a GPU if the step draws random numbers.
        seconds: the time of a step, for "stock" and "patched".
        speedup: the median of the ratios within rounds.
        peak_bytes: for "stock" and "patched". It is empty on a device other than the CPU and CUDA.
        fused: by module, what ran on our kernels.
        unfused: by module, why the rest did not.
    """

    differences: dict[str, float]
    errors: dict[str, dict[str, float]]
    in_eval_mode: bool
    seconds: dict[str, float]
    speedup: float
    peak_bytes: dict[str, int]
    fused: dict[str, str]
    unfused: dict[str, str]

    def __repr__(self) -> str:
        agreement = ", ".join(f"{what} differ by {value:.1e}" for what, value in self.differences.items())
        lines = [f"fusedops.compare: {agreement or 'the step gave no tensor and no gradient to compare'}"]
        if self.in_eval_mode:
            lines[0] += " (in eval mode, since the two draw different dropout masks)"
        for what, errors in self.errors.items():
            nearer = "neither" if errors["stock"] == errors["patched"] else min(errors, key=errors.__getitem__)
            figures = f"stock is off by {errors['stock']:.1e}, patched by {errors['patched']:.1e}"
            lines.append(f"  float64 {nearer} is nearer in {what}: {figures}")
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
    """Runs your step on a stock and a patched copy of `model`, from the same seed, and prints how they compare.

    The model and torch's random state are left as they were. Its device must have room for two more copies, and for a
    third in float64.

    Args:
        step: takes a model and runs it, with `backward()` if training is what matters. The tensors that it returns are
            compared, and so are the gradients that it leaves.
        keep_logits: as for `patch`.
        rounds: how often each copy is timed.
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
    models = {"stock": _copied(model), "patched": _copied(model)}
    unpatch(models["stock"])
    patch(models["patched"], keep_logits=keep_logits)
    steps = {kind: functools.partial(_run, step, each, model, device) for kind, each in models.items()}

    with _left_as_it_was(model), _same_random_numbers(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fusedops.* runs unfused")  # the result says so
        tensors, in_eval_mode = _outcomes(model, models, steps, device)
        differences = _differences(tensors["patched"], tensors["stock"])
        errors = _errors(model, step, device, tensors, in_eval_mode) if any(differences.values()) else {}
        del tensors
        for module in models["patched"].modules():
            outcomes.forget(module)
        for run in steps.values():
            run()
        fused, unfused = _verdicts(models["patched"])
        for each in (model, *models.values()):
            each.zero_grad()
        peaks = {kind: peak_bytes(run, device) for kind, run in steps.items() if device.type in ("cpu", "cuda")}
        times = take_turns(steps, device=device, rounds=rounds, turn=_SHORTEST_TURN, label="compare")
    seconds = {kind: statistics.median(each) for kind, each in times.items()}
    speedup = median_ratio(times["stock"], times["patched"])
    result = Comparison(differences, errors, in_eval_mode, seconds, speedup, peaks, fused, unfused)
    print(result)
    return result


def _copied(model: nn.Module) -> nn.Module:
    with _CopiesAnyTensor():
        return copy.deepcopy(model)


class _CopiesAnyTensor(TorchFunctionMode):
    """`deepcopy` refuses sparse CSR tensors and their kin, and computed ones, such as a pruned layer's weight."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = really_called(function)
        if function is Tensor.__deepcopy__ and not (args[0].is_leaf and args[0].layout == torch.strided):
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Restores gradients and buffers. A deep copy still runs the original's child, if it calls that from a closure."""
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    # A sparse or an expanded buffer cannot be copied into.
    buffers = {x: x.clone() for x in model.buffers() if x.layout == torch.strided and not overlaps_itself(x)}
    try:
        for parameter in gradients:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer, before in buffers.items():
            buffer.data.copy_(before)


def _run(step: Callable[[Any], Any], copied: nn.Module, model: nn.Module, device: torch.device) -> Any:
    copied.zero_grad()
    model.zero_grad()
    result = step(copied)
    if device.type not in ("cpu", "cuda"):
        torch.accelerator.synchronize(device)
    return result


def _same_random_numbers(device: torch.device) -> Any:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _outcome(run: Any, copied: nn.Module, model: nn.Module, device: torch.device) -> tuple[_Tensors, bool]:
    """The step's results and gradients, and whether it drew random numbers."""
    with _same_random_numbers(device):
        before = _random_state(device)
        leaves = tree_flatten_with_path(run())[0]
        is_random = not torch.equal(before, _random_state(device))
    results = {path: torch.as_tensor(x).detach().clone() for path, x in leaves if isinstance(x, (Tensor, float))}
    parameters = ((index, name, x) for index, each in enumerate((copied, model)) for name, x in each.named_parameters())
    gradients = {(index, name): x.grad for index, name, x in parameters if x.grad is not None}
    return {"results": results, "gradients": gradients}, is_random


def _outcomes(
    model: nn.Module, models: dict[str, nn.Module], steps: dict[str, Any], device: torch.device
) -> tuple[dict[str, _Tensors], bool]:
    """Each model's tensors, and whether eval mode was needed: only on the CPU do both draw the same dropout masks."""
    stock, is_random = _outcome(steps["stock"], models["stock"], model, device)
    in_eval_mode = is_random and device.type != "cpu" and any(module.training for module in models["stock"].modules())
    with contextlib.ExitStack() as modes:
        if in_eval_mode:
            models["stock"].load_state_dict(models["patched"].state_dict())  # the step may have changed it
            for each in models.values():
                modes.enter_context(_without_dropout(each))
            stock, _ = _outcome(steps["stock"], models["stock"], model, device)
        patched, _ = _outcome(steps["patched"], models["patched"], model, device)
    if any(outcomes.of(module).logits for module in models["patched"].modules()):
        stock["results"] = {path: x for path, x in stock["results"].items() if path in patched["results"]}
    return {"stock": stock, "patched": patched}, in_eval_mode


def _differences(got: _Tensors, expected: _Tensors) -> dict[str, float]:
    return {what: _difference(got[what], expected[what]) for what in expected if expected[what] or got[what]}


def _errors(
    model: nn.Module, step: Any, device: torch.device, tensors: dict[str, _Tensors], in_eval_mode: bool
) -> dict[str, dict[str, float]]:
    """Each model's distance from the stock one in float64. Empty if the model is float64, or fails to run in it."""
    if all(parameter.dtype == torch.float64 for parameter in model.parameters()):
        return {}
    try:
        wide = _copied(model).double()
        unpatch(wide)
        with _without_dropout(wide) if in_eval_mode else contextlib.nullcontext(), _InFloat64():
            exact, _ = _outcome(functools.partial(_run, step, wide, model, device), wide, model, device)
    except Exception:  # from the user's step
        return {}
    exact["results"] = {path: x for path, x in exact["results"].items() if path in tensors["stock"]["results"]}
    errors = {kind: _differences(each, exact) for kind, each in tensors.items()}
    return {what: {kind: errors[kind].get(what, math.inf) for kind in errors} for what in errors["stock"]}


class _InFloat64(TorchFunctionMode):
    """Keeps a float64 tensor in float64, and widens whatever meets one, such as the step's own input."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            if isinstance(x, torch.dtype) and x.is_floating_point:
                return torch.float64
            return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x

        function, kwargs = really_called(function), kwargs or {}
        name = getattr(function, "__name__", "")
        is_wide = any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in tree_leaves((args, kwargs)))
        if is_wide and name in ("float", "half", "bfloat16"):
            return args[0]
        if is_wide and not name.endswith("_") and name not in ("backward", "grad"):
            args, kwargs = tree_map(widened, (args, kwargs))
        return function(*args, **kwargs)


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


def _verdicts(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """By module: what ran on our kernels in the last step, and why the rest did not."""
    report, fused, unfused = report_on(model, wants_head=False), {}, {}
    for name, module in model.named_modules():
        seen = outcomes.of(module)
        verdicts = [(type(module).__name__, seen.obstacle)] * seen.block_ran
        verdicts += sorted((each for each in seen.calls if each[0] != recurrent.KIND or not verdicts), key=str)
        reasons = [f"{what}, because {obstacle}" for what, obstacle in verdicts if obstacle]
        if not seen.block_ran and (name in report.fused or name in report.skipped):
            reasons.append(report.skipped.get(name, "the step did not call it"))
        fused[name], unfused[name] = ", ".join(what for what, obstacle in verdicts if not obstacle), "; ".join(reasons)
    return {name: text for name, text in fused.items() if text}, {name: text for name, text in unfused.items() if text}
