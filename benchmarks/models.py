"""Runs whole models, stock beside patched: the same outputs and loss curve, then each step's time and peak memory.

bert, distilgpt2 and vit are pretrained, and are downloaded from Hugging Face on first use.
"""

import argparse
import copy
import functools
from collections.abc import Callable

import torch
import transformers
from torch import nn

import fusedops
from benchmarks.harness.memory import MIB, peak_bytes
from benchmarks.harness.report import hardware
from benchmarks.model_tasks import TASKS, Task
from fusedops.testing._timing import progress, race

# Relative to the largest value. Rounding differences grow from step to step under Adam.
OUTPUT_TOLERANCE, LOSS_TOLERANCE = 1e-4, 1e-2
TURN = 0.3


class Trainer:
    def __init__(self, task: Task, model: nn.Module) -> None:
        self.task, self.model = task, model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=task.learning_rate, fused=True)

    def step(self) -> torch.Tensor:
        loss = self.task.loss(self.task.predict(self.model, self.task.inputs))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def _check_agreement(what: str, stock: torch.Tensor, patched: torch.Tensor, tolerance: float) -> None:
    difference = ((patched - stock).abs().max() / stock.abs().max()).item()
    print(f"  {what} differ by {difference:.1e} of the largest")
    if not difference <= tolerance:
        raise SystemExit(f"The {what} disagree: more than {tolerance:.0e}")


def _print_race(label: str, functions: dict[str, Callable[[], object]], device: torch.device, rounds: int) -> None:
    peak = {name: peak_bytes(function, device) / MIB for name, function in functions.items()}  # and warms them
    seconds = race(functions, device=device, rounds=rounds, turn=TURN, label=label)
    speedup = seconds["stock"] / seconds["patched"]
    times = f"{seconds['stock'] * 1e3:10.1f}{seconds['patched'] * 1e3:12.1f}{speedup:9.2f}x"
    print(f"  {label:12}{times}{peak['stock']:11.1f}{peak['patched']:13.1f}{'  SLOWER' * (speedup < 1)}", flush=True)


def compare(name: str, device: torch.device, steps: int, rounds: int) -> None:
    torch.manual_seed(0)
    task = TASKS[name]()
    task.inputs = {key: tensor.to(device) for key, tensor in task.inputs.items()}
    # Both are copies, since from_pretrained leaves the weights in a mapped file, at whatever alignment.
    models = {kind: copy.deepcopy(task.model).to(device).eval() for kind in ("stock", "patched")}
    report = fusedops.patch(models["patched"])
    print(f"{name}: {task.shape}; {len(report.fused)} fused, {len(report.skipped)} skipped", flush=True)
    with torch.no_grad():
        outputs = [task.predict(model, task.inputs) for model in models.values()]
    _check_agreement("outputs", *outputs, OUTPUT_TOLERANCE)

    trainers = {kind: Trainer(task, model) for kind, model in models.items()}
    curves = []
    for kind, trainer in trainers.items():
        progress(f"training {kind}")
        # The two draw different dropout masks, so this runs without. cuDNN's GRU has no backward in eval mode.
        with torch.backends.cudnn.flags(enabled=False):
            curves.append(torch.stack([trainer.step() for _ in range(steps)]))
        progress("")
        print(f"  {kind + ' loss':13}{' '.join(f'{loss:.4f}' for loss in curves[-1].tolist())}")
    _check_agreement("losses", *curves, LOSS_TOLERANCE)
    if not rounds:
        return

    print(f"  {'':12}{'stock ms':>10}{'patched ms':>12}{'speed-up':>10}{'stock MiB':>11}{'patched MiB':>13}")
    with torch.no_grad():
        for label, run in {"inference": task.predict, **task.more_inference}.items():
            runs = {kind: functools.partial(run, model, task.inputs) for kind, model in models.items()}
            _print_race(label, runs, device, rounds)
    for model in models.values():
        model.train()
    _print_race("train step", {kind: trainer.step for kind, trainer in trainers.items()}, device, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of: {' '.join(TASKS)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--steps", type=int, default=5, metavar="N", help="of the loss curves (default: 5)")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="0 only checks the results (default: 5)")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in TASKS]:
        parser.error(f"no model is called {unknown[0]!r}; there are: {' '.join(TASKS)}")
    if options.rounds < 0 or min(options.steps, options.threads) < 1:
        parser.error("--rounds must be at least 0, and --steps and --threads at least 1")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    print(f"{hardware(options.device)}, transformers {transformers.__version__}; float32, {options.threads} threads")
    print(
        "MiB is a step's peak, beyond the weights and the optimizer's state. A train step includes AdamW and dropout."
    )
    for name in options.models or TASKS:
        compare(name, torch.device(options.device), options.steps, options.rounds)


if __name__ == "__main__":
    main()
