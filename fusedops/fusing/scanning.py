"""`scan`: a plain loop, and under `fuse` a recurrence in the graph."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fusedops.fusing.arrays import Array, reading, stored, writes_of
from fusedops.fusing.captured import values_of
from fusedops.fusing.checks import total_of
from fusedops.fusing.context import Unsupported, current
from fusedops.fusing.functions.elementwise import add, detach, for_accumulating, mul
from fusedops.fusing.functions.factories import full_like
from fusedops.fusing.functions.table import implements
from fusedops.fusing.graph import Node, Recurrence, Source, Write, load, new_state, reachable
from fusedops.fusing.sizes import ZERO, Axis, Index, Position, shape_text
from fusedops.fusing.tracing import Traced, unwrap, wrap
from fusedops.fusing.trees import mapped

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: Step, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each slice of `xs` along `dim`, and return the last carry and the stacked ys.

    `init`, `xs` and `y` may each be a tensor or a tuple of them, and `y` may be None. The carry keeps its shapes from
    step to step. With `reverse`, the steps run from the last slice to the first, and each y stays beside its x.
    Inside a function given to `fuse` the loop is compiled. Anywhere else it is a plain Python loop.
    """
    inputs = _leaves(xs)
    if not inputs:
        raise ValueError("scan needs at least one tensor in xs, whose length is the number of steps")
    if isinstance(inputs[0], Traced):
        return _traced(step, init, xs, dim, reverse)
    slices = [x.unbind(dim) for x in inputs]
    if any(len(each) != len(slices[0]) for each in slices):
        raise ValueError(f"scan's xs differ in length along dim {dim}: {[len(each) for each in slices]}")
    if not slices[0]:  # one step on zeros tells the shapes of the ys
        y = step(init, _like(xs, [x.sum(dim, dtype=x.dtype) for x in inputs]))[1]
        return init, mapped(lambda each: each.unsqueeze(dim).narrow(dim, 0, 0).clone(), y)
    carry, rows = init, []
    for at in reversed(range(len(slices[0]))) if reverse else range(len(slices[0])):
        carry, y = step(carry, _like(xs, [each[at] for each in slices]))
        rows.append(_leaves(y))
    columns = zip(*(rows[::-1] if reverse else rows), strict=True)
    return carry, _like(y, [torch.stack(column, dim) for column in columns])


def _leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in _leaves(item)]
    if not (tree is None or isinstance(tree, Tensor)):
        raise TypeError(f"scan takes tensors and tuples of them, got {type(tree).__name__}")
    return [] if tree is None else [tree]


