"""Feed-forwards and norms in anyone's code, and the look-alikes that must keep their own maths."""

import copy
import enum
import math
import random
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import fusedops
from tests.contract.checks import assert_identical, assert_same
from tests.nn.checks import assert_matches, never_unfused, patched_copy, randomized, results, sample
from tests.op_calls import RecordCalls
from tests.torchscript import needs_torchscript

WIDTH, HIDDEN = 8, 12
OPERATORS = ("feedforward", "gated_feedforward", "rms_norm")
NONE = dict.fromkeys(OPERATORS, 0)
PLAIN, GATED, NORM = (NONE | {name: 1} for name in OPERATORS)
CLAMPS = False
SEEN = []


def block(forward, **attributes):
    """A module of a new class, with whatever children any of the formulas below may use."""
    module = type("Block", (nn.Module,), {"forward": forward})()
    module.fc, module.up, module.out = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
    module.both, module.norm, module.drop = nn.Linear(WIDTH, 2 * HIDDEN), nn.LayerNorm(WIDTH), nn.Dropout(0.0)
    module.weight, module.eps = nn.Parameter(torch.ones(WIDTH)), 1e-2
    for name, value in attributes.items():
        setattr(module, name, value)
    return randomized(module)


def written_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def halves(gate):
    def forward(self, x):
        parts = self.both(x).chunk(2, dim=-1)
        return self.out(F.silu(parts[gate]) * parts[1 - gate])

    return forward


def in_place(self, x):
    y = self.drop(self.out(self.fc(x).relu_()))
    y += x
    return y


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


BLOCKS = {
    "relu": (lambda m, x: m.out(F.relu(m.fc(x))), PLAIN),
    "written gelu": (lambda m, x: m.out(written_gelu(m.fc(x))), PLAIN),
    "erf gelu": (lambda m, x: m.out((h := m.fc(x)) * (1 + torch.erf(h / 2**0.5)) / 2), PLAIN),
    "written silu": (lambda m, x: m.out((h := m.fc(x)) * h.sigmoid()), PLAIN),
    "norm first": (lambda m, x: x + m.drop(m.out(m.drop(F.gelu(m.fc(m.norm(x)))))), PLAIN),
    "norm last": (lambda m, x: m.norm(m.out(F.gelu(m.fc(x), approximate="tanh")) + x), PLAIN),
    "certain dropout": (lambda m, x: m.out(F.dropout(m.fc(x).relu(), 1.0, m.training)), PLAIN),
    "in place": (in_place, PLAIN),
    "swiglu": (lambda m, x: m.out(F.silu(m.fc(x)) * m.up(x)), GATED),
    "geglu": (lambda m, x: m.out(m.drop(m.fc(x) * F.gelu(m.up(x)))), GATED),
    "gated residual": (lambda m, x: x + m.drop(m.out(F.relu(m.fc(a := m.norm(x))) * m.up(a))), GATED),
    "gate first": (halves(0), GATED),
    "gate second": (halves(1), GATED),
    "rms": (lambda m, x: m.weight * (x * torch.rsqrt(mean_square(x) + m.eps)), NORM),
    "rms by division": (lambda m, x: x / torch.sqrt(torch.mean(x * x, dim=-1, keepdim=True) + 0.5), NORM),
    "rms from zero": (lambda m, x: x * (mean_square(x) + m.eps) ** -0.5 * (1 + m.weight), NORM),
    "torch's rms": (lambda m, x: F.rms_norm(x, (WIDTH,), m.weight), NORM),
}


def counts_calls(self, x):
    self.eps += 1
    return self.out(F.relu(self.fc(x)))


def keeps_hidden(self, x):
    SEEN.append(hidden := F.relu(self.fc(x)))
    return self.out(hidden)


def writes_to_an_alias(self, x):
    hidden = self.fc(x)
    hidden.contiguous().mul_(2)
    return self.out(hidden.relu())


def catches_errors(self, x):
    try:
        x = x.clamp(-500, 500)
    except Exception:
        x = x * 1
    return self.out(F.relu(self.fc(x)))


