"""What the contract suite does not ask of the linear cross-entropy."""

import inspect
import io
import itertools

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness.memory import peak_bytes
from fusedops.nn.functional import linear_cross_entropy
from fusedops.ops.cross_entropy import formula
from tests.contract.case import convert
from tests.contract.checks import assert_as_accurate_as_torch, assert_same, gradients, of_tensors, results, threads
from tests.op_calls import RecordCalls
from tests.ops.cross_entropy.cases import CASES, class_weights, unfused_head
from tests.ops.torch_samples import assert_errors_match, assert_samples_match
from tests.torchscript import needs_torchscript

CASE = CASES[1]
# Several chunks in every dtype, of which the last is short.
CHUNKED = {"batch": 1, "length": 431, "width": 8, "classes": 2100, "bias": True}
# The gradients are scaled in place, scaled into copies, or formed again.
BACKWARDS = [{}, {"retain_graph": True}, {"create_graph": True}]


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch has it from 2.13 on")
def test_signature_is_torchs():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (linear_cross_entropy, F.linear_cross_entropy))
    assert [(each.name, each.kind, each.default) for each in ours] == [(p.name, p.kind, p.default) for p in theirs]


def test_torchs_samples(device):
    for sample, reached in assert_samples_match("linear_cross_entropy", linear_cross_entropy, device):
        assert reached == (sample.args[0].dim() == 2 and sample.args[1].dtype == torch.int64)


def test_torchs_errors():
    assert_errors_match("linear_cross_entropy", linear_cross_entropy)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_row(reduction):
    arguments = convert({"input": torch.randn(4), "linear_weight": torch.randn(5, 4)}, dtype=torch.float64)
    arguments |= {"target": torch.tensor(3), "reduction": reduction}
    assert_same(results(linear_cross_entropy, arguments), results(unfused_head, arguments))


def test_ignore_index_as_a_tensor():
    arguments = CASE.arguments(ignore_index=torch.tensor(-100))
    assert_same(results(CASE.function, arguments), results(CASE.reference, arguments))


def test_target_out_of_range():
    with pytest.raises(IndexError, match="Target 5 is out of bounds"):
        linear_cross_entropy(torch.randn(2, 4), torch.randn(5, 4), torch.tensor([0, 5]))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {"weighted": True, "label_smoothing": 0.125}),
        (torch.float32, {"reduction": "none"}),
        (torch.bfloat16, {}),
    ],
    ids=["float64", "float32", "bfloat16"],
)
def test_several_chunks(dtype, options, device):
    assert_as_accurate_as_torch(CASE, CASE.arguments(device, dtype, **CHUNKED | options))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_several_chunks_on_any_thread_count(reduction):
    arguments = CASE.arguments(**CHUNKED, reduction=reduction, weighted=True, label_smoothing=0.125)
    expected = results(CASE.reference, arguments)
    for count in (1, 3, 64):
        with threads(count):
            assert_same(results(CASE.function, arguments), expected)
            with torch.no_grad():
                assert_same(CASE.function(**arguments), expected["out"])


@pytest.mark.parametrize("ignored", [slice(0), slice(None)], ids=["none", "all"])
def test_with_no_row_or_every_row_ignored(ignored, device):
    arguments = CASE.arguments(device, bias=True)
    arguments["target"].clamp_(min=0)[ignored] = -100
    assert_as_accurate_as_torch(CASE, arguments)