def _like(tree: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return mapped(lambda _: next(remaining), tree)


def _traced(step: Step, init: Any, xs: Any, dim: int, reverse: bool) -> tuple[Any, Any]:
    context = current()
    if context.time:
        raise Unsupported("fuse does not support a scan inside a scan's step")
    inputs, starts = (list(map(unwrap, _leaves(tree))) for tree in (xs, init))
    if len(lengths := {x.shape[x.dim(dim)] for x in inputs}) > 1:
        raise Unsupported(f"scan's xs differ in length along dim {dim}: {shape_text(sorted(lengths))}")
    recurrence = Recurrence(Axis(lengths.pop(), 0), bool(reverse))
    states = [new_state(recurrence, stored(start)) for start in starts]
    slices = [_sliced(x, x.dim(dim), recurrence.time) for x in inputs]
    context.calls.append(f"scan{[[each._name for each in _leaves(tree)] for tree in (init, xs)], dim, bool(reverse)}")  # type: ignore[attr-defined]
    start, first_check = len(context.calls), len(context.checks)

    def wrapped(tree: Any, arrays: list[Array], role: str) -> Any:
        return _like(tree, (wrap(array, f"{start}.{role}{at}") for at, array in enumerate(arrays)))

    def run_step(typed_as: list[Array]) -> tuple[Any, list[Array], list[Array], list[str]]:
        del context.calls[start:], context.checks[first_check:]
        context.time, context.step = recurrence.time, object()
        carry = [reading(state, each.dtype) for state, each in zip(states, typed_as, strict=True)]
        result = step(wrapped(init, carry, "carry"), wrapped(xs, slices, "x"))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise Unsupported("a step must return (carry, y), where y may be None")
        leaves: Any = [_leaves(tree) for tree in result]
        updates, ys = ([unwrap(each) for each in group] for group in leaves)
        context.calls.append(f"step{[[each._name for each in group] for group in leaves]}")
        context.time = context.step = None
        return result, updates, ys, context.calls[start:]

    # The step runs for one position only, so anything that it remembers in Python would be lost. A second run shows it.
    calls, remembered = run_step(starts)[-1], values_of(step)
    (carry, y), updates, ys, again = run_step(starts)
    if calls != again or values_of(step) != remembered:
        raise Unsupported("the step does something else each time that it runs: keep what changes in the carry")
    before, after = ([f"{each.kind}{shape_text(each.shape)}" for each in arrays] for arrays in (starts, updates))
    if before != after:
        raise Unsupported(f"the carry starts as {', '.join(before)}, but the step returns {', '.join(after)}")
    if [each.dtype for each in starts] != [each.dtype for each in updates]:
        # Every step but the first gets the dtypes that the step returns: an int32 zero may start an int64 sum.
        _, updates, ys, _ = run_step(updates)
        context.calls[start:] = calls

    for state, update in zip(states, updates, strict=True):
        _set_update(state, update)
        if len(state.shape) <= max(len(x.shape) for x in slices):
            context.histories.append((recurrence.time.size, *state.shape))
    context.checks[first_check:] = [
        (message, total_of(_stacked(count, 0, recurrence.time))) for message, count in context.checks[first_check:]
    ]
    finals = [reading(state.last, each.dtype) for state, each in zip(states, updates, strict=True) if state.last]
    stacks = [_stacked(each, each.dim(dim, inserting=True), recurrence.time) for each in ys]
    if not context.is_grad_enabled:
        stacks = list(map(detach, stacks))
    return wrapped(carry, finals, "last"), wrapped(y, stacks, "y")


def _set_update(state: Source, update: Array) -> None:
    assert state.recurrence
    state.writes = writes_of(update, state.recurrence.time)
    current().written |= set(reachable([state]))


def _running(function: Callable[[Array, Array], Array], start: int, input: Array, dim: int, dtype: Any = None) -> Array:
    """cumsum or cumprod, as a scan that begins at `start`."""
    context = current()
    if context.time:
        raise Unsupported("a running sum or product is a scan, and fuse does not support a scan inside a scan's step")
    input = for_accumulating(input, dtype)
    place = input.dim(dim)
    time = Axis(input.shape[place], 0)
    row = _sliced(input, place, time)
    state = new_state(Recurrence(time, False), stored(full_like(row, start)))
    update = function(reading(state, row.dtype), row)
    _set_update(state, update)
    context.histories.append((time.size, *state.shape))
    return _stacked(update, place, time)


implements("cumsum")(functools.partial(_running, add, 0))
implements("cumprod")(functools.partial(_running, mul, 1))


def _sliced(x: Array, place: int, time: Axis) -> Array:
    """The current step's slice of dimension `place`."""
    if x.cuts[place]:  # a step cannot choose between the pieces of a cat
        x = reading(stored(x), x.dtype)
    now = Position(ZERO, time)
    shape, cuts = ([*each[:place], *each[place + 1 :]] for each in (x.shape, x.cuts))
    return Array(shape, x.dtype, lambda index: x.at((*index[:place], now, *index[place:])), cuts)


def _stacked(y: Array, place: int, time: Axis) -> Array:
    """The ys of all steps. Indexed by the loop's own variable it is the step's result, and otherwise a stored copy."""
    now = Position(ZERO, time)
    shape = (*y.shape[:place], time.size, *y.shape[place:])

    @functools.cache
    def history() -> Source:
        writes = [Write((*at[:place], now, *at[place:]), value) for at, value in writes_of(y, time)]
        return Source("temporary", shape, y.kind, writes=writes)

    def element(index: Index) -> Node:
        return y.at(index[:place] + index[place + 1 :]) if index[place] == now else load(history(), index)

    return Array(shape, y.dtype, element, (*y.cuts[:place], (), *y.cuts[place:]))