LOOK_ALIKES = {
    "clamp": lambda m, x: m.out(F.relu(m.fc(x)).clamp(max=100)),
    "relu6": lambda m, x: m.out(F.relu6(m.fc(x))),
    "detach": lambda m, x: m.out(F.silu(m.fc(x)) * m.up(x).detach()),
    "scale": lambda m, x: m.out(F.relu(m.fc(x))) * 1.0001,
    "inner scale": lambda m, x: m.out((h := m.fc(x)) * torch.sigmoid(1.702 * h)),
    "half residual": lambda m, x: x * 0.5 + m.out(F.relu(m.fc(x))),
    "scaled sum": lambda m, x: torch.add(m.out(F.relu(m.fc(x))), x, alpha=2),
    "normed residual": lambda m, x: (a := m.norm(x)) + m.out(F.relu(m.fc(a))),
    "two norms": lambda m, x: m.norm(m.out(F.relu(m.fc(m.norm(x))))),
    "squared relu": lambda m, x: m.out(F.relu(m.fc(x)).square()),
    "other input": lambda m, x: m.out(F.silu(m.fc(x)) * m.up(m.norm(x))),
    "shifted gate": lambda m, x: m.out(F.silu(m.fc(x)) * (m.up(x) + 1)),
    "branch on values": lambda m, x: m.out(F.relu(m.fc(x))) if x.sum() > 1e9 else x,
    "branch on shape": lambda m, x: m.out(F.relu(m.fc(x))) if x.shape[0] != 5 else x,
    "branch on grad mode": lambda m, x: m.out(F.relu(m.fc(x))) if not torch.is_grad_enabled() else x,
    "branch on chance": lambda m, x: m.out(F.relu(m.fc(x))) if random.random() > 2 else x,
    "another module's method": lambda m, x: m.out(F.relu((alias := m.fc)(x))).to(alias.weight.dtype),
    "terms that cancel": lambda m, x: m.out(F.relu(m.fc(x))) + x - x,
    "a parameter times zero": lambda m, x: m.out(F.relu(m.fc(x))) + 0 * m.weight,
    "an unused dropout": lambda m, x: (F.dropout(x), m.out(F.relu(m.fc(x))))[1],
    "rounding": lambda m, x: m.out(F.relu(m.fc(x)).to(torch.float16).to(x.dtype)),
    "counter": counts_calls,
    "side effect": keeps_hidden,
    "alias": writes_to_an_alias,
    "caught error": catches_errors,
    "epsilon outside": lambda m, x: x / (mean_square(x).sqrt() + m.eps),
    "other axis": lambda m, x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + m.eps),
    "centred": lambda m, x: (y := x - x.mean(-1, keepdim=True)) * torch.rsqrt(mean_square(y) + m.eps),
    "detached rms": lambda m, x: x * torch.rsqrt(mean_square(x) + m.eps).detach(),
    "shifted rms": lambda m, x: x * torch.rsqrt(mean_square(x) + m.eps) + m.weight,
    "rms in float32": lambda m, x: (x.float() * torch.rsqrt(mean_square(x.float()) + m.eps)).type_as(x),
}


@never_unfused
@pytest.mark.parametrize(("forward", "calls"), BLOCKS.values(), ids=BLOCKS)
def test_a_block_is_fused(forward, calls):
    stock = block(forward)
    for training in (True, False):
        assert_matches(patched_copy(stock).train(training), stock.train(training), sample(5, WIDTH), calls=calls)


@never_unfused
@pytest.mark.parametrize("forward", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_keeps_its_own_maths(forward):
    stock, x = block(forward), (1000 * sample(5, WIDTH)).detach().requires_grad_()
    SEEN.clear()
    patched = copy.deepcopy(stock)
    assert not fusedops.patch(patched).fused
    assert not SEEN and patched.eps == stock.eps
    assert_matches(patched, stock, x, calls=NONE)
    assert patched.eps == stock.eps


def test_the_report_says_why_a_look_alike_is_not_fused():
    model = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH))
    assert "is not relu, gelu or silu" in fusedops.patch(model).skipped[""]
    model[1] = nn.Hardtanh()
    assert fusedops.patch(model).skipped == {"": "it uses `hardtanh`"}


def test_a_branch_on_training_is_followed():
    stock = block(lambda m, x: m.out(F.relu(m.fc(x))) * (2 if m.training else 1))
    patched, x = patched_copy(stock), sample(5, WIDTH)
    assert_matches(patched.eval(), stock.eval(), x, calls=PLAIN)
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_matches(patched.train(), stock.train(), x, calls=NONE)


