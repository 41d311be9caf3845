"""Cuts a graph into tasks. A task computes one node into memory, or makes one write, with all else inlined."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from fusedops.fusing.graph import Node, Recurrence, Source, Write, added, constant, node, reachable
from fusedops.fusing.layout import Layout
from fusedops.fusing.primitives import PRIMITIVES
from fusedops.fusing.sizes import ONE, ZERO, Axis, Index, Position, Size, axes_of, whole

if TYPE_CHECKING:
    from fusedops.fusing.schedule import Loop

# In additions: what pays for a store and a load, if two tasks would compute a value, or one would for each broadcast.
SHARED_COST = 8
BROADCAST_COST = 3

# "loop" is generated code. The others are calls of the toolkit: a copy, a product of tiles, or one of whole tensors.
Method = Literal["loop", "copy", "tiles", "whole"]
# The axes along which a task must be finished before another may start. None stands for all.
Barrier = frozenset[Axis] | None


@dataclass(eq=False, repr=False)
class Task:
    """It writes `value` to `target` at `at`, or with no target it keeps `value` for other tasks to read."""

    value: Node
    method: Method
    space: frozenset[Axis]  # all that it runs over
    reduced: frozenset[Axis]
    leaves: dict[Node, Node]  # what it reads from memory, and the node that holds that in a layout it can use
    cost: int
    target: Source | None = None
    at: Index = ()
    adds: bool = False
    earlier: dict["Task", Barrier] = field(default_factory=dict)  # writes to the same elements
    # The scheduler's: the loops whose current block it covers, and its own tasks for the large nodes that it reads.
    window: dict[Axis, "Loop"] = field(default_factory=dict)
    tiles: dict[Node, "Task"] = field(default_factory=dict)

    @property
    def recurrence(self) -> Recurrence | None:
        return self.target.recurrence if self.target else None


class Tasks:
    def __init__(self, outputs: list[Source], layout: Layout) -> None:
        self.layout = layout
        sources = [item for item in reachable(outputs) if isinstance(item, Source)]
        self.written = [source for source in sources if source.role != "input" and not source.ends]
        self._writes = {source: _ordered_writes(source) for source in self.written}
        self._in_cycle = self._find_cycles()
        self._uses = Counter(arg for each in reachable(self._roots(), _arguments) for arg in each.args)
        self._uses.update(self._roots())
        self._writes = {source: self._with_products_apart(source) for source in self.written}
        self._kept = self._choose_kept(reachable(self._roots(), _arguments))
        # In (a @ b) @ c, each tile of the result would compute whole rows of a @ b again. So such a factor is stored.
        self._held = {
            leaf
            for each in self._kept
            if each.reduced and not layout.is_small(each)
            for pair in self.computing(each).leaves.items()
            for leaf in pair
            if each.reduced & leaf.axes and each.axes - leaf.axes
        }

    def is_tiled(self, leaf: Node) -> bool:
        """Whether it is computed a tile at a time, in each loop that reads it."""
        return not (leaf.source or leaf in self._held or self.layout.is_small(leaf))

    def dim_order(self, source: Source) -> list[int]:
        """As it lies in memory, without dimensions of size 1."""
        dims = list(range(len(source.shape)))
        if source.recurrence:
            index = self._writes[source][0][0].at
            dims = self.layout.dim_order(index if len(axes_of(index)) == len(index) else whole(source.shape))
        return [dim for dim in dims if source.shape[dim] != ONE]

    def axis_order(self, kept: Node) -> Sequence[Axis]:
        return kept.data if kept.op == "copy" else self.layout.ordered(kept.axes)

    def computing(self, kept: Node) -> Task:
        space = kept.axes | kept.reduced
        if kept.op == "copy":
            return Task(kept, "copy", space, frozenset(), {kept.args[0]: kept.args[0]}, 2)
        if product := self._product(kept):
            method, a, b = product
            columns = self.layout.highest(kept.axes)
            is_ready = method == "whole" or self._is_padded_along(b, columns)
            packed = b if is_ready else _copy(b, [*self.layout.ordered(b.axes - {columns}), columns])
            return Task(kept, method, space, kept.reduced, {a: a, b: packed}, 1)
        return self._loop(kept, kept.args, space, kept.reduced)

    def writing(self, source: Source) -> list[Task]:
        tasks: list[Task] = []
        for (at, value), adds in self._writes[source]:
            space = self._space(source, at)
            if self._goes_straight(source, at, value, adds):
                task = self.computing(value)
            elif self._is_along(source, at, self.layout.highest(space)):
                task = self._loop(value, [value], space, frozenset())
            else:
                task = Task(value, "copy", space, frozenset(), {value: value}, 2)
            task.target, task.at, task.adds = source, at, adds
            for other in tasks if adds else ():
                differing = [
                    position for pair in zip(at, other.at, strict=True) if pair[0] != pair[1] for position in pair
                ]
                task.earlier[other] = other.reduced.union(axes_of(tuple(differing)))
            tasks.append(task)
        return tasks

    def _roots(self) -> list[Node]:
        return [write.value for writes in self._writes.values() for write, _ in writes]

    def _goes_straight(self, source: Source, at: Index, value: Node, adds: bool) -> bool:
        """Whether a reduction can leave its result in the target, with no temporary in between."""
        if not value.reduced or self._uses[value] > 1 or value.axes != self._space(source, at):
            return False
        if product := self._product(value):
            is_whole = product[0] == "whole"
            return not source.recurrence if is_whole else self._is_along(source, at, self.layout.highest(value.axes))
        vector = self.layout.highest(value.axes | value.reduced)
        return not adds and (vector in value.reduced or self._is_along(source, at, vector))

    def _with_products_apart(self, source: Source) -> list[tuple[Write, bool]]:
        """A product that is a term of a write becomes a write of its own, since a GEMM adds at no cost."""

        def terms_of(value: Node) -> list[Node]:
            is_sum = value.op == "add" and self._uses[value] == 1
            return [term for arg in value.args for term in terms_of(arg)] if is_sum else [value]

        first, then = [], []
        for (at, value), adds in self._writes[source]:
            terms = terms_of(value)
            if products := [term for term in terms if self._goes_straight(source, at, term, True)]:
                others = [term for term in terms if term not in products]
                value = added(others) if others else products.pop(0)
            first.append((Write(at, value), adds))
            then += [(Write(at, product), True) for product in products]
        return first + then

    def _loop(self, value: Node, roots: Sequence[Node], space: frozenset[Axis], reduced: frozenset[Axis]) -> Task:
        vector = self.layout.highest(space)
        inlined = reachable(roots, lambda each: () if self._is_leaf(each) else each.args)
        leaves = {each: each for each in inlined if self._is_leaf(each)}
        for leaf in leaves:
            if leaf.source and vector in leaf.axes and not self._is_along(leaf.source, leaf.data[1], vector):
                leaves[leaf] = _copy(leaf, self.layout.ordered(leaf.axes))
        computed = [each for each in dict.fromkeys([value, *inlined]) if each not in leaves]
        return Task(value, "loop", space, reduced, leaves, len(leaves) + sum(map(_cost, computed)) + 1)

    def _is_leaf(self, each: Node) -> bool:
        return each.op == "load" or each in self._kept

    def _space(self, source: Source, at: Index) -> frozenset[Axis]:
        return frozenset([*axes_of(at), *([source.recurrence.time] if source.recurrence else [])])

    def _is_along(self, source: Source, index: Index, axis: Axis | None) -> bool:
        dims = self.dim_order(source)
        return axis is None or not dims or index[dims[-1]].axis == axis

    def _is_padded_along(self, leaf: Node, axis: Axis | None) -> bool:
        if leaf.source:
            return (
                leaf.source.role != "input"
                and bool(leaf.source.shape)
                and self._is_along(leaf.source, leaf.data[1], axis)
            )
        return self.layout.highest(leaf.axes) == axis

    def _product(self, each: Node) -> tuple[Method, Node, Node] | None:
        """If it is a matrix product, how to multiply, and its factors. The second has the result's last axis."""
        if not (factors := self.layout.factors(each)):
            return None
        columns = self.layout.highest(each.axes)
        a, b = factors if columns in factors[1].axes else factors[::-1]
        if each not in self._in_cycle and all(map(self.layout.is_small, (each, a, b))):
            return "whole", a, b
        return None if columns in a.axes else ("tiles", a, b)

    def _find_cycles(self) -> set[Node]:
        """The nodes that a step must compute between its states and their next values."""
        updates: defaultdict[Recurrence, list[Node]] = defaultdict(list)
        for source in self.written:
            if source.recurrence:
                updates[source.recurrence] += [write.value for write, _ in self._writes[source]]
        found: set[Node] = set()
        for recurrence, values in updates.items():
            own: set[Node] = set()
            for each in reachable(values, _arguments):
                if (each.source and each.source.recurrence is recurrence) or not own.isdisjoint(each.args):
                    own.add(each)
            found |= own
        return found

    def _choose_kept(self, nodes: list[Node]) -> set[Node]:
        """The nodes that get a task of their own: reductions, factors of products, and costly work that is shared."""
        kept = {each for each in nodes if each.reduced}
        for each in nodes:
            kept.update((self._product(each) or ())[1:])
        readers: defaultdict[Node, set[object]] = defaultdict(set)
        broadcast = set()
        for source, writes in self._writes.items():
            for (at, value), _ in writes:
                space = self._space(source, at)
                readers[value].add((source, at))
                if not self._is_along(source, at, self.layout.highest(space)):
                    kept.add(value)
        for each in reversed(nodes):
            for arg in each.args:
                readers[arg] |= {each} if each in kept else readers[each]
                if arg.axes and arg.axes < each.axes:
                    broadcast.add(arg)
        uses = defaultdict(set)
        for each in nodes:
            for arg in each.args:
                uses[arg].add(each)
        inlined: dict[Node, frozenset[Node]] = {}
        for each in nodes:
            with_arguments = frozenset([each]).union(*(inlined[arg] for arg in each.args))
            cost = sum(map(_cost, with_arguments))
            # Of a chain that the same tasks compute, only the last node is kept.
            is_shared = len(readers[each]) > 1 and not any(
                user not in kept and readers[user] == readers[each] and user.axes == each.axes for user in uses[each]
            )
            if each.axes and ((is_shared and cost >= SHARED_COST) or (each in broadcast and cost >= BROADCAST_COST)):
                kept.add(each)
            inlined[each] = frozenset() if each in kept else with_arguments
        return {each for each in kept if each.op != "load"}


