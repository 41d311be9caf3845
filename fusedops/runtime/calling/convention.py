"""How a kernel op is called. No other module knows where its arguments stand.

    inputs, attributes    as declared; an optional list is a plain one, since dispatch cannot see into `Tensor[]?`
    <list>__given         for each optional list
    needs                 bit i is set if output i is wanted
    version               forward ops: if not empty, the wrapper holds outputs that have no shape to the default one
    layouts__             grad ops: the dtypes and sizes of those gradients whose inputs are not arguments
    rule_tensors__        grad ops: what the rule reads, so that autograd links the op to it

It returns every output. Saved programs spell these arguments out, so their names and order may never change.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusedops.meta import OpMeta
from fusedops.runtime.calling.values import Value


class RuleBehind(NamedTuple):
    """What a grad op computes, as its forward op's rule or formula would."""

    tensors: list[Tensor]
    # From those tensors to the grad op's outputs.
    function: Callable[[Sequence[Value]], list[Value]]
    # A formula gives only what no kernel does, where a rule replaces a double-grad kernel.
    is_last_resort: bool


class _InFlight(threading.local):
    """The rule behind the grad op that this thread is calling. A function cannot go through the dispatcher."""

    rule: RuleBehind | None = None


_in_flight = _InFlight()


class Convention:
    def __init__(self, meta: OpMeta) -> None:
        self.input_count = len(meta.inputs)
        self.attrs_at = slice(self.input_count, self.input_count + len(meta.attrs))
        optional_lists = [index for index, slot in enumerate(meta.inputs) if slot.optional and slot.is_list]
        # From the position of an optional list to that of its flag.
        self.given_at = {index: position for position, index in enumerate(optional_lists, self.attrs_at.stop)}
        self.needs_at = self.attrs_at.stop + len(optional_lists)
        self.version_at = None if meta.order else self.needs_at + 1
        self.layouts_at = self.needs_at + 1 if meta.order else None
        self._rule_tensors_at = self.needs_at + 2 if meta.order else None
        # (schema type, name) of the arguments after the flags.
        self.trailing = [("int", "needs")]
        self.trailing += (
            [("SymInt[]", "layouts__"), ("Tensor[]", "rule_tensors__")] if meta.order else [("str", "version")]
        )

    # Making a call's arguments, from the declared inputs and attributes.

    def forward_args(self, values: Sequence[Any], needs: int, *, default_shapes: bool = False) -> tuple[Any, ...]:
        return (*self._lowered(values), *self.forward_tail(needs, default_shapes=default_shapes))

    @staticmethod
    def forward_tail(needs: int, *, default_shapes: bool = False) -> tuple[Any, ...]:
        """What follows the declared arguments of a forward op that has no optional list."""
        return needs, "traced" if default_shapes else ""

    def grad_args(self, values: Sequence[Any], needs: int, layouts: list[Any]) -> tuple[Any, ...]:
        return (*(self._lowered(values) if self.given_at else values), needs, layouts, [])

    def call_with_rule(self, op: Callable[..., Any], args: Sequence[Any], rule: RuleBehind) -> Any:
        outer, _in_flight.rule = _in_flight.rule, rule
        try:
            return op(*args[: self._rule_tensors_at], rule.tensors)
        finally:
            _in_flight.rule = outer

    def also_needing(self, args: Sequence[Any], needs: int) -> tuple[Any, ...]:
        at = self.needs_at
        return (*args[:at], args[at] | needs, *args[at + 1 :])

    def with_layouts_and_no_rule(self, args: Sequence[Any], layouts: list[Any]) -> tuple[Any, ...]:
        return (*args[: self.layouts_at], layouts, [])

    def _lowered(self, values: Sequence[Any]) -> list[Any]:
        lowered = [*values, *(values[index] is not None for index in self.given_at)]
        for index in self.given_at:
            lowered[index] = values[index] or []
        return lowered

    # Reading them.

    def inputs(self, args: Sequence[Any]) -> list[Value]:
        inputs = list(args[: self.input_count])
        for index, position in self.given_at.items():
            if not args[position]:
                inputs[index] = None
        return inputs

    def attrs(self, args: Sequence[Any]) -> Sequence[Any]:
        return args[self.attrs_at]

    def needs(self, args: Sequence[Any]) -> int:
        needs: int = args[self.needs_at]
        return needs

    def has_default_shapes(self, args: Sequence[Any]) -> bool:
        return self.version_at is not None and bool(args[self.version_at])

    def layouts(self, args: Sequence[Any]) -> Sequence[Any]:
        return () if self.layouts_at is None else args[self.layouts_at]

    def rule_tensors(self, args: Sequence[Any]) -> Sequence[Tensor]:
        return () if self._rule_tensors_at is None else args[self._rule_tensors_at]

    def rule(self, args: Sequence[Any]) -> RuleBehind | None:
        """With the tensors as this level of torch.func's transforms sees them. A saved program has lost its rule."""
        tensors = self.rule_tensors(args)
        return _in_flight.rule._replace(tensors=list(tensors)) if tensors and _in_flight.rule else None
