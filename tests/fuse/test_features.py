"""A fused op is an op like any other: its checks, torch's tools, pickles, and what its source may hold."""

import copy
import io
import pickle
import sys
import types

import pytest
import torch

import fusedops
from benchmarks.fuse import example, function_of, inputs_for
from fusedops.fusing import compile_function
from fusedops.testing import check_op
from tests.contract.checks import threads
from tests.fuse.comparing import compare
from tests.sdk.libraries import ROOT, finish, start_python

SIZES = {"R": 3, "C": 5, "T": 4, "B": 2, "K": 3, "V": 5, "I": 4, "J": 6, "D": 3, "E": 2, "H": 2}


def doubles(name, **sizes):
    return [x.double() for x in inputs_for(name, SIZES | sizes).values()]


def scaled_by(factor):
    """Its names are words of C++, macros, and names of the generated code. It has no source file."""
    text = """
def template(double, new, call, *, int: int = 2, NULL: float = 0.5, operator: bool = False):
    '''*/ #error "a docstring" \\\\'''
    total = factor * double * NULL + int * new
    return (total if operator else -total), call + 2**53, new.abs().sqrt()
"""
    namespace = {"factor": factor}
    exec(text, namespace)
    shapes = "double: [..., EOF], new: [EOF], call: int64[linux] -> auto: [..., EOF], void: int64[linux], this: [EOF]"
    return fusedops.fuse(shapes)(namespace["template"])


def scaled_inputs():
    return torch.randn(2, 3, requires_grad=True), torch.zeros(3), torch.tensor([1, 2**60])


def test_names_stay_text():
    op = scaled_by(3)
    compare(op, scaled_inputs(), int=-3, NULL=1.5, operator=True)
    assert op(*scaled_inputs())[1].tolist() == [2**53 + 1, 2**60 + 2**53]
    assert "FUSEDOPS_OP(template)" in op.source and "docstring" not in op.source
    assert "a docstring" in op.__doc__


@pytest.mark.parametrize("name", ['a"); abort(); //', "größe", "<lambda>", "name", "class", "2x", "_"])
def test_any_function_name_gives_a_plain_op_name(name):
    def function(x):
        return -x

    function.__name__ = name
    compiled = compile_function("x: [N] -> [N]", function)
    assert compiled.signature.meta.name.isidentifier() and compiled.source.isascii()
    assert "abort()" not in compiled.source


def test_redefining_gives_the_new_maths_in_compiled_code_too():
    inputs, ops = scaled_inputs(), []
    compiled = torch.compile(lambda *inputs: ops[-1](*inputs)[0], fullgraph=True, backend="aot_eager")
    for factor in (3, 5, 3):
        ops.append(scaled_by(factor))
        out = compiled(*inputs)
        torch.testing.assert_close(out, -0.5 * factor * inputs[0])
        torch.testing.assert_close(torch.autograd.grad(out.sum(), inputs[0])[0], torch.full((2, 3), -0.5 * factor))
    torch.testing.assert_close(ops[1](*inputs)[0], -2.5 * inputs[0])


def test_an_unused_output_keeps_its_infinite_slope_to_itself():
    x, zeros, counts = scaled_inputs()
    scaled_by(3)(x, zeros.requires_grad_(), counts)[0].sum().backward()
    assert zeros.grad.tolist() == [-4, -4, -4]


def test_a_second_definition_starts_no_compiler(monkeypatch):
    scaled_by(3)
    monkeypatch.setattr("fusedops.build.cache.Build", None)
    scaled_by(3)


def test_the_librarys_name_never_changes():
    """Exported programs and wheels hold it."""
    names = [example(name)._operator.library_name for name in ("layer_norm", "lstm")]
    assert names == ["fused_3eb95ab2c8d3f071", "fused_0a41a9ab7c114abc"]


@pytest.mark.parametrize("name", ["gaussian", "delta_rule"])
def test_check_op(name):
    check_op(example(name), *doubles(name))


def test_wrong_calls_are_refused():
    x, weight, bias = doubles("layer_norm")
    for inputs, says in [
        ((x, weight[1:], bias), "`weight` must have shape"),
        ((x, weight.float(), bias), "`weight`.*dtype"),
        ((x.long(), weight.long(), bias.long()), "layer_norm.*(float|int64|Long)"),
    ]:
        with pytest.raises(RuntimeError, match=says):
            example("layer_norm")(*inputs)
    x, weight, bias, peepholes = doubles("peephole_lstm")
    with pytest.raises(RuntimeError, match="`weight` must have shape"):
        example("peephole_lstm")(x, weight[1:], bias, peepholes)
    with pytest.raises(RuntimeError, match=r"crf.*needs"):
        example("crf")(*doubles("crf", T=0))


