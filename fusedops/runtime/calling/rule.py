"""A composite gradient: a Python function whose parameters are wired to an operator by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fusedops.meta import DeclarationError, OpMeta, Slot
from fusedops.meta.declaration import grad_name
from fusedops.meta.errors import choices
from fusedops.runtime.calling.values import Value, is_differentiable, tensors_of


class Rule:
    def __init__(self, meta: OpMeta, function: Callable[..., Any]) -> None:
        self.meta = meta
        self.function = function
        visible = [slot for slot in meta.outputs if not slot.saved]
        tensors = {slot.name: slot.name for slot in (*meta.inputs, *visible)}
        tensors.update({f"grad_{slot.name}": grad_name(slot.name) for slot in visible})
        valid = [*tensors, *(attr.name for attr in meta.attrs), "needs"]
        saved = [slot.name for slot in meta.outputs if slot.saved]

        names = []
        for name, parameter in inspect.signature(function).parameters.items():
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if by_name and name in valid:
                names.append(name)
            # A parameter with a default stands for an attribute that this op does not have.
            elif not by_name or parameter.default is parameter.empty or name in saved or name.startswith("grad_"):
                reason = "is a Saved output, which only a grad kernel may read" if name in saved else "matches nothing"
                raise DeclarationError(
                    f"{meta.name}: the rule's parameter `{parameter}` {reason}; the valid names are {choices(valid)}"
                )
        # parameter -> slot name
        self.tensors = {name: tensors[name] for name in names if name in tensors}
        self.reads = list(self.tensors.values())
        self.attrs = {attr.name: index for index, attr in enumerate(meta.attrs) if attr.name in names}
        self.takes_needs = "needs" in names
        if not any(name.startswith("Grad(") for name in self.reads):
            upstream = choices(f"grad_{slot.name}" for slot in visible)
            raise DeclarationError(f"{meta.name}: the rule reads no upstream gradient; name one of {upstream}")

    def gradients(
        self, tensors: Mapping[str, Value], attrs: Sequence[Any], inputs: Sequence["Summary"], needs: Sequence[bool]
    ) -> list[Value]:
        """One gradient for each input. `tensors` is keyed by slot name, and `needs` covers every input."""
        slots = self.meta.inputs
        covered = [index for index, slot in enumerate(slots) if inputs[index].is_covered(slot)]
        arguments = {name: tensors[slot_name] for name, slot_name in self.tensors.items()}
        arguments.update({name: attrs[index] for name, index in self.attrs.items()})
        result = self.function(**arguments, **({"needs": tuple(needs[i] for i in covered)} if self.takes_needs else {}))

        results = list(result) if isinstance(result, tuple | list) else [result]
        if len(covered) == 1 and slots[covered[0]].is_list and result is not None:
            results = results if results and isinstance(results[0], tuple | list) else [result]
        if len(results) != len(covered):
            raise RuntimeError(
                f"{self.meta.name}: the rule must return one gradient, or None, for each of the inputs "
                f"{choices(slots[index].name for index in covered)}; it returned {len(results)}"
            )
        gradients: list[Value] = [None] * len(slots)
        for index, gradient in zip(covered, results, strict=True):
            if needs[index] and gradient is not None:
                gradients[index] = self._checked(slots[index], gradient, inputs[index].shapes)
        return gradients

    def _checked(self, slot: Slot, gradient: Any, shapes: list[Any]) -> Any:
        subject = f"{self.meta.name}: the rule's gradient for `{slot.name}` must be"
        if slot.is_list and not (isinstance(gradient, tuple | list) and len(gradient) == len(shapes)):
            got = f"{len(gradient)} of them" if isinstance(gradient, tuple | list) else type(gradient).__name__
            raise RuntimeError(f"{subject} a list of {len(shapes)} tensors, got {got}")
        for item, shape in zip(gradient if slot.is_list else [gradient], shapes, strict=True):
            if item is not None and not (isinstance(item, Tensor) and item.shape == shape):
                got = f"shape {list(item.shape)}" if isinstance(item, Tensor) else type(item).__name__
                raise RuntimeError(f"{subject} a tensor of shape {list(shape)}, got {got}")
        return list(gradient) if slot.is_list else gradient


class Summary:
    """What a rule's result is checked against, for an input that need not be kept."""

    def __init__(self, value: Value) -> None:
        tensors = tensors_of(value)
        self.shapes = [tensor.shape for tensor in tensors]
        self.differentiable = any(map(is_differentiable, tensors))

    def is_covered(self, slot: Slot) -> bool:
        """Whether the rule returns a gradient for it. An absent input keeps its place."""
        return self.differentiable if self.shapes else not slot.is_discrete
