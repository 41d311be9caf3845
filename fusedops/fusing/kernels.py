"""The C++ of one pass: its buffers, its loops over blocks and steps, and its calls of statements and of the toolkit."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack

from fusedops.fusing.graph import Source
from fusedops.fusing.layout import Layout
from fusedops.fusing.memory import Access, Buffer, Memory
from fusedops.fusing.schedule import Item, Loop, Nest, Schedule, Steps, tasks_in
from fusedops.fusing.sizes import Axis, axes_of
from fusedops.fusing.statements import NEAR, OPERATIONS, Prefetch, Statement
from fusedops.fusing.tasks import Task, Tasks
from fusedops.fusing.text import Lines, extent, pointer, stride, wants

# A function's parameters and body, and its name. Equal statements of any pass are compiled once.
Functions = dict[tuple[tuple[str, ...], tuple[str, ...]], str]


def kernel_body(outputs: list[Source], layout: Layout, functions: Functions) -> list[str]:
    return _Kernel(outputs, layout, functions).lines.lines


class _Kernel:
    def __init__(self, outputs: list[Source], layout: Layout, functions: Functions) -> None:
        tasks = Tasks(outputs, layout)
        schedule = Schedule(tasks)
        self._memory = Memory(tasks, schedule)
        self._plans = {task: plan for task, plan in self._memory.plans.items() if plan.needed_by}
        self._layout, self._functions = layout, functions
        self.lines = Lines()
        # A statement reads all its operands, so a buffer must exist whenever any task beside its reader runs.
        self._buffers: defaultdict[Buffer, int] = defaultdict(int)
        for task, plan in self._plans.items():
            for access in self._accesses(task):
                self._buffers[access.buffer] |= self._needed_by(plan.statement)
        for number, buffer in enumerate(self._buffers):
            buffer.name = f"{buffer.source.role}{buffer.source.slot}" if buffer.source else f"buffer{number}"
        self._shared_partials = {
            plan.partial.buffer for plan in self._plans.values() if plan.partial and not plan.partial.buffer.region
        }
        self._roles: dict[Axis, set[str]] = {}
        self._blocks: dict[Axis, str] = {}
        self._ahead: defaultdict[Task, list[Prefetch]] = defaultdict(list)  # by a statement's first task
        self._choose_blocks()
        self._declare(each for each in self._buffers if not each.region and each not in self._shared_partials)
        self._items(schedule.items, 0)

    def _accesses(self, task: Task) -> list[Access]:
        plan = self._plans[task]
        return [*plan.operands.values(), *(each for each in (plan.partial, plan.result) if each)]

    def _needed_by(self, tasks: Iterable[Task]) -> int:
        bits = 0
        for task in tasks:
            bits |= self._memory.plans[task].needed_by
        return bits

    def _choose_blocks(self) -> None:
        """One length for each axis, so that a tile that is computed twice has the same bits both times."""
        tiled = {task: {axis for axis, loop in task.window.items() if loop.states is None} for task in self._plans}
        for axis in self._layout.ordered(set().union(*tiled.values()))[::-1]:
            roles, footprints = set(), {"1.0": None}
            own = [task for task in tiled if axis in tiled[task]]
            for task in own:
                is_product = task.method == "tiles"
                if axis != self._layout.highest(task.value.axes if is_product else task.space):
                    is_summed = task.method == "loop" and axis in task.reduced
                    roles.add(
                        "kMultiplied" if is_product else "kCrossed" if is_summed or task.method == "copy" else "0"
                    )
                elif not any(task.space < other.space and other.method == "loop" for other in own):
                    roles.add("kVectorised")  # a loop over each row's few numbers does not decide
                if not (task.target or self._layout.is_small(task.value)) and tiled[task] == task.window.keys():
                    roles.add("kPaired")
                for axes in (axes_of(access.index) for access in self._accesses(task)):
                    # Blocks of the lower axes are chosen later, and may be as short as 1.
                    inner = [
                        other
                        for other in axes
                        if other not in task.window or (other in self._blocks and other in tiled[task])
                    ]
                    if axis in axes:
                        lengths = [self._blocks[other] if other in task.window else other.size.cpp for other in inner]
                        footprints[" * ".join(["1.0", *lengths])] = None
            self._roles[axis], self._blocks[axis] = roles, f"block{len(self._blocks)}"
            arguments = (
                f"{axis.size.cpp}, std::max({{{', '.join(footprints)}}}), {' | '.join(sorted(roles - {'0'})) or 0}"
            )
            self.lines.add(f"const int64_t {self._blocks[axis]} = block_length({arguments});")

    def _extents(self, buffer: Buffer) -> list[str]:
        blocked = {
            dim: "1" if loop.states is not None else self._blocks[loop.axis] for dim, loop in buffer.blocked.items()
        }
        return [blocked.get(dim, size.cpp) for dim, size in enumerate(buffer.shape)]

    def _declare(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            extents = ", ".join(self._extents(buffer))
            if source := buffer.source:
                element = f"{'const ' * (source.role == 'input')}{buffer.element}"
                data = f"call.{source.role}<{buffer.element}>({source.slot})"
                self.lines.add(f"const View<{element}> {buffer.name}({data}, {{{extents}}});")
            else:
                arguments = (
                    f"{wants(self._buffers[buffer])}, {{{extents}}}{f', {buffer.layers}' if buffer.layers else ''}"
                )
                self.lines.add(f"const Temporary<{buffer.element}> {buffer.name}({arguments});")

    def _items(self, items: Iterable[Item], checked: int) -> None:
        """`checked` are the outputs of which one is known to be wanted."""
        for item in items:
            tasks = [task for task in tasks_in([item]) if task in self._plans]
            if isinstance(item, Steps) or (isinstance(item, Nest) and isinstance(item.body[0], Steps)):
                steps = item if isinstance(item, Steps) else item.body[0]
                assert isinstance(steps, Steps)
                tasks += [task for side in self._memory.around[steps] for task in side if task in self._plans]
            if needed_by := self._needed_by(tasks):
                with ExitStack() as stack:
                    if needed_by != checked:
                        stack.enter_context(self.lines.block(f"if ({wants(needed_by)})"))
                    if isinstance(item, Steps):
                        self._steps(item, needed_by)
                    elif isinstance(item, Nest):
                        (self._parallel if item.is_parallel else self._serial)(item, needed_by)
                    else:
                        self._statement(tasks)

    def _parallel(self, nest: Nest, checked: int) -> None:
        lines = self.lines
        partials = [plan.partial.buffer for task in nest.reducing if (plan := self._plans.get(task)) and plan.partial]
        tasks = [task for task, plan in self._plans.items() if plan.region is nest]
        costs: defaultdict[str, int] = defaultdict(int)
        for task in tasks:
            costs[" * ".join(["1.0", *(axis.size.cpp for axis in sorted(task.space))])] += task.cost
        work = " + ".join(f"{volume} * {cost}" for volume, cost in costs.items())
        private = " + ".join(" * ".join([f"double(sizeof({each.element}))", *self._extents(each)]) for each in partials)
        axes = ", ".join(f"{{{loop.axis.size.cpp}, {self._unit(loop.axis)}}}" for loop in nest.loops)
        if nest.loops:
            self._choose_prefetches(nest)
        with lines.block(""):
            lines.add(f"const Grid grid({{{axes}}}, {work}, {private or 0});")
            self._declare(partials)
            self._start_reductions(nest)
            with lines.block("parallel_workers(grid.workers(), [&](int worker)", ");"), ExitStack() as stack:
                self._declare(buffer for buffer in self._buffers if buffer.region is nest)
                for at, loop in enumerate(nest.loops):
                    stack.enter_context(lines.block(self._over_blocks(loop, f"grid.share(worker, {at})")))
                self._items(nest.body, checked)
            self._finish_reductions(nest)

    def _choose_prefetches(self, nest: Nest) -> None:
        """A store to a line that is not in the cache stalls, so the op's tensors are fetched a little ahead.

        Where a block takes several passes, the first waits for memory and the others leave it idle. So the longest of
        the others fetches the inputs' next block.
        """
        axis = nest.loops[-1].axis
        users: defaultdict[Buffer, list[tuple[list[Task], list[Access]]]] = defaultdict(list)
        for item in nest.body:
            tasks = [task for task in item if task in self._plans] if isinstance(item, list) else []
            if tasks and tasks[0].method == "loop":
                streams = defaultdict(list)
                for access in (each for task in tasks for each in self._accesses(task)):
                    if access.buffer.source and set(axes_of(access.index)) == tasks[0].space:
                        streams[access.buffer].append(access)
                for buffer, accesses in streams.items():
                    users[buffer].append((tasks, accesses))
        for first, *later in users.values():
            tasks, accesses = max(later, key=lambda user: sum(task.cost for task in user[0]), default=first)
            is_next_block = bool(later) and axis != self._layout.highest(tasks[0].space)
            for access in accesses:
                distance = f"{self._blocks[axis]} * {stride(access, axis)}" if is_next_block else NEAR
                self._ahead[tasks[0]].append((access, distance))

    def _unit(self, axis: Axis) -> str:
        roles = self._roles[axis]
        return self._blocks[axis] if "kPaired" in roles else "kLanes<float>" if "kVectorised" in roles else "1"

    def _over_blocks(self, loop: Loop, whole: str) -> str:
        return f"for (const Range range{loop.number} : Blocks({whole}, {self._blocks[loop.axis]}))"

    def _serial(self, nest: Nest, checked: int) -> None:
        (loop,) = nest.loops
        self._start_reductions(nest)
        with self.lines.block(self._over_blocks(loop, f"{{0, {loop.axis.size.cpp}}}")):
            self._items(nest.body, checked)
        self._finish_reductions(nest)

    def _steps(self, steps: Steps, checked: int) -> None:
        lines, count = self.lines, steps.recurrence.time.size.cpp

        def at_step(nest: Nest, is_reversed: bool) -> None:
            time = f"{count} - 1 - step" if is_reversed else "step"
            lines.add(f"const Range range{nest.loops[0].number} = one_step({time});")
            self._items(nest.body, checked)

        before, after = self._memory.around[steps]
        self._items(([task] for task in before), checked)
        self._start_reductions(steps.nest)
        if steps.replay:
            lines.add(f"Replay replay({count});")
            with lines.block("const auto advance = [&](int64_t step, int64_t now, int64_t next)", ";"):
                at_step(steps.replay, not steps.recurrence.reverse)
        with lines.block(f"for (int64_t step = 0, now = 0, next = 1; step < {count}; ++step, std::swap(now, next))"):
            if steps.replay:
                lines.add(f"const int64_t replayed = replay.seek({count} - 1 - step, advance);")
            at_step(steps.nest, steps.recurrence.reverse)
        self._finish_reductions(steps.nest)
        self._items(([task] for task in after), checked)

    def _start_reductions(self, nest: Nest) -> None:
        for task in nest.reducing:
            if (plan := self._plans.get(task)) and plan.partial:
                self.lines.add(f"{plan.partial.buffer.name}.reset({OPERATIONS[task.value.op]}{{}});")

    def _finish_reductions(self, nest: Nest) -> None:
        for task in nest.reducing:
            if (plan := self._plans.get(task)) and plan.merged and plan.result:
                partial = plan.merged.buffer
                dims = _dims(axes_of(plan.result.index), plan.result.window, plan.result, plan.merged)
                arguments = f"{pointer(plan.result)}, {pointer(plan.merged)}, {dims}, "
                arguments += f"{partial.layers}, {partial.name}.stride(0), {str(task.adds).lower()}"
                self.lines.add(f"if ({wants(plan.needed_by)}) merge<{OPERATIONS[task.value.op]}>({arguments});")

    def _statement(self, tasks: list[Task]) -> None:
        task = tasks[0]
        if task.method == "loop":
            statement = Statement(tasks, self._plans, self._layout, self._ahead[task])
            key = (tuple(statement.parameters), tuple(statement.body))
            name = self._functions.setdefault(key, f"loop{len(self._functions)}")
            self.lines.add(f"{name}<T>({', '.join(statement.arguments)});")
            return
        plan = self._plans[task]
        out = plan.partial or plan.result
        assert out
        adds = str(task.adds or bool(plan.partial)).lower()
        operands = [plan.operands[leaf] for leaf in task.leaves] or list(plan.operands.values())
        pointers = ", ".join(map(pointer, (out, *operands)))
        if task.method == "copy":
            self.lines.add(f"copy({pointers}, {_dims(axes_of(out.index), task.window, out, *operands)}, {adds});")
            return
        a, b = (leaf.axes for leaf in task.leaves)
        kept = task.value.axes
        groups = (kept - (a ^ b), kept & a - b, kept & b - a, task.reduced)
        dims = ", ".join(_dims(self._layout.ordered(axes), task.window, out, *operands) for axes in groups)
        self.lines.add(f"multiply_{task.method}({pointers}, {{{dims}}}, {adds});")


def _dims(axes: Iterable[Axis], window: dict[Axis, Loop], *accesses: Access) -> str:
    rows = (", ".join([extent(axis, window), *(stride(access, axis) for access in accesses)]) for axis in axes)
    return "{" + ", ".join(f"{{{row}}}" for row in rows) + "}"
