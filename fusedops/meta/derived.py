"""The ops that come with a Map or a Scan: its derivatives, and a twin of each for vmap.

With x the inputs, J the Jacobian, H the Hessians, g a gradient of the outputs, and v and w tangents of x:

    f                      x          y
    f_grad                 x, g       J^T g
    f_double_grad          x, g, v    g H v, J v       Map only
    f__tangent             x, v       J v
    f__tangent_grad        x, v, g    g H v, J^T g     Map only
    f__tangent__tangent    x, v, w    w^T H v          Map only

Stored programs name these ops and their arguments, so neither may change.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fusedops.meta.declaration import OpMeta, grad_name
from fusedops.meta.nest import BATCH, Pass, tangent_name
from fusedops.meta.shapes import Shape
from fusedops.meta.slots import Slot

# A library has a kernel for each of these ops, and then one for each twin. See statements.ELEMENTWISE_KERNELS.
_FORWARD, _GRAD, _DOUBLE_GRAD, _TANGENT, _TANGENT_GRAD, _CURVATURE, _TWINS = range(7)
_SUFFIXES_AND_ORDERS = {
    _GRAD: ("", 1),
    _DOUBLE_GRAD: ("", 2),
    _TANGENT: ("__tangent", 0),
    _TANGENT_GRAD: ("__tangent", 1),
    _CURVATURE: ("__tangent__tangent", 0),
}

Names = Sequence[str | None]


def with_derived_ops(op: OpMeta) -> OpMeta:
    return replace(_with_derivatives(op), mapped=_with_derivatives(_twin(op)))


def _twin(op: OpMeta) -> OpMeta:
    """Every tensor has one more dimension, in front."""
    assert op.nest

    def with_batch(slot: Slot) -> Slot:
        if slot.shape is None:
            return slot
        text, dims, at = slot.shape.text[1:].lstrip(), slot.shape.dims, slot.shape.ellipsis_at
        shape = Shape(f"[{BATCH}{', ' * (text != ']')}{text}", ((BATCH,), *dims), None if at is None else at + 1)
        return replace(slot, shape=shape)

    return replace(
        op,
        name=f"{op.name}__mapped",
        inputs=tuple(map(with_batch, op.inputs)),
        outputs=tuple(map(with_batch, op.outputs)),
        kernels=tuple(replace(kernel, index=kernel.index + _TWINS) for kernel in op.kernels),
        nest=replace(op.nest, mapped=True),
    )


def _with_derivatives(op: OpMeta) -> OpMeta:
    assert op.nest
    varying = [slot for slot in op.inputs if not slot.is_discrete]
    smooth = [slot for slot in op.outputs if not slot.is_discrete]
    if not (varying and smooth):
        return op
    x, y = op.nest.reads, op.nest.writes
    no_x, no_y = [None] * len(x), [None] * len(y)
    g, grad_x, v, jv = (
        _renamed(y, grad_name),
        _renamed(x, grad_name),
        _renamed(x, tangent_name),
        _renamed(y, tangent_name),
    )
    upstream, gradients = _optional(_gradients(smooth)), _gradients(varying)
    directions, tangents = _optional(_tangents(varying)), _tangents(smooth)

    grad = _derived(op, _GRAD, Pass.BACKWARD, upstream, gradients, [*x, *g], grad_x)
    tangent = _derived(op, _TANGENT, Pass.TANGENT, directions, tangents, [*x, *v], [*no_y, *jv])
    if op.nest.time is not None:
        return replace(op, grad=grad, tangent=tangent)

    double_grad = _derived(
        op,
        _DOUBLE_GRAD,
        Pass.SECOND,
        [*upstream, *_optional(_gradients(gradients))],
        [*gradients, *_gradients(upstream)],
        [*x, *g, *_renamed(grad_x, grad_name), *no_x],
        [*grad_x, *_renamed(g, grad_name), *no_y, *no_x],
    )
    tangent_grad = _derived(
        op,
        _TANGENT_GRAD,
        Pass.SECOND,
        [*directions, *_optional(_gradients(tangents))],
        [*gradients, *_gradients(directions)],
        [*x, *_renamed(jv, grad_name), *v, *no_x],
        [*grad_x, *no_y, *no_y, *_renamed(v, grad_name)],
    )
    curvature = _derived(
        op,
        _CURVATURE,
        Pass.SECOND,
        [*directions, *_tangents(directions)],
        _tangents(tangents),
        [*x, *no_y, *v, *_renamed(v, tangent_name)],
        [*no_x, *no_y, *_renamed(jv, tangent_name), *no_x],
    )
    return replace(
        op, grad=replace(grad, grad=double_grad), tangent=replace(tangent, grad=tangent_grad, tangent=curvature)
    )


def _renamed(names: Names, rename: Callable[[str], str]) -> list[str | None]:
    return [name and rename(name) for name in names]


def _gradients(slots: Iterable[Slot]) -> list[Slot]:
    return [replace(slot, grad_depth=slot.grad_depth + 1) for slot in slots]


def _tangents(slots: Iterable[Slot]) -> list[Slot]:
    return [replace(slot, base=tangent_name(slot.base)) for slot in slots]


def _optional(slots: Iterable[Slot]) -> list[Slot]:
    """A derivative that nobody gave is not made of zeros."""
    return [replace(slot, optional=True) for slot in slots]


def _derived(
    op: OpMeta, kernel: int, runs: Pass, more_inputs: list[Slot], outputs: list[Slot], reads: Names, writes: Names
) -> OpMeta:
    assert op.nest
    suffix, order = _SUFFIXES_AND_ORDERS[kernel]
    inputs = (*op.inputs, *more_inputs)
    slots = {slot.name for slot in (*inputs, *outputs)}
    reads, writes = (tuple(name if name in slots else None for name in names) for names in (reads, writes))
    return replace(
        op,
        name=op.name + suffix,
        order=order,
        inputs=inputs,
        outputs=tuple(outputs),
        strided=frozenset(slot.name for slot in inputs),
        autocast=None,
        kernels=tuple(replace(each, index=each.index + kernel) for each in op.kernels),
        nest=replace(op.nest, runs=runs, reads=reads, writes=writes),
    )
