"""`freeze` on whole models. test_frozen_weights.py has all that can be done to a weight."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fusedops
from fusedops.ops import _builtin
from fusedops.ops.packed.weight import FrozenWeight
from fusedops.policy import devices

pytestmark = pytest.mark.filterwarnings("error:fusedops")
WEIGHTS = pytest.mark.parametrize("weights", [None, "int8"])
SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **TOKENS)),
    "phi3": lambda: transformers.Phi3ForCausalLM(transformers.Phi3Config(**SIZES, **TOKENS)),
}


def frozen_and_stock(model, weights=None):
    """The stock model has the frozen one's values, so only the rounding of int8's inputs sets them apart."""
    stock = copy.deepcopy(model.eval())
    report = fusedops.freeze(model, weights)
    stock.load_state_dict(model.state_dict())
    assert report.frozen and not report.skipped
    return model, stock


def assert_near(got, expected, weights=None):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    tolerance = 0.05 if weights else max(1e-4, 8 * torch.finfo(got.dtype).eps)
    assert (got - expected).double().norm() <= tolerance * expected.double().norm()


@pytest.fixture
def never_unpacks(monkeypatch):
    """Call it once the models are made."""
    return lambda: monkeypatch.setattr(FrozenWeight, "_unpack", lambda self: pytest.fail("a weight was unpacked"))


@WEIGHTS
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("small", [False, pytest.param(True, marks=pytest.mark.small_calls)])
def test_a_language_model(name, weights, small, never_unpacks):
    (model, stock), tokens = frozen_and_stock(MODELS[name](), weights), torch.randint(3, 100, (3, 9))
    assert [type(each) for each in model.modules()] == [type(each) for each in stock.modules()]
    never_unpacks()
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_near(model(tokens).logits, stock(tokens).logits, weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@WEIGHTS
def test_half_types(dtype, weights, never_unpacks):
    (model, stock), tokens = frozen_and_stock(MODELS["llama"]().to(dtype), weights), torch.randint(3, 100, (3, 9))
    never_unpacks()
    with torch.no_grad():
        assert_near(model(tokens).logits, stock(tokens).logits, weights)


@WEIGHTS
def test_saving_and_loading_a_tied_model(weights, tmp_path):
    model, stock = frozen_and_stock(MODELS["llama"](), weights)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    state = model.state_dict()
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
    del state
    model.save_pretrained(tmp_path)
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)

    other, tokens = MODELS["llama"]().eval(), torch.randint(3, 100, (2, 5))
    model.load_state_dict(other.state_dict())
    assert type(model.lm_head.weight) is FrozenWeight
    with torch.no_grad():
        assert_near(model(tokens).logits, other(tokens).logits, weights)
        assert model.generate(tokens, max_new_tokens=3, min_new_tokens=3).shape == (2, 8)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("rows", [1, 250])
@pytest.mark.parametrize(
    "make",
    [
        lambda: fusedops.nn.FeedForward(40, 72, activation="gelu"),
        lambda: fusedops.nn.FeedForward(40, 72, activation="relu", norm_first=True),
        lambda: fusedops.nn.GatedFeedForward(40, 72, bias=True),
        lambda: nn.Sequential(nn.Linear(40, 130), nn.GELU("tanh"), nn.Linear(130, 40)),
    ],
)
def test_a_feedforward_is_one_operator(make, rows, device, monkeypatch):
    model, x = make().eval(), torch.randn(rows, 40)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    with torch.no_grad():
        expected = getattr(model, "_unfused", model)(x)
        fusedops.freeze(model)
        monkeypatch.setattr(fusedops.ops.packed.ops, "packed_linear", None)
        assert_near(model(x), expected)


@pytest.mark.cpu_kernels
@WEIGHTS
@pytest.mark.parametrize("package", [nn, fusedops.nn])
@pytest.mark.parametrize(
    "kind, options",
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}),
        ("LSTM", {"proj_size": 17, "bias": False, "batch_first": True}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
        ("RNN", {"nonlinearity": "relu"}),
        ("RNN", {}),
    ],
)
def test_a_recurrent_layer(package, kind, options, weights, device, never_unpacks):
    stock, model = getattr(nn, kind)(5, 70, **options), getattr(package, kind)(5, 70, **options).eval()
    assert fusedops.freeze(model, weights).frozen
    stock.load_state_dict(model.state_dict())
    never_unpacks()
    ragged = pack_padded_sequence(torch.randn(40, 13, 5), torch.randint(1, 41, (13,)), enforce_sorted=False)
    with torch.inference_mode():
        for x in (torch.randn(9, 5), torch.randn(3, 201, 5), ragged):
            state = stock(x)[1]
            (out, last), (expected, expected_last) = model(x, state), stock(x, state)
            assert_near(out.data, expected.data, weights)
            for pair in zip(last, expected_last, strict=True):
                assert_near(*pair, weights)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("threads", [1, 3])
def test_threads_share_the_steps_of_a_wide_recurrent_layer(threads, device, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    x = pack_padded_sequence(torch.randn(110, 2, 8), [110, 30])
    for layer in (nn.GRU(8, 250, bidirectional=True), nn.LSTM(8, 300, proj_size=90)):
        model, stock = frozen_and_stock(layer)
        with torch.no_grad():
            torch.testing.assert_close(model(x), stock(x), atol=1e-4, rtol=1e-4)


def test_a_recurrent_layer_outside_inference_warns_and_is_right():
    (model, stock), x = frozen_and_stock(nn.LSTM(16, 16)), torch.randn(4, 2, 16)
    with pytest.warns(UserWarning, match="frozen.*no_grad"):
        assert_near(model(x)[0], stock(x)[0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("small", [False, pytest.param(True, marks=pytest.mark.small_calls)])
def test_torchs_transformer(batch_first, small, never_unpacks):
    model, stock = frozen_and_stock(nn.Transformer(32, 2, 2, 1, 48, batch_first=batch_first))
    x, padding = torch.randn(5, 5, 32), torch.arange(5) > torch.tensor([4, 2, 0, 3, 4])[:, None]
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    never_unpacks()
    with torch.no_grad():
        assert_near(model(x, x.flip(0)), stock(x, x.flip(0)))
        for masks in ((None, padding), (causal, None), (causal, padding)):
            assert_near(model.encoder(x, *masks), stock.encoder(x, *masks))
            assert_near(model.encoder.layers[0](x, *masks), stock.encoder.layers[0](x, *masks))


@WEIGHTS
def test_memory(weights):
    model = nn.Linear(512, 256)
    fusedops.freeze(model, weights)
    assert model.weight._bytes.nbytes == (256 * (512 + 4) if weights else 256 * 512 * 4)
    assert [name for name, value in vars(model.weight).items() if torch.is_tensor(value)] == ["_bytes"]


def test_threads_share_a_model():
    model, _ = frozen_and_stock(MODELS["llama"](), "int8")
    batches = [torch.randint(3, 100, (2, length)) for length in range(1, 17)]

    def serve(tokens):
        with torch.inference_mode():
            return model.to("cpu")(tokens).logits

    with ThreadPoolExecutor(4) as pool:
        for got, tokens in zip(pool.map(serve, batches), batches, strict=True):
            assert_near(got, serve(tokens), "int8")


def test_compiled():
    model = nn.Sequential(nn.Embedding(50, 32), fusedops.nn.GatedFeedForward(32, 48), nn.Linear(32, 50))
    model[2].weight = model[0].weight
    (model, stock), tokens = frozen_and_stock(model, "int8"), torch.randint(50, (2, 5))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_near(compiled(tokens), stock(tokens), "int8")
        for each in (model.to("cpu"), stock):
            each[2].weight.mul_(-2)
        assert_near(compiled(tokens), stock(tokens), "int8")
        fusedops.unpatch(model)
        assert_near(compiled(tokens), stock(tokens))


class Tagger(nn.Module):
    """Its calls reach attention, the loss, a norm, and layers that stay dense."""

    def __init__(self):
        super().__init__()
        self.first, self.narrow, self.last = nn.Linear(16, 16), nn.GRU(16, 4), nn.Linear(4, 9)

    def forward(self, x):
        x = F.rms_norm(self.first(x), (16,))
        logits = self.last(self.narrow(F.scaled_dot_product_attention(x, x, x))[0])
        return F.cross_entropy(logits[0], logits[0].argmax(1))


def test_no_request_builds_a_kernel(monkeypatch):
    for library in _builtin._builtins.values():
        library.unbind("cpu")
    monkeypatch.setattr(devices, "_failures", {})
    fusedops.freeze(model := Tagger().eval())
    monkeypatch.setattr(_builtin, "library_path", lambda name, backend: pytest.fail(f"{name} was not built"))
    with torch.inference_mode():
        model(torch.randn(2, 40, 16))
    report = fusedops.patch(model)
    assert report.calls[""] == "RMS norm, attention, cross-entropy, linear" and "narrow" in report.fused


def test_layers_that_stay_dense_get_a_reason():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("packed", "one", "other", "wide", "viewed")})
    model["narrow"], model["other"].weight.data = nn.Linear(32, 2), model["one"].weight.data
    model["wide"].double()
    model.transposed = model["viewed"].weight.t()
    report = fusedops.freeze(model, "int8")
    assert report.frozen == {"packed": "int8"}
    reasons = {"one": "shares", "other": "shares", "viewed": "shares", "wide": "float64", "narrow": "narrower"}
    assert report.notes.keys() == reasons.keys() and all(word in report.notes[name] for name, word in reasons.items())
    assert "1 modules, in int8" in repr(report)


@pytest.mark.parametrize("prepare", [fusedops.patch, fusedops.freeze])
def test_a_linear_layer_that_was_given_the_forward_of_another(prepare):
    layer, other, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(2, 64)
    layer.forward = other.forward
    prepare(layer)
    with torch.no_grad():
        assert_near(layer(x), other(x))


def test_wrong_arguments():
    with pytest.raises(TypeError, match="freeze: model must be"):
        fusedops.freeze(F.linear)
    with pytest.raises(ValueError, match="None or 'int8', got 'int4'"):
        fusedops.freeze(nn.Linear(16, 16), "int4")
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match="infinity or NaN in `1`"):
        fusedops.freeze(model, "int8")
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masks", [(), ("key_padding_mask",), ("key_padding_mask", "attn_mask")])
def test_self_attention_gives_the_results_of_torchs_fast_path(need_weights, masks, never_unpacks):
    """Those are contiguous, and NaN for a query that sees no key. torch's other path differs in both."""
    models, x = frozen_and_stock(nn.MultiheadAttention(32, 2, batch_first=True)), torch.randn(2, 5, 32)
    hidden = {"key_padding_mask": torch.arange(10).view(2, 5) < 2, "attn_mask": torch.ones(5, 5).triu(1).bool()}
    options = {"need_weights": need_weights, "average_attn_weights": not masks} | {name: hidden[name] for name in masks}
    never_unpacks()
    with torch.no_grad():
        got, expected = (model(x, x, x, **options) for model in models)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4, equal_nan=True, check_stride=True)


def test_a_weight_with_a_view_in_a_list_stays_dense():
    layer = nn.Linear(32, 32)
    layer.halves = layer.weight.detach().chunk(2)
    assert "shares memory" in fusedops.freeze(layer).notes[""]


def test_a_padding_mask_of_the_wrong_size_is_an_error():
    layer, _ = frozen_and_stock(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True))
    x, padding = torch.randn(2, 5, 32), torch.zeros(1, 5, dtype=torch.bool)
    with torch.no_grad():
        for call in (lambda: layer(x, None, padding), lambda: layer.self_attn(x, x, x, padding)):
            with pytest.raises(RuntimeError, match=r"(?i)mask"):
                call()
