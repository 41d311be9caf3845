"""check_op, and the checks that it runs in turn."""

import faulthandler
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from fusedops.meta.declaration import grad_name
from fusedops.meta.errors import choices
from fusedops.runtime.calling.operator import OpFunction
from fusedops.runtime.calling.values import is_differentiable
from fusedops.testing._compare import assert_same
from fusedops.testing._derivatives import check_against_reference, check_derivative
from fusedops.testing._layouts import emptied, transposed, with_gaps
from fusedops.testing._sample import (
    Sample,
    Tensors,
    caller_named,
    copies,
    gradients,
    operator_of,
    random_like,
    slot_name,
)

Reference = Callable[..., Any] | None
_STDERR = 2


def check_op(
    op: OpFunction,
    /,
    *args: Any,
    reference: Reference = None,
    reference_gradients: bool = False,
    constant_inputs: Collection[str] = (),
    skip_checks: Collection[str] = (),
    **kwargs: Any,
) -> None:
    """Tests the call `op(*args, **kwargs)`, and leaves the arguments unchanged.

    The checks are "values", "the formula", "shapes", "gradients", "second gradients", "strided inputs", "empty inputs",
    "opcheck", "compile" and "CPU against CUDA". Tensors on which the formula would replace the kernel are refused.

    Args:
        reference: what the op should compute. It is called as the op is. By default it is the op's formula.
        reference_gradients: compare gradients with the reference's, and not with finite differences, as a surrogate
            gradient needs. If they differ, both are run in float64, to tell rounding from a fault.
        constant_inputs: the names of inputs of which no gradient is taken.
        skip_checks: the names of checks to leave out.

    Raises:
        AssertionError: it names every check that failed, and says why.
    """
    operator = operator_of(op, "check_op")
    if reference_gradients and not (reference or operator.kernel.formula):
        raise TypeError("check_op: `reference_gradients` needs a `reference`, or an op with a formula")
    checks: dict[str, Callable[[Sample], None]] = {
        "values": lambda sample: _check_values(sample, sample.inputs, sample.reference),
        "the formula": _check_formula,
        "shapes": lambda sample: _check_shapes(sample, sample.inputs),
        "gradients": lambda sample: _check_gradients(sample, sample.inputs, reference_gradients),
        "second gradients": lambda sample: _check_second_gradients(sample, reference_gradients),
        "strided inputs": _check_strided,
        "empty inputs": lambda sample: _check_empty(sample, reference_gradients),
        "opcheck": _check_registration,
        "compile": _check_compiled,
        "CPU against CUDA": _check_devices,
    }
    skipped = _names("skip_checks", skip_checks, list(checks))
    constants = _names("constant_inputs", constant_inputs, [slot.name for slot in operator.meta.inputs])

    errors: dict[str, Exception] = {}
    with torch.inference_mode(False), torch.enable_grad(), _showing_crashes():
        for name, check in checks.items():
            # Each gets its own copies, which a faulty kernel may spoil.
            sample = Sample(operator, args, kwargs, reference, constants)
            so_far = f"; failed before it: {choices(errors)}" if errors else ""
            try:
                if name not in skipped:
                    caller_named(f"<check_op of {operator.meta.name}: {name}{so_far}>", check)(sample)
            except Exception as error:
                errors[name] = error
    if errors:
        raise AssertionError(_report(operator.meta.name, errors)) from next(iter(errors.values()))


def _names(keyword: str, given: Collection[str], valid: Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in valid]:
        raise ValueError(f"check_op: `{keyword}` names {unknown[0]!r}; the choices are {choices(map(repr, valid))}")
    return names


@contextmanager
def _showing_crashes() -> Iterator[None]:
    """A kernel that kills the process leaves a traceback, one of whose frames is named after the running check."""
    was_enabled = faulthandler.is_enabled()
    if not was_enabled:
        faulthandler.enable(_STDERR)  # a notebook's sys.stderr has no file behind it
    try:
        yield
    finally:
        if not was_enabled:
            faulthandler.disable()


