"""The same inputs with other strides, and with no elements."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.meta import Slot
from fusedops.runtime.infer import Matcher
from fusedops.runtime.values import is_differentiable
from fusedops.testing._sample import Sample, Tensors


def with_gaps(tensor: Tensor) -> Tensor:
    """A copy in every second element of a buffer. The others are wrong numbers, but safe to read and to index with."""
    buffer = tensor.new_full((*tensor.shape, 2), float("nan") if is_differentiable(tensor) else 0)
    return buffer[..., 1].copy_(tensor).detach()


def transposed(tensor: Tensor) -> Tensor:
    """A dense copy whose first axis varies fastest."""
    backwards = list(reversed(range(tensor.dim())))
    return tensor.new_empty(tensor.shape[::-1]).permute(backwards).copy_(tensor).detach()


def emptied(sample: Sample) -> Iterator[Tensors]:
    """Inputs whose first dimension is 0, in each way that the declaration allows. One of them should be a valid call.

    Integer inputs are emptied too, since they may index that dimension. With no declared shape, axes of equal size
    may or may not be one dimension, so both are offered.
    """
    labels = {name: _axis_labels(sample.slots[name], tensor) for name, tensor in sample.inputs.items() if tensor.dim()}
    first = next((sample.slots[name] for name in labels if not sample.slots[name].host), None)
    leading = [name for name in labels if sample.slots[name] is first or not is_differentiable(sample.inputs[name])]
    zeroed = {labels[name][0] for name in leading}
    for guess_shapeless in (True, False) if leading else ():
        inputs = dict(sample.inputs)
        for name, axis_labels in labels.items():
            if guess_shapeless or name in leading or sample.slots[name].shape:
                index = tuple(slice(0 if label in zeroed else None) for label in axis_labels)
                inputs[name] = inputs[name][index].clone()
        values, count = sample.arguments(inputs), len(sample.meta.inputs)
        try:
            Matcher(sample.meta, values[:count], values[count:])
        except RuntimeError:
            continue
        yield inputs


def _axis_labels(slot: Slot, tensor: Tensor) -> list[object]:
    """Axes with the same label are the same dimension."""
    if slot.shape is None:
        return [("size", tensor.shape[0]), *[None] * (tensor.dim() - 1)]
    labels: list[object] = list(slot.shape.dims)
    if (at := slot.shape.ellipsis_at) is not None:
        labels[at:at] = [("...", axis) for axis in range(tensor.dim() - len(labels))]
    return labels
