"""Pickles of ops, and saved programs that outlive the build that made them."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fusedops
from tests.sdk.libraries import QUICK, finish, randn, start_python
from tests.sdk.slot_cases import CASES, assert_trains_like_the_reference
from tests.torchscript import needs_torchscript

SOURCE = """#include <fusedops/extension.h>
using fusedops::Grad, fusedops::Tensor;
Tensor scale(const Tensor& x) { return torch::stable::subtract(x, x, 1 - FACTOR); }
FUSEDOPS_OP(scale).Inputs({"x"}).Outputs({"out"}).Cpu<scale>();
FUSEDOPS_GRAD_OP(scale).Inputs({Grad("out")}).Outputs({Grad("x")}).Cpu<scale>();
FUSEDOPS_OP(by_rule).Inputs({"x"}).Outputs({"out"}).Cpu<scale>();
"""


def load(factor):
    return fusedops.load_inline("rebuilt", SOURCE.replace("FACTOR", str(factor)), extra_cflags=QUICK)


class Holder(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, *args):
        return self.op(*args)


def value_and_slope(function):
    x = torch.ones(3, requires_grad=True)
    out = function(x)
    return out[0].item(), torch.autograd.grad(out.sum(), x)[0][0].item()


def run_in_new_process(function, folder):
    script = f"import sys, pathlib, {__name__} as tests; tests.{function.__name__}(pathlib.Path(sys.argv[1]))"
    finish(start_python("-c", script, folder))


def _open_programs(folder):
    load(3)
    assert value_and_slope(torch.export.load(folder / "decomposed.pt2").module()) == (3, 3)
    assert torch._inductor.aoti_load_package(str(folder / "package.pt2"))(torch.ones(3)).tolist() == [3, 3, 3]


@pytest.mark.slow
def test_saved_programs_run_a_later_build(tmp_path):
    load(3)  # so that the build which is traced is not this process's first
    module, x = Holder(load(2).scale), torch.ones(3)
    program = torch.export.export(module, (x,), strict=True)
    torch.export.save(program.run_decompositions(), tmp_path / "decomposed.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "package.pt2"))
    run_in_new_process(_open_programs, tmp_path)


def _open_traces(folder):
    load(3)
    assert value_and_slope(torch.jit.load(folder / "trace.pt")) == (3, 3)
    assert torch.jit.load(folder / "slope.pt")(torch.ones(3, requires_grad=True)).tolist() == [3, 3, 3]


@needs_torchscript
@pytest.mark.slow
def test_saved_traces_run_a_later_build(tmp_path):
    load(3)
    module, x = Holder(load(2).scale), torch.ones(3)
    torch.jit.trace(module, x).save(tmp_path / "trace.pt")
    slope = Holder(lambda x: torch.autograd.grad(module(x).sum(), x)[0])
    torch.jit.trace(slope, x.clone().requires_grad_(), check_trace=False).save(tmp_path / "slope.pt")
    run_in_new_process(_open_traces, tmp_path)


def test_the_name_in_a_saved_program_never_changes():
    module, x = Holder(load(2).scale), torch.ones(3)
    assert "torch.ops._rebuilt_scale_f7bffd3d8bdd45c2.scale.default(" in make_fx(module)(x).code


def test_a_compiled_saved_program_gets_the_current_rule():
    program = torch.export.export(Holder(load(2).by_rule), (torch.ones(3),)).run_decompositions()
    compiled = torch.compile(program.module(), fullgraph=True)
    for factor, slope in [(2, 2), (3, 3), (3, 5)]:
        load(factor).by_rule.set_grad(lambda grad_out, slope=slope: slope * grad_out)
        assert value_and_slope(compiled) == (factor, slope)


def define(factor):
    keywords = {"inputs": ["x"], "outputs": ["out"], "cpu": lambda x: factor * x}
    grad = {"inputs": ["Grad(out)"], "outputs": ["Grad(x)"], "cpu": lambda grad_out: factor * grad_out}
    return fusedops.define("redefined::scale", **keywords, grad=grad)


@pytest.mark.parametrize("way", ["by name", "held", "exported"])
@pytest.mark.parametrize(("edit", "library"), [(load, torch.ops.rebuilt), (define, torch.ops.redefined)])
def test_compiled_code_that_calls_torch_ops_runs_the_last_edit(edit, library, way):
    edit(2)
    function = {
        "by name": lambda: lambda x: library.scale(x),
        "held": lambda: Holder(library.scale.default),
        "exported": lambda: torch.export.export(Holder(library.scale), (torch.ones(3),)).module(),
    }[way]()
    compile_it = functools.partial(torch.compile, function, fullgraph=True, backend="aot_eager")
    compiled = compile_it()
    for factor in (2, 3, 2):
        edit(factor)
        assert value_and_slope(compiled) == value_and_slope(compile_it()) == (factor, factor)


def test_compiled_code_follows_an_op_that_only_a_rule_calls():
    outer = load(2).by_rule
    outer.set_grad(lambda grad_out: torch.ops.redefined.scale(grad_out))
    compiled = torch.compile(outer, fullgraph=True)
    for factor in (2, 3):
        define(factor)
        assert value_and_slope(compiled) == (2, factor)


def test_only_an_edit_of_a_traced_op_compiles_anything_again():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(load(2).scale, backend=lambda graph, _: graphs.append(graph) or graph)
    define(2)
    compiled(torch.ones(3))
    count = len(graphs)
    load(2), define(3)
    compiled(torch.ones(3))
    assert len(graphs) == count


def test_a_compiled_graph_keeps_its_build():
    torch.compiler.reset()
    x = torch.ones((), requires_grad=True)
    out = torch.compile(load(2).scale, fullgraph=True, backend="aot_eager")(x)
    load(3)
    assert torch.autograd.grad(out, x) == (2,)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_a_program_decomposed_without_gradients_trains(case):
    inputs = tuple(tensor.detach() for tensor in case.inputs())
    program = torch.export.export(Holder(case.function()), inputs).run_decompositions()
    assert "fusedops_features" in program.graph_module.code and "_build_" not in program.graph_module.code
    assert_trains_like_the_reference(program.module(), case, case.inputs())


@needs_torchscript
def test_a_size_may_be_an_attribute_of_a_traced_op():
    def attend(x, qkv, out):
        return fusedops.fused_gate_attention(x, qkv_weight=qkv, out_linear_weight=out, has_gating=False)

    weights = randn(3, 2, 4, 8), randn(2, 4, 8)
    with pytest.warns(torch.jit.TracerWarning):
        traced = torch.jit.trace(attend, (randn(2, 5, 8), *weights))
    x = randn(3, 6, 8)
    assert_close(traced(x, *weights), attend(x, *weights))


def _pickled(value, protocol):
    return pickle.loads(pickle.dumps(value, protocol))


@pytest.mark.parametrize("clone", [copy.deepcopy, *(functools.partial(_pickled, protocol=each) for each in (2, 5))])
def test_a_copy_of_an_op_is_that_op(clone):
    old, new = load(2), load(3)
    old.by_rule.set_grad(lambda grad_out: grad_out)
    for ops in (old, new):
        assert clone(Holder(ops.by_rule)).op == ops.by_rule
        assert clone(ops).scale is ops.scale and clone(ops).path == ops.path
    assert torch.ops.rebuilt.scale(torch.ones(())) == 3


def test_a_pickle_that_names_the_modules_of_0_2_0_opens():
    ops = load(2)
    stored = pickle.dumps(ops.scale, protocol=0)
    for now, then in [
        (b"fusedops.runtime.calling.operator\nOpLibrary", b"fusedops.runtime.operator\nOps"),
        (b"fusedops.runtime.loading.pickling\nrestore", b"fusedops.runtime.pickling\nrestore"),
    ]:
        assert now in stored
        stored = stored.replace(now, then)
    script = f"import pickle, torch; print('got', pickle.loads({stored!r})(torch.ones(())).item())"
    assert "got 2.0" in finish(start_python("-c", script))


def seven_times(grad_out):
    return 7 * grad_out


def _expect_a_rule(module):
    assert value_and_slope(module) == (2, 7)


def test_a_spawned_worker_opens_the_library_and_gets_the_rule():
    op = load(2).by_rule
    op.set_grad(seven_times)
    worker = torch.multiprocessing.get_context("spawn").Process(target=_expect_a_rule, args=(Holder(op),))
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def _open_module(folder):
    with pytest.raises(pickle.UnpicklingError, match=r"rebuilt\.scale is not loaded.*moved\.so: load the library"):
        torch.load(folder / "module.pt", weights_only=False)
    load(3)
    assert value_and_slope(torch.load(folder / "module.pt", weights_only=False)) == (3, 3)


def test_a_saved_module_whose_library_is_gone_takes_the_loaded_one(tmp_path):
    (tmp_path / "moved.so").write_bytes(load(2).path.read_bytes())
    torch.save(Holder(fusedops.load_library(tmp_path / "moved.so").scale), tmp_path / "module.pt")
    (tmp_path / "moved.so").unlink()
    run_in_new_process(_open_module, tmp_path)


def test_modules_that_hold_different_ops_compile_apart(ops):
    torch.compiler.reset()
    x = randn(3)
    for op, expected in [(ops.cube, x**3), (ops.sine, x.sin()), (ops.exponential, x.exp())]:
        assert_close(torch.compile(Holder(op), fullgraph=True, backend="aot_eager")(x), expected)


def test_a_wrapper_of_an_op_has_its_name_and_signature(ops):
    wrapper = torch.no_grad()(ops.linear)
    assert (wrapper.__name__, list(inspect.signature(wrapper).parameters)) == ("linear", ["x", "weight", "bias"])
