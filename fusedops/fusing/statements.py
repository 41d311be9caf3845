"""The C++ of one statement: a loop nest over a block, in vectors, for tasks that share a space."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from fusedops.fusing.graph import Node, reachable
from fusedops.fusing.layout import Layout
from fusedops.fusing.memory import Access, Plan
from fusedops.fusing.primitives import PRIMITIVES
from fusedops.fusing.sizes import Axis
from fusedops.fusing.tasks import Task
from fusedops.fusing.text import Lines, begin, extent, pointer, stride, wants

OPERATIONS = {"sum": "Sum", "max": "Max", "min": "Min", "shift": "Shift"}
_VECTORS = {"real": "Reals<T>", "int": "Ints<T>", "bool": "Truths<T>"}
# An operand, and the C++ distance to its elements that are to be fetched into the cache.
Prefetch = tuple[Access, str]
NEAR = "kAhead<T>"


class Statement:
    """A function of pointers and strides alone, so that the compiler keeps those in registers.

    The axes that its results keep are the outer loops, and those that it reduces the inner ones. So a reduction stays
    in registers: a vector of results if the vectors run along a kept axis, and otherwise one result across the lanes.
    """

    def __init__(self, tasks: list[Task], plans: dict[Task, Plan], layout: Layout, ahead: list[Prefetch]) -> None:
        self._tasks, self._plans, self._layout, self._ahead = tasks, plans, layout, ahead
        self._window, space = tasks[0].window, tasks[0].space
        self._arguments: dict[tuple[str, str], str] = {}
        self._needed_by = 0
        for task in tasks:
            self._needed_by |= plans[task].needed_by
        self._reductions = [task for task in tasks if task.reduced]
        reduced = self._reductions[0].reduced if self._reductions else frozenset()
        self._vector = layout.highest(space)
        self._is_across = self._vector in reduced
        scalar = [axis for axis in layout.ordered(space) if axis != self._vector and not self._is_one_step(axis)]
        self._outer = [axis for axis in scalar if axis not in reduced]
        self._inner = [axis for axis in scalar if axis in reduced]
        self._indices = {axis: f"i{at}" for at, axis in enumerate([*self._outer, *self._inner])}
        # Four vectors at a time hide an addition's latency. A long body hides it by itself, and needs the registers.
        cost = sum(task.cost for task in tasks)
        self._group = 4 if cost <= 16 and len(self._reductions) <= 2 else 2 if cost <= 64 else 1
        if not self._reductions:
            self._group = 2 if cost <= 8 else 1
        self._names: dict[Node, str] = {}
        self._hoisted: dict[Axis | None, list[str]] = {axis: [] for axis in (None, *scalar)}
        self._each_vector: list[str] = []
        self._compute()
        self.body = self._nest()
        self.parameters = [f"{kind} {name}" for (kind, _), name in self._arguments.items()]
        self.arguments = [text for _, text in self._arguments]

    def _is_one_step(self, axis: Axis) -> bool:
        return axis in self._window and self._window[axis].states is not None

    def _parameter(self, kind: str, text: str, prefix: str) -> str:
        return self._arguments.setdefault((kind, text), f"{prefix}{len(self._arguments)}")

    def _extent(self, axis: Axis | None) -> str:
        return self._parameter("int64_t", extent(axis, self._window), "n") if axis else "1"

    def _address(self, access: Access, is_written: bool) -> str:
        kind = f"{'' if is_written else 'const '}{access.buffer.element}*"
        terms = [self._parameter(kind, pointer(access), "p")]
        for axis, index in self._indices.items():
            if (step := stride(access, axis)) != "0":
                terms.append(index if step == "1" else f"{index} * {self._parameter('int64_t', step, 's')}")
        return " + ".join(terms)

    def _guarded(self, needed_by: int, line: str) -> str:
        return line if needed_by == self._needed_by else f"if ({self._want(needed_by)}) {line}"

    def _want(self, needed_by: int) -> str:
        return self._parameter("bool", wants(needed_by), "want")

    def _compute(self) -> None:
        operands = {leaf: access for task in self._tasks for leaf, access in self._plans[task].operands.items()}
        needs: defaultdict[Node, int] = defaultdict(int)
        for task in self._tasks:
            for each in self._terms(task) if task.reduced else [task.value]:
                needs[each] |= self._plans[task].needed_by
        nodes = reachable(list(needs), lambda item: () if item in operands else item.args)
        for each in reversed(nodes):
            for arg in () if each in operands else each.args:
                needs[arg] |= needs[each]

        # What only some outputs need is skipped when none of those is wanted.
        by_need: defaultdict[int, list[str]] = defaultdict(list)
        for each in nodes:
            text = self._load(each, operands[each]) if each in operands else self._expression(each)
            name = self._names[each] = f"v{len(self._names)}"
            line = f"const {_VECTORS[each.kind]} {name} = {text};"
            if self._vector not in each.axes:
                deepest = next((axis for axis in reversed(self._indices) if axis in each.axes), None)
                self._hoisted[deepest].append(line)
            elif needs[each] == self._needed_by:
                by_need[self._needed_by].append(line)
            else:
                self._each_vector.append(f"{_VECTORS[each.kind]} {name} = {{}};")
                by_need[needs[each]].append(f"{name} = {text};")
        for needed_by, line in self._sinks():
            by_need[needed_by].append(line)
        for needed_by in sorted(by_need, key=lambda bits: -bits.bit_count()):
            lines = by_need[needed_by]
            if needed_by != self._needed_by:
                lines = [f"if ({self._want(needed_by)}) {{", *(f"  {line}" for line in lines), "}"]
            self._each_vector += lines

    def _sinks(self) -> Iterator[tuple[int, str]]:
        """What is done with each vector, and for which outputs."""
        fetches = {}
        for access, distance in self._ahead:
            is_written = bool(access.buffer.source and access.buffer.source.role == "output")
            address = f"{self._address(access, is_written)} + lane + {self._parameter('int64_t', distance, 'ahead')}"
            level = 3 if distance == NEAR else 2  # into L1, or a whole block into L2
            line = f"__builtin_prefetch({address}, {int(is_written)}, {level});"
            fetches[line] = access.buffer.needed_by & self._needed_by
        yield from ((needed_by, line) for line, needed_by in fetches.items())
        for number, task in enumerate(self._reductions):
            terms = ", ".join(self._names[each] for each in self._terms(task))
            call = f"add_lanes(u, count, {terms})" if self._is_across else f"add(u, {terms})"
            yield self._plans[task].needed_by, f"total{number}.{call};"
        for task in self._tasks:
            if not task.reduced and (result := self._plans[task].result) and result.buffer.needed_by:
                value, address = self._names[task.value], f"{self._address(result, True)} + lane"
                if task.value.kind == "bool":
                    value = f"where({value}, broadcast(T(1)), Reals<T>{{}})"
                value = f"load<T>({address}, count) + {value}" if task.adds else value
                yield result.buffer.needed_by, f"store<T>({address}, {value}, count);"

    def _terms(self, task: Task) -> tuple[Node, ...]:
        """A sum of products is fused. Nothing else is: x * y - max(x * y) must be exactly 0 at the maximum."""
        (value,) = task.value.args
        is_fused = task.value.op == "sum" and value.op == "mul" and value.kind == "real" and value not in task.leaves
        return value.args if is_fused else (value,)

    def _load(self, leaf: Node, access: Access) -> str:
        address = self._address(access, False)
        if self._vector in leaf.axes:
            text = f"load<T>({address} + lane, count)"
        else:
            text = f"{'ints<T>' if leaf.kind == 'int' else 'broadcast'}(*({address}))"
        return f"{text} != 0" if leaf.kind == "bool" else text

    def _expression(self, each: Node) -> str:
        if each.op == "index":
            start = self._parameter("int64_t", begin(each.data, self._window), "from")
            if each.data == self._vector:
                return f"count_from<T>({start} + lane)"
            return f"ints<T>({start} + {self._indices.get(each.data, '0')})"
        if each.op not in ("constant", "scalar"):
            return PRIMITIVES[each.op].code.format(*(self._names[arg] for arg in each.args))
        number = (
            each.data
            if each.op == "constant"
            else self._parameter("int64_t" if each.kind == "int" else "double", each.data, "c")
        )
        return {"real": "broadcast(T({}))", "int": "ints<T>({})", "bool": "Truths<T>{{}} - {}"}[each.kind].format(
            number
        )

    def _nest(self) -> list[str]:
        lines = Lines()
        lines.add(*self._hoisted[None])

        def loops(axes: list[Axis], inside: Callable[[], None]) -> None:
            if not axes:
                return inside()
            index = self._indices[axes[0]]
            with lines.block(f"for (int64_t {index} = 0; {index} < {self._extent(axes[0])}; ++{index})"):
                lines.add(*self._hoisted[axes[0]])
                loops(axes[1:], inside)

        def groups(inside: Callable[[], None]) -> None:
            head = f"for_each_group<T, {self._group}>({self._extent(self._vector)}, "
            with lines.block(f"{head}[&](int64_t first, auto vectors, auto count) FUSEDOPS_LAMBDA", ");"):
                inside()

        def vectors(body: list[str]) -> None:
            lines.add("FUSEDOPS_UNROLL")
            with lines.block("for (int u = 0; u < vectors.value; ++u)"):
                lines.add("const int64_t lane = first + u * kLanes<T>;", *body)

        def step() -> None:
            vectors(self._each_vector)
            lines.add(*(f"total{number}.end_step();" for number in range(len(self._reductions))))

        def along() -> None:
            lines.add(*self._totals("vectors.value"))
            loops(self._inner, step)
            if self._reductions:
                vectors(self._results())

        def across() -> None:
            lines.add(*self._totals(str(self._group)))
            loops(self._inner, lambda: groups(step))
            lines.add(*self._results())

        loops(self._outer, across if self._is_across else lambda: groups(along))
        return lines.lines

    def _totals(self, group: str) -> list[str]:
        lines = []
        for number, task in enumerate(self._reductions):
            kept = task.value
            is_long = kept.op == "sum" and self._layout.is_small(kept) and not task.reduced <= self._window.keys()
            arguments = [OPERATIONS[kept.op], "T", _VECTORS[kept.kind], group, str(is_long).lower()]
            lines.append(f"Total<{', '.join(arguments)}> total{number};")
        return lines

    def _results(self) -> list[str]:
        lines = []
        for number, task in enumerate(self._reductions):
            plan, operation = self._plans[task], OPERATIONS[task.value.op]
            target = plan.partial or plan.result
            assert target
            address = self._address(target, True)
            if self._is_across:
                total = f"total{number}.whole()"
                line = f"accumulate<{operation}>({address}, {total});" if plan.partial else f"*({address}) = {total};"
            else:
                write = f"accumulate<{operation}, T>" if plan.partial else "store<T>"
                line = f"{write}({address} + lane, total{number}[u], count);"
            lines.append(self._guarded(plan.needed_by, line))
        return lines