def scaled(self, x):
    hidden = self.act(self.fc(x)) * self.scale * self.config.scale
    return self.out(hidden.clamp(max=0.1) if CLAMPS or self.clamps else hidden)


CHANGES = {
    "attribute": lambda module, patch: patch.setattr(module, "scale", 2),
    "branch": lambda module, patch: patch.setattr(module, "clamps", True),
    "configuration": lambda module, patch: patch.setattr(module.config, "scale", 0.5),
    "child": lambda module, patch: patch.setitem(module._modules, "act", nn.Tanh()),
    "child's class": lambda module, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x.sin()),
    "global": lambda module, patch: patch.setattr(sys.modules[__name__], "CLAMPS", True),
    "torch's function": lambda module, patch: patch.setattr(F, "relu", lambda x, inplace: x.sin()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_is_followed(change):
    stock = block(scaled, act=nn.ReLU(), scale=1, clamps=False, config=types.SimpleNamespace(scale=1.0))
    patched, x = patched_copy(stock), sample(5, WIDTH)
    assert_matches(patched, stock, x, calls=PLAIN)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="runs unfused"):
        for module in (patched, stock):
            change(module, patch)
        assert_matches(patched, stock, x, calls=NONE)
    assert_matches(patched, stock, x, calls=PLAIN)


@never_unfused
def test_instances_of_one_class_keep_their_own_settings():
    first = block(BLOCKS["rms"][0])
    model = nn.Sequential(first, copy.deepcopy(first))
    model[1].eps = 3.0
    assert_matches(patched_copy(model), model, sample(5, WIDTH), calls={"rms_norm": 2})


@never_unfused
def test_further_arguments_go_to_the_original_code():
    stock = block(lambda m, x, scale=1: m.out(F.relu(m.fc(x))) * scale)
    patched, x = patched_copy(stock), sample(5, WIDTH)
    assert_matches(patched, stock, x=x, calls=PLAIN)
    assert_matches(patched, stock, x, 3, calls=NONE)
    assert_matches(patched, stock, x, scale=3, calls=NONE)


def test_a_sequential_is_fused_and_its_slices_are_themselves():
    stock = randomized(nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(inplace=True), nn.Linear(HIDDEN, WIDTH)))
    patched, x = patched_copy(stock), sample(5, WIDTH)
    assert_matches(patched, stock, x, calls=PLAIN)
    assert_matches(patched[:2], stock[:2], x, calls=NONE)


def test_a_block_inside_a_fused_one_is_reported_only_once_it_runs():
    inner = block(BLOCKS["relu"][0])
    outer = block(lambda m, x: x + m.inner(x), inner=inner)
    assert list(fusedops.patch(outer).fused) == [""]
    inner.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="`inner` has hooks"):
        outer(sample(5, WIDTH))
    assert list(fusedops.patch(outer).fused) == ["inner"]


def test_code_without_a_source_file_is_recognised():
    namespace = {"F": F}
    exec("def forward(self, x): return F.dropout(self.out(F.gelu(self.fc(x))), 0.0)", namespace)
    stock = block(namespace["forward"])
    assert_matches(patched_copy(stock), stock, sample(5, WIDTH), calls=PLAIN)


def test_patching_runs_no_hook_draws_nothing_and_takes_meta_weights():
    with torch.device("meta"):
        model = nn.Sequential(*(block(BLOCKS[name][0]) for name in ("certain dropout", "swiglu", "rms")))
    seen, state = [], torch.get_rng_state()
    model[0].register_forward_hook(lambda *_: seen.append("own"))
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append("global")), RecordCalls() as record:
        fusedops.patch(model)
    assert not seen and not record.calls and torch.equal(state, torch.get_rng_state())
    assert list(fusedops.patch(model).fused) == ["0", "1", "2"]


@never_unfused
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama.LlamaRMSNorm", "gemma.GemmaRMSNorm", "olmo2.Olmo2RMSNorm"])
def test_a_norm_gives_the_dtype_of_its_own_code(family, input_dtype, weight_dtype):
    package, name = family.split(".")
    cls = getattr(pytest.importorskip(f"transformers.models.{package}.modeling_{package}"), name)
    stock, x = randomized(cls(WIDTH)).to(weight_dtype), torch.randn(5, WIDTH, dtype=input_dtype)
    with RecordCalls() as record:
        got = patched_copy(stock)(x)
    assert record.count("rms_norm") == 1
    torch.testing.assert_close(got, stock(x), **({"rtol": 2**-6, "atol": 0} if input_dtype.itemsize == 2 else {}))


