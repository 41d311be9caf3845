"""check_op finds each planted fault, and passes sound ops that are awkward to check."""

import signal

import pytest
import torch

from fusedops import define
from fusedops.testing import check_op
from tests.sdk.libraries import TIMEOUT, load_plugin, randn, start_python
from tests.sdk.python_ops import keywords

TRACING = ("opcheck", "compile")


def python_op(*args, **others):
    return define("fusedops_faults::in_python", **keywords(*args, **others))


@pytest.fixture(scope="module")
def faults():
    faults = load_plugin("faults")
    faults.wrong_infer.set_infer(lambda x: x.new_empty(x.shape[0]))
    faults.untraceable_rule.set_grad(lambda x, grad_out: 3 * x * x * grad_out if x.abs().sum() >= 0 else None)
    return faults


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("slightly_off", r"gradients: the gradient of `x` at \[\d+, \d+\] is .*, but its numerical derivative is"),
        ("ignores_upstream", "gradients: the gradient of `x`"),
        ("misses_the_tail", r"gradients: the gradient of `x` at \[19, 19\] is 0,"),
        ("writes_its_input", "values: the kernel modified its input `x`"),
        ("writes_its_upstream", r"gradients: the backward modified its input `Grad\(out\)`"),
        ("refuses_empty", r"empty inputs: with the shapes x \[0, 4\]: .*no elements"),
        ("omits_y", r"gradients: the gradient of `y`.* omits Grad\(y\), which makes it a constant"),
        ("confuses_needs", "gradients: `y` differs from its gradient beside the others"),
        ("halves_the_second", "second gradients: the gradient of `x`"),
        ("ignores_strides", "strided inputs: `out` differs"),
        ("undeclared_shape", "shapes: .*declare its shape, or call set_infer"),
        ("wrong_infer", "opcheck: "),
        ("untraceable_rule", "(opcheck|compile): "),
    ],
)
def test_a_planted_fault_is_found(faults, name, message, dtype):
    op = getattr(faults, name)
    shape = (20, 20) if name == "misses_the_tail" else (3, 4)
    with pytest.raises(AssertionError, match=f"{name} failed the check of {message}"):
        inputs = (torch.rand(shape, dtype=dtype) + 0.5 for _ in op.meta.inputs)
        check_op(op, *inputs, skip_checks=() if "opcheck" in message else TRACING)


def test_every_failing_check_is_reported_unless_skipped(faults):
    x, reference = randn(3, 4), lambda x: 2 * x**3
    with pytest.raises(AssertionError, match="failed 2 checks: values, gradients\n") as raised:
        check_op(faults.slightly_off, x, reference=reference, skip_checks=TRACING)
    assert "values: `out` differs" in str(raised.value) and "its numerical derivative" in str(raised.value)
    check_op(faults.slightly_off, x, reference=reference, skip_checks=("values", "gradients", *TRACING))


def test_one_cause_is_given_once():
    with pytest.raises(AssertionError, match="values: ZeroDivisionError: division by zero\nSo did: shapes, ") as raised:
        check_op(python_op("x", "out", lambda x: 1 / 0), randn(3), skip_checks=TRACING)
    assert str(raised.value).count("division by zero") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_checks": ["gradient"]}, "names 'gradient'; the choices are 'values', 'the formula'"),
        ({"constant_inputs": "z"}, "names 'z'; the choices are 'x'"),
        ({"reference_gradients": True}, "needs a `reference`"),
    ],
)
def test_wrong_options(faults, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_op(faults.sound, randn(3), **options)


def test_a_constant_input_needs_no_gradient(faults):
    check_op(faults.omits_y, randn(3), randn(3, grad=True), constant_inputs=["y"])


def test_a_surrogate_gradient_is_held_to_the_references():
    def reference(x):
        return (x > 0) + (x.tanh() - x.tanh().detach())

    op, x = python_op("x", "out", lambda x: (x > 0).to(x.dtype)), randn(4)
    op.set_grad(lambda x, grad_out: grad_out / x.cosh() ** 2)
    check_op(op, x, reference=reference, reference_gradients=True, skip_checks=TRACING)
    with pytest.raises(AssertionError, match="its numerical derivative is 0"):
        check_op(op, x, reference=reference, skip_checks=TRACING)
    op.set_grad(lambda x, grad_out: grad_out / x.cosh().detach() ** 2)
    with pytest.raises(AssertionError, match=r"^in_python failed the check of second gradients: `Grad\(x\)` differs"):
        check_op(op, x, reference=reference, reference_gradients=True, skip_checks=TRACING)
    op.set_grad(lambda grad_out: grad_out)
    with pytest.raises(AssertionError, match=r"of gradients: `Grad\(x\)` differs from the reference's"):
        check_op(op, x, reference=reference, reference_gradients=True, skip_checks=TRACING)


def rounded_straight_through(x):
    return x + (x.round() - x).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rounding_in_a_quantisers_second_gradients_is_no_fault(dtype):
    def reference(x, step):
        return rounded_straight_through(x / step) * step

    def rule(x, step, grad_out, rounded=rounded_straight_through):
        return grad_out, (grad_out * (rounded(x / step) - x / step)).sum(0)

    op = python_op("x: [B, C]; step: [C]", "out", reference)
    arguments = torch.randn(16, 5, dtype=dtype), torch.rand(5, dtype=dtype) / 5 + 0.1
    op.set_grad(rule)
    check_op(op, *arguments, reference=reference, reference_gradients=True, skip_checks=TRACING)
    op.set_grad(lambda x, step, grad_out: rule(x, step, grad_out, torch.round))
    with pytest.raises(AssertionError, match=r"^in_python failed the check of second gradients"):
        check_op(op, *arguments, reference=reference, reference_gradients=True, skip_checks=TRACING)


def test_a_gradient_that_is_wrong_only_in_float32_is_not_taken_for_rounding():
    op = python_op("x", "out", torch.sin)
    op.set_grad(lambda x, grad_out: grad_out * x.cos() * (1.001 if x.dtype == torch.float32 else 1))
    with pytest.raises(AssertionError, match=r"of gradients: `Grad\(x\)` differs from the reference's"):
        check_op(op, torch.randn(9), reference=torch.sin, reference_gradients=True, skip_checks=TRACING)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("slot", "setting", "constants"),
    [
        ("setting", [1], ()),
        ("setting", [0.5], ()),
        ("setting: int64[1]", [1], ()),
        ("setting: int64[2]", [1, 0], ()),
        ("Host(setting)", [1, 0], ()),
        ("setting", [1, 0, 2], ["setting"]),
    ],
)
def test_a_setting_is_never_emptied(slot, setting, constants, first, rows):
    sizes = set()

    def kernel(*tensors):
        x, setting = tensors[::-1] if first else tensors
        sizes.add((len(x), len(setting)))
        return x.clone()

    inputs = [randn(rows, 3), torch.tensor(setting)]
    op = python_op(f"{slot}; x" if first else f"x; {slot}", "out: any[A, B]", kernel)
    check_op(op, *inputs[:: -1 if first else 1], constant_inputs=constants, skip_checks=TRACING)
    assert sizes == {(rows, len(setting)), (0, len(setting))}


