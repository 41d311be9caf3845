"""All that `set_formula` gives an op."""

import functools
import types
import uuid

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close

import fusedops
from fusedops.ops import _builtin
from fusedops.runtime.calling.fingerprint import fingerprint
from tests.op_calls import RecordCalls
from tests.sdk.libraries import finish, formulas, randn, start_python
from tests.sdk.test_autograd import compiled, derivative, func_derivative
from tests.sdk.test_stored import Holder


@pytest.fixture
def ops():
    return formulas()


def kernels_run_by(function):
    with RecordCalls() as recorded:
        function()
    return [call.op._opname for call in recorded.calls]


@pytest.mark.parametrize("differentiate", [derivative, func_derivative])
@pytest.mark.parametrize("name", ["no_grad_kernel", "grad_kernel", "double_grad_kernel", "cuda_grad_kernel"])
def test_a_formula_gives_any_order(ops, name, differentiate):
    x = randn(3, grad=True)
    for order, expected in enumerate([x**6, 6 * x**5, 30 * x**4, 120 * x**3, 360 * x**2]):
        assert_close(differentiate(lambda x: getattr(ops, name)(x) ** 2, x, order), expected)


def test_it_gives_only_the_derivatives_that_no_kernel_does(ops):
    x = randn(3, grad=True)

    def penalise():
        derivative(ops.double_grad_kernel, x, 1).square().sum().backward()

    assert kernels_run_by(penalise) == [f"double_grad_kernel{order}" for order in ("", "_grad", "_double_grad")]
    assert_close(x.grad, 36 * x**3)


def test_a_rule_comes_before_the_formula(ops):
    x = randn(3, grad=True)
    assert_close(derivative(ops.with_rule, x, 1), torch.full_like(x, 7))


def test_the_gradient_of_a_formula_compiles(ops):
    x = randn(3, grad=True)
    assert_close(torch.autograd.grad(compiled(ops.no_grad_kernel)(x).sum(), x)[0], 3 * x * x)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("no_grad_kernel", lambda: [randn(3)]),
        ("double_grad_kernel", lambda: [randn(3)]),
        ("in_place_", lambda: [randn(3)]),
        ("head", lambda: [randn(5), 2]),
        ("powers", lambda: [[randn(2), randn(3)], None]),
        ("powers", lambda: [[randn(2)], randn(4)]),
    ],
)
def test_check_op_passes(ops, name, arguments):
    fusedops.testing.check_op(getattr(ops, name), *arguments())


def test_check_op_holds_the_kernel_to_the_formula(ops):
    ops.any_formula.set_formula(lambda x: x**2)
    with pytest.raises(AssertionError, match="check of values"):
        fusedops.testing.check_op(ops.any_formula, randn(3))
    with pytest.raises(AssertionError, match="check of the formula"):
        fusedops.testing.check_op(ops.any_formula, randn(3), reference=lambda x: x**3)
    with pytest.raises(AssertionError, match="no kernel would be checked"):
        fusedops.testing.check_op(ops.cuda_only, randn(3))


def test_it_runs_on_a_device_with_no_kernel(ops):
    x = randn(3, grad=True)
    for op in (ops.cuda_only, torch.ops.fusedops_formulas.cuda_only, compiled(ops.cuda_only)):
        assert_close([op(x), torch.autograd.grad(op(x).sum(), x)[0]], [x**3, 3 * x * x])


def test_it_runs_when_asked_to(ops, monkeypatch):
    x = randn(3)
    assert kernels_run_by(lambda: ops.grad_kernel(x)) == ["grad_kernel"]
    monkeypatch.setattr("fusedops.runtime.calling.formula.formula_devices", ("cpu",))
    assert kernels_run_by(lambda: assert_close(ops.grad_kernel(x), x**3)) == []
    ops.any_formula.set_formula(lambda x: x)
    assert ops.any_formula(x).data_ptr() != x.data_ptr()
    written = x.clone()
    assert ops.in_place_(written) is written
    assert_close(written, x**3)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(ops, dynamo, tmp_path):
    onnxruntime, _ = map(pytest.importorskip, ["onnxruntime", "onnxscript"])
    x = torch.randn(3)
    torch.onnx.export(Holder(ops.grad_kernel).eval(), (x,), tmp_path / "model.onnx", dynamo=dynamo, input_names=["x"])
    (out,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), x**3)


