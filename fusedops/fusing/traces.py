"""The function's traces: one for each dtype that it computes in and each setting of its boolean attributes."""

import itertools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fusedops.fusing.arrays import kind_of_dtype, reading, writes_of
from fusedops.fusing.checks import failure_counts
from fusedops.fusing.context import Context, Unsupported, is_users
from fusedops.fusing.graph import Source, nodes_of, reachable
from fusedops.fusing.numbers import Number, OpenShape, Shape, number_of
from fusedops.fusing.signature import Signature
from fusedops.fusing.sizes import named, shape_text
from fusedops.fusing.tracing import Traced, tracing, unwrap, wrap
from fusedops.fusing.true_types import answering_type
from fusedops.meta import DeclarationError, Slot


@dataclass(frozen=True)
class Trace:
    is_float64: bool  # of the shared dtype. Half types are widened, and take float32's trace.
    flags: dict[str, bool]
    inputs: list[Source]
    outputs: list[Source]
    failures: Source | None  # see checks.py
    context: Context

    @cached_property
    def uses_largest_float(self) -> bool:
        """Whether float32's limit is among its constants, as after `nan_to_num()` or `finfo(x.dtype).min`.

        A half-precision result then gets its own limit in that place, since float32's would round to infinity.
        """
        largest = repr(torch.finfo(torch.float32).max)
        constants = (each.data for each in nodes_of(self.outputs) if each.op == "constant")
        return not self.is_float64 and any(text.removeprefix("-") == largest for text in constants)


def computed_as(slot: Slot, shared: torch.dtype) -> torch.dtype:
    """The dtype in which the function sees a slot."""
    dtype = shared if slot.dtype in (None, "acc") else getattr(torch, slot.dtype or "")
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def traces_of(function: Callable[..., Any], signature: Signature, file: str, line: int) -> Iterator[Trace]:
    """Whatever goes wrong becomes a DeclarationError at the user's innermost line, or else at this one."""
    meta = signature.meta
    names = [attr.name for attr in meta.attrs if attr.type == "bool"]
    for is_float64 in (False, True)[: 1 + any(slot.shares_dtype for slot in meta.inputs)]:
        for values in itertools.product((False, True), repeat=len(names)):
            try:
                yield _trace(function, signature, is_float64, dict(zip(names, values, strict=True)))
            except DeclarationError:
                raise
            except (Unsupported, Exception) as error:
                frames = [
                    (frame.f_code.co_filename, at)
                    for frame, at in traceback.walk_tb(error.__traceback__)
                    if is_users(frame)
                ]
                is_ours = isinstance(error, Unsupported)
                text = str(error) if is_ours else f"{type(error).__name__}: {error}"
                raise DeclarationError(f"{meta.name}: {text}", *(frames or [(file, line)])[-1]) from (
                    None if is_ours else error
                )


def _true_type(value: Any) -> type:
    kind = type(value)
    return (
        value.python_type
        if kind is Number
        else {Traced: torch.Tensor, Shape: torch.Size, OpenShape: torch.Size}.get(kind, kind)
    )


def _trace(function: Callable[..., Any], signature: Signature, is_float64: bool, flags: dict[str, bool]) -> Trace:
    meta, shapes = signature.meta, signature.shapes
    shared = torch.float64 if is_float64 else torch.float32
    with tracing() as context:
        attributes: dict[str, Any] = dict(flags)
        for attr in meta.attrs:
            if attr.type == "double":
                attributes[attr.name] = Number(f"n_{attr.name}", "real", named(attr.name).value_for)
            elif attr.type == "int64_t":
                attributes[attr.name] = number_of(named(attr.name))
                context.attributes.add(attr.name)
        inputs, tensors = [], []
        for at, slot in enumerate(meta.inputs):
            dtype = computed_as(slot, shared)
            inputs.append(Source("input", shapes[slot.name], kind_of_dtype(dtype), at))
            tensors.append(wrap(reading(inputs[-1], dtype), slot.name))
        with answering_type(function, _true_type):
            result = function(*tensors, **attributes)
        for refusal in context.refusals:  # with which the function took a path that a real call would not
            if any(is_users(frame) for frame, _ in traceback.walk_tb(refusal.__traceback__)):
                raise refusal
        results = list(result) if isinstance(result, tuple | list) and len(meta.outputs) > 1 else [result]
        if len(results) != len(meta.outputs) or not all(isinstance(each, torch.Tensor) for each in results):
            got = ", ".join(type(each).__name__.replace("Traced", "Tensor") for each in results)
            raise Unsupported(f"it declares {len(meta.outputs)} tensor(s) as its result, but returns {got}")
        outputs = []
        for at, (slot, tensor) in enumerate(zip(meta.outputs, results, strict=True)):
            array, dtype = unwrap(tensor), computed_as(slot, shared)
            context.has_float64 |= dtype == torch.float64
            where = tensor._origin if "." in tensor._name else None  # an input has no line of its own
            if array.shape != shapes[slot.name]:
                problem = f"has the shape {shape_text(array.shape)}, but is declared as {shape_text(shapes[slot.name])}"
            elif array.kind != kind_of_dtype(dtype):
                spelled = str(array.dtype).removeprefix("torch.")
                problem = f"is {spelled}, but is declared as {slot.dtype or 'the shared floating dtype'}"
            else:
                outputs.append(Source("output", array.shape, array.kind, at, writes_of(array)))
                context.written |= set(reachable(outputs[-1:]))
                context.calls.append(f"return {tensor._name}")
                continue
            if where is None:
                raise Unsupported(f"the result `{slot.name}` {problem}")
            raise DeclarationError(f"{meta.name}: the result `{slot.name}` {problem}", *where)
        return Trace(is_float64, flags, inputs, outputs, failure_counts(), context)
