"""What is particular to the GRU's kernels. tests/contract has the golden files, and what every operator promises."""

import functools
import itertools

import numpy as np
import pytest
import torch

import fusedops
from tests.contract.case import convert
from tests.contract.checks import assert_as_accurate_as_torch, assert_identical, assert_same, results
from tests.ops.gru.cases import ACTIVATIONS, GRU, LAYER


@pytest.mark.parametrize(("activation", "gate_activation"), list(itertools.product(ACTIVATIONS, repeat=2)))
def test_activations(activation, gate_activation, device):
    arguments = GRU.arguments(
        device, batch=3, length=2, width=19, activation=activation, gate_activation=gate_activation
    )
    arguments |= convert({name: arguments[name] / 3 for name in ("input", "weight")})  # unbounded gates can blow up
    assert_as_accurate_as_torch(GRU, arguments)


def test_relu_has_no_slope_at_zero(device):
    input = torch.zeros(3, 6, device=device, requires_grad=True)
    fusedops.gru(input, [3], torch.ones(2, 6, device=device), activation="relu").sum().backward()
    assert not input.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("gate", "origin_mode"), [(0, False), (0, True), (1, True)], ids=["new", "kept", "reset"])
@pytest.mark.parametrize("length", [2, 60])
def test_a_gate_left_ajar_passes_a_gradient(length, gate, origin_mode, dtype, device):
    """Either half type rounds sigmoid(9) to 1, but the state is carried in float32 and does feel the rest."""
    arguments = GRU.arguments(device, dtype, batch=2, length=length, width=12, origin_mode=origin_mode)
    arguments["input"].detach().split(12, 1)[gate].fill_(9)
    arguments["bias"].detach().split(12, 1)[gate].zero_()
    arguments["weight"].detach().div_(4)
    loss_scale = 256  # keeps these gradients out of float16's subnormal numbers
    got = results(lambda **given: fusedops.gru(**given) * loss_scale, arguments)
    exact = results(lambda **given: GRU.reference(**given) * loss_scale, convert(arguments, dtype=torch.float64))
    for got_block, exact_block in zip(got["bias"].split(12, 1), exact["bias"].split(12, 1), strict=True):
        assert (got_block - exact_block).norm() < 8 * torch.finfo(dtype).eps * exact_block.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reset_after", [False, True])
@pytest.mark.parametrize("width", [2, 520])
def test_recurrent_product_is_rounded_after_its_bias(width, reset_after, dtype, device):
    """With the reset gate open and the update gate shut, a step gives tanh((1 + tiny) - 1)."""
    tiny = torch.finfo(dtype).eps / 4
    hx = torch.zeros(1, 1, width)
    hx[..., :2] = torch.tensor([1, tiny])
    arguments = {
        "input": torch.zeros(1, 1, 1),
        "hx": hx,
        "weight_ih": torch.zeros(3 * width, 1),
        "weight_hh": torch.ones(3 * width, width),
        "bias_hh": torch.tensor([50.0, -50.0, -1.0]).repeat_interleave(width),
    }
    out = LAYER.function(**convert(arguments, device, dtype), batch_sizes=None, reset_after=reset_after)
    assert out.unique().tolist() == [tiny]


@pytest.mark.parametrize(
    "lengths",
    [(0, 4, 0, 2), np.array([0, 4, 0, 2]), *(torch.tensor([0, 4, 0, 2], dtype=t) for t in (torch.int32, torch.uint8))],
    ids=["tuple", "numpy", "int32", "uint8"],
)
def test_forms_of_lengths(lengths):
    arguments = GRU.arguments(batch=4, length=2)
    arguments |= convert({"input": arguments["input"][:6]}) | {"lengths": torch.tensor([0, 4, 0, 2])}
    got = results(fusedops.gru, arguments | {"lengths": lengths})
    assert_same(got, results(GRU.reference, arguments))
    assert not got["h0"][[0, 2]].any()


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([7, -1], RuntimeError, "`lengths` must not be negative, got -1 at index 1"),
        ([], RuntimeError, "`lengths` must sum to 6, the rows of `input`, got 0"),
        ([2**63 - 1, 2**63 - 1, 8], RuntimeError, "`lengths` must sum to 6.* overflows"),
        ([2**64 + 6], ValueError, "lengths must fit in 64 bits"),
        ([3.0, 3.0], TypeError, "lengths must hold integers, got 3.0"),
        ([True] * 6, TypeError, "lengths must hold integers, got True"),
        (6, TypeError, "lengths must be a list"),
        (torch.tensor([3.0, 3.0]), TypeError, "lengths must hold integers, got a tensor of torch.float32"),
        (torch.tensor([[3, 3]]), RuntimeError, r"`lengths` must have shape \[N\]"),
    ],
)
def test_wrong_lengths(lengths, error, message):
    with pytest.raises(error, match=f"gru: .*{message}"):
        fusedops.gru(torch.zeros(6, 3), lengths, torch.zeros(1, 3))


def test_compiles_with_a_list_of_lengths():
    compiled = torch.compile(fusedops.gru, fullgraph=True, backend="aot_eager")
    for lengths in ([2, 4], [5, 1], [0, 6]):
        arguments = GRU.arguments() | {"lengths": lengths}
        assert_identical(compiled(**arguments), fusedops.gru(**arguments))


def test_result_may_be_changed_in_place():
    arguments = GRU.arguments()
    got = results(lambda **given: fusedops.gru(**given).relu_(), arguments)
    assert_same(got, results(lambda **given: GRU.reference(**given).relu(), arguments))


def test_long_sequence(device):
    assert_as_accurate_as_torch(GRU, GRU.arguments(device, torch.float32, batch=2, length=300, width=4))


@pytest.mark.parametrize(
    "options",
    [{}, {"is_reverse": True, "origin_mode": True, "activation": "identity"}],
    ids=["default", "options"],
)
def test_onnx(options):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    arguments = GRU.arguments(dtype=torch.float32, batch=3, length=4, **options)
    function = functools.partial(fusedops.gru, **{name: arguments[name] for name in ("weight", "bias", *options)})

    class Model(torch.nn.Module):
        def forward(self, input, lengths, h0):
            return function(input, lengths, h0=h0)

    names = ("input", "lengths", "h0")
    program = torch.onnx.export(
        Model().eval(),
        tuple(arguments[name].detach() for name in names),
        dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 3,
        verbose=False,
    )
    assert [node.op_type for node in program.model_proto.graph.node].count("GRU") == 1
    other = GRU.arguments(dtype=torch.float32, batch=5, length=7)
    feed = {name: other[name].detach() for name in names}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (got,) = session.run(None, {name: value.numpy() for name, value in feed.items()})
    torch.testing.assert_close(torch.from_numpy(got), Model()(**feed), atol=1e-4, rtol=1e-4)
