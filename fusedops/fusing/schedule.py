"""Puts tasks into loops over blocks of their axes.

A small node, one no larger than the op's own tensors, is computed once. A large one, such as a distance for every
pair, exists only as a tile: it is computed again in each loop that reads it. Tasks share a loop as long as none needs
another's finished reduction over the loop's axis, so that what one writes is still in cache for the next.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fusedops.fusing.graph import Node, Recurrence, Source, reachable
from fusedops.fusing.sizes import ZERO, Axis, Index, Position, whole
from fusedops.fusing.tasks import Barrier, Task, Tasks

MAX_PARALLEL_AXES = 8  # Grid::kMostAxes


@dataclass(eq=False)
class Loop:
    """The blocks of an axis. A scan's has one step for a block, and gives direct access to `states`."""

    axis: Axis
    number: int
    states: list[Source] | None = None


@dataclass(eq=False)
class Nest:
    """Loops, one inside the other. `reducing` are the tasks whose partial results are merged after them."""

    loops: list[Loop]
    is_parallel: bool
    reducing: list[Task]
    body: list["Item"] = field(default_factory=list)


@dataclass(eq=False)
class Steps:
    """A scan's loop, for one block of the `batch` axes. Its backward may `replay` the forward's matrix states."""

    recurrence: Recurrence
    nest: Nest
    batch: dict[Axis, Loop]
    indices: dict[Source, Index]  # of each state as a whole
    replay: Nest | None


# A list of tasks is one statement: a single pass over their common space.
Item = Nest | Steps | list[Task]


def tasks_in(items: Iterable[Item]) -> Iterator[Task]:
    for item in items:
        if isinstance(item, Steps):
            yield from tasks_in(filter(None, (item.replay, item.nest)))
        else:
            yield from tasks_in(item.body) if isinstance(item, Nest) else item


