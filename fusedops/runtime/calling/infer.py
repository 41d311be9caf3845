"""Outputs' shapes and dtypes, for tracing and for meta tensors. Sizes may be symbolic, so this cannot be C++."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops._torch import check, depends_on_data, discarding_dynamic_sizes
from fusedops.meta import OpMeta, Slot
from fusedops.meta.nest import BATCH
from fusedops.meta.shapes import Dim, linear_form, names_in
from fusedops.meta.slots import DTYPE_CODES
from fusedops.runtime.calling.formula import Formula
from fusedops.runtime.calling.values import Value, map_tensors, tensors_of

_DTYPES = {code: getattr(torch, name) for name, code in DTYPE_CODES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def encode_layout(value: Value) -> list[Any]:
    """What a grad op must know of an input that it does not take: a count, then (dtype, rank, sizes...) for each."""
    if isinstance(value, Tensor):
        return [1, _CODES[value.dtype], value.dim(), *value.shape]
    tensors = tensors_of(value)
    return [len(tensors), *(word for tensor in tensors for word in (_CODES[tensor.dtype], tensor.dim(), *tensor.shape))]


def decode_layouts(words: Sequence[Any]) -> list[list[tuple[torch.dtype, list[Any]]]]:
    stream = iter(words)
    return [
        [(_DTYPES[int(next(stream))], [next(stream) for _ in range(next(stream))]) for _ in range(count)]
        for count in stream
    ]


def prefix_layouts(words: Sequence[Any], batch_size: Any) -> list[Any]:
    prefixed: list[Any] = []
    for tensors in decode_layouts(words):
        prefixed.append(len(tensors))
        for dtype, sizes in tensors:
            prefixed += [_CODES[dtype], len(sizes) + 1, batch_size, *sizes]
    return prefixed


class Matcher:
    """Checks a call's inputs as include/fusedops/detail/match.h does, and keeps what they bind."""

    def __init__(self, meta: OpMeta, inputs: Sequence[Value], attrs: Sequence[Any]) -> None:
        self.meta = meta
        self.sizes = {attr.name: value for attr, value in zip(meta.attrs, attrs, strict=True)}
        self.ellipsis: Sequence[Any] | None = None
        self.shared: torch.dtype | None = None
        self._role = ""
        pairs = _with_slots(meta.inputs, inputs)
        self.first = next((tensor for slot, tensor in pairs if not slot.host), None)
        self.device = torch.device("cpu") if self.first is None else self.first.device
        if meta.nest and meta.nest.mapped and self.first is not None:
            self.sizes[BATCH] = self.first.shape[0]
        self._match(pairs)

    def match_outputs(self, returned: Sequence[Value]) -> None:
        self._role = "output "
        self._match(_with_slots(self.meta.returned_outputs, returned))

    def _match(self, pairs: list[tuple[Slot, Tensor]]) -> None:
        self.shared = self.shared or next((tensor.dtype for slot, tensor in pairs if slot.shares_dtype), None)
        for slot, tensor in pairs:
            self._check_placement(slot, tensor)
        dims = [(slot, tensor, *pair) for slot, tensor in pairs for pair in self._declared_dims(slot, tensor)]
        pending = sorted(dims, key=lambda entry: len(entry[2]) > 1)
        for _ in range(2):
            pending = [entry for entry in pending if not self._match_dim(*entry)]

    def dtype(self, slot: Slot) -> torch.dtype | None:
        """None where the declaration leaves it open."""
        if slot.dtype_attr in self.sizes:
            return self.sizes[slot.dtype_attr] or (self.shared if slot.shape else None)
        if slot.dtype == "acc":
            return self.shared and torch.promote_types(self.shared, torch.float32)
        return self.shared if slot.shares_dtype else getattr(torch, slot.dtype) if slot.dtype in DTYPE_CODES else None

    def _subject(self, slot: Slot) -> str:
        return f"{self.meta.title}: {self._role}`{slot.name}`"

    def _check_placement(self, slot: Slot, tensor: Tensor) -> None:
        device = torch.device("cpu") if slot.host else self.device
        if tensor.device != device and not (slot.host and tensor.is_meta):
            raise RuntimeError(f"{self._subject(slot)} must be on {device}, got a tensor on {tensor.device}")
        if (dtype := self.dtype(slot)) not in (None, tensor.dtype):
            expected, got = (str(each).removeprefix("torch.") for each in (dtype, tensor.dtype))
            raise RuntimeError(f"{self._subject(slot)} must have dtype {expected}, got {got}")

    def _require(self, condition: Any, slot: Slot, tensor: Tensor) -> None:
        def message() -> str:
            assert slot.shape
            known = ", ".join(f"{name} = {self.sizes[name]}" for name in slot.shape.names if name in self.sizes)
            expected = slot.shape.text + (f" with {known}" if known else "")
            return f"{self._subject(slot)} must have shape {expected}, got {list(tensor.shape)}"

        if condition is False:  # `check` would import the machinery of symbolic sizes, which takes a second
            raise RuntimeError(message())
        if condition is not True:
            check(condition, message)

    def _declared_dims(self, slot: Slot, tensor: Tensor) -> list[tuple[Dim, Any]]:
        if slot.shape is None:
            return []
        dims, at, sizes = slot.shape.dims, slot.shape.ellipsis_at, list(tensor.shape)
        extra = len(sizes) - len(dims)
        self._require(extra == 0 if at is None else extra >= 0, slot, tensor)
        if at is not None:
            batch, sizes = sizes[at : at + extra], sizes[:at] + sizes[at + extra :]
            self.ellipsis = batch if self.ellipsis is None else self.ellipsis
            self._require(len(batch) == len(self.ellipsis), slot, tensor)
            for size, expected in zip(batch, self.ellipsis, strict=True):
                self._require(size == expected, slot, tensor)
        return list(zip(dims, sizes, strict=True))

    def _match_dim(self, slot: Slot, tensor: Tensor, dim: Dim, size: Any) -> bool:
        if (form := linear_form(dim, self.sizes)) is None:
            return False
        offset, slope, name = form
        if name is None or (isinstance(slope, int) and slope == 0):
            self._require(size == offset, slot, tensor)
        elif len(dim) == 1:
            self.sizes[name] = size
        else:
            self._require((size - offset) % slope == 0, slot, tensor)
            self._require((size - offset) // slope >= 0, slot, tensor)
            self.sizes[name] = (size - offset) // slope
        return True


def _with_slots(slots: Sequence[Slot], values: Sequence[Value]) -> list[tuple[Slot, Tensor]]:
    return [(slot, tensor) for slot, value in zip(slots, values, strict=True) for tensor in tensors_of(value)]


def forward_outputs(
    meta: OpMeta,
    inputs: Sequence[Value],
    attrs: Sequence[Any],
    needs: int,
    infer: Callable[..., Any] | None,
    formula: Formula | None,
) -> list[Value]:
    matcher = Matcher(meta, inputs, attrs)
    inferred: dict[str, Value] = {}
    if infer:
        inferred = _call_infer(meta, infer, inputs, attrs)
    elif formula and (slots := left_to_formula(meta)):
        inferred = _trace_formula(formula, slots, matcher, [*inputs, *attrs])
    outputs: list[Value] = []
    for index, slot in enumerate(meta.outputs):
        if slot not in meta.returned_outputs:
            outputs.append(map_tensors(_fresh, inputs[meta.mirrored_input(slot) or 0]))
        elif not needs >> index & 1:
            outputs.append(None)
        else:
            value = inferred[slot.name] if slot.name in inferred else _declared_output(matcher, slot, inputs)
            if meta.keeps_channels_last:
                value = map_tensors(partial(_laid_out, meta, slot, inputs), value)
            outputs.append(value)
    return outputs


def _laid_out(meta: OpMeta, slot: Slot, inputs: Sequence[Value], output: Tensor) -> Tensor:
    return output.contiguous(memory_format=layout_of_output(meta, slot, inputs, output))


def layout_of_output(meta: OpMeta, slot: Slot, inputs: Sequence[Value], output: Tensor) -> torch.memory_format:
    """As in detail/channels_last.h, a first input that fits both layouts counts as contiguous."""
    if meta.keeps_channels_last and not slot.host:
        (model,) = tensors_of(inputs[0])
        if output.dim() == model.dim() and model.dim() in (4, 5) and not model.is_contiguous():
            layout = torch.channels_last if model.dim() == 4 else torch.channels_last_3d
            if model.is_contiguous(memory_format=layout):
                return layout
    return torch.contiguous_format


def left_to_formula(meta: OpMeta) -> list[Slot]:
    """The outputs whose shape, or whose length as a list, the declaration does not give."""
    counted = any(slot.is_list for slot in meta.inputs)
    return [
        slot
        for slot in meta.returned_outputs
        if not slot.saved and ((slot.shape is None and not slot.broadcasts) or (slot.is_list and not counted))
    ]


def grad_outputs(
    meta: OpMeta, inputs: Sequence[Value], attrs: Sequence[Any], needs: int, layouts: Sequence[Any]
) -> list[Value]:
    device = Matcher(meta, inputs, attrs).device
    written_over = {output: source for source, output in meta.inplace.items()}
    described = iter(decode_layouts(layouts))
    outputs: list[Value] = []
    for index, slot in enumerate(meta.outputs):
        mirrored = meta.mirrored_input(slot)
        if slot.name in written_over:
            outputs.append(map_tensors(_fresh, inputs[meta.input_index(written_over[slot.name]) or 0]))
        elif not needs >> index & 1:
            outputs.append(None)
        elif mirrored is not None:
            outputs.append(
                map_tensors(_laid_out_like if meta.inputs[mirrored].name in meta.strided else _fresh, inputs[mirrored])
            )
        else:
            place = "cpu" if slot.host else device
            tensors = [torch.empty(sizes, dtype=dtype, device=place) for dtype, sizes in next(described)]
            outputs.append(tensors if slot.is_list else tensors[0])
    return outputs


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _laid_out_like(tensor: Tensor) -> Tensor:
    return _fresh(tensor) if tensor.is_contiguous() else torch.empty_like(tensor)


def _call_infer(
    meta: OpMeta, infer: Callable[..., Any], inputs: Sequence[Value], attrs: Sequence[Any]
) -> dict[str, Value]:
    slots = meta.returned_outputs
    values = [*inputs, *attrs]
    names = [*(slot.name for slot in meta.inputs), *(attr.name for attr in meta.attrs)]
    result = infer(**dict(zip(names, values, strict=True))) if _takes_names(infer, names) else infer(*values)
    results = [result] if len(slots) == 1 else result if isinstance(result, tuple | list) else [result] * bool(slots)
    expected = f"{meta.name}: the set_infer function must return {', '.join(slot.name for slot in slots)}"
    if len(results) != len(slots):
        raise RuntimeError(f"{expected}, got {len(results)} values")
    outputs = {}
    for slot, value in zip(slots, results, strict=True):
        if not (isinstance(value, (list, tuple) if slot.is_list else Tensor) or (slot.optional and value is None)):
            raise RuntimeError(f"{expected}, got {type(value).__name__} for `{slot.name}`")
        outputs[slot.name] = map_tensors(_fresh, list(value) if isinstance(value, tuple) else value)
    return outputs


def _takes_names(function: Callable[..., Any], names: list[str]) -> bool:
    """Whether it names the arguments that it wants, and leaves the others to `**rest`."""
    try:
        *named, last = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    return last.kind is last.VAR_KEYWORD and all(
        each.name in names and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in named
    )


def _trace_formula(formula: Formula, slots: list[Slot], matcher: Matcher, values: list[Any]) -> dict[str, Value]:
    meta = formula.meta
    try:
        with discarding_dynamic_sizes(), torch.no_grad():
            results = formula.outputs(values)
    except RuntimeError as error:
        raise RuntimeError(
            f"{meta.name}: the formula gives the shape of `{slots[0].name}`, but failed on tensors without data; "
            f"if it reads their values, declare the shape or call set_infer. It raised: {error}"
        ) from error

    def allocate(slot: Slot, model: Tensor) -> Tensor:
        sizes = [torch.library.get_ctx().new_dynamic_size() if depends_on_data(size) else size for size in model.shape]
        dtype = matcher.dtype(slot) or model.dtype
        return torch.empty(sizes, dtype=dtype, device="cpu" if slot.host else matcher.device)

    return {slot.name: map_tensors(partial(allocate, slot), results[meta.outputs.index(slot)]) for slot in slots}


def _declared_output(matcher: Matcher, slot: Slot, inputs: Sequence[Value]) -> Value:
    meta = matcher.meta
    if slot.broadcasts:
        return torch.empty(_broadcast_sizes(meta, inputs), dtype=matcher.dtype(slot), device=matcher.device)
    first = tensors_of(inputs[0])
    counted = next((value for source, value in zip(meta.inputs, inputs, strict=True) if source.is_list), None)
    if slot.is_list and (counted is None or (slot.shape is None and not meta.inputs[0].is_list)):
        if slot.optional and any(source.is_list for source in meta.inputs):
            return None
        raise RuntimeError(f"{meta.name}: the length of the output `{slot.name}` is not known; call set_infer")

    def allocate(sizes: Sequence[Any], model: Tensor | None) -> Tensor:
        dtype = matcher.dtype(slot) or (torch.float32 if slot.dtype == "acc" or model is None else model.dtype)
        return torch.empty(sizes, dtype=dtype, device="cpu" if slot.host else matcher.device)

    if slot.shape is None:
        outputs = [allocate(model.shape, model) for model in (first if slot.is_list else first[:1])]
        if slot.is_list or outputs:
            return outputs if slot.is_list else outputs[0]
    elif (sizes := _declared_sizes(matcher, slot)) is not None:
        model = first[0] if first else matcher.first
        return [allocate(sizes, model) for _ in tensors_of(counted)] if slot.is_list else allocate(sizes, model)
    if slot.optional:
        return None
    raise RuntimeError(f"{meta.name}: the inputs given do not fix the shape of `{slot.name}`; call set_infer")


def _broadcast_sizes(meta: OpMeta, inputs: Sequence[Value]) -> list[Any]:
    """Of a Map with no shapes. In its twin for vmap, every tensor starts with the batch."""
    batch = int(bool(meta.nest and meta.nest.mapped))
    shapes = [tensor.shape for value in inputs for tensor in tensors_of(value)]
    return [*shapes[0][:batch], *torch.broadcast_shapes(*(shape[batch:] for shape in shapes))]


def _declared_sizes(matcher: Matcher, slot: Slot) -> list[Any] | None:
    """None if the shape depends on an input that is absent."""
    assert slot.shape
    of_inputs = {name for source in matcher.meta.inputs if source.shape for name in source.shape.names}
    sizes = []
    for dim in slot.shape.dims:
        for name in names_in(dim):
            if name not in matcher.sizes and name not in of_inputs:
                matcher.sizes[name] = torch.library.get_ctx().new_dynamic_size()
        form = linear_form(dim, matcher.sizes)
        if form is None or form[2] is not None:
            return None
        sizes.append(form[0])
    if (at := slot.shape.ellipsis_at) is not None:
        if matcher.ellipsis is None:
            return None
        sizes[at:at] = matcher.ellipsis
    return sizes
