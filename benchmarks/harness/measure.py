"""Runs one workload: checks that the contenders agree, then measures their time and memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from benchmarks.harness.floor import Gemm, GemmRate
from benchmarks.harness.memory import peak_bytes, saved_bytes
from benchmarks.harness.peers import COMPILED, ONNX_RUNTIME, contenders
from benchmarks.harness.workload import EAGER, FASTEST, FUSED, Problem, Setting, Workload
from fusedops.testing._timing import progress, race

# The relative distance from eager, which rounds too, past which a contender computes something else.
AGREEMENT = {torch.float64: 1e-9, torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# Two timings of the same code differ by up to this share.
NOISE = 0.03

Step = Callable[[], Sequence[Tensor]]


class DisagreementError(Exception):
    """A contender's results are not eager's."""


@dataclass
class Result:
    workload: Workload
    threads: int
    seconds: dict[str, float]
    saved: dict[str, int] = field(default_factory=dict)
    peak: dict[str, int] = field(default_factory=dict)
    rate: GemmRate | None = None

    def resolve(self, peer: str) -> str | None:
        """The measured peer that a target's key stands for, if there is one."""
        peers = [name for name in self.seconds if name != FUSED and peer in (name, FASTEST)]
        return min(peers, key=self.seconds.__getitem__, default=None)

    def speedup(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds[FUSED]

    def floor(self) -> float | None:
        return self.workload.flops() / self.rate.flops_per_second if self.rate else None

    def loses_to_eager(self) -> bool:
        return EAGER in self.seconds and self.speedup(EAGER) < 1 - NOISE


def _build(workload: Workload, setting: Setting) -> Problem:
    torch.manual_seed(0)
    problem = workload.shape.build(setting)
    if not setting.train:
        for tensor in (*problem.inputs, *problem.parameters):
            tensor.requires_grad_(False)
    return problem


def _steps(problem: Problem, functions: Mapping[str, Callable[..., Tensor]], train: bool) -> dict[str, Step]:
    """For each contender, a call that returns the output and, in training, every gradient."""
    if not train:
        return {name: lambda function=function: (function(*problem.inputs),) for name, function in functions.items()}
    leaves = [tensor for tensor in (*problem.inputs, *problem.parameters) if tensor.requires_grad]
    grad_out = torch.randn_like(problem.fused(*problem.inputs))

    def step(function: Callable[..., Tensor]) -> Sequence[Tensor]:
        out = function(*problem.inputs)
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

    return {name: functools.partial(step, function) for name, function in functions.items()}


def fused_step(workload: Workload) -> Step:
    problem = _build(workload, Setting(torch.device(workload.device), workload.dtype, workload.train, workload.train))
    return _steps(problem, {FUSED: problem.fused}, workload.train)[FUSED]


def _check_agreement(workload: Workload, steps: Mapping[str, Step]) -> None:
    expected = [tensor.double() for tensor in steps[EAGER]()]
    # A gradient that is zero in theory holds only rounding errors, so it is judged on the scale of the others.
    least_norm = 1e-3 * max(tensor.norm() for tensor in expected)
    for name in steps.keys() - {EAGER}:
        for index, (got, want) in enumerate(zip(steps[name](), expected, strict=True)):
            distance = (got.double() - want).norm() / max(want.norm(), least_norm)
            if not distance <= AGREEMENT[workload.dtype]:
                what = f"gradient {index - 1}" if index else "output"
                raise DisagreementError(f"{workload.name}: {name}'s {what} is {distance:.1e} away from eager's")


def measure(
    workload: Workload, *, threads: int, rounds: int, turn: float, memory: bool, gemm: Gemm | None = None
) -> Result:
    """With `rounds=0`, only builds, compiles and checks."""
    torch.set_num_threads(threads)
    device = torch.device(workload.device)
    setting = Setting(device, workload.dtype, workload.train, dropout=workload.train)
    progress(f"{workload.name}: building and checking")
    with torch.set_grad_enabled(workload.train):
        problem = _build(workload, setting)
        functions = contenders(problem, workload.peers)
        steps = _steps(problem, {EAGER: problem.eager, **functions}, workload.train)
        if problem.has_dropout:
            exact = _build(workload, replace(setting, dropout=False))
            written = contenders(exact, {EAGER, *workload.peers} - {COMPILED})
            _check_agreement(workload, _steps(exact, written, workload.train))
        else:
            _check_agreement(workload, steps)
        steps = {name: steps[name] for name in functions}
        for step in steps.values():
            step()

        racers = steps | ({gemm.source: gemm.run} if gemm else {})
        result = Result(workload, threads, race(racers, device=device, rounds=rounds, turn=turn, label=workload.name))
        if gemm:
            result.rate = GemmRate(gemm.flops / result.seconds.pop(gemm.source), gemm.source)
        if rounds and result.loses_to_eager():  # a loss is rare enough to deserve a second look
            again = race(steps, device=device, rounds=rounds, turn=2 * turn, label=workload.name)
            result.seconds = {name: min(seconds, again[name]) for name, seconds in result.seconds.items()}

        for name in steps.keys() - {ONNX_RUNTIME} if memory and rounds else ():  # it has an allocator of its own
            result.peak[name] = peak_bytes(steps[name], device)
            if workload.train:
                forward = functools.partial(functions[name], *problem.inputs)
                result.saved[name] = saved_bytes(forward, (*problem.inputs, *problem.parameters))
    return result