class Schedule:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks, self._layout = tasks, tasks.layout
        self._numbers = itertools.count()
        self._writes = {source: tasks.writing(source) for source in tasks.written}
        self._reducing: set[Task] = set()
        self._reads_of_tiles: dict[Node, dict[Node, frozenset[Axis]]] = {}
        self.small: dict[Node, Task] = {}
        roots = [task for writes in self._writes.values() for task in writes]
        self.items = self._with_recurrences(reachable(roots, self._waits))

    def _reads(self, task: Task) -> dict[Node, frozenset[Axis]]:
        """What it reads from memory, also through the large nodes that it computes in tiles.

        Each comes with the axes that those large nodes reduce on the way.
        """
        found: defaultdict[Node, frozenset[Axis]] = defaultdict(frozenset)
        for leaf in task.leaves.values():
            if leaf in task.tiles or not self._tasks.is_tiled(leaf):
                found[leaf] |= frozenset()
                continue
            if leaf not in self._reads_of_tiles:
                self._reads_of_tiles[leaf] = self._reads(self._tasks.computing(leaf))
            for each, axes in self._reads_of_tiles[leaf].items():
                found[each] |= axes | leaf.reduced
        return found

    def _waits(self, task: Task) -> dict[Task, Barrier]:
        """The tasks that come before it, leaving out the steps that give it a state."""
        waits = dict(task.earlier)
        if task.target and task.target.first:
            waits |= dict.fromkeys(self._writers(task.target.first))
        for leaf, axes in self._reads(task).items():
            if not leaf.source:
                if leaf not in task.tiles and leaf not in self.small:
                    self.small[leaf] = self._tasks.computing(leaf)
                waits[task.tiles.get(leaf) or self.small[leaf]] = axes | leaf.reduced
            elif not leaf.source.recurrence:
                waits |= dict.fromkeys(self._writers(leaf.source))
        return waits

    def _writers(self, source: Source) -> list[Task]:
        return self._writes.get(source.ends or source, [])

    def _states_read(self, task: Task) -> dict[Node, frozenset[Axis]]:
        return {leaf: axes for leaf, axes in self._reads(task).items() if leaf.source and leaf.source.recurrence}

    def _recurrences_of(self, task: Task) -> set[Recurrence | None]:
        return {task.recurrence, *(leaf.data[0].recurrence for leaf in self._states_read(task))}

    def _ready(self, pending: list[Task], admits: Callable[[Task], bool], axes: Iterable[Axis] | None) -> list[Task]:
        """The admitted tasks that can run now, in one loop over these axes. None stands for no common loop."""
        waiting, group, cut = set(pending), dict[Task, None](), frozenset(axes or ())
        for task in pending:
            if admits(task) and all(
                other not in waiting
                or (other in group and (axes is None or (barrier is not None and not barrier & cut)))
                for other, barrier in self._waits(task).items()
            ):
                group[task] = None
        return list(group)

    def _with_recurrences(self, tasks: list[Task]) -> list[Item]:
        updates: defaultdict[Any, list[Task]] = defaultdict(list)
        for task in tasks:
            if task.recurrence:
                updates[task.recurrence].append(task)
        if not updates:
            return self._nest(tasks, is_top=True)
        before = {
            task: [*self._waits(task), *(each for loop in self._recurrences_of(task) for each in updates.get(loop, ()))]
            for task in tasks
        }
        after = defaultdict(list)
        for task in tasks:
            for other in before[task]:
                after[other].append(task)
        followers = {loop: set(reachable(own, after.__getitem__)) for loop, own in updates.items()}

        def must_replay(loop: Recurrence) -> bool:
            both = {loop, loop.differentiates}
            return bool(loop.differentiates) and any(both <= self._recurrences_of(task) for task in tasks)

        # A task that reads a state beside its gradient needs the backward loop to come last, and to replay the forward.
        free = [loop for loop in updates if all(task.recurrence in (None, loop) for task in followers[loop])]
        last = max(free, key=lambda loop: (must_replay(loop), not loop.differentiates))
        later = followers[last]
        forward = last.differentiates if must_replay(last) else None
        if forward in followers:  # whatever else reads its states can do so from the replay
            later |= followers[forward] - set(reachable(later, lambda task: before.get(task, ())))
        # Elementwise work that only the steps read gains nothing outside the loop, and would need memory there.
        for task in reversed(tasks):
            is_elementwise = task.method == "loop" and not (task.reduced or task.target)
            if is_elementwise and all(other in later and other.space == task.space for other in after[task]):
                later |= {task} if last.time in task.space and after[task] else set()
        items = self._with_recurrences([task for task in tasks if task not in later])
        pending = [task for task in tasks if task in later]
        scan, group = self._scan(last, forward, pending)
        return [*items, scan, *self._with_recurrences(_without(pending, group))]

    def _scan(self, recurrence: Recurrence, forward: Recurrence | None, pending: list[Task]) -> tuple[Nest, list[Task]]:
        time = recurrence.time
        states, replayed = (
            [each for each in self._writes if loop and each.recurrence is loop] for loop in (recurrence, forward)
        )
        replay = [task for state in replayed for task in self._tasks.writing(state)]
        updates = [task for task in pending if task.recurrence is recurrence]
        unfinished = {task.recurrence for task in pending} - {recurrence, None}

        def group_for(batch: dict[Axis, dict[Source, int]]) -> list[Task] | None:
            """`batch` has, for each axis, the dimension of each state that it runs over."""

            def is_in_block(state: Source | None, index: Index) -> bool:
                return all(
                    state not in dims or index[dims[state]] == Position(ZERO, axis) for axis, dims in batch.items()
                )

            def admits(task: Task) -> bool:
                reads = self._states_read(task).items()
                return (
                    task.method != "whole"
                    and task.space >= {time, *batch}
                    and not unfinished & self._recurrences_of(task)
                    and is_in_block(task.target, task.at)
                    and all(is_in_block(*leaf.data) and axes.isdisjoint(batch) for leaf, axes in reads)
                    and not any(time in axes and leaf.source in states for leaf, axes in reads)
                )

            group = self._ready(pending, admits, [time, *batch])
            return group if set(updates) <= set(group) and all(map(admits, replay)) else None

        def matrix_readers(group: list[Task]) -> int:
            return sum(not all(map(self._layout.is_small, self._states_read(task))) for task in group)

        # Threads share the axes along which the states are independent. An axis is left out if it would push a reader
        # of a matrix state out of the loop, since that state would then be stored for every step.
        batch: dict[Axis, dict[Source, int]] = {}
        group = group_for(batch)
        assert group is not None
        for axis in self._layout.ordered(updates[0].space - {time})[:MAX_PARALLEL_AXES]:
            own = Position(ZERO, axis)
            dims = {
                state: at.index(own)
                for state in (*states, *replayed)
                if own in (at := self._writes[state][0].at) and state.shape[at.index(own)] == axis.size
            }
            is_useful = not (batch and self._layout.times_reduced[axis])  # or its sums would cross the blocks
            wider = is_useful and len(dims) == len(states) + len(replayed) and group_for(batch | {axis: dims})
            if wider and matrix_readers(wider) == matrix_readers(group):
                batch[axis], group = dims, wider

        outer = self._enter([*group, *replay], list(batch), is_parallel=True)
        indices = {}
        for state in (*states, *replayed):
            shared = {dims[state]: Position(ZERO, axis) for axis, dims in batch.items()}
            indices[state] = tuple(shared.get(dim, at) for dim, at in enumerate(whole(state.shape, [time, *batch])))
        nests = []
        for tasks, visible in ((group, states + replayed), (replay, replayed)):
            nests.append(nest := self._enter(tasks, [time], is_parallel=False))
            nest.loops[0].states = visible
            nest.body = self._nest(tasks, is_top=False)
        loops = {loop.axis: loop for loop in outer.loops}
        outer.body = [Steps(recurrence, nests[0], loops, indices, nests[1] if replay else None)]
        return outer, group

    def _enter(self, tasks: list[Task], axes: list[Axis], is_parallel: bool) -> Nest:
        reducing = [task for task in tasks if task not in self._reducing and not task.reduced.isdisjoint(axes)]
        self._reducing.update(reducing)
        nest = Nest([Loop(axis, next(self._numbers)) for axis in axes], is_parallel, reducing)
        for task in tasks:
            task.window |= {loop.axis: loop for loop in nest.loops}
        return nest

    def _nest(self, tasks: list[Task], is_top: bool) -> list[Item]:
        pending = tasks if is_top else self._with_tiles(tasks)
        items: list[Item] = []
        while axes := self._choose_axes(pending, is_top):

            def runs_over_axes(task: Task, axes: list[Axis] = axes) -> bool:
                return task.method != "whole" and all(axis in task.space and axis not in task.window for axis in axes)

            if group := self._ready(pending, lambda task: not runs_over_axes(task), None):
                items += self._nest(group, is_top)
            else:
                group = self._ready(pending, runs_over_axes, axes)
                items.append(nest := self._enter(group, axes, is_top))
                nest.body = self._nest(group, is_top=False)
            pending = _without(pending, group)
        return items + self._statements(pending)

    def _untiled(self, task: Task) -> list[Node]:
        return [leaf for leaf in task.leaves.values() if leaf not in task.tiles and self._tasks.is_tiled(leaf)]

    def _with_tiles(self, tasks: list[Task]) -> list[Task]:
        """Adds a task for each large node of which the loops so far leave only a tile."""
        made: dict[tuple[object, ...], Task] = {}
        ordered: list[Task] = []

        def visit(task: Task) -> None:
            for leaf in self._untiled(task):
                window = {axis: loop for axis, loop in task.window.items() if axis in leaf.axes}
                free = leaf.axes.difference(window)
                is_one_step = any(loop.states is not None for loop in window.values())
                if not free or (is_one_step and self._layout.fits(free)):
                    key = (leaf, frozenset(window.values()))
                    if key not in made:
                        made[key] = self._tasks.computing(leaf)
                        made[key].window = window
                        visit(made[key])
                    task.tiles[leaf] = made[key]
            ordered.append(task)

        for task in tasks:
            visit(task)
        return ordered

    def _choose_axes(self, tasks: list[Task], is_top: bool) -> list[Axis]:
        """For the next loop. Outside all others it is the one that threads share."""
        large = [(task, leaf) for task in tasks for leaf in self._untiled(task)]
        if large:
            task, leaf = max(large, key=lambda pair: len(pair[1].axes))
            axes = leaf.axes.difference(task.window)
            axes = axes.intersection(*(each.axes for _, each in large)) or axes
        elif is_top:
            spaces = (task.space for task in tasks if task.method != "whole")
            axes = max(spaces, key=len, default=frozenset())
        else:
            return []
        # An axis that nothing reduces lets every task stay in one loop.
        fewest = min((self._layout.times_reduced[axis] for axis in axes), default=0)
        best = self._layout.ordered(axis for axis in axes if self._layout.times_reduced[axis] == fewest)
        return best[: MAX_PARALLEL_AXES if is_top else 1]

    def _statements(self, pending: list[Task]) -> list[Item]:
        statements: list[Item] = []
        while pending:
            waiting = set(pending)
            ready = [task for task in pending if waiting.isdisjoint(self._waits(task))]
            # Products and lesser shapes come first, so that more of the large loops are ready together.
            first = min(ready, key=lambda task: (task.method == "loop", len(task.space)))
            statements.append(group := self._sharing(first, pending) if first.method == "loop" else [first])
            pending = _without(pending, group)
        return statements

    def _sharing(self, first: Task, pending: list[Task]) -> list[Task]:
        """The tasks that can share its pass. Those that reduce must reduce the same axes."""

        def is_strided(task: Task) -> bool:
            """A sum across blocks of an outer axis strides through memory, which should not slow the others."""
            inner = self._layout.ordered(task.space - task.reduced)[:-1]
            outer = [axis for axis in task.reduced & task.window.keys() if task.window[axis].states is None]
            return any(self._layout.rank(a) < self._layout.rank(b) for a in outer for b in inner)

        def is_alike(task: Task) -> bool:
            return task.method == "loop" and (task.space, task.window, is_strided(task)) == (
                first.space,
                first.window,
                is_strided(first),
            )

        candidates = [first, *self._ready(pending, is_alike, first.space)]
        reduced = next((task.reduced for task in candidates if task.reduced), None)
        return self._ready(
            pending, lambda task: is_alike(task) and (not task.reduced or task.reduced == reduced), first.space
        )


def _without(tasks: list[Task], done: list[Task]) -> list[Task]:
    gone = set(done)
    return [task for task in tasks if task not in gone]