@never_unfused
@pytest.mark.parametrize("name", ["certain dropout", "gate second", "rms from zero"])
def test_a_block_compiles_whole_in_either_mode(name):
    stock, x, counter = block(BLOCKS[name][0]), sample(5, WIDTH), CompileCounterWithBackend("eager")
    torch.compiler.reset()
    compiled = torch.compile(patched_copy(stock), fullgraph=True, backend=counter)
    for training in (True, False):
        assert_same(results(compiled.train(training), x), results(stock.train(training), x))
        assert "fusedops" in counter.graphs[-1].code


def test_a_compiled_block_follows_a_change():
    stock, x = block(BLOCKS["rms"][0]), sample(5, WIDTH)
    patched = patched_copy(stock)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    compiled(x)
    patched.eps = stock.eps = 7.0
    assert_same(compiled(x), stock(x))


@never_unfused
@pytest.mark.small_calls
def test_small_inference_runs_the_original_code():
    stock = block(BLOCKS["relu"][0]).eval()
    patched = patched_copy(stock)
    for rows, calls in ((5, 0), (2**15, 1)):
        x = sample(rows, WIDTH)
        with torch.no_grad(), RecordCalls() as record:
            (assert_same if calls else assert_identical)(patched(x), stock(x))
        assert len(record.calls) == calls


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@needs_torchscript
def test_a_trace_in_inference_sees_no_branch_on_the_size():
    stock, x = block(BLOCKS["relu"][0]).eval(), sample(5, WIDTH)
    with torch.no_grad():
        assert_identical(torch.jit.trace(patched_copy(stock), x)(x), stock(x))


@pytest.mark.filterwarnings("ignore:fusedops.* runs unfused")
@pytest.mark.parametrize(
    ("forward", "shared", "other"),
    [
        (lambda m, x: m.second(m.out(m.drop(m.fc(x).relu()))), "drop", lambda: nn.Dropout(1.0)),
        (lambda m, x: m.out(F.silu(m.fc(x)) * m.second(x)), "fc", lambda: nn.Linear(WIDTH, HIDDEN).double()),
        (lambda m, x: m.out(m.fc(x).relu() if m.second is m.drop else F.silu(m.fc(x))), "drop", nn.Dropout),
    ],
    ids=["settings", "weights", "identity"],
)
def test_a_child_under_two_names_may_become_two_children(forward, shared, other):
    stock, x, second = block(forward), sample(5, WIDTH), other()
    stock.second = getattr(stock, shared)
    patched = patched_copy(stock)
    assert_same(results(patched, x), results(stock, x))
    stock.second, patched.second = second, copy.deepcopy(second)
    assert_same(results(patched, x), results(stock, x))


@pytest.mark.filterwarnings("ignore:fusedops.* runs unfused")
def test_a_helper_that_calls_forward_follows_its_replacement():
    stock, x = block(BLOCKS["relu"][0]), sample(5, WIDTH)
    type(stock).predict = lambda self, x: self.forward(x)
    patched = patched_copy(stock)
    stock.forward = patched.forward = torch.sin
    assert_same(patched.predict(x), stock.predict(x))
    assert fusedops.patch(patched).skipped


def test_an_enum_that_can_be_called_is_code_like_any_other():
    class Activation(enum.Enum):
        CHOSEN = 1

        def __call__(self, x):
            SEEN.append(None)
            return x.relu()

    SEEN.clear()
    assert not fusedops.patch(block(lambda m, x: m.out(m.act(m.fc(x))), act=Activation.CHOSEN)).fused and not SEEN


def test_a_lazy_layer_is_initialised_by_the_first_call():
    model = nn.Sequential(nn.LazyLinear(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))
    assert not fusedops.patch(model).fused
    model(torch.randn(5, WIDTH))
    assert fusedops.patch(model).fused


@pytest.mark.small_calls
def test_the_report_says_when_the_input_was_too_small():
    model = patched_copy(block(BLOCKS["relu"][0]))
    model(sample(5, WIDTH))
    assert fusedops.patch(model).skipped == {"": "in its last call, its input is too small to gain"}
