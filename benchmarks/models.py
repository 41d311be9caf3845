"""Runs whole models, stock beside patched: the same outputs and loss curve, then each step's time and peak memory.

The pretrained ones are downloaded from Hugging Face on first use.
"""

import argparse
import copy
import functools
import statistics
from collections.abc import Callable, Collection

import torch
import transformers
from torch import nn

import fusedops
from benchmarks.harness.memory import MIB, peak_bytes
from benchmarks.harness.report import hardware
from benchmarks.model_tasks import TASKS, Task
from fusedops.testing._timing import median_ratio, progress, take_turns

# Relative to the largest value. Rounding differences grow from step to step under Adam.
OUTPUT_TOLERANCE, LOSS_TOLERANCE = 1e-4, 1e-2
TURN = 0.3


def _step(task: Task, model: nn.Module) -> torch.Tensor:
    loss = task.loss(model, task.inputs)
    loss.backward()
    return loss.detach()


def _timed_step(task: Task, model: nn.Module) -> None:
    _step(task, model)
    model.zero_grad()


def _loss_curve(task: Task, model: nn.Module, steps: int) -> torch.Tensor:
    """With dropout on the CPU, where stock and patched draw the same masks. cuDNN's GRU has no backward without."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=task.learning_rate, fused=True), []
    model.train(next(model.parameters()).is_cpu)
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=False):
        for _ in range(steps):
            losses.append(_step(task, model))
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    return torch.stack(losses)


def _check_agreement(what: str, stock: torch.Tensor, patched: torch.Tensor, tolerance: float) -> None:
    difference = ((patched - stock).abs().max() / stock.abs().max()).item()
    print(f"  {what} differ by {difference:.1e} of the largest")
    if not difference <= tolerance:
        raise SystemExit(f"The {what} disagree: more than {tolerance:.0e}")


def _print_race(label: str, functions: dict[str, Callable[[], object]], device: torch.device, rounds: int) -> None:
    peak = {name: peak_bytes(function, device) / MIB for name, function in functions.items()}  # and warms them
    times = take_turns(functions, device=device, rounds=rounds, turn=TURN, label=label)
    for name, each in times.items():
        speedup = median_ratio(times["stock"], each)
        figures = f"{statistics.median(each) * 1e3:10.2f}{speedup:9.2f}x{peak[name]:10.1f}"
        print(f"  {label * (name == 'stock'):12}{name:12}{figures}{'  SLOWER' * (speedup < 1)}", flush=True)


def _check(task: Task, models: dict[str, nn.Module], steps: int) -> None:
    with torch.no_grad():
        outputs = [task.predict(model, task.inputs) for model in models.values()]
    _check_agreement("outputs", *outputs, OUTPUT_TOLERANCE)
    curves = []
    for kind, model in models.items():
        progress(f"training {kind}")
        curves.append(_loss_curve(task, model, steps))
        progress("")
        print(f"  {kind + ' loss':13}{' '.join(f'{loss:.4f}' for loss in curves[-1].tolist())}")
    _check_agreement("losses", *curves, LOSS_TOLERANCE)


def compare(name: str, device: torch.device, steps: int, rounds: int, also: Collection[str] = ()) -> None:
    """`also` names further contenders in training."""
    torch.manual_seed(0)
    task = TASKS[name]()
    task.inputs = {key: tensor.to(device) for key, tensor in task.inputs.items()}

    def new_model() -> nn.Module:
        """A copy, since from_pretrained leaves the weights in a mapped file, at whatever alignment."""
        return copy.deepcopy(task.model).to(device).eval()

    models = {"stock": new_model(), "patched": new_model()}
    report = fusedops.patch(models["patched"])
    print(f"{name}: {task.shape}; {len(report.fused)} fused, {len(report.skipped)} skipped", flush=True)
    if steps:
        _check(task, models, steps)
    if not rounds:
        return

    print(f"  {'':24}{'ms':>10}{'speed-up':>10}{'MiB':>10}")
    with torch.no_grad():
        for label, run in {"inference": task.predict, **task.more_inference}.items():
            runs = {kind: functools.partial(run, model, task.inputs) for kind, model in models.items()}
            _print_race(label, runs, device, rounds)
    torch.compiler.reset()  # transformers' models share a decorator, and with it the limit on recompilation
    if "no-logits" in also:
        models["no-logits"] = new_model()
        fusedops.patch(models["no-logits"], keep_logits=False)
    for model in models.values():
        model.train()
    for kind in ("compiled", "both"):
        if kind in also:
            model = new_model().train()
            if kind == "both":
                fusedops.patch(model)
            models[kind] = torch.compile(model)
            _timed_step(task, models[kind])
    runs = {kind: functools.partial(_timed_step, task, model) for kind, model in models.items()}
    _print_race("train step", runs, device, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of: {' '.join(TASKS)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--steps", type=int, default=5, metavar="N", help="of training; 0 only times (default: 5)")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="0 only checks the results (default: 5)")
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        choices=["compiled", "both", "no-logits"],
        help="also train under torch.compile, patched and then compiled, or patched with keep_logits=False",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in TASKS]:
        parser.error(f"no model is called {unknown[0]!r}; there are: {' '.join(TASKS)}")
    if min(options.rounds, options.steps) < 0 or options.threads < 1:
        parser.error("--rounds and --steps must be at least 0, and --threads at least 1")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    print(f"{hardware(options.device)}, transformers {transformers.__version__}; float32, {options.threads} threads")
    print("A train step is forward and backward, with dropout. MiB is the peak of a call, beyond the weights.")
    for name in options.models or TASKS:
        compare(name, torch.device(options.device), options.steps, options.rounds, options.also)


if __name__ == "__main__":
    main()