def test_an_index_is_emptied_with_what_it_indexes():
    sizes = set()
    op = python_op("x; index", "out: any[M]", lambda x, index: (sizes.add((len(x), len(index))), x[index])[1])
    check_op(op, randn(4), torch.tensor([3, 0]), skip_checks=TRACING)
    assert sizes == {(4, 2), (0, 0)}


CRASH = """
import resource, signal, torch, fusedops
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
kernel = lambda x: x if len(x) else signal.raise_signal(signal.SIGSEGV)
op = fusedops.define("faults::crashes", inputs=["x"], outputs=["out"], cpu=kernel)
fusedops.testing.check_op(op, torch.ones(2), reference=torch.neg)
"""


def test_a_crash_names_the_running_check():
    process = start_python("-c", CRASH)
    assert "<check_op of crashes: empty inputs; failed before it: values>" in process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == -signal.SIGSEGV


def test_wrong_values(faults):
    with pytest.raises(AssertionError, match="values: `out` differs from the reference"):
        check_op(faults.sound, torch.randn(3), reference=lambda x: 1.001 * x**3)


def test_a_kernel_for_float32_alone(faults):
    check_op(faults.single, torch.randn(20, 20))
    with pytest.raises(AssertionError, match="gradients"):
        check_op(faults.single_slightly_off, torch.randn(3, 4))


def test_a_kink_is_no_fault(faults):
    check_op(faults.kinked, torch.tensor([-1, -1e-9, 0, 1e-9, 1]), reference=torch.relu)


def test_a_reference_may_refuse_empty_inputs_too(faults):
    check_op(faults.refuses_empty, torch.randn(3, dtype=torch.bfloat16), reference=lambda x: x**3 + 0 * x.max())


def test_a_backward_is_expected_only_of_inputs_that_require_grad(faults):
    check_op(faults.no_backward, randn(3))
    with pytest.raises(AssertionError, match=r"gradients: .*no first derivative"):
        check_op(faults.no_backward, randn(3, grad=True))


def test_the_arguments_and_the_generator_are_left_alone(ops):
    xs, y, z = [randn(2, 3, grad=True), randn(4)], randn(2), randn(3)
    before = [tensor.detach().clone() for tensor in (*xs, y, z)], torch.get_rng_state()
    with torch.no_grad():
        check_op(ops.double_all_, xs, z=z, y=y, reference=lambda xs, y, z: ([2 * x for x in xs], 2 * y, z**3))
    torch.testing.assert_close(([*xs, y, z], torch.get_rng_state()), before, atol=0, rtol=0)
    assert xs[0].grad is None


@pytest.mark.parametrize(
    ("name", "shapes"), [("add", [(3, 1), (3,)]), ("unread_cos", [(3,)]), ("linear", [(3, 3), (3, 3), (3,)])]
)
def test_sound_ops_pass(ops, name, shapes):
    check_op(getattr(ops, name), *(randn(*shape) for shape in shapes))


def test_it_takes_only_ops():
    with pytest.raises(TypeError, match="check_op takes an op"):
        check_op(torch.relu, randn(3))
