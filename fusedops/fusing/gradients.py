"""Reverse-mode differentiation of a graph.

The gradient of a tensor in memory is another such tensor, with a write for each load of the first. That of a state is
a state of a loop which runs the other way.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fusedops.fusing.graph import (
    Node,
    Recurrence,
    Source,
    Write,
    added,
    apply,
    constant,
    equal,
    inputs_of,
    load,
    matrix_factors,
    new_state,
    node,
    nodes_of,
    reachable,
    reduce,
    where,
)
from fusedops.fusing.primitives import PRIMITIVES, STEERING
from fusedops.fusing.sizes import ONE, Axis, axes_of

# Upstream gradients, by their places in the call.
Slots = tuple[int, ...]


class _Group(NamedTuple):
    """What the terms of a node's gradient must have in common to be summed together."""

    axes: frozenset[Axis]  # over which they are still to be summed
    slots: Slots  # the outputs that they serve
    conditions: tuple[Node, ...]  # outside which their sum counts as zero


def differentiate(upstream: Mapping[Source, Source]) -> dict[Source, Source]:
    """From the gradient of each output, that of each input which one reaches."""
    active = _active(upstream)
    gradients = dict(upstream) | _adjoints(
        [item for item in active if isinstance(item, Source) and item not in upstream]
    )
    reached = _outputs_reached(upstream)
    last_steps = [
        _LastSteps(loop, upstream, reached) for loop in dict.fromkeys(each.recurrence for each in gradients) if loop
    ]
    terms: defaultdict[Node, dict[_Group, list[Node]]] = defaultdict(dict)

    def add(target: Node, term: Node, axes: Iterable[Axis], user: Node | Source, conditions: list[Node]) -> None:
        if target in active:
            group = _Group(frozenset(axes) - target.axes, reached[user], tuple(conditions))
            terms[target].setdefault(group, []).append(term)

    for source, gradient in gradients.items():
        for write in source.writes if source in reached else ():
            incoming = load(gradient, write.at)
            add(write.value, incoming, [*axes_of(write.at), *incoming.axes], source, [])
    for each in reversed(nodes_of(upstream)):
        if each in terms:
            total = added(
                _gated(_only_where(group.conditions, term), group.slots, reached[each])
                for group, own in terms[each].items()
                for term in _sums(own, group.axes)
            )
            if each.source:
                total = _gated(total, reached[each], reached[each.source])
                gradients[each.source].writes.append(Write(each.data[1], total))
                continue
            for arg, term in zip(each.args, _derivative(each, total), strict=True):
                if term:
                    conditions: list[Node] = []
                    for loop in last_steps:
                        term, condition = loop.gated(term, each, arg)
                        conditions += filter(None, [condition])
                    add(arg, term, each.axes | each.reduced, each, conditions)
    return {source: gradient for source, gradient in gradients.items() if source.role == "input"}


def given_flag(slot: int) -> str:
    """The kernel's variable that is 0 if this upstream gradient is all zeros, as that of an unused output is."""
    return f"given{slot}"


def _outputs_reached(upstream: Mapping[Source, Source]) -> dict[Node | Source, Slots]:
    """For each item, the outputs whose gradients flow into it. An input counts as reaching them all."""
    reached: defaultdict[Node | Source, Slots] = defaultdict(tuple)
    for output, gradient in upstream.items():
        for item in reachable([output], _differentiable_inputs):
            reached[item] += (gradient.slot,)
    every = tuple(gradient.slot for gradient in upstream.values())
    return {
        item: every if isinstance(item, Source) and item.role == "input" else slots for item, slots in reached.items()
    }


def _gated(term: Node, own: Slots, joined: Slots) -> Node:
    """A term that serves the outputs `own`, as it joins those that serve `joined`. It is zero if `own` are unused.

    torch never visits what only unused outputs need, so their zeros must not become NaN at an infinite slope.
    """
    if own == joined or (term.source and term.source.role == "input"):
        return term
    return where(_is_given(own), term, 0)


def _only_where(conditions: Sequence[Node], term: Node) -> Node:
    return where(functools.reduce(operator.and_, conditions), term, 0) if conditions else term


def _is_given(slots: Iterable[int]) -> Node:
    return node("scalar", (), f"({' + '.join(map(given_flag, sorted(slots)))})", "real") > 0