@pytest.mark.parametrize("scale", [torch.inf, torch.nan])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [slice(1), slice(None)], ids=["some", "all"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_ignored_rows_keep_their_zeros_whatever_the_incoming_gradient(case, ignored, reduction, scale, device):
    """transformers divides a summed loss by the number of labels, which may be 0."""
    for dtype, options in itertools.product((torch.float64, torch.bfloat16, torch.float16), BACKWARDS):
        extra = {"bias": True} if case is CASE else {}
        arguments = case.arguments(device, dtype, reduction=reduction, label_smoothing=0.125, **extra)
        arguments["target"][ignored] = -100
        losses = case.function(**arguments), case.reference(**arguments)
        got, expected = (gradients(loss, arguments, torch.full_like(loss, scale), **options) for loss in losses)
        assert not got["input"][ignored].any()
        assert_same(*({name: grad.isfinite() for name, grad in each.items()} for each in (got, expected)))
        assert not any(grad[grad.isfinite()].any() for grad in got.values())


def test_a_compiled_loss_without_labels_has_zero_gradients():
    arguments = CASE.arguments(bias=True, reduction="sum")
    arguments["target"][:] = -100
    compiled = torch.compile(lambda **given: CASE.function(**given) / 0, fullgraph=True, backend="aot_eager")
    assert not any(grad.any() for grad in gradients(compiled(**arguments), arguments).values())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_ignored_row_may_hold_anything(case, reduction, value, device, backend):
    arguments = case.arguments(device, reduction=reduction, label_smoothing=0.125)
    arguments["target"][0, 0] = -100
    expected = results(case.reference, arguments)
    arguments["input"].detach()[0, 0] = value
    got = results(case.function, arguments)
    if case is CASE and backend.device == "cuda":  # its product takes every row, as torch's does
        expected["linear_weight"].fill_(torch.nan)
    assert_same(got, expected, equal_nan=True)


def test_masked_classes(device):
    arguments = CASE.arguments(device, length=20, classes=1500, bias=True)
    arguments["linear_bias"].detach()[:1300] = -torch.inf
    arguments["target"].clamp_(min=1300)
    assert_same(results(CASE.function, arguments), results(CASE.reference, arguments))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_steps_formula_gives_autograds_gradients(reduction):
    arguments = CASE.arguments(bias=True, reduction=reduction, label_smoothing=0.125)
    arguments |= {"input": arguments["input"][0], "target": arguments["target"][0]}
    arguments["weight"] = class_weights(True, arguments["input"], 23)
    loss = unfused_head(**arguments)
    expected = loss, *torch.autograd.grad(loss.sum(), [arguments[k] for k in ("input", "linear_weight", "linear_bias")])
    assert_same(formula.linear_cross_entropy_step(**arguments), expected)


def test_a_loss_scale_reaches_float16_gradients(device):
    """Unscaled, the gradients of these logits are below float16's smallest number."""
    arguments = CASE.arguments(device, torch.float16, batch=1, length=4, classes=64, weighted=False, reduction="sum")
    arguments["linear_bias"] = torch.full((64,), -20.0, dtype=torch.float16, device=device)
    arguments["linear_bias"][0] = arguments["target"][:] = 0
    scale = torch.tensor(2.0**15, device=device)
    exact = convert(arguments, dtype=torch.float64)
    expected = gradients(CASE.reference(**exact), exact, scale.double())["linear_weight"][1:]
    got = gradients(CASE.function(**arguments), arguments, scale.half())["linear_weight"][1:]
    assert (got - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("scale", [1.0, 0.25])
def test_backward_of_a_scaled_loss(scale):
    arguments = CASE.arguments(bias=True)
    grad_out = torch.tensor(scale, dtype=torch.float64)
    assert_same(*(gradients(f(**arguments), arguments, grad_out) for f in (CASE.function, CASE.reference)))


def test_a_step_forms_the_logits_once():
    with RecordCalls() as record:
        results(CASE.function, CASE.arguments())
    assert [call.op._opname for call in record.calls] == ["linear_cross_entropy_step"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_peak_is_the_gradients_and_a_quarter_of_the_logits(reduction):
    arguments = CASE.arguments(dtype=torch.float32, batch=1, length=1024, width=32, classes=2048, reduction=reduction)
    arguments["target"].clamp_(min=0)
    peak = peak_bytes(lambda: (CASE.function(**arguments).sum() / 3).backward(), torch.device("cpu"))
    assert peak <= arguments["input"].nbytes + arguments["linear_weight"].nbytes + 1024 * 2048 * 4 / 4


def test_the_weights_gradient_is_never_in_memory_twice():
    arguments = CASE.arguments(dtype=torch.float32, width=256, classes=1024)
    peak = peak_bytes(lambda: (CASE.function(**arguments) / 3).backward(), torch.device("cpu"))
    assert peak < 1.25 * arguments["linear_weight"].nbytes


def test_a_retained_graph_and_its_gradients_stay_apart():
    arguments = CASE.arguments()
    losses = CASE.function(**arguments), CASE.reference(**arguments)
    grads = []
    for loss in losses:
        arguments["linear_weight"].grad = None
        for scale, retained in ((1.0, True), (3.0, True), (0.5, False)):
            (scale * loss).backward(retain_graph=retained)
        grads.append(arguments["linear_weight"].grad)
    assert_same(*grads)


def test_batched_upstream_gradients():
    arguments = CASE.arguments()
    scales = torch.tensor([1.0, -2.0], dtype=torch.float64)
    got, expected = (
        torch.autograd.grad(function(**arguments), arguments["input"], scales, is_grads_batched=True)
        for function in (CASE.function, CASE.reference)
    )
    assert_same(got, expected)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_saved_trace_trains():
    function, tensors = of_tensors(CASE.function, CASE.arguments())
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, tensors), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_same(torch.autograd.grad(loaded(*tensors), tensors), torch.autograd.grad(function(*tensors), tensors))
