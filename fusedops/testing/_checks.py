"""check_op, and the checks that it runs in turn."""

import types
from collections.abc import Callable
from typing import Any

import torch

from fusedops.meta.declaration import grad_name
from fusedops.runtime.operator import Op, Operator
from fusedops.runtime.values import as_result, is_differentiable
from fusedops.testing._compare import assert_same
from fusedops.testing._derivatives import check_derivative
from fusedops.testing._layouts import emptied, transposed, with_gaps
from fusedops.testing._sample import Sample, Tensors, copies, gradients, random_like, slot_name

Reference = Callable[..., Any] | None


def check_op(op: Op, /, *args: Any, reference: Reference = None, **kwargs: Any) -> None:
    """Test `op(*args, **kwargs)`, and raise an AssertionError that says which check failed first, and why.

    The checks are values (against `reference`, which is called as the op is, or else the op's formula), shapes,
    gradients and second gradients (against finite differences), strided inputs, empty inputs, opcheck, compile, and CPU
    against CUDA. The arguments are left unchanged.
    """
    operator = getattr(op, "_operator", None)
    if not isinstance(operator, Operator):
        raise TypeError(f"check_op takes an op of a library that fusedops loaded, such as `ops.swish`, got {op!r}")
    names, formula = operator.binder.names, operator.kernel.formula

    def reference_as_called(*values: Any) -> Any:
        assert reference
        return reference(*values[: len(args)], **{name: values[names.index(name)] for name in kwargs})

    def by_formula(*values: Any) -> Any:
        assert formula
        outputs = formula.outputs(values)
        return as_result([outputs[index] for index in formula.visible])

    expected = reference_as_called if reference else by_formula if formula else None
    with torch.inference_mode(False), torch.enable_grad():
        sample = Sample(operator, args, kwargs)
        if operator.runs_formula(sample.values):
            raise AssertionError(
                f"{sample.meta.name} runs its formula on these tensors, so no kernel would be checked: it has none "
                "for their device, or FUSEDOPS_USE_FORMULA turns it off"
            )
        checks: dict[str, Callable[[], None]] = {
            "values": lambda: _check_values(sample, sample.inputs, expected),
            "the formula": lambda: _check_values(sample, sample.inputs, by_formula) if reference and formula else None,
            "shapes": lambda: _check_shapes(sample, sample.inputs),
            "gradients": lambda: _check_gradients(sample, sample.inputs),
            "second gradients": lambda: _check_second_gradients(sample),
            "strided inputs": lambda: _check_strided(sample),
            "empty inputs": lambda: _check_empty(sample, expected),
            "opcheck": lambda: _check_registration(sample),
            "compile": lambda: _check_compiled(sample),
            "CPU against CUDA": lambda: _check_devices(sample),
        }
        for name, check in checks.items():
            try:
                check()
            except Exception as error:
                cause = error if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
                raise AssertionError(f"{sample.meta.name} failed the check of {name}: {cause}") from error


def _check_values(sample: Sample, inputs: Tensors, reference: Reference) -> None:
    given = copies(inputs)
    outputs = sample.run(given)
    _assert_unchanged(given, inputs, "the kernel")
    if reference:
        assert_same(outputs, sample.run(copies(inputs), reference), "the reference")
    assert_same(sample.run(copies(inputs, requires_grad=sample.varying)), outputs, "the same call without gradients")


def _assert_unchanged(given: Tensors, originals: Tensors, culprit: str) -> None:
    for name, tensor in given.items():
        if not bool(((tensor == originals[name]) | (tensor.isnan() & originals[name].isnan())).all()):
            raise AssertionError(f"{culprit} modified its input `{name}`, which is not declared with .Inplace")


def _check_shapes(sample: Sample, inputs: Tensors) -> None:
    """A traced call holds each output that has no declared shape to the default one."""
    sample.operator.run(sample.arguments(inputs), traced=True)


def _check_gradients(sample: Sample, inputs: Tensors) -> None:
    grad = sample.meta.grad
    written = [slot.name for slot in grad.outputs] if grad else []
    hints = {
        name: f". The grad op omits {grad_name(slot_name(name))}, which makes it a constant"
        for name in sample.varying
        if grad and grad_name(slot_name(name)) not in written
    }
    leaves = copies(inputs, requires_grad=sample.varying)
    outputs = sample.run(leaves)
    upstream = random_like(sample.differentiable(outputs))
    originals = copies(inputs | outputs) | {grad_name(name): tensor.clone() for name, tensor in upstream.items()}
    gradients(outputs, leaves, upstream)
    given = leaves | outputs | {grad_name(name): tensor for name, tensor in upstream.items()}
    _assert_unchanged(given, originals, "the backward")
    check_derivative(lambda tensors: sample.differentiable(sample.run(tensors)), inputs, sample.varying, hints)


