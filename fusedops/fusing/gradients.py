"""Reverse-mode differentiation of a graph.

The gradient of a tensor in memory is another such tensor, with a write for each load of the first. That of a state is
a state of a loop which runs the other way.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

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


def differentiate(upstream: Mapping[Source, Source]) -> dict[Source, Source]:
    """From the gradient of each output, that of each input which one reaches."""
    active = _active(upstream)
    gradients = dict(upstream) | _adjoints(
        [item for item in active if isinstance(item, Source) and item not in upstream]
    )
    reached = _outputs_reached(upstream)
    last_steps = [
        _LastStep(loop, upstream, reached) for loop in dict.fromkeys(each.recurrence for each in gradients) if loop
    ]
    # For each node, its terms by the axes over which they are still to be summed, and by the outputs that they serve.
    terms: defaultdict[Node, dict[tuple[frozenset[Axis], Slots], list[Node]]] = defaultdict(dict)

    def add(target: Node, gradient: Node | None, axes: Iterable[Axis], user: Node | Source) -> None:
        if gradient and target in active:
            terms[target].setdefault((frozenset(axes) - target.axes, reached[user]), []).append(gradient)

    for source, gradient in gradients.items():
        for write in source.writes if source in reached else ():
            incoming = load(gradient, write.at)
            add(write.value, incoming, [*axes_of(write.at), *incoming.axes], source)
    for each in reversed(nodes_of(upstream)):
        if each in terms:
            groups = terms[each].items()
            total = added(
                [_gated(term, slots, reached[each]) for (axes, slots), own in groups for term in _sums(own, axes)]
            )
            if each.source:
                total = _gated(total, reached[each], reached[each.source])
                gradients[each.source].writes.append(Write(each.data[1], total))
                continue
            for arg, term in zip(each.args, _derivative(each, total), strict=True):
                for last_step in last_steps:
                    term = term and last_step.gated(term, each, arg)
                add(arg, term, each.axes | each.reduced, each)
    return {source: gradient for source, gradient in gradients.items() if source.role == "input"}


def given_flag(slot: int) -> str:
    """The kernel's variable that is 0 if this upstream gradient is all zeros, as that of an unused output is."""
    return f"given{slot}"


def _outputs_reached(upstream: Mapping[Source, Source]) -> dict[Node | Source, Slots]:
    """An input counts as reaching them all."""
    reached: defaultdict[Node | Source, Slots] = defaultdict(tuple)
    for output, gradient in upstream.items():
        for item in reachable([output], _differentiable_inputs):
            reached[item] += (gradient.slot,)
    every = tuple(gradient.slot for gradient in upstream.values())
    return {
        item: every if isinstance(item, Source) and item.role == "input" else slots for item, slots in reached.items()
    }


def _gated(term: Node, own: Slots, joined: Slots) -> Node:
    """torch never visits what only unused outputs need, so their zeros must not meet an infinite slope here."""
    if own == joined or (term.source and term.source.role == "input"):
        return term
    return where(_is_given(own), term, 0)


def _is_given(slots: Iterable[int]) -> Node:
    return node("scalar", (), f"({' + '.join(map(given_flag, sorted(slots)))})", "real") > 0


class _LastStep:
    """Nor does torch visit what the last step computes only for a carry that nothing uses."""

    def __init__(self, loop: Recurrence, outputs: Iterable[Source], reached: Mapping[Node | Source, Slots]) -> None:
        self._time, self._reached = loop.time, reached
        last = constant(0, "int") if loop.reverse else node("scalar", (), (loop.time.size - ONE).cpp, "int")
        self._is_earlier = apply("ne", node("index", (), loop.time, "int", [loop.time]), last)
        # The outputs that each node's value at the last step reaches.
        self._slots: defaultdict[Node | Source, set[int]] = defaultdict(set)
        for source in (item for item in reached if isinstance(item, Source)):
            end = source.last if source.recurrence is loop and source.last else source
            for write in source.writes:
                self._slots[write.value].update(reached.get(end, ()))
        nodes = [each for each in nodes_of(outputs) if each in reached]
        for each in reversed(nodes):
            for arg in _differentiable_inputs(each):
                self._slots[arg].update(self._slots[each] if loop.time in each.axes else reached[each])
        self._products = {each for each in nodes if matrix_factors(each, [loop.time])}
        self._multiplied = {each.args[0] for each in self._products}

    def gated(self, term: Node, user: Node, arg: Node) -> Node:
        slots = self._slots[user]
        # A matrix product's own terms must stay plain to be one, so the gradient that enters it is gated instead.
        is_in_product = user in self._products or user in self._multiplied
        goes_on = self._time in arg.axes and self._slots[arg] == slots and not arg.source and arg not in self._products
        if self._time not in user.axes or slots == set(self._reached[user]) or is_in_product or goes_on:
            return term
        return where(self._is_earlier | _is_given(slots) if slots else self._is_earlier, term, 0)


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