class _LastSteps:
    """Nor does torch visit what a step computes only for a carry that nothing reads.

    Near a loop's end, a value may reach fewer outputs than it does elsewhere, or none. Its gradient counts there only
    if one of those outputs is used.
    """

    def __init__(self, loop: Recurrence, outputs: Iterable[Source], reached: Mapping[Node | Source, Slots]) -> None:
        self._time, self._reached = loop.time, reached
        index = node("index", (), loop.time, "int", [loop.time])
        left = index if loop.reverse else node("scalar", (), (loop.time.size - ONE).cpp, "int") - index
        sources = [item for item in reached if isinstance(item, Source)]
        nodes = [each for each in nodes_of(outputs) if each in reached]
        states = [source for source in sources if source.recurrence is loop]

        # For 0, 1, 2, ... steps left, the outputs that each node reaches, until the tables repeat.
        self._tables: list[defaultdict[Node | Source, set[int]]] = []
        carried = {state: set(reached.get(state.last, ())) for state in states if state.last}
        seen = []
        while carried not in seen:
            seen.append(carried)
            table: defaultdict[Node | Source, set[int]] = defaultdict(set)
            self._tables.append(table)
            for source in sources:
                for write in source.writes:
                    table[write.value].update(carried.get(source, reached[source]))
            for each in reversed(nodes):
                for arg in _differentiable_inputs(each):
                    table[arg].update(table[each] if loop.time in each.axes else reached[each])
            carried = {state: table[state] for state in states}
        # The place of a step's table. Where states trade places, the last few tables take turns.
        first = seen.index(carried)
        if (period := len(seen) - first) > 1:
            left = where(left < first, left, left - apply("floor_divide", left - first, period) * period)
        self._place = left
        self._products = {each for each in nodes if matrix_factors(each, [loop.time])}
        self._multiplied = {each.args[0] for each in self._products}
        # The chunks of one product, such as an LSTM's gates, are a single step of torch's backward.
        chunks = defaultdict(list)
        for each in self._multiplied:
            chunks[tuple(factor.source or factor for factor in each.args)].append(each)
        for table, group in itertools.product(self._tables, chunks.values()):
            table.update(dict.fromkeys(group, set().union(*(table[each] for each in group))))

    def _outputs_of(self, each: Node) -> list[set[int]]:
        """Its entry in each table, without the repeats at the end."""
        slots = [table[each] for table in self._tables]
        while len(slots) > 1 and slots[-1] == slots[-2]:
            slots.pop()
        return slots

    def _is_live(self, each: Node) -> Node | None:
        """The steps at which a used output needs it. None stands for all."""
        slots, everywhere = self._outputs_of(each), set(self._reached[each])
        if self._time not in each.axes or all(own >= everywhere for own in slots):
            return None
        cases = []
        for place, own in enumerate(slots):
            is_there = self._place >= place if place == len(slots) - 1 else equal(self._place, place)
            cases += [is_there if own >= everywhere else is_there & _is_given(own)] if own else []
        return functools.reduce(operator.or_, cases) if cases else constant(0, "bool")

    def gated(self, term: Node, user: Node, arg: Node) -> tuple[Node, Node | None]:
        """The term that `user` gives `arg`, and a condition that is still to be applied once the term is summed."""
        if user in self._products or not (is_live := self._is_live(user)):
            return term, None
        if user in self._multiplied:  # a `where` around this term would keep it from being a matrix product
            if self._time in arg.axes:
                return term, is_live
            if term.op == "mul":
                return term.args[0] * where(is_live, term.args[1], 0), None
        is_gated_later = self._time in arg.axes and not arg.source and arg not in self._products
        if is_gated_later and self._outputs_of(arg) == self._outputs_of(user):
            return term, None
        return where(is_live, term, 0), None


def _sums(terms: list[Node], axes: frozenset[Axis]) -> list[Node]:
    """One sum serves all the terms, except those that are matrix products on their own."""
    alone = [reduce("sum", term, axes) for term in terms]
    products = [each for each in alone if matrix_factors(each.args[0] if each.op == "neg" else each)] if axes else []
    others = [term for term, each in zip(terms, alone, strict=True) if each not in products]
    return [*products, *([reduce("sum", added(others), axes)] if others else [])]


def _derivative(result: Node, gradient: Node) -> tuple[Node | None, ...]:
    if result.op == "sum":
        return (gradient,)
    if result.reduced:  # ties share the gradient evenly
        chosen = where(equal(result.args[0], result), constant(1), 0)
        return (gradient / reduce("sum", chosen, result.reduced) * chosen,)
    derivative = PRIMITIVES[result.op].derivative
    assert derivative
    return derivative(gradient, result, *result.args)


def _differentiable_inputs(item: Node | Source) -> list[Node | Source]:
    if item.kind != "real" or (isinstance(item, Node) and item.op in ("detach", "shift")):
        return []
    if isinstance(item, Node) and item.op in STEERING:
        return [item.args[1]]
    return [each for each in inputs_of(item) if each.kind == "real"]


def _active(outputs: Iterable[Source]) -> dict[Node | Source, None]:
    """What lies on a differentiable path from an input to an output, as an ordered set."""
    upward = reachable(outputs, _differentiable_inputs)
    users = defaultdict(list)
    for item in upward:
        for each in _differentiable_inputs(item):
            users[each].append(item)
    inputs = [item for item in upward if isinstance(item, Source) and item.role == "input"]
    return dict.fromkeys(reachable(inputs, users.__getitem__))


def _adjoints(sources: list[Source]) -> dict[Source, Source]:
    adjoints: dict[Source, Source] = {}
    loops: dict[Recurrence, Recurrence] = {}
    for source in sources:
        if forward := source.recurrence:
            assert source.first and source.last
            backward = loops.setdefault(forward, Recurrence(forward.time, not forward.reverse, forward))
            first = Source("temporary", source.shape, "real")
            state = new_state(backward, first)
            assert state.last
            adjoints |= {source: state, source.last: first, source.first: state.last}
    for source in sources:
        if source not in adjoints:
            adjoints[source] = Source("output" if source.role == "input" else "temporary", source.shape, "real")
    return adjoints
