"""A Python function as a kernel, behind the checks that include/fusedops/detail/call.h makes for a C++ one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops._torch import call_with_own_guard
from fusedops.meta import DeclarationError, OpMeta, Slot
from fusedops.meta.errors import choices
from fusedops.runtime.calling.convention import Convention
from fusedops.runtime.calling.infer import Matcher, decode_layouts, layout_of_output
from fusedops.runtime.calling.overlap import AddressRanges, address_range, storage_range
from fusedops.runtime.calling.tensor_checks import check_storage
from fusedops.runtime.calling.values import Value, as_result, map_tensors, tensors_of

# Matching shapes takes longer than launching a small kernel, so this many sets of shapes that passed are remembered.
_REMEMBERED = 1024

Functions = Mapping[str, Callable[..., Any]]  # by device


def python_kernels(meta: OpMeta, functions: Functions) -> dict[str, "PythonKernel"]:
    return {device: PythonKernel(meta, device, function) for device, function in functions.items()}


class PythonKernel:
    def __init__(self, meta: OpMeta, device: str, function: Callable[..., Any]) -> None:
        self.meta = meta
        self.function = function
        self._takes_needs = _check_parameters(meta, device, function)
        self._convention = Convention(meta)
        self._returned = [(index, slot) for index, slot in enumerate(meta.outputs) if slot in meta.returned_outputs]
        self._written = [index for index, slot in enumerate(meta.inputs) if slot.name in meta.inplace]
        self._strided = [slot.name in meta.strided for slot in meta.inputs]
        # The attributes that a check may depend on. A learning rate, say, would make each call a new one.
        self._checked_attrs = [i for i, attr in enumerate(meta.attrs) if attr.item_type not in ("float", "double")]
        # For each returned output, the strided input whose layout it takes, if it is the gradient of one.
        sources = [meta.mirrored_input(slot) if meta.order else None for _, slot in self._returned]
        self._layout_sources = [None if index is None or not self._strided[index] else index for index in sources]
        self._passed: set[Any] = set()

    def run(self, args: Sequence[Any], device: torch.device) -> Any:
        """Takes the kernel op's arguments, and gives its result."""
        convention = self._convention
        inputs, attrs, needs = convention.inputs(args), convention.attrs(args), convention.needs(args)
        check_storage(self.meta, args)
        given = (_description(inputs), repr([attrs[index] for index in self._checked_attrs]))
        if given not in self._passed:
            self._check_integers(attrs)
            Matcher(self.meta, inputs, attrs)
            self._remember(given)

        staged = self._staged(inputs)
        last = [tuple(bool(needs >> bit & 1) for bit in range(len(self.meta.outputs)))] if self._takes_needs else []
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            result = call_with_own_guard(self.function, *staged, *attrs, *last)

        outputs = self._needed_outputs(result, needs)
        layouts, default_shapes = convention.layouts(args), convention.has_default_shapes(args)
        found = (given, _description(outputs), needs, tuple(layouts), default_shapes)
        if found not in self._passed:
            matcher = Matcher(self.meta, inputs, attrs)
            matcher.match_outputs(outputs)
            if self.meta.order or default_shapes:
                self._check_mirrored(matcher, inputs, outputs, needs, layouts)
            self._remember(found)
        for index in self._written:
            self._write_back(self.meta.inputs[index], tensors_of(inputs[index]), tensors_of(staged[index]))
        return as_result(self._fresh(outputs, inputs))

    def _remember(self, description: Any) -> None:
        if len(self._passed) >= _REMEMBERED:
            self._passed.clear()
        self._passed.add(description)

    def _check_integers(self, attrs: Sequence[Any]) -> None:
        for attr, value in zip(self.meta.attrs, attrs, strict=True):
            for item in (value or ()) if attr.is_list else [value]:
                if attr.item_type == "int" and item is not None and not -(2**31) <= item < 2**31:
                    raise RuntimeError(f"{self.meta.title}: `{attr.name}` must fit in a 32-bit int, got {item}")

    def _staged(self, inputs: list[Value]) -> list[Value]:
        """Contiguous, apart from what is written, and detached, or NumPy and DLPack would refuse them."""
        written = AddressRanges(address_range(x) for index in self._written for x in tensors_of(inputs[index]))

        def stage(index: int, tensor: Tensor) -> Tensor:
            may_change = self._written and index not in self._written and written.meeting(address_range(tensor))
            if may_change or not (self._strided[index] or tensor.is_contiguous()):
                return tensor.clone(memory_format=torch.contiguous_format)
            return tensor.detach() if tensor.requires_grad else tensor

        return [map_tensors(partial(stage, index), value) for index, value in enumerate(inputs)]

    def _needed_outputs(self, result: Any, needs: int) -> list[Value]:
        """One value for each returned output."""
        title, count = self.meta.title, len(self._returned)
        results = [result] * count if count <= 1 else result
        if not (isinstance(results, tuple | list) and len(results) == count):
            got = f"{len(results)} values" if isinstance(results, tuple | list) else type(results).__name__
            names = choices(slot.name for _, slot in self._returned)
            raise RuntimeError(f"{title}: the kernel must return {names}, got {got}")
        outputs: list[Value] = []
        for (index, slot), value in zip(self._returned, results, strict=True):
            if not needs >> index & 1 or (value is None and slot.optional and not self.meta.order):
                outputs.append(None)
            elif not slot.is_list and isinstance(value, Tensor):
                outputs.append(value)
            elif slot.is_list and isinstance(value, tuple | list) and all(isinstance(x, Tensor) for x in value):
                outputs.append(list(value))
            else:
                wanted, got = "a list of tensors" if slot.is_list else "a tensor", type(value).__name__
                raise RuntimeError(f"{title}: the kernel must return {wanted} for `{slot.name}`, got {got}")
        return outputs

    def _check_mirrored(
        self, matcher: Matcher, inputs: list[Value], outputs: list[Value], needs: int, layouts: Sequence[Any]
    ) -> None:
        """A gradient is like its input. An output with no shape is like the first input, as tracing assumed."""
        meta, described = self.meta, iter(decode_layouts(layouts))
        for (index, slot), value in zip(self._returned, outputs, strict=True):
            source = meta.mirrored_input(slot)
            if not needs >> index & 1 or (not meta.order and (source is None or value is None)):
                continue
            models = next(described, []) if source is None else [(x.dtype, x.shape) for x in tensors_of(inputs[source])]
            tensors = tensors_of(value)
            if len(tensors) != len(models) if slot.is_list else not models:
                raise RuntimeError(
                    f"{meta.title}: output `{slot.name}` must have {len(models)} tensors like its input, "
                    f"got {len(tensors)}"
                )
            own_dtype = not meta.order and matcher.dtype(slot) is not None
            for tensor, (dtype, sizes) in zip(tensors, models, strict=False):
                self._check_like(slot, tensor, tensor.dtype if own_dtype else dtype, sizes)

    def _check_like(self, slot: Slot, tensor: Tensor, dtype: torch.dtype, sizes: Sequence[int]) -> None:
        wanted, got = (
            f"{a}{list(b)}".removeprefix("torch.") for a, b in ((dtype, sizes), (tensor.dtype, tensor.shape))
        )
        if got != wanted:
            remedy = "" if self.meta.order else "; declare its shape, or call set_infer"
            raise RuntimeError(
                f"{self.meta.title}: output `{slot.name}` must be {wanted} like its input, got {got}{remedy}"
            )

    def _write_back(self, slot: Slot, targets: list[Tensor], results: list[Tensor]) -> None:
        """An in-place input was worked on elsewhere if it was staged, or if the kernel assigned to a list's item."""
        if len(results) != len(targets):
            raise RuntimeError(f"{self.meta.title}: the kernel changed the number of tensors in `{slot.name}`")
        for target, result in zip(targets, results, strict=True):
            if result.data_ptr() != target.data_ptr():
                self._check_like(slot, result, target.dtype, target.shape)
                target.copy_(result)

    def _fresh(self, outputs: list[Value], inputs: list[Value]) -> list[Value]:
        """torch requires that outputs share no memory, and tracing assumes their strides."""
        memory = AddressRanges(storage_range(tensor) for value in (*inputs, *outputs) for tensor in tensors_of(value))

        def fresh(slot: Slot, tensor: Tensor, model: Tensor | None = None) -> Tensor:
            is_alone = memory.meeting(storage_range(tensor)) == 1
            copy = not is_alone or tensor.storage_offset() or tensor.is_conj() or tensor.is_neg()
            layout = layout_of_output(self.meta, slot, inputs, tensor)
            if model is not None and not model.is_contiguous():
                if copy or tensor.stride() != torch.empty_like(model, device="meta").stride():
                    return torch.empty_like(model).copy_(tensor)
            elif copy or not tensor.is_contiguous(memory_format=layout):
                return tensor.clone(memory_format=layout)
            return tensor.detach() if tensor.requires_grad else tensor

        results: list[Value] = []
        for (_, slot), value, source in zip(self._returned, outputs, self._layout_sources, strict=True):
            if source is None:
                tensors = [fresh(slot, tensor) for tensor in tensors_of(value)]
            else:
                tensors = list(map(partial(fresh, slot), tensors_of(value), tensors_of(inputs[source])))
            results.append(tensors if slot.is_list else tensors[0] if tensors else None)
        return results


