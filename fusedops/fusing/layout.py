"""Two facts about a traced function that both of its passes share: what fits in memory, and the order of its axes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from fusedops.fusing.graph import Node, Source, matrix_factors, nodes_of, reachable
from fusedops.fusing.sizes import REST, Axis, Index, Size, axes_of

# An axis whose size is fixed and below this, such as three coordinates, is too short for vectors, and costs no memory.
SHORT = 8


class Layout:
    """`shapes` are those of the op's own tensors, and of the histories of its vector states."""

    def __init__(self, outputs: list[Source], shapes: Sequence[Sequence[Size]]) -> None:
        self._shapes = shapes
        self._fits: dict[frozenset[Axis], bool] = {}
        nodes = nodes_of(outputs)
        sources = [item for item in reachable(outputs) if isinstance(item, Source)]
        self.times = {source.recurrence.time for source in sources if source.recurrence}
        self.times_reduced = Counter(axis for node in nodes for axis in node.reduced)

        indices = [node.data[1] for node in nodes if node.source]
        indices += [write.at for source in sources for write in source.writes]
        self._depths = defaultdict(list)  # how many dimensions follow the axis, wherever it indexes a tensor
        for index in dict.fromkeys(indices):
            for depth, axis in enumerate(reversed(axes_of(index))):
                self._depths[axis].append(depth)

        held = [node for node in nodes if node.reduced or node.source]
        held += [factor for node in nodes for factor in self.factors(node) or ()]
        # An axis is taken to be long if a large tensor would be small without it, as I and J are in one over all pairs.
        self._long = {
            axis for node in held if not self.is_small(node) for axis in node.axes if self.fits(node.axes - {axis})
        }

    def fits(self, axes: frozenset[Axis]) -> bool:
        """Whether a tensor over these axes takes about the memory of one that the op has anyway, or less."""
        if axes not in self._fits:
            sizes = [axis.size for axis in axes if not _is_short(axis)]
            self._fits[axes] = any(_embeds(sizes, list(shape)) for shape in self._shapes)
        return self._fits[axes]

    def is_small(self, node: Node) -> bool:
        return self.fits(node.axes)

    def rank(self, axis: Axis) -> tuple[Any, ...]:
        """Every loop has its vectors along its highest axis, and every temporary has that axis last."""
        is_long = axis in self._long
        is_kept = not self.times_reduced[axis]
        depth = fmean(self._depths.get(axis) or [0])
        return axis not in self.times, not _is_short(axis), is_long, is_long and is_kept, -depth, is_kept, axis

    def ordered(self, axes: Iterable[Axis]) -> list[Axis]:
        return sorted(axes, key=self.rank)

    def highest(self, axes: Iterable[Axis]) -> Axis | None:
        return max(axes, key=self.rank, default=None)

    def dim_order(self, index: Index) -> list[int]:
        return sorted(range(len(index)), key=lambda dim: self.rank(axis) if (axis := index[dim].axis) else ())

    def factors(self, node: Node) -> tuple[Node, Node] | None:
        return matrix_factors(node, self.times)


def _is_short(axis: Axis) -> bool:
    return not axis.size.terms and axis.size.constant < SHORT


def _embeds(sizes: list[Size], shape: list[Size]) -> bool:
    """Whether each size can have a dimension of its own that is as long, but for a constant factor."""
    if not sizes:
        return True
    size, *others = sizes
    return any(_is_within(size, dim) and _embeds(others, shape[:at] + shape[at + 1 :]) for at, dim in enumerate(shape))


def _is_within(size: Size, dim: Size) -> bool:
    if not size.terms:
        return not dim.terms and size.constant <= dim.constant
    return size == dim if REST in (size, dim) else dict(size.terms).keys() <= dict(dim.terms).keys()
