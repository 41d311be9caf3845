"""One declaration as an op of the dispatcher. convention.py lists its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusedops import _torch
from fusedops._torch import OpOverload
from fusedops.meta import OpMeta
from fusedops.runtime.calling import infer, schema
from fusedops.runtime.calling.convention import Convention
from fusedops.runtime.calling.formula import Formula
from fusedops.runtime.calling.python_kernel import PythonKernel
from fusedops.runtime.calling.rule import Rule
from fusedops.runtime.calling.tensor_checks import check_dense, check_storage
from fusedops.runtime.calling.values import Value, as_result, map_tensors


class Point(NamedTuple):
    """A call of the op. An output that was not needed is None."""

    inputs: list[Value]
    attrs: Sequence[Any]
    outputs: list[Value]


class ShortWay(NamedTuple):
    """How a plain eager call is recorded for autograd."""

    apply: Callable[..., Any]  # takes a tuple of the op's arguments, and then its inputs again
    kept_outputs: int  # the bits of `needs` for the outputs that the backward reads


class KernelOp:
    """`op` is functional. For an in-place declaration it runs `mutating`, which has the kernels, on copies."""

    short_way_to_record: Callable[[], ShortWay | None]  # set by registration

    def __init__(self, meta: OpMeta, library: torch.library.Library) -> None:
        self.meta = meta
        self.convention = Convention(meta)
        self.has_lists = any(slot.is_list for slot in (*meta.inputs, *meta.outputs))
        self.written = [index for index, slot in enumerate(meta.inputs) if slot.name in meta.inplace]
        self.devices = {kernel.device for kernel in meta.kernels}
        self.python_kernels: dict[str, PythonKernel] = {}  # by device
        # The author's rule, or else the formula.
        self.rule: Rule | Formula | None = None
        self.formula: Formula | None = None
        # Where it is set, tangents come from here first: see forward_mode.of_op.
        self.tangent_kernel: Callable[[Point, list[Value]], Sequence[Value] | None] | None = None
        self._traced_with_tangents = False
        self.infer: Callable[..., Any] | None = None
        # The same op under the name that saved programs use, for as long as that name runs this build.
        self.stable: KernelOp | None = None
        # Under such a name: the operator's version, which a saved graph cannot give torch.compile's cache.
        self.current_version: Callable[[], str] | None = None
        self.op = self.define(library, mutating=False)
        # Does what `op` does. Registration replaces it with a shorter way there.
        self.call: Callable[..., Any] = self.op
        self.mutating = self.define(library, mutating=True) if meta.inplace else None
        # For callers that are below autograd, and seen by no mode. binding.py may replace these with shorter ways.
        self.call_below_autograd = _torch.boxed_caller(self.op)
        self.mutate_unchecked: Callable[..., Any] = self.with_kernels
        self.grad = KernelOp(meta.grad, library) if meta.grad else None
        # A Map's or a Scan's, which elementwise.py joins.
        self.tangent = KernelOp(meta.tangent, library) if meta.tangent else None
        self.mapped = KernelOp(meta.mapped, library) if meta.mapped else None
        self.twin_for_vmap: Callable[[], KernelOp | None] | None = None

    @property
    def with_kernels(self) -> OpOverload:
        return self.mutating or self.op

    def for_this_call(self) -> "KernelOp":
        return self.stable if self.stable and _torch.is_recording_a_program() else self

    def chain(self) -> list["KernelOp"]:
        return [self, *(self.grad.chain() if self.grad else [])]

    def family(self) -> list["KernelOp"]:
        return [self, *(op for each in (self.grad, self.tangent, self.mapped) if each for op in each.family())]

    def may_have_tangents(self) -> bool:
        """torch.compile's graphs open a dual level without telling Python, so having been traced in one counts too."""
        if not _torch.forward_mode_active():
            return self._traced_with_tangents
        if not torch.compiler.is_dynamo_compiling() and _torch.is_tracing():
            self._traced_with_tangents = True
        return True

    def outputs(self, result: Any) -> list[Value]:
        """The op's result, as one value for each output."""
        return [result] if len(self.meta.outputs) == 1 else list(result)

    def fake(self, *args: Any) -> Any:
        return as_result(self._fake_outputs(args))

    def fake_mutating(self, *args: Any) -> Any:
        pairs = zip(self.meta.outputs, self._fake_outputs(args), strict=True)
        return as_result([value for slot, value in pairs if slot in self.meta.returned_outputs])

    def run_on_copies(self, *args: Any) -> Any:
        meta, copied = self.meta, list(args)
        check_dense(meta, args)
        check_storage(meta, args)
        by_name = {}
        for index, slot in enumerate(meta.inputs):
            if slot.name in meta.inplace:
                copied[index] = by_name[meta.inplace[slot.name]] = map_tensors(contiguous_copy, args[index])
        with _torch.below_autograd():
            by_name.update(self.returned_by_name(self.mutate_unchecked(*copied)))
        return as_result([by_name[slot.name] for slot in meta.outputs])

    def returned_by_name(self, result: Any) -> dict[str, Value]:
        """The mutating op's result."""
        slots = self.meta.returned_outputs
        values = [result] if len(slots) == 1 else result or []
        return {slot.name: values[index] for index, slot in enumerate(slots)}

    def define(self, library: torch.library.Library, *, mutating: bool) -> OpOverload:
        name = self.meta.title + "_" * mutating
        library.define(schema.kernel_schema(self.meta, name, mutating=mutating), tags=(torch.Tag.pt2_compliant_tag,))
        op: OpOverload = getattr(getattr(torch.ops, library.ns), name).default
        return op

    def _fake_outputs(self, args: Sequence[Any]) -> list[Value]:
        if self.current_version and _torch.is_tracing():
            _torch.salt_compile_cache(self.op.name(), self.current_version())
        convention = self.convention
        inputs, attrs, needs = convention.inputs(args), convention.attrs(args), convention.needs(args)
        if self.meta.order:
            outputs = infer.grad_outputs(self.meta, inputs, attrs, needs, convention.layouts(args))
        else:
            outputs = infer.forward_outputs(self.meta, inputs, attrs, needs, self.infer, self.formula)
        return [
            [] if slot.is_list and not value else value for slot, value in zip(self.meta.outputs, outputs, strict=True)
        ]


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
