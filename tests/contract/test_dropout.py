"""In eager mode on the CPU, an operator drops what torch's unfused code drops, and takes the same words."""

import contextlib
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fusedops.ops import _masks
from tests.contract.checks import (
    DTYPES,
    MEDIUM,
    assert_as_accurate_as_torch,
    assert_same,
    gradients,
    of_tensors,
    results,
    with_seeds,
)
from tests.op_calls import RecordCalls

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def on_the_cpu(request):
    if "device" in request.fixturenames and request.getfixturevalue("device").type != "cpu":
        pytest.skip("a GPU's masks come from seeds")


def dropping(case, *where, rate=None, **sizes):
    """Arguments with dropout on. A `rate` replaces each of the case's."""
    rates = {name: value if rate is None or value is None else rate for name, value in case.dropout.items()}
    return case.arguments(*where, **sizes) | rates


def from_one_state(run, function):
    """The result, and the generator's next state. The first word is at an odd place, which pairs must not assume."""
    torch.manual_seed(2)
    torch.rand(3)
    return run(function), torch.get_rng_state()


def assert_as_in_torch(case, run):
    assert_same(from_one_state(run, case.function), from_one_state(run, case.reference))


def test_sizes_across_tile_boundaries(dropout_case, device):
    @settings(max_examples=20)
    @given(dropout_case.sizes, st.sampled_from([None, 0.01, 0.9]))
    def check(sizes, rate):
        assert_as_in_torch(
            dropout_case, functools.partial(results, arguments=dropping(dropout_case, rate=rate, **sizes))
        )

    check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("autocast", [False, True])
def test_every_dtype(dropout_case, dtype, autocast, device):
    arguments = dropping(dropout_case, device, torch.float32 if autocast else DTYPES[dtype], **MEDIUM)
    assert_as_accurate_as_torch(dropout_case.seeded(), arguments, autocast=autocast)


@pytest.mark.parametrize(
    "options", [{"rate": 0.0}, {"rate": 1.0}, {"rate": 1e-20}, {"batch": 0}, {"length": 0}], ids=str
)
def test_the_ends_of_rates_and_sizes(dropout_case, options):
    assert_as_in_torch(dropout_case, functools.partial(results, arguments=dropping(dropout_case, **options)))


def test_a_transposed_input(dropout_case):
    arguments = dropping(dropout_case, **MEDIUM)
    arguments[dropout_case.data] = arguments[dropout_case.data].transpose(0, 1).contiguous().transpose(0, 1)
    assert_as_in_torch(dropout_case, functools.partial(results, arguments=arguments))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, RecordCalls, lambda: torch.device("meta")])
def test_under_a_mode(dropout_case, context):
    arguments = dropping(dropout_case, **MEDIUM)

    def run(function):
        with context():
            return function(**arguments)

    assert_as_in_torch(dropout_case, run)


def test_higher_and_forward_derivatives(dropout_case):
    arguments = dropping(dropout_case)

    def run(function):
        first = gradients(function(**arguments).sin(), arguments, create_graph=True)
        second = gradients(sum(grad.square().sum() for grad in first.values()), arguments)
        of_data, (x,) = of_tensors(function, arguments, [dropout_case.data])
        with torch.autograd.forward_ad.dual_level():
            tangent = torch.autograd.forward_ad.unpack_dual(of_data(torch.autograd.forward_ad.make_dual(x, x.cos())))[1]
        return first, second, tangent, torch.func.jvp(of_data, (x,), (x.cos(),))

    assert_as_in_torch(dropout_case, run)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_and_per_sample_gradients(dropout_case, randomness):
    arguments = dropping(dropout_case)

    def run(function, name):
        of_one, (tensor,) = of_tensors(function, arguments, [name])
        samples = torch.stack([tensor.detach() * scale for scale in (1.0, -0.5, 2.0)])
        return torch.vmap(torch.func.grad_and_value(lambda x: of_one(x).sin().sum()), randomness=randomness)(samples)

    for name in (dropout_case.data, *dropout_case.weights[:1]):
        assert_as_in_torch(dropout_case, functools.partial(run, name=name))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(lambda _: dropout_case.function(**arguments))(torch.ones(2))


def test_checkpointing_may_run_ours_and_then_torchs(dropout_case):
    def run(first):
        arguments = dropping(dropout_case, **MEDIUM)
        turns = iter([first, dropout_case.reference])
        function, tensors = of_tensors(lambda **given: next(turns)(**given), arguments)
        out = checkpoint(function, *tensors, use_reentrant=True)
        out.sin().sum().backward()
        return out, [tensor.grad for tensor in tensors]

    assert_as_in_torch(dropout_case, run)


@pytest.mark.parametrize(("reason", "answer"), [("_generator.advance", None), ("_needs_torch_ops", True)])
def test_a_second_run_saves_the_same_where_torch_has_to_draw(dropout_case, reason, answer, monkeypatch):
    arguments = dropping(dropout_case, **MEDIUM)

    def run(function):
        function, tensors = of_tensors(function, arguments)
        out = checkpoint(function, *tensors, use_reentrant=False)
        with monkeypatch.context() as patch:
            patch.setattr(f"fusedops.ops._masks.{reason}", lambda *args: answer)
            return out, gradients(out, arguments)

    assert_as_in_torch(dropout_case, run)


def test_the_formula(dropout_case, monkeypatch):
    monkeypatch.setattr("fusedops.runtime.calling.formula.formula_devices", ("cpu",))
    assert_as_in_torch(dropout_case, functools.partial(results, arguments=dropping(dropout_case, **MEDIUM)))


def test_a_torch_that_draws_differently(dropout_case, monkeypatch):
    monkeypatch.setattr(_masks, "_matches_torch", lambda: False)
    monkeypatch.delattr(_masks, "_generator")
    assert_as_in_torch(dropout_case, functools.partial(results, arguments=dropping(dropout_case, **MEDIUM)))


@pytest.mark.parametrize("tracer", ["make_fx", "compile"])
def test_a_graph_draws_a_new_seed_in_each_run(dropout_case, tracer):
    function, tensors = of_tensors(dropout_case.function, dropping(dropout_case, **MEDIUM))
    torch.compiler.reset()
    graph = (
        make_fx(function)(*tensors)
        if tracer == "make_fx"
        else torch.compile(function, fullgraph=True, backend="aot_eager")
    )

    def twice(run):
        return [run(*tensors) for _ in range(2)]

    got = from_one_state(twice, graph)
    assert not torch.equal(*got[0])
    with with_seeds():
        assert_same(got, from_one_state(twice, function))


@pytest.mark.parametrize("seeds", [False, True])
def test_a_seed_of_the_wrong_kind_is_refused(dropout_case, seeds):
    with with_seeds() if seeds else contextlib.nullcontext(), RecordCalls() as record:
        results(dropout_case.function, dropping(dropout_case))
    for call in record.calls:
        place = [argument.name for argument in call.op._schema.arguments].index("seed")
        seed = call.args[place]
        for wrong in (seed[None], seed.flatten()[1:], seed.flatten().repeat(2), seed.int(), seed.bool()):
            with pytest.raises(RuntimeError, match=r"`seed` must be int64 of shape \[2?\], or a mask in uint8"):
                call.op(*call.args[:place], wrong, *call.args[place + 1 :])
    assert len(record.calls) == 2