def _check_second_gradients(sample: Sample) -> None:
    """The gradients are a function of the inputs and the upstream gradients: check that function's own."""
    grad, rule = sample.meta.grad, sample.operator.kernel.rule
    if not (rule or (grad and grad.grad)):
        return
    read = [slot.name for slot in grad.grad.inputs] if grad and grad.grad and not rule else None
    upstream = random_like(sample.differentiable(sample.run(sample.inputs)))

    def first_gradients(tensors: Tensors) -> Tensors:
        inputs = {name: tensors[name] for name in sample.inputs}
        for name in sample.varying:
            inputs[name] = inputs[name] if inputs[name].requires_grad else inputs[name].detach().requires_grad_()
        weights = {name: tensors[grad_name(name)] for name in upstream}
        again = any(tensor.requires_grad for tensor in tensors.values())
        found = gradients(sample.run(inputs), inputs, weights, create_graph=again)
        return {
            grad_name(name): gradient
            for name, gradient in found.items()
            if read is None or grad_name(grad_name(slot_name(name))) in read
        }

    weights = {grad_name(name): tensor for name, tensor in upstream.items()}
    check_derivative(first_gradients, sample.inputs | weights, [*sample.varying, *weights], {})


def _check_strided(sample: Sample) -> None:
    expected = sample.run_with_backward(sample.inputs, lay_out=lambda tensor: tensor.contiguous().clone())
    for lay_out in (with_gaps, transposed):
        assert_same(sample.run_with_backward(sample.inputs, lay_out=lay_out), expected, "that of contiguous inputs")


def _check_empty(sample: Sample, reference: Reference) -> None:
    refusal = None
    for inputs in emptied(sample):
        try:
            if reference:
                sample.run(copies(inputs), reference)
        except Exception:
            continue  # The function has no value there, as the maximum of nothing has none.
        try:
            _check_values(sample, inputs, reference)
        except (RuntimeError, IndexError, ValueError) as error:
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
            refusal = refusal or AssertionError(f"with the shapes {shapes}: {error}")
            continue
        _check_shapes(sample, inputs)
        _check_gradients(sample, inputs)
        return
    if refusal:
        raise refusal


def _check_registration(sample: Sample) -> None:
    operator = sample.operator
    if operator.public_op is None:
        raise AssertionError("a later load has replaced this op; check the one that it returned")
    outputs = sample.run(sample.inputs)
    # opcheck sends a gradient to every output, and makes every input a leaf.
    complete = len(sample.differentiable(outputs)) == sum(map(is_differentiable, outputs.values()))
    varying = sample.varying if complete and not sample.meta.inplace else []
    with torch.random.fork_rng(devices=[]):
        torch.library.opcheck(operator.public_op, tuple(sample.arguments(copies(sample.inputs, requires_grad=varying))))


def _check_compiled(sample: Sample) -> None:
    op = sample.operator.function

    def call(*values: Any) -> Any:
        return op(*values)

    # Dynamo limits how often one code object is compiled, and this one would be compiled for every op.
    code = call.__code__.replace(co_name=f"check_{op.meta.name}")
    fresh = types.FunctionType(code, globals(), closure=call.__closure__)
    # All that a plugin can get wrong shows in tracing. Code generation would add only a wait.
    compiled = torch.compile(fresh, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(
        sample.run_with_backward(sample.inputs, compiled), sample.run_with_backward(sample.inputs), "eager mode"
    )


def _check_devices(sample: Sample) -> None:
    if torch.cuda.is_available() and {kernel.device for kernel in sample.meta.kernels} == {"cpu", "cuda"}:
        on_cpu, on_cuda = (
            {name: tensor if sample.slots[name].host else tensor.to(device) for name, tensor in sample.inputs.items()}
            for device in ("cpu", "cuda")
        )
        assert_same(sample.run_with_backward(on_cuda), sample.run_with_backward(on_cpu), "the CPU's")