def test_it_gives_the_shapes_that_the_declaration_does_not(ops):
    assert ops.head(torch.empty(5, device="meta"), 2).shape == (2,)
    x = randn(5)
    assert_close(compiled(lambda x: ops.head(x, 2) + x[:2])(x), 2 * x[:2])
    with FakeTensorMode(shape_env=ShapeEnv()):
        ops.any_formula.set_formula(lambda x: x[x > 0])
        assert isinstance(ops.any_formula(torch.empty(5)).shape[0], torch.SymInt)
        ops.any_formula.set_formula(lambda x: x if x.sum() > 0 else -x)
        with pytest.raises(RuntimeError, match=r"any_formula: the formula gives the shape of `out`.*call set_infer"):
            ops.any_formula(torch.empty(5))


@pytest.mark.parametrize("function", [lambda x: x, lambda x, cuont=2: x, lambda x, count, /: x, torch.narrow])
def test_a_formula_with_other_parameters_is_refused_at_once(ops, function):
    with pytest.raises(fusedops.DeclarationError, match=r"head: .* by name, which are x, count"):
        ops.head.set_formula(function)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, x), "must return a tensor for `out`, got tuple"),
        (lambda x: x.sum(), r"gives `out` the shape \[\], but the kernel gave it \[3\]"),
    ],
)
def test_a_formula_with_wrong_results_is_an_error(ops, function, message):
    ops.any_formula.set_formula(function)
    with pytest.raises(RuntimeError, match=f"any_formula: the formula {message}"):
        derivative(ops.any_formula, randn(3, grad=True), 1)


HELPED = """
import functools, math, torch
SCALE = 2.0
class Helper:
    power = 3
    def __init__(self): self.shift = 0.5
    def __call__(self, x): return x**self.power + self.shift
helper = Helper()
table = {"a": functools.partial(torch.clamp, min=-1)}
def make(factor): return lambda x: factor * x
made = make(4)
@torch.no_grad()
def decorated(x): return x + 8
def formula(x, weight=5):
    return [SCALE * helper(x) + table["a"](x) + made(x) + other.bias(x) + decorated(x) for _ in "a"][0] * math.pi
"""


def digest_of(source, other_source="def bias(x): return x + 6"):
    other = types.ModuleType("other")
    exec(other_source, vars(other))
    scope = {"__name__": "helped", "other": other}
    exec(source, scope)
    return fingerprint(scope["formula"], lambda names: [])


def test_every_edit_changes_the_fingerprint():
    edits = [
        *[("2.0", "2"), ("power = 3", "power = 4"), ("0.5", "0.6"), ("x**", "x*"), ("min=", "max=")],
        *[("clamp", "clip"), ("make(4)", "make(5)"), ("weight=5", "weight=6"), ("pi", "e"), ("+ 8", "+ 9")],
    ]
    digests = [digest_of(HELPED), digest_of(HELPED, "def bias(x): return x + 7")]
    digests += [digest_of(HELPED.replace(*edit)) for edit in edits]
    assert None not in digests and len(set(digests)) == len(digests)
    assert digest_of("\n\n# moved down" + HELPED) == digests[0]


