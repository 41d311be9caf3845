"""check_op finds each planted fault, and passes sound ops that are awkward to check."""

import pytest
import torch

from fusedops.testing import check_op
from tests.sdk.libraries import load_plugin, randn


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
        check_op(op, *(torch.rand(shape, dtype=dtype) + 0.5 for _ in op.meta.inputs))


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
