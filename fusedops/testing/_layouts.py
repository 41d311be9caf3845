"""The same inputs with other strides, and with no elements."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.meta import Slot
from fusedops.meta.shapes import names_in
from fusedops.runtime.calling.infer import Matcher
from fusedops.runtime.calling.values import is_differentiable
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
    may or may not be one dimension, so both are offered. Settings stay as they are: a kernel reads them unasked.
    """
    labels = {name: _axis_labels(sample.slots[name], tensor) for name, tensor in sample.inputs.items() if tensor.dim()}
    data = [name for name in labels if not sample.slots[name].host and not _is_fixed(sample.slots[name])]
    if not data:
        return
    # The activation, which need not come first.
    first = next((name for name in data if not _may_be_setting(sample, name)), data[0])
    leading = [
        name
        for name in data
        if sample.slots[name] is sample.slots[first]
        or not (is_differentiable(sample.inputs[name]) or _may_be_setting(sample, name))
    ]
    zeroed = {labels[name][0] for name in leading}
    models = [(x.shape, x.dtype) for name, x in sample.inputs.items() if sample.slots[name] is sample.slots[first]]
    for guess_shapeless in (True, False):
        inputs = dict(sample.inputs)
        for name, axis_labels in labels.items():
            tensor = inputs[name]
            is_twin = (tensor.shape, tensor.dtype) in models
            guessed = guess_shapeless and name in data and (tensor.numel() > 1 or is_twin)
            if guessed or name in leading or sample.slots[name].shape:
                inputs[name] = tensor[tuple(slice(0 if label in zeroed else None) for label in axis_labels)].clone()
        values, count = sample.arguments(inputs), len(sample.meta.inputs)
        try:
            Matcher(sample.meta, values[:count], values[count:])
        except RuntimeError:
            continue
        yield inputs


def _is_fixed(slot: Slot) -> bool:
    """Whether its first size is declared as a number."""
    return bool(slot.shape and slot.shape.ellipsis_at != 0 and not names_in(slot.shape.dims[0]))


def _may_be_setting(sample: Sample, name: str) -> bool:
    """An axis, a shape or a threshold that comes as a tensor."""
    slot = sample.slots[name]
    return slot.name in sample.constants or (slot.shape is None and sample.inputs[name].numel() == 1)


def _axis_labels(slot: Slot, tensor: Tensor) -> list[object]:
    """Axes with the same label are the same dimension."""
    if slot.shape is None:
        return [("size", tensor.shape[0]), *[None] * (tensor.dim() - 1)]
    labels: list[object] = list(slot.shape.dims)
    if (at := slot.shape.ellipsis_at) is not None:
        labels[at:at] = [("...", axis) for axis in range(tensor.dim() - len(labels))]
    return labels
