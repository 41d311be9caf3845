"""time_op, and its table."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fusedops.runtime.calling.operator import LoadedOperator, OpFunction
from fusedops.runtime.calling.values import map_tensors
from fusedops.testing._compare import assert_same
from fusedops.testing._memory import peak_bytes
from fusedops.testing._sample import Sample, caller_named, named, operator_of, random_like
from fusedops.testing._timing import median_ratio, progress, take_turns

Function = Callable[..., Any]

_ROUNDS = 7
_FORWARD, _BOTH = "forward", "forward and backward"


@dataclass(frozen=True)
class Timings:
    """What `time_op` measured. It prints as a table.

    Each dict is keyed by the pass, "forward" or "forward and backward", and then by "op", "eager" or "compiled".

    Attributes:
        seconds: the median over rounds.
        speedup: the op's over that contender, as the median of the ratios within rounds.
        peak_bytes: the most that one call holds from torch's allocator, results included. Memory from NumPy or `malloc`
            is not seen.
    """

    name: str
    seconds: dict[str, dict[str, float]]
    speedup: dict[str, dict[str, float]]
    peak_bytes: dict[str, dict[str, int]]

    def __repr__(self) -> str:
        rows = [[self.name, "", "time", "op's speed-up", "peak memory"]]
        for step, by_contender in self.seconds.items():
            for contender, seconds in by_contender.items():
                speedup = "" if contender == "op" else f"{self.speedup[step][contender]:.2f}x"
                time = _with_unit(seconds * 1e6, 1000, ("us", "ms", "s"))
                memory = _with_unit(self.peak_bytes[step][contender], 1024, ("B", "KiB", "MiB", "GiB"))
                rows.append([step if contender == "op" else "", contender, time, speedup, memory])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>", widths, strict=True))
            for row in rows
        )


def time_op(
    op: OpFunction, /, *args: Any, reference: Function | None = None, with_compiled: bool = True, **kwargs: Any
) -> Timings:
    """Times `op(*args, **kwargs)` beside a reference, and leaves the arguments unchanged.

    It times the forward pass without grad and, if the op has a backward, both passes. The backward takes the gradients
    of the inputs that require grad, or of every floating-point one if none does.

    After one call that is not timed, the contenders take turns of 50 ms for 7 rounds. CUDA is timed with events. An
    in-place op's forward runs again and again on the same copies, so pass values that stay finite. With the backward,
    each call first copies what it writes, and that is timed too.

    Args:
        reference: the same maths in plain torch. By default it is the op's formula.
        with_compiled: also time the reference under `torch.compile`.

    Raises:
        AssertionError: the op and the reference compute different things.
    """
    operator = operator_of(op, "time_op")
    with torch.inference_mode(False), torch.enable_grad():
        sample = Sample(operator, args, kwargs, reference)
        if not sample.reference:
            raise TypeError(f"time_op: {operator.meta.name} has no formula to be timed against; pass `reference`")
        assert_same(sample.run(sample.inputs), sample.run(sample.inputs, sample.reference), "the reference")
        eager = sample.reference if reference else _bare(operator)

        def contenders(op: Function, eager: Function) -> dict[str, Function]:
            compiled = (
                {"compiled": torch.compile(caller_named(f"time_{operator.meta.name}", eager))} if with_compiled else {}
            )
            return {"op": op, "eager": eager, **compiled}

        given = named(operator.meta.inputs, sample.values[: len(operator.meta.inputs)])
        varying = [name for name in sample.varying if given[name].requires_grad] or sample.varying
        steps = {_FORWARD: _forward_steps(sample, contenders(op, eager))}
        if varying and sample.differentiable(sample.run(sample.inputs)):
            on_copies = (_writing_to_copies(operator, function) for function in (op, eager))
            steps[_BOTH] = _training_steps(sample, contenders(*on_copies), varying)
        device = next((tensor.device for tensor in given.values() if not tensor.is_cpu), torch.device("cpu"))

        timings = Timings(operator.meta.name, {}, {}, {})
        for step, functions in steps.items():
            with torch.set_grad_enabled(step == _BOTH):
                for contender, function in functions.items():
                    progress(f"{step}: warming up {contender}")
                    function()
                times = take_turns(functions, device=device, rounds=_ROUNDS, label=step)
                timings.seconds[step] = {name: statistics.median(each) for name, each in times.items()}
                timings.speedup[step] = {name: median_ratio(each, times["op"]) for name, each in times.items()}
                timings.peak_bytes[step] = {name: peak_bytes(each, device) for name, each in functions.items()}
    return timings


def _bare(operator: LoadedOperator) -> Function:
    """The formula, without the checks and copies that the runtime puts around it."""
    assert operator.kernel.formula
    function, names = operator.kernel.formula.function, operator.binder.names
    return lambda *values: function(**dict(zip(names, values, strict=True)))


def _writing_to_copies(operator: LoadedOperator, function: Function) -> Function:
    """A leaf may not be written in place. The copies are compiled too: a graph cannot save an input that it writes."""
    written = operator.kernel.written

    def call(*values: Any) -> Any:
        return function(*(map_tensors(torch.clone, x) if index in written else x for index, x in enumerate(values)))

    return call if written else function


def _forward_steps(sample: Sample, contenders: dict[str, Function]) -> dict[str, Callable[[], object]]:
    return {name: partial(function, *sample.arguments(sample.inputs)) for name, function in contenders.items()}


def _training_steps(
    sample: Sample, contenders: dict[str, Function], varying: list[str]
) -> dict[str, Callable[[], object]]:
    inputs = {name: tensor.detach().requires_grad_(name in varying) for name, tensor in sample.inputs.items()}
    leaves, values = [inputs[name] for name in varying], sample.arguments(inputs)
    upstream = random_like(sample.differentiable(sample.run(inputs)))

    def step(function: Function) -> object:
        result = function(*values)
        outputs = named(sample.visible, [result] if len(sample.visible) == 1 else result)
        linked = [(outputs[name], weight) for name, weight in upstream.items() if outputs[name].requires_grad]
        return torch.autograd.grad([y for y, _ in linked], leaves, [v for _, v in linked], allow_unused=True)

    return {name: partial(step, function) for name, function in contenders.items()}


def _with_unit(amount: float, base: int, units: tuple[str, ...]) -> str:
    power = sum(amount >= base**power for power in range(1, len(units)))
    return f"{amount / base**power:.4g} {units[power]}"