def _report(op_name: str, errors: dict[str, Exception]) -> str:
    """A kernel that raises fails every check in the same words, which are given once."""
    by_cause: dict[str, list[str]] = {}
    for name, error in errors.items():
        cause = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        by_cause.setdefault(cause, []).append(name)
    paragraphs = [
        f"{op_name} failed the check of {first}: {cause}" + (f"\nSo did: {choices(others)}" if others else "")
        for cause, (first, *others) in by_cause.items()
    ]
    summary = [f"{op_name} failed {len(errors)} checks: {choices(errors)}"] if len(errors) > 1 else []
    return "\n\n".join(summary + paragraphs)


def _check_formula(sample: Sample) -> None:
    if sample.formula and sample.formula is not sample.reference:
        _check_values(sample, sample.inputs, sample.formula)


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


def _check_gradients(sample: Sample, inputs: Tensors, by_reference: bool) -> None:
    grad = sample.meta.grad
    written = [slot.name for slot in grad.outputs] if grad else []
    hints = {
        name: f". The grad op omits {grad_name(slot_name(name))}, which makes it a constant; if it is one, name it in "
        "`constant_inputs`"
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

    def outputs_of(function: Reference, tensors: Tensors) -> Tensors:
        return sample.differentiable(sample.run(tensors, function))

    if by_reference:
        check_against_reference(
            partial(outputs_of, None), partial(outputs_of, sample.reference), inputs, sample.varying
        )
    else:
        check_derivative(partial(outputs_of, None), inputs, sample.varying, hints)


def _check_second_gradients(sample: Sample, by_reference: bool) -> None:
    """The gradients are a function of the inputs and the upstream gradients: check that function's own."""
    grad, rule = sample.meta.grad, sample.operator.kernel.rule
    if not (rule or (grad and grad.grad)):
        return
    read = [slot.name for slot in grad.grad.inputs] if grad and grad.grad and not rule else None
    upstream = random_like(sample.differentiable(sample.run(sample.inputs)))

    def first_gradients(function: Reference, tensors: Tensors) -> Tensors:
        inputs = {name: tensors[name] for name in sample.inputs}
        for name in sample.varying:
            inputs[name] = inputs[name] if inputs[name].requires_grad else inputs[name].detach().requires_grad_()
        weights = {name: tensors[grad_name(name)] for name in upstream}
        again = any(tensor.requires_grad for tensor in tensors.values())
        found = gradients(sample.run(inputs, function), inputs, weights, create_graph=again)
        return {
            grad_name(name): gradient
            for name, gradient in found.items()
            if read is None or grad_name(grad_name(slot_name(name))) in read
        }

    weights = {grad_name(name): tensor for name, tensor in upstream.items()}
    point, varying = sample.inputs | weights, [*sample.varying, *weights]
    if by_reference:
        check_against_reference(
            partial(first_gradients, None), partial(first_gradients, sample.reference), point, varying
        )
    else:
        check_derivative(partial(first_gradients, None), point, varying, {})


def _check_strided(sample: Sample) -> None:
    expected = sample.run_with_backward(sample.inputs, lay_out=lambda tensor: tensor.contiguous().clone())
    for lay_out in (with_gaps, transposed):
        assert_same(sample.run_with_backward(sample.inputs, lay_out=lay_out), expected, "that of contiguous inputs")


def _check_empty(sample: Sample, by_reference: bool) -> None:
    reference, refusal = sample.reference, None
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
        _check_gradients(sample, inputs, by_reference)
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
    call = caller_named(f"check_{sample.meta.name}", sample.operator.function)
    # All that a plugin can get wrong shows in tracing. Code generation would add only a wait.
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(
        sample.run_with_backward(sample.inputs, compiled), sample.run_with_backward(sample.inputs), "eager mode"
    )


def _check_devices(sample: Sample) -> None:
    if torch.cuda.is_available() and sample.operator.kernel.devices == {"cpu", "cuda"}:
        on_cpu, on_cuda = (
            {name: tensor if sample.slots[name].host else tensor.to(device) for name, tensor in sample.inputs.items()}
            for device in ("cpu", "cuda")
        )
        assert_same(sample.run_with_backward(on_cuda), sample.run_with_backward(on_cpu), "the CPU's")