@pytest.mark.parametrize("name", ["layer_norm", "sinkhorn", "slstm"])
def test_other_derivatives_come_from_the_function(name):
    op, inputs = example(name), tuple(x.requires_grad_() for x in doubles(name))
    assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)
    tangents = tuple(map(torch.randn_like, inputs))
    torch.testing.assert_close(*(torch.func.jvp(each, inputs, tangents) for each in (op, function_of(op))))


@pytest.mark.parametrize("name", ["layer_norm", "focal_loss", "crf"])
@pytest.mark.parametrize("mapped", [0, 1])
def test_vmap_of_the_gradient(name, mapped):
    inputs = doubles(name)
    inputs[mapped] = torch.stack([inputs[mapped], inputs[mapped].flip(-1), inputs[mapped] / 2], dim=1)
    in_dims = tuple(1 if index == mapped else None for index in range(len(inputs)))

    def gradients(function):
        loss = torch.func.grad_and_value(lambda *inputs: function(*inputs).sin().sum(), argnums=(0, 1))
        return torch.vmap(loss, in_dims)(*inputs)

    torch.testing.assert_close(gradients(example(name)), gradients(function_of(example(name))))


def test_an_exported_program_holds_the_op_and_serves_any_length():
    class Model(torch.nn.Module):
        def forward(self, x, r):
            return op(x, r)

    op = example("slstm")
    program = torch.export.export(Model(), tuple(doubles("slstm")), dynamic_shapes=({0: torch.export.Dim("T")}, None))
    assert f"torch.ops.{op._operator.library_name}.slstm" in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    longer = doubles("slstm", T=9)
    torch.testing.assert_close(torch.export.load(file).module()(*longer), function_of(op)(*longer))


def test_pickles_open_in_a_new_process(tmp_path):
    """One op is found in its module, and the other, which no module holds, by its built file."""
    ops = example("layer_norm"), scaled_by(5)
    assert pickle.loads(pickle.dumps(ops)) == copy.deepcopy(ops) == ops
    calls = [
        (op, inputs, op(*inputs)) for op, inputs in zip(ops, (doubles("layer_norm"), scaled_inputs()), strict=True)
    ]
    torch.save(calls, tmp_path / "calls.pt")
    script = (
        "import sys, torch\n"
        "for op, inputs, expected in torch.load(sys.argv[1], weights_only=False):\n"
        "    torch.testing.assert_close(op(*inputs), expected)"
    )
    finish(start_python("-c", script, tmp_path / "calls.pt", cwd=ROOT))


def test_pickling_outlives_a_lazy_module_that_cannot_import(monkeypatch):
    def missing(name):
        raise ModuleNotFoundError(name)

    op, lazy = scaled_by(5), types.ModuleType("lazy")
    lazy.__getattr__ = missing
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "lazy", lazy)
        stored = pickle.dumps(op)
    assert pickle.loads(stored) == op


@pytest.mark.slow
def test_a_spawned_worker_calls_the_op():
    inputs = tuple(doubles("layer_norm"))
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        torch.testing.assert_close(pool.apply(example("layer_norm"), inputs), example("layer_norm")(*inputs))


def test_half_types_are_carried_in_float32():
    """In bfloat16 the denominator would stop growing at 256."""
    v = (torch.arange(2000) >= 1000).bfloat16().view(1, -1, 1)
    decay, bonus = torch.tensor([-60.0]).bfloat16(), torch.zeros(1).bfloat16()
    assert example("wkv")(decay, bonus, torch.zeros_like(v), v)[0, -1].item() == 0.5


def test_the_kernels_run_and_not_the_function():
    inputs = [x.requires_grad_() for x in doubles("slstm")]
    with torch.profiler.profile() as profile:
        example("slstm")(*inputs).sum().backward()
    assert not {event.name for event in profile.events()} & {"aten::tanh", "aten::mm", "aten::exp", "aten::mul"}


def test_results_repeat_bit_for_bit():
    def gradients():
        return torch.autograd.grad(example("gaussian")(*inputs).square().sum(), inputs)

    inputs = [x.float().requires_grad_() for x in doubles("gaussian", I=700, J=900)]
    with threads(3):
        assert all(map(torch.equal, gradients(), gradients()))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_is_a_plain_loop_outside_fuse(reverse):
    def step(total, pair):
        total = total + pair[0] * pair[1]
        return total, (total, pair[0])

    x, y = torch.randn(2, 3, 5)
    last, (totals, same) = fusedops.scan(step, torch.zeros(3), (x, y), dim=1, reverse=reverse)
    expected = (x * y).flip(1).cumsum(1).flip(1) if reverse else (x * y).cumsum(1)
    torch.testing.assert_close((last, totals, same), ((x * y).sum(1), expected, x))
    last, (totals, _) = fusedops.scan(step, torch.ones(3), (x[:, :0], y[:, :0]), dim=1, reverse=reverse)
    assert last.tolist() == [1, 1, 1] and totals.shape == (3, 0)
    with pytest.raises(ValueError, match="differ in length"):
        fusedops.scan(step, torch.zeros(3), (x, y[:, 1:]), dim=1)
