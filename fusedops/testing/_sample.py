"""One call of an op, seen as a function from named tensors to named tensors. Items of a list are named `xs[0]`."""

import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedops.meta import Slot
from fusedops.meta.declaration import grad_name
from fusedops.runtime.calling.formula import Formula
from fusedops.runtime.calling.operator import LoadedOperator, OpFunction
from fusedops.runtime.calling.values import as_result, is_differentiable

Tensors = dict[str, Tensor]


def operator_of(op: OpFunction, caller: str) -> LoadedOperator:
    operator = getattr(op, "_operator", None)
    if not isinstance(operator, LoadedOperator):
        raise TypeError(f"{caller} takes an op that fusedops loaded or defined, such as `ops.swish`, got {op!r}")
    return operator


def caller_named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """With a code object of its own: a crash's traceback shows the name, and Dynamo counts its compilations apart."""

    def call(*values: Any) -> Any:
        return function(*values)

    return types.FunctionType(call.__code__.replace(co_name=name), globals(), closure=call.__closure__)


def slot_name(tensor_name: str) -> str:
    return tensor_name.partition("[")[0]


def named(slots: Iterable[Slot], values: Iterable[Any]) -> Tensors:
    tensors = {}
    for slot, value in zip(slots, values, strict=True):
        if isinstance(value, list | tuple):
            tensors.update({f"{slot.name}[{index}]": item for index, item in enumerate(value)})
        elif value is not None:
            tensors[slot.name] = value
    return tensors


def copies(tensors: Mapping[str, Tensor], *, requires_grad: Collection[str] = ()) -> Tensors:
    return {name: tensor.detach().clone().requires_grad_(name in requires_grad) for name, tensor in tensors.items()}


def random_like(tensors: Mapping[str, Tensor]) -> Tensors:
    """The same on every call and device, and without touching torch's own generator."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(
            tensor.shape, generator=generator, dtype=torch.complex64 if tensor.is_complex() else torch.float32
        ).to(tensor)
        for name, tensor in tensors.items()
    }


def gradients(
    outputs: Tensors, inputs: Tensors, upstream: Mapping[str, Tensor], *, create_graph: bool = False
) -> Tensors:
    """For each input that requires grad. Zeros stand for a gradient that autograd does not find."""
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    linked = [name for name in upstream if outputs[name].requires_grad]
    if not linked:
        return {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
    found = torch.autograd.grad(
        [outputs[name] for name in linked],
        list(wanted.values()),
        [upstream[name] for name in linked],
        create_graph=create_graph,
        materialize_grads=True,
    )
    return dict(zip(wanted, found, strict=True))


class Sample:
    """`reference` takes every argument by position. It is the caller's, or else the formula."""

    def __init__(
        self,
        operator: LoadedOperator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reference: Callable[..., Any] | None,
        constants: Collection[str] = (),
    ) -> None:
        self.operator = operator
        meta = self.meta = operator.meta
        self.values = operator.binder.bind(args, kwargs)
        if operator.runs_formula(self.values):
            raise AssertionError(
                f"{meta.name} runs its formula on these tensors, so no kernel would be checked: it has none for their "
                "device, or FUSEDOPS_USE_FORMULA turns it off"
            )
        self.formula = _by_formula(operator.kernel.formula) if operator.kernel.formula else None
        positions = {name: operator.binder.names.index(name) for name in kwargs}
        self.reference = _as_called(reference, len(args), positions) if reference else self.formula
        self.constants = constants
        given = named(meta.inputs, self.values[: len(meta.inputs)])
        self.inputs = copies(given)
        self.slots = {name: slot for slot in meta.inputs for name in given if slot_name(name) == slot.name}
        self.visible = [slot for slot in meta.outputs if not slot.saved]

        rule = operator.kernel.rule
        has_backward = bool(rule or meta.grad)
        # A tensor that requires grad says that the caller expects a backward.
        differentiated = has_backward or any(tensor.requires_grad for tensor in given.values())
        candidates = [name for name in given if differentiated and slot_name(name) not in constants]
        self.varying = [name for name in candidates if is_differentiable(given[name])]
        read = [slot.name for slot in meta.grad.inputs] if meta.grad else rule.reads if rule else []
        self._differentiable = [slot.name for slot in self.visible if not has_backward or grad_name(slot.name) in read]

    def arguments(self, inputs: Tensors) -> list[Any]:
        """The call's arguments with these tensors, which it then leaves unchanged."""
        values = list(self.values)
        for index, slot in enumerate(self.meta.inputs):
            tensors = [tensor for name, tensor in inputs.items() if slot_name(name) == slot.name]
            if slot.name in self.meta.inplace:
                tensors = [_copy_with_strides(tensor) for tensor in tensors]
            if tensors:
                values[index] = tensors if slot.is_list else tensors[0]
        return values

    def run(self, inputs: Tensors, function: Callable[..., Any] | None = None) -> Tensors:
        """The op's outputs, or those of a function with its signature."""
        result = (function or self.operator.function)(*self.arguments(inputs))
        results = [result] if len(self.visible) == 1 else result
        if not isinstance(results, list | tuple) or len(results) != len(self.visible):
            raise AssertionError(f"expected a result for each of {', '.join(slot.name for slot in self.visible)}")
        return {name: torch.as_tensor(value) for name, value in named(self.visible, results).items()}

    def differentiable(self, outputs: Tensors) -> Tensors:
        """The outputs whose gradients the backward reads."""
        return {
            name: tensor
            for name, tensor in outputs.items()
            if is_differentiable(tensor) and slot_name(name) in self._differentiable
        }

    def run_with_backward(
        self,
        inputs: Tensors,
        function: Callable[..., Any] | None = None,
        lay_out: Callable[[Tensor], Tensor] = torch.clone,
    ) -> Tensors:
        """The outputs and the gradients. `lay_out` copies each input and upstream gradient."""
        leaves = {name: lay_out(tensor).requires_grad_(name in self.varying) for name, tensor in inputs.items()}
        outputs = self.run(leaves, function)
        upstream = {name: lay_out(tensor) for name, tensor in random_like(self.differentiable(outputs)).items()}
        return outputs | {grad_name(name): found for name, found in gradients(outputs, leaves, upstream).items()}


def _as_called(function: Callable[..., Any], positional: int, keywords: dict[str, int]) -> Callable[..., Any]:
    return lambda *values: function(*values[:positional], **{name: values[at] for name, at in keywords.items()})


def _by_formula(formula: Formula) -> Callable[..., Any]:
    def run(*values: Any) -> Any:
        outputs = formula.outputs(values)
        return as_result([outputs[index] for index in formula.visible])

    return run


def _copy_with_strides(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
