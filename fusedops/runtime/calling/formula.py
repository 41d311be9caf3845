"""An operator's forward in plain torch ops, and when it runs in the kernel's place."""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.meta import DeclarationError, OpMeta
from fusedops.meta.declaration import grad_name
from fusedops.meta.errors import choices
from fusedops.runtime.calling.differentiate import vjp
from fusedops.runtime.calling.rule import Summary
from fusedops.runtime.calling.values import Value, map_tensors, tensors_of

formula_devices = tuple(name.strip() for name in os.environ.get("FUSEDOPS_USE_FORMULA", "").lower().split(",") if name)


class Formula:
    """It also serves as a `Rule` that reads every input and every upstream gradient."""

    def __init__(self, meta: OpMeta, function: Callable[..., Any]) -> None:
        self.meta = meta
        self.function = function
        self.names = [*(slot.name for slot in meta.inputs), *(attr.name for attr in meta.attrs)]
        _check_parameters(meta, function, self.names)
        self.visible = [index for index, slot in enumerate(meta.outputs) if not slot.saved]
        self.reads = [*(slot.name for slot in meta.inputs), *(grad_name(meta.outputs[i].name) for i in self.visible)]
        self._on_device = [index for index, slot in enumerate(meta.inputs) if not slot.host]

    def outputs(self, values: Sequence[Any]) -> list[Value]:
        """One value for each output, from the inputs and attributes. The Saved ones are None."""
        meta = self.meta
        arguments = dict(zip(self.names, values, strict=True))
        # With copies, the formula of an in-place op may be written either way.
        for name in meta.inplace:
            arguments[name] = map_tensors(torch.clone, arguments[name])
        result = self.function(**arguments)
        results = result if len(self.visible) > 1 and isinstance(result, (tuple, list)) else [result]
        if len(results) != len(self.visible):
            names = choices([meta.outputs[index].name for index in self.visible])
            raise RuntimeError(f"{meta.name}: the formula must return {names}, got {len(results)} of them")
        outputs: list[Value] = [None] * len(meta.outputs)
        for index, value in zip(self.visible, results, strict=True):
            slot = meta.outputs[index]
            if not (isinstance(value, (list, tuple) if slot.is_list else Tensor) or (slot.optional and value is None)):
                wanted = "a list of tensors" if slot.is_list else "a tensor"
                raise RuntimeError(
                    f"{meta.name}: the formula must return {wanted} for `{slot.name}`, got {type(value).__name__}"
                )
            outputs[index] = list(value) if isinstance(value, tuple) else value
        return outputs

    def outputs_like(self, models: Sequence[Value], values: Sequence[Any]) -> list[Value]:
        """`outputs`, held to the shapes of the kernel's results, or of their gradients."""
        outputs = self.outputs(values)
        for index in self.visible:
            got, wanted = ([tensor.shape for tensor in tensors_of(each[index])] for each in (outputs, models))
            if wanted and got != wanted:
                raise RuntimeError(
                    f"{self.meta.name}: the formula gives `{self.meta.outputs[index].name}` the shape "
                    f"{_shapes_text(got)}, but the kernel gave it {_shapes_text(wanted)}"
                )
        return outputs

    def gradients(
        self, tensors: Mapping[str, Value], attrs: Sequence[Any], inputs: Sequence[Summary], needs: Sequence[bool]
    ) -> list[Value]:
        upstream = [None if slot.saved else tensors[grad_name(slot.name)] for slot in self.meta.outputs]
        primals = [tensors[slot.name] for slot in self.meta.inputs]
        return vjp(lambda values: self.outputs_like(upstream, [*values, *attrs]), primals, needs, upstream)

    def replaces_kernel(self, values: Sequence[Any], kernel_devices: Collection[str]) -> bool:
        """Whether the call's device has no kernel, or the user has turned its kernels off."""
        for index in self._on_device:
            tensor = values[index]
            if isinstance(tensor, list) and tensor:
                tensor = tensor[0]
            if isinstance(tensor, Tensor):
                kind = "cpu" if tensor.is_cpu else tensor.device.type
                return kind in formula_devices or not (kind in kernel_devices or kind == "meta")
        return False

    def stand_in(self, values: Sequence[Any]) -> list[Value]:
        """`outputs`, with the effects of the op: it writes its in-place inputs, and returns none of the others."""
        meta, outputs = self.meta, self.outputs(values)
        inputs = [tensor for value in values[: len(meta.inputs)] for tensor in tensors_of(value)]

        def fresh(tensor: Tensor) -> Tensor:
            return tensor.clone() if any(tensor is given for given in inputs) else tensor

        outputs = [map_tensors(fresh, value) for value in outputs]
        for slot, value in zip(meta.outputs, outputs, strict=True):
            if slot not in meta.returned_outputs:
                targets = tensors_of(values[meta.mirrored_input(slot) or 0])
                for target, result in zip(targets, tensors_of(value), strict=True):
                    target.copy_(result)
        return outputs


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _shapes_text(shapes: list[torch.Size]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes) or "None"


def _check_parameters(meta: OpMeta, function: Callable[..., Any], names: list[str]) -> None:
    if not callable(function):
        raise TypeError(f"{meta.name}: set_formula takes a function, got {type(function).__name__}")
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except (TypeError, ValueError) as error:
        raise DeclarationError(
            f"{meta.name}: the formula must take the op's parameters by name, which are {choices(names)}; {error}"
        ) from None
