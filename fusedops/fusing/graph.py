"""The compiler's one intermediate form: expressions over named axes, and the tensors that they read and write.

A node is a number for each value of its axes. Equal nodes are one object, so what a function computes twice is shared.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from fusedops.fusing.sizes import Axis, Index, Size, axes_of

Kind = Literal["real", "int", "bool"]
# "shift" is the maximum that a softmax subtracts: it has no derivative, and need not be exact.
REDUCTIONS = ("sum", "max", "min", "shift")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`op` is a row of primitives.py, or one of these, with this `data`:

    constant, scalar   C++ text: a literal, or an expression of the sizes and attributes
    index              the Axis whose value it is
    load               a Source and an Index
    a reduction        the axes that it runs over
    copy               its argument in memory, with the axes in this order
    """

    op: str
    args: tuple["Node", ...]
    data: Any
    kind: Kind
    axes: frozenset[Axis]

    @property
    def reduced(self) -> frozenset[Axis]:
        return self.data if self.op in REDUCTIONS else frozenset()

    @property
    def source(self) -> "Source | None":
        return self.data[0] if self.op == "load" else None

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("sub", self, other)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("div", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("lt", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return apply("le", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("lt", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return apply("le", other, self)

    def __and__(self, other: "Node") -> "Node":
        return apply("and", self, other)

    def __or__(self, other: "Node") -> "Node":
        return apply("or", self, other)


Operand = Node | float


class Write(NamedTuple):
    at: Index
    value: Node


@dataclass(eq=False)
class Recurrence:
    """A loop along `time`. In a backward, `differentiates` is the forward's loop."""

    time: Axis
    reverse: bool
    differentiates: "Recurrence | None" = None


@dataclass(eq=False, repr=False)
class Source:
    """A tensor in memory, which is the sum of its writes. An input has none, and `slot` is its place in the call.

    A state has a recurrence. A load gives its value before the step, and its writes the value after it. It starts as
    `first`, and ends as `last`, whose `ends` points back at it.
    """

    role: Literal["input", "output", "temporary", "state"]
    shape: tuple[Size, ...]
    kind: Kind
    slot: int = 0
    writes: list[Write] = field(default_factory=list)
    recurrence: Recurrence | None = None
    first: "Source | None" = None
    last: "Source | None" = None
    ends: "Source | None" = None


def new_state(recurrence: Recurrence, first: Source) -> Source:
    state = Source("state", first.shape, first.kind, recurrence=recurrence, first=first)
    state.last = Source("temporary", first.shape, first.kind, ends=state)
    return state


# Keyed by identities, since a key that held a node would keep the cycles of a recurrence alive.
_nodes: "weakref.WeakValueDictionary[tuple[Any, ...], Node]" = weakref.WeakValueDictionary()


def node(op: str, args: tuple[Node, ...], data: Any, kind: Kind, axes: Iterable[Axis] = ()) -> Node:
    key = (op, kind, (id(data[0]), data[1]) if op == "load" else data, *map(id, args))
    return _nodes.get(key) or _nodes.setdefault(key, Node(op, args, data, kind, frozenset(axes)))


def constant(value: float, kind: Kind = "real") -> Node:
    if kind != "real":
        text = "INT64_MIN" if value == -(2**63) else str(int(value))
    elif math.isfinite(value):
        text = repr(float(value))
    else:
        text = "kNan" if math.isnan(value) else "kInfinity" if value > 0 else "-kInfinity"
    return node("constant", (), text, kind)


def load(source: Source, index: Index) -> Node:
    time = [source.recurrence.time] if source.recurrence else []
    return node("load", (), (source, index), source.kind, [*time, *axes_of(index)])


def apply(op: str, *operands: Operand, kind: Kind | None = None) -> Node:
    """An elementwise node. Plain numbers take the kind of the last operand that is a node."""
    values = operands[op == "where" :]
    given: Kind = next((each.kind for each in reversed(values) if isinstance(each, Node)), "real")
    args = tuple(each if isinstance(each, Node) else constant(each, given) for each in operands)
    if op == "mul" and constant(1, given) in args:
        return args[args[0] is constant(1, given)]
    kind = kind or ("bool" if op in ("lt", "le", "eq", "ne") else given)
    return node(op, args, None, kind, frozenset().union(*(arg.axes for arg in args)))


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("where", condition, a, b)


def added(terms: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, terms)


def equal(a: Operand, b: Operand) -> Node:
    return apply("eq", a, b)


def is_nan(x: Node) -> Node:
    return apply("ne", x, x)


def reduce(op: str, value: Node, axes: Iterable[Axis]) -> Node:
    """`value` may lack some of the axes, and is then repeated along them."""
    if not (over := frozenset(axes)):
        return value
    if op == "sum" and value.op == "neg":  # which leaves a product to be recognised
        return -reduce(op, value.args[0], over)
    return node(op, (value,), over, value.kind, value.axes - over)


def matrix_factors(total: Node, ignored: Iterable[Axis] = ()) -> tuple[Node, Node] | None:
    """The two factors, if this sum is a matrix product: each has an axis of the result that the other lacks.

    The `ignored` axes do not count as such an axis.
    """
    if total.op != "sum" or total.kind != "real" or total.args[0].op != "mul":
        return None
    a, b = total.args[0].args
    kept = total.axes.difference(ignored)
    has_matrices = kept & (a.axes - b.axes) and kept & (b.axes - a.axes)
    return (a, b) if has_matrices and total.reduced & a.axes & b.axes else None


def inputs_of(item: Node | Source) -> list[Node | Source]:
    if isinstance(item, Node):
        return [item.source] if item.source else list(item.args)
    return [*(write.value for write in item.writes), *filter(None, (item.first, item.ends))]


def reachable(roots: Iterable[Any], edges: Callable[[Any], Iterable[Any]] = inputs_of) -> list[Any]:
    """All that the roots lead to. An item comes after those that its edges lead to, except around a cycle."""
    seen, order = set(), list[Any]()
    stack = [(None, iter(roots))]
    while stack:
        for item in stack[-1][1]:
            if item not in seen:
                seen.add(item)
                stack.append((item, iter(edges(item))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def nodes_of(outputs: Iterable[Source]) -> list[Node]:
    """Every node that the outputs need, each after its arguments."""
    values = (write.value for item in reachable(outputs) if isinstance(item, Source) for write in item.writes)
    return reachable(values, lambda each: each.args)


class Rewriter:
    """Copies a graph, with `substitute(node)` in the place of each node for which that is not None."""

    def __init__(self, substitute: Callable[[Node], Node | None]) -> None:
        self._substitute = substitute
        self._copies: dict[Any, Any] = {}

    def node(self, old: Node) -> Node:
        if old not in self._copies:
            if substitute := self._substitute(old):
                self._copies[old] = self.node(substitute)
            elif old.source:
                self._copies[old] = load(self.source(old.source), old.data[1])
            elif args := tuple(map(self.node, old.args)):  # they may have fewer axes now
                axes = frozenset().union(*(arg.axes for arg in args)) - old.reduced
                self._copies[old] = node(old.op, args, old.data, old.kind, axes)
            else:
                self._copies[old] = old
        return self._copies[old]

    def source(self, old: Source) -> Source:
        if old.role == "input":
            return old
        if old not in self._copies:
            new = self._copies[old] = replace(old)
            new.first, new.last, new.ends = (each and self.source(each) for each in (old.first, old.last, old.ends))
            new.writes = [Write(write.at, self.node(write.value)) for write in old.writes]
        return self._copies[old]
