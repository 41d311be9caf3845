"""Gives each task's result a buffer, as small and as local as its readers allow, and finds which outputs need it."""

from collections import defaultdict
from dataclasses import dataclass, field

from fusedops.fusing.graph import Kind, Node, Source, load
from fusedops.fusing.schedule import Item, Loop, Nest, Schedule, Steps
from fusedops.fusing.sizes import ZERO, Axis, Index, Position, Size, axes_of
from fusedops.fusing.tasks import Task, Tasks


@dataclass(eq=False, repr=False)
class Buffer:
    """A dimension in `blocked` holds only the current block of that loop. `layers` is C++: a count of copies."""

    shape: list[Size]
    element: str  # its C++ type
    source: Source | None = None  # if it is an input or an output of the op
    blocked: dict[int, Loop] = field(default_factory=dict)
    region: Nest | None = None  # the parallel loop, if each worker has one of its own
    layers: str | None = None
    needed_by: int = 0  # the outputs, as bits
    name: str = ""


@dataclass(eq=False)
class Access:
    buffer: Buffer
    index: Index
    window: dict[Axis, Loop]
    layer: str | None = None


@dataclass(eq=False)
class Plan:
    """Where a task reads and writes.

    `result` is None if only its own statement reads it. A task that reduces across blocks writes one worker's share to
    `partial`, and `merged` covers the shares of all workers.
    """

    region: Nest | None
    statement: list[Task]
    operands: dict[Node, Access] = field(default_factory=dict)
    inputs: list[Task] = field(default_factory=list)  # within its statement
    result: Access | None = None
    partial: Access | None = None
    merged: Access | None = None
    needed_by: int = 0


def element_of(kind: Kind) -> str:
    return "int64_t" if kind == "int" else "T"