def _arguments(each: Node) -> tuple[Node, ...]:
    return each.args


def _cost(each: Node) -> int:
    return PRIMITIVES[each.op].cost if each.op in PRIMITIVES else 0


def _copy(leaf: Node, order: Sequence[Axis | None]) -> Node:
    return node("copy", (leaf,), tuple(order), leaf.kind, leaf.axes)


def _ordered_writes(source: Source) -> list[tuple[Write, bool]]:
    """First writes that set every element once, and then, marked True, those that add to them."""
    by_index = defaultdict(list)
    for at, value in source.writes:
        by_index[at].append(value)
    writes = [Write(at, added(values)) for at, values in by_index.items()]
    if not (setting := next(_covers(writes, source.shape), None)):
        time = source.recurrence.time if source.recurrence else None
        setting = [Write(whole(source.shape, [time]), constant(0, source.kind))]
    return [*((write, False) for write in setting), *((write, True) for write in writes if write not in setting)]


def _covers(writes: list[Write], shape: tuple[Size, ...], dim: int = 0, start: Size = ZERO) -> Iterator[list[Write]]:
    """Sets of these writes that tile the shape from `start` of `dim` on."""
    if dim == len(shape) or start == shape[dim] != ZERO:
        if writes:
            yield writes[:1] if dim == len(shape) else []
        return
    for length in dict.fromkeys(_length(write.at[dim]) for write in writes if write.at[dim].offset == start):
        layer = [write for write in writes if (write.at[dim].offset, _length(write.at[dim])) == (start, length)]
        inner = None if length == ZERO else next(_covers(layer, shape, dim + 1), None)
        if inner and (rest := next(_covers(writes, shape, dim, start + length), None)) is not None:
            yield inner + rest


def _length(position: Position) -> Size:
    return position.axis.size if position.axis else ONE