def _description(values: list[Value]) -> tuple[Any, ...]:
    return tuple(None if value is None else tuple(map(_describe, tensors_of(value))) for value in values)


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _check_parameters(meta: OpMeta, device: str, function: Callable[..., Any]) -> bool:
    """Returns whether the last one is `needs`."""
    subject = f"the {device} kernel of {meta.title}"
    if not callable(function):
        raise DeclarationError(f"{subject} must be a function, got {type(function).__name__}")
    if type(function).__module__.startswith("triton."):
        raise DeclarationError(f"{subject} is a Triton kernel; give a function that allocates and launches it")
    try:
        signature = inspect.signature(function)
    except ValueError:  # an extension's function may not tell
        return False
    declared = ["grad_" * slot.grad_depth + slot.base for slot in meta.inputs] + [attr.name for attr in meta.attrs]
    takes_needs = list(signature.parameters)[-1:] == ["needs"]
    declared += ["needs"] * takes_needs
    expected = f"{subject} must take ({', '.join(declared)}) by position"
    try:
        signature.bind(*declared)
    except TypeError as error:
        raise DeclarationError(f"{expected}: {error}") from None
    if (names := list(signature.parameters)) != declared and sorted(names) == sorted(declared):
        raise DeclarationError(f"{expected}, but takes ({', '.join(names)})")
    return takes_needs