class Memory:
    def __init__(self, tasks: Tasks, schedule: Schedule) -> None:
        self._tasks = tasks
        self.plans: dict[Task, Plan] = {}
        self.around: dict[Steps, tuple[list[Task], list[Task]]] = {}  # the copies before and after the steps
        self._buffers: dict[object, Buffer] = {}
        self._steps: dict[Source, tuple[Steps, Nest]] = {}
        self._merges: dict[Task, tuple[Nest, Nest | None, dict[Axis, Loop]]] = {}
        self._owners: dict[Loop, Steps] = {}
        self._collect(schedule.items, None, {})
        readers = defaultdict(list)
        for task, plan in list(self.plans.items()):
            for leaf, held in task.leaves.items():
                if held.source:
                    plan.operands[leaf] = self._access(held.source, held.data[1], task.window, "now")
                elif (producer := task.tiles.get(held) or schedule.small[held]) in plan.statement:
                    plan.inputs.append(producer)
                else:
                    readers[producer].append((task, leaf))
            if task.target:
                plan.result = self._access(task.target, task.at, self._place_of_result(task)[1], "next")
        for producer, uses in readers.items():
            self._keep(producer, uses)
        for task in self._merges:
            self._add_partial(task)
        self._find_needs()

    def _collect(self, items: list[Item], region: Nest | None, window: dict[Axis, Loop]) -> None:
        for item in items:
            if isinstance(item, Nest):
                self._merges |= dict.fromkeys(item.reducing, (item, region, window))
                inner = window | {loop.axis: loop for loop in item.loops}
                self._collect(item.body, item if item.is_parallel else region, inner)
            elif isinstance(item, Steps):
                assert region
                self._add_states(item, region)
                self._collect([each for each in (item.replay, item.nest) if each], region, window)
            else:
                self.plans |= {task: Plan(region, item) for task in item}

    def _add_states(self, steps: Steps, region: Nest) -> None:
        self._owners |= {nest.loops[0]: steps for nest in (steps.nest, steps.replay) if nest}
        before, after = self.around.setdefault(steps, ([], []))
        count = steps.recurrence.time.size.cpp
        for state, index in steps.indices.items():
            assert state.first and state.last
            dims = self._tasks.dim_order(state)
            is_own = state.recurrence is steps.recurrence
            blocked = {at: steps.batch[axis] for at, dim in enumerate(dims) if (axis := index[dim].axis) in steps.batch}
            layers = "2" if is_own else f"Replay::slots({count})"
            buffer = Buffer([state.shape[dim] for dim in dims], element_of(state.kind), None, blocked, region, layers)
            self._buffers[steps, state] = buffer
            inside = tuple(index[dim] for dim in dims)
            start, end = (Access(buffer, inside, steps.batch, layer) for layer in ("0", f"{count} % 2"))
            before.append(self._copy(self._access(state.first, index, steps.batch), start, index, region))
            if is_own:
                self._steps[state] = steps, region
                after.append(self._copy(end, self._access(state.last, index, steps.batch), index, region))

    def _copy(self, origin: Access, target: Access, index: Index, region: Nest) -> Task:
        value = load(Source("temporary", (), "real"), ())  # only a key for its one operand
        task = Task(value, "copy", frozenset(axes_of(index)), frozenset(), {}, 2, window=target.window)
        self.plans[task] = Plan(region, [task], {value: origin}, result=target)
        return task

    def _access(self, source: Source, index: Index, window: dict[Axis, Loop], layer: str = "") -> Access:
        dims = self._tasks.dim_order(source)
        inside = tuple(index[dim] for dim in dims)
        shape = [source.shape[dim] for dim in dims]
        if not source.recurrence:
            if source not in self._buffers:
                self._buffers[source] = Buffer(
                    shape, element_of(source.kind), source if source.role != "temporary" else None
                )
            return Access(self._buffers[source], inside, window)
        time = source.recurrence.time
        if (loop := window.get(time)) and source in (loop.states or ()):
            steps = self._owners[loop]
            is_replayed = loop is steps.nest.loops[0] and source.recurrence is not steps.recurrence
            return Access(self._buffers[steps, source], inside, window, "replayed" if is_replayed else layer)
        if source not in self._buffers:  # it is read outside its loop, which must then store every step's
            self._buffers[source] = Buffer([time.size, *shape], element_of(source.kind))
            steps, region = self._steps[source]
            own, step = steps.indices[source], steps.batch | {time: steps.nest.loops[0]}
            history = Access(self._buffers[source], (Position(ZERO, time), *(own[dim] for dim in dims)), step)
            steps.nest.body.append([self._copy(self._access(source, own, step, "now"), history, own, region)])
        return Access(self._buffers[source], (Position(ZERO, time), *inside), window)

    def _place_of_result(self, task: Task) -> tuple[Nest | None, dict[Axis, Loop]]:
        """The parallel loop and the blocks within which it is written: for a merge, those outside its loop."""
        _, region, window = self._merges.get(task) or (None, self.plans[task].region, task.window)
        return region, {axis: loop for axis, loop in window.items() if task.window.get(axis) is loop}

    def _temporary(self, task: Task, element: str) -> tuple[Buffer, Index]:
        axes = self._tasks.axis_order(task.value)
        region, window = self._place_of_result(task)
        blocked = {at: window[axis] for at, axis in enumerate(axes) if axis in window}
        buffer = Buffer([axis.size for axis in axes], element, None, blocked, region)
        return buffer, tuple(Position(ZERO, axis) for axis in axes)

    def _keep(self, producer: Task, uses: list[tuple[Task, Node]]) -> None:
        buffer, index = self._temporary(producer, element_of(producer.value.kind))
        self.plans[producer].result = Access(buffer, index, self._place_of_result(producer)[1])
        for task, leaf in uses:
            buffer.blocked = {at: loop for at, loop in buffer.blocked.items() if task.window.get(loop.axis) is loop}
            buffer.region = buffer.region if self.plans[task].region is buffer.region else None
            self.plans[task].operands[leaf] = Access(buffer, index, task.window)

    def _add_partial(self, task: Task) -> None:
        # Sums across blocks are many, so they are in float64. A product's are in its own type, as in any GEMM.
        is_wide = task.value.op == "sum" and task.value.kind == "real" and task.method == "loop"
        buffer, index = self._temporary(task, "double" if is_wide else element_of(task.value.kind))
        nest, plan = self._merges[task][0], self.plans[task]
        bits = sum(1 << at for at, loop in enumerate(nest.loops) if loop.axis in task.reduced)
        buffer.layers, own = (
            (f"grid.copies({bits})", f"grid.copy_of(worker, {bits})") if nest.is_parallel else ("1", "0")
        )
        plan.partial = Access(buffer, index, task.window, own)
        plan.merged = Access(buffer, index, self._place_of_result(task)[1], "0")

    def _find_needs(self) -> None:
        for buffer in self._buffers.values():
            if buffer.source and buffer.source.role == "output":
                buffer.needed_by = 1 << buffer.source.slot
        is_settled = False
        while not is_settled:  # a state's needs go around its loop
            is_settled = True
            for plan in reversed(self.plans.values()):
                plan.needed_by |= plan.result.buffer.needed_by if plan.result else 0
                read: list[Buffer | Plan] = [access.buffer for access in plan.operands.values()]
                for each in read + [self.plans[task] for task in plan.inputs]:
                    is_settled &= each.needed_by | plan.needed_by == each.needed_by
                    each.needed_by |= plan.needed_by