@pytest.mark.parametrize(
    "definition",
    [
        "class Kind(enum.Enum):\n    A = 1\n    def scale(self): return 2\nthing = Kind.A",
        "class Kind(enum.IntEnum):\n    A = 1\n    @classmethod\n    def scale(cls): return 2\nthing = Kind",
        "thing = enum.Enum('Kind', 'A').A\nthing.scale = lambda: 2",
        "class Meta(type):\n    def scale(cls): return 2\nclass thing(metaclass=Meta): pass",
        "thing = dataclasses.make_dataclass('Made', [], namespace={'scale': lambda self: 2})()",
        "class Shy:\n    def __getstate__(self): return {}\nthing = Shy()\nthing.scale = lambda: 2",
    ],
)
def test_an_edit_of_a_method_changes_the_fingerprint(definition):
    source = f"import dataclasses, enum\n{definition}\ndef formula(x): return x * thing.scale()"
    digests = [digest_of(each) for each in (source, source, source.replace("2", "3"))]
    assert None not in digests and digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    "source",
    [
        "import torch; scale = torch.ones(())\ndef formula(x): return x * scale",
        "def formula(x): return x * float(open('scale').read())",
        "def formula(x):\n    import scales\n    return x * scales.scale",
        "def formula(x):\n    from .math import scale\n    return x * scale",
        "import numpy\ndef formula(x): return x * numpy.loadtxt('scale')",
        "from torch import load as read\ndef formula(x): return x * read('scale')",
        "def formula(x): return getattr(other, 'sai b'[::-2])(x)",
        "import time\ndef formula(x): return x * time.time()",
    ],
)
def test_what_cannot_be_read_has_no_fingerprint(source):
    assert digest_of(source) is None


@pytest.mark.parametrize("by_name", [False, True])
def test_the_version_follows_an_op_that_the_formula_calls(ops, by_name):
    inner = ops.any_formula
    ops.cuda_only.set_formula((lambda x: torch.ops.fusedops_formulas.any_formula(x)) if by_name else lambda x: inner(x))
    versions = []
    for power in (2, 3, 2):
        inner.set_formula(functools.partial(lambda x, power: x**power, power=power))
        versions.append(ops.cuda_only._operator.version())
    assert versions[0] == versions[2] != versions[1]


SLOPE = 2  # with 1 the backward computes nothing, and torch 2.16 caches no such graph
RUN = "differs between runs of the test, which share a cache"


def sloped(x):
    assert RUN
    return SLOPE * x


def compile_and_count():
    """For each way to give a gradient: the slope that compiled code finds, and whether it came from the disk cache."""
    ops, found = formulas(), []
    ops.any_formula.set_formula(sloped)
    ops.with_rule.set_grad(lambda grad_out: sloped(grad_out))
    for op in (ops.any_formula, ops.with_rule):
        torch._dynamo.utils.counters.clear()
        x = torch.ones(3, requires_grad=True)
        (slope,) = torch.autograd.grad(torch.compile(op, fullgraph=True)(x), x, torch.ones(3))
        found.append((slope[0].item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]))
    return found


def builtin_versions():
    return [op.version() for each in _builtin._builtins.values() for op in each.operators.values()]


@pytest.mark.slow
def test_another_process_hits_the_disk_cache_until_an_edit():
    start = f"from {__name__} import *; import {__name__} as tests; tests.RUN = {uuid.uuid4().hex!r}; "
    first = finish(start_python("-c", start + "print(builtin_versions(), compile_and_count())"))
    edit = "; tests.SLOPE = 0; print(compile_and_count())"
    second = finish(start_python("-c", start + "print(builtin_versions(), compile_and_count())" + edit))
    assert f"{builtin_versions()} [(2.0, 0), (2.0, 0)]" in first
    assert f"{builtin_versions()} [(2.0, 1), (2.0, 1)]" in second and "[(0.0, 0), (0.0, 0)]" in second


def test_an_edit_of_a_builtins_formula_changes_its_version(monkeypatch):
    before = builtin_versions()
    monkeypatch.setattr("fusedops.ops._dropout._DRAW_RANGE", 256)
    assert builtin_versions() != before
