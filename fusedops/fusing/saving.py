"""What the forward pass keeps for the backward: its small sums and states. Everything else is computed again."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from fusedops.fusing.graph import Kind, Node, Rewriter, Source, Write, inputs_of, load, reachable
from fusedops.fusing.layout import Layout
from fusedops.fusing.sizes import ZERO, Position, Size, whole


@dataclass
class SavedSlots:
    """The op's Saved outputs, which all its traces share. There is room for `room` of them."""

    room: int
    slots: list[tuple[tuple[Size, ...], Kind]] = field(default_factory=list)

    def take(self, shape: tuple[Size, ...], kind: Kind, taken: list[int]) -> int | None:
        free = [index for index, slot in enumerate(self.slots) if slot == (shape, kind) and index not in taken]
        if not free:
            if len(self.slots) >= self.room:
                return None
            free = [len(self.slots)]
            self.slots.append((shape, kind))
        taken.append(free[0])
        return free[0]


def save_for_backward(
    forward: Collection[Node],
    gradients: list[Source],
    layout: Layout,
    slots: SavedSlots,
    first_output: int,
    first_input: int,
) -> tuple[list[Source], list[Source]]:
    """The forward's Saved outputs, and the gradients rewritten to read those.

    They start at `first_output` among the forward's outputs, and at `first_input` among the backward's inputs.
    """
    outputs: list[Source] = []
    taken: list[int] = []
    substitutes: dict[Node, Node] = {}

    def save(value: Node, positions: list[Position]) -> Source | None:
        shape = tuple(position.axis.size for position in positions if position.axis)
        if (slot := slots.take(shape, value.kind, taken)) is None:
            return None
        outputs.append(Source("output", shape, value.kind, first_output + slot, [Write(tuple(positions), value)]))
        return Source("input", shape, value.kind, first_input + slot)

    chosen = _choose(forward, gradients, layout)
    for node in chosen:
        if not (node.source and node.source.recurrence):
            index = [Position(ZERO, axis) for axis in layout.ordered(node.axes)]
            if saved := save(node, index):
                substitutes[node] = load(saved, tuple(index))
    # A state is saved once, however many ways it is read.
    for state in dict.fromkeys(node.source for node in chosen):
        if state and state.recurrence:
            time = Position(ZERO, state.recurrence.time)
            own = whole(state.shape, [time.axis])
            dims = [dim for dim in layout.dim_order(own) if own[dim].axis]
            if saved := save(load(state, own), [time, *(own[dim] for dim in dims)]):
                for node in (each for each in chosen if each.source is state):
                    substitutes[node] = load(saved, (time, *(node.data[1][dim] for dim in dims)))
    return outputs, list(map(Rewriter(substitutes.get).source, gradients))


def _choose(forward: Collection[Node], gradients: list[Source], layout: Layout) -> list[Node]:
    def is_worth_saving(item: Node | Source) -> bool:
        if not (isinstance(item, Node) and item in forward):
            return False
        if item.source:
            return item.source.role != "input" and layout.is_small(item)
        # The gradient of a maximum looks for equal elements, which a sum computed again need not be to the last bit.
        is_exact = item.op in ("max", "min") and item.kind == "real"
        return bool(item.reduced) and not is_exact and layout.is_small(item)

    needed = reachable(gradients, lambda item: [] if is_worth_saving(item) else inputs_of(item))
    users = defaultdict(set)
    for item in needed:
        for each in [] if is_worth_saving(item) else inputs_of(item):
            users[each].add(item)
    chosen = dict.fromkeys(filter(is_worth_saving, needed))
    # Where a saved value only feeds one more step, that step's result takes the same memory, and saves the work.
    for node in needed:
        if node in forward and node.args and node.kind == "real" and not node.reduced and node not in chosen:
            replaced = [arg for arg in node.args if arg in chosen and users[arg] == {node} and not arg.source]
            if any(arg.axes == node.axes for arg in replaced) and not _reads_a_maximum(node, chosen):
                chosen = {each: None for each in (*chosen, node) if each not in replaced}
    return list(chosen)


def _reads_a_maximum(node: Node, saved: Collection[Node]) -> bool:
    return any(each.op in ("max", "min") for each in reachable([node], lambda each: [] if each in saved else each.args))
