import contextlib
import copy
import gc
import inspect
import pickle
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedops
from fusedops.patching import calls
from tests.contract.checks import assert_identical, assert_same
from tests.nn.checks import (
    HEADS,
    HIDDEN,
    WIDTH,
    assert_matches,
    never_unfused,
    patched_copy,
    randomized,
    results,
    sample,
)
from tests.op_calls import SEES_INNER_CALLS, RecordCalls
from tests.patching import models
from tests.patching.models import LAYERS

pytestmark = never_unfused

every_model = pytest.mark.parametrize("name", models.ALL)


def classes(model):
    return [type(module) for module in model.modules()]


@every_model
def test_gives_the_same_outputs_and_gradients(name):
    model = models.build(name)
    patched = copy.deepcopy(model.stock)
    report = fusedops.patch(patched)
    assert not report.skipped and len(report.fused) == (1 if name == "gru" else sum(model.calls.values()))
    assert_matches(patched, model.stock, calls=model.calls, **model.inputs)


@every_model
def test_keeps_parameters_keys_and_classes_and_can_be_undone(name):
    model = models.build(name)
    module = model.stock
    parameters, keys, before, text = list(module.parameters()), list(module.state_dict()), classes(module), repr(module)
    signatures = [inspect.signature(each.forward) for each in module.modules()]
    attributes = [set(vars(each)) for each in module.modules()]
    report = fusedops.patch(module)
    patched = classes(module)
    assert all(new is old for new, old in zip(module.parameters(), parameters, strict=True))
    assert (list(module.state_dict()), repr(module)) == (keys, text)
    assert patched == before
    assert [inspect.signature(each.forward) for each in module.modules()] == signatures

    assert fusedops.patch(module) == report and classes(module) == patched
    fusedops.unpatch(module)
    assert [set(vars(each)) for each in module.modules()] == attributes
    with RecordCalls() as record:
        module(**model.inputs)
    assert not record.calls


@every_model
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_copies_are_patched_and_independent(name, duplicate):
    model = models.build(name)
    first = patched_copy(model.stock)
    second = duplicate(first)
    fusedops.unpatch(randomized(first))
    assert_matches(second, model.stock, calls=model.calls, **model.inputs)
    fusedops.unpatch(second)
    assert classes(second) == classes(model.stock)


def test_a_pickle_opens_in_a_new_process_which_never_imports_transformers(tmp_path):
    model = models.build("transformer")
    torch.save((patched_copy(model.stock), model.inputs, model.stock(**model.inputs)), tmp_path / "model.pt")
    script = """
import sys, torch
model, inputs, expected = torch.load(sys.argv[1], weights_only=False)
with torch.autograd.profiler.profile() as profile:
    torch.testing.assert_close(model(**inputs), expected)
assert any("fusedops" in event.name for event in profile.function_events)
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True, timeout=600)


def test_a_patched_model_is_freed_without_the_garbage_collector():
    layer = patched_copy(nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN))
    layer(torch.randn(3, WIDTH))
    reference = weakref.ref(layer)
    gc.disable()
    try:
        del layer
        assert reference() is None
    finally:
        gc.enable()


def test_an_existing_optimizer_follows_the_same_loss_curve():
    model = models.hugging_face("gpt2")

    def curve(module, prepare):
        optimizer, losses = torch.optim.AdamW(module.parameters(), lr=0.01), []
        prepare(module)
        for _ in range(5):
            optimizer.zero_grad()
            losses.append((module(**model.inputs).last_hidden_state - 1).square().mean())
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    got, expected = curve(copy.deepcopy(model.stock), fusedops.patch), curve(model.stock, lambda _: None)
    assert_same(got, expected)
    assert got[-1] < 0.9 * got[0]


@pytest.mark.parametrize(
    "activation", ["relu", "gelu_python", "gelu_new", "gelu_pytorch_tanh", "gelu_accurate", "silu", "swish"]
)
def test_activations(activation):
    model = models.hugging_face("bert", hidden_act=activation)
    assert_matches(patched_copy(model.stock), model.stock, calls=model.calls, **model.inputs)


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_chunked_feedforward(name):
    model = models.hugging_face(name, chunk_size_feed_forward=2)
    assert_matches(patched_copy(model.stock), model.stock, calls={"feedforward": 3 * LAYERS}, **model.inputs)


def test_chunked_esmfold():
    model = models.esmfold_block()
    calls = {"feedforward": 2, "gate_attention": 6}
    assert_matches(patched_copy(model.stock), model.stock, calls=calls, chunk_size=4, **model.inputs)


@pytest.mark.parametrize(
    ("name", "dropout"),
    [
        ("bert", "encoder.layer.1.output.dropout"),
        ("esm", "encoder.layer.1.output.dropout"),
        ("distilbert", "transformer.layer.1.ffn.dropout"),
        ("gpt2", "h.1.mlp.dropout"),
        ("esmfold", "mlp_pair.mlp.4"),
    ],
)
def test_dropout_is_read_from_the_child(name, dropout):
    model = models.build(name)
    patched = patched_copy(model.stock)
    for training in (True, False):
        for module in (patched, model.stock):
            module.get_submodule(dropout).train(training).p = 1.0
        assert_matches(patched, model.stock, calls=model.calls, **model.inputs)


@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "vit"])
def test_output_hidden_states(name):
    model = models.hugging_face(name)
    patched = patched_copy(model.stock)
    assert len(patched(**model.inputs, output_hidden_states=True).hidden_states) == LAYERS + 1
    assert_matches(patched, model.stock, calls=model.calls, output_hidden_states=True, **model.inputs)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_dropout(name, reentrant):
    model = models.hugging_face(name, **{"hidden_dropout_prob" if name == "bert" else "resid_pdrop": 0.3})
    plain, checkpointed = patched_copy(model.stock), patched_copy(model.stock)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    with RecordCalls() as record:
        got = results(checkpointed, **model.inputs)
    assert record.count("feedforward") == 2 * LAYERS
    torch.manual_seed(1)
    assert_same(got, results(plain, **model.inputs))


@pytest.mark.parametrize("name", ["bert", "gpt2", "vit", "esmfold", "transformer"])
def test_autocast_gives_the_same_dtypes_and_is_as_accurate(name):
    model = models.build(name)
    exact = results(model.stock, **model.inputs)
    stock = copy.deepcopy(model.stock).float()
    inputs = {key: x.detach().float() if x.is_floating_point() else x for key, x in model.inputs.items()}

    def autocast_results(module):
        module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
        return results(module, **inputs)

    def error(got, expected):
        return sum((x - y).square().sum() for x, y in zip(got, expected, strict=True) if y is not None).sqrt()

    with RecordCalls() as record:
        got = autocast_results(patched_copy(stock))
    unfused = autocast_results(stock)
    assert {name: record.count(name) for name in model.calls} == model.calls
    assert [x.dtype for x in got[0]] == [x.dtype for x in unfused[0]]
    for part in (0, 2):
        assert error(got[part], exact[part]) <= 2 * error(unfused[part], exact[part])


def test_save_pretrained(tmp_path):
    model = models.hugging_face("bert")
    patched_copy(model.stock).save_pretrained(tmp_path)
    loaded = type(model.stock).from_pretrained(tmp_path, dtype="auto")
    assert classes(loaded) == classes(model.stock)
    assert_identical(loaded.state_dict(), model.stock.state_dict())


def with_lora(module, targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, fan_in_fan_out="c_fc" in targets)
    return peft.get_peft_model(module, config)


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    ("name", "target", "operator"),
    [
        ("bert", "intermediate.dense", "feedforward"),
        ("gpt2", "c_fc", "feedforward"),
        ("transformer", "linear2", "feedforward"),
        ("esmfold", "mha.linear_q", "gate_attention"),
    ],
)
def test_lora_on_a_fused_child_is_trained_and_fuses_once_merged(name, target, operator, lora_first):
    model = models.build(name)
    if lora_first:
        ours = with_lora(copy.deepcopy(model.stock), [target])
        assert ["lora" in reason for reason in fusedops.patch(ours).skipped.values()] == [True, True]
    else:
        ours = with_lora(patched_copy(model.stock), [target])
    theirs = with_lora(model.stock, [target])
    # A block that has never run fused has its reason in the report alone.
    is_quiet = lora_first and name != "esmfold"
    with contextlib.nullcontext() if is_quiet else pytest.warns(UserWarning, match="because .* is a peft.tuners.lora"):
        assert_matches(ours, theirs, calls={operator: 0}, **model.inputs)
    assert all(parameter.grad.any() for parameter in ours.parameters() if parameter.requires_grad)
    ours, theirs = (module.merge_and_unload().requires_grad_() for module in (ours, theirs))
    assert_matches(ours, theirs, calls=model.calls, **model.inputs)


def test_lora_elsewhere_leaves_the_frozen_feedforward_fused():
    model = models.hugging_face("bert")
    ours, theirs = (with_lora(module, ["query", "value"]) for module in (patched_copy(model.stock), model.stock))
    assert_matches(ours, theirs, calls=model.calls, **model.inputs)


def double_output(_module, _inputs, output):
    return 2 * output


def double_gradient(_module, gradients, *_):
    return (2 * gradients[0],)


def replace_forward(module):
    original = module.forward
    module.forward = lambda *args: 2 * original(*args)


class Tagged(torch.Tensor):
    pass


def subclass_weight(linear):
    linear.weight = nn.Parameter(linear.weight.detach().as_subclass(Tagged))


# What is done to which child of a BertLayer, and the reason that is then given.
CHANGES = {
    "hook": ("intermediate.dense", lambda x: x.register_forward_hook(double_output), "has hooks"),
    "container hook": ("intermediate", lambda x: x.register_forward_hook(double_output), "has hooks"),
    "activation hook": ("intermediate.intermediate_act_fn", lambda x: x.register_forward_hook(double_output), "hooks"),
    "pre-hook": ("output.dropout", lambda x: x.register_forward_pre_hook(lambda _, args: 2 * args[0]), "has hooks"),
    "backward hook": ("output.dense", lambda x: x.register_full_backward_hook(double_gradient), "has hooks"),
    "backward pre-hook": ("output.LayerNorm", lambda x: x.register_full_backward_pre_hook(double_gradient), "hooks"),
    "weight norm": ("output.dense", parametrizations.weight_norm, "is parametrized"),
    "pruning": ("output.dense", lambda x: prune.l1_unstructured(x, "weight", 0.5), "has hooks"),
    "forward": ("output", replace_forward, "has had its forward replaced"),
    "tensor subclass": ("output.dense", subclass_weight, "it holds a Tagged"),
}


@pytest.mark.parametrize(("path", "change", "reason"), CHANGES.values(), ids=CHANGES)
def test_a_changed_child_is_called_with_one_warning(path, change, reason):
    model = models.hugging_face("bert")
    patched = patched_copy(model.stock)
    patched(**model.inputs)
    for module in (patched, model.stock):
        change(module.encoder.layer[-1].get_submodule(path))
    with pytest.warns(UserWarning, match=f"BertLayer runs unfused, because (`{path}.*)?{reason}") as caught:
        for _ in range(2):
            assert_matches(patched, model.stock, calls={"feedforward": LAYERS - 1}, **model.inputs)
    assert len(caught) == 1


def test_a_forward_replaced_on_the_childs_class_is_called(monkeypatch):
    model = models.hugging_face("bert")
    patched = patched_copy(model.stock)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * nn.functional.linear(x, self.weight, self.bias))
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_matches(patched, model.stock, calls={"feedforward": 0}, **model.inputs)


def test_all_layers_with_one_obstacle_share_a_warning():
    model = models.hugging_face("bert")
    patched = patched_copy(model.stock)
    for layer in patched.encoder.layer:
        layer.intermediate.register_forward_hook(lambda *_: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        patched(**model.inputs)
    assert len(caught) == 1


def test_hooks_on_the_block_itself_do_not_stop_it_fusing():
    model = models.hugging_face("gpt2")
    model.stock.h[0].mlp.register_forward_hook(double_output)
    assert_matches(patched_copy(model.stock), model.stock, calls=model.calls, **model.inputs)


def test_a_hook_for_all_modules_sees_the_children_until_it_is_removed():
    model, seen = models.build("transformer"), []
    patched = patched_copy(model.stock)
    handle = nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module))
    with handle, pytest.warns(UserWarning, match="hooks are registered for all modules"):
        patched(**model.inputs)
    assert patched.encoder.layers[0].linear1 in seen
    assert_matches(patched, model.stock, calls=model.calls, **model.inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per_tensor")
def test_quantisation_after_the_patch(monkeypatch):
    # Our attention rounds otherwise than torch's, which can move the next layer's scale.
    monkeypatch.delitem(calls.ANSWERS, F.scaled_dot_product_attention)
    model = models.hugging_face("bert")
    stock = model.stock.float().eval()
    ours, theirs = (torch.ao.quantization.quantize_dynamic(module) for module in (patched_copy(stock), stock))
    with pytest.warns(UserWarning, match="`intermediate.dense` uses `torch.ops.quantized"):
        assert_identical(ours(**model.inputs), theirs(**model.inputs))


def test_offloading_after_the_patch():
    accelerate = pytest.importorskip("accelerate")
    model = models.hugging_face("gpt2")
    patched = accelerate.cpu_offload(patched_copy(model.stock), torch.device("cpu"))
    with pytest.warns(UserWarning, match="`c_fc` has had its forward replaced"):
        assert_same(patched(**model.inputs), model.stock(**model.inputs))
    accelerate.hooks.remove_hook_from_module(patched, recurse=True)
    assert_matches(patched, model.stock, calls=model.calls, **model.inputs)


@pytest.mark.parametrize("name", ["transformer", "gru"])
def test_patch_and_unpatch_reach_under_accelerates_wrapper(name):
    hooks = pytest.importorskip("accelerate.hooks")
    model = models.build(name)
    wrapped = copy.deepcopy(model.stock)
    hooks.add_hook_to_module(wrapped if name == "gru" else wrapped.encoder.layers[0], hooks.ModelHook())
    fusedops.patch(wrapped)
    assert_matches(wrapped, model.stock, calls=model.calls, **model.inputs)
    fusedops.unpatch(wrapped)
    assert_matches(wrapped, model.stock, calls=dict.fromkeys(model.calls, 0), **model.inputs)


def test_unpatch_keeps_a_later_parametrization():
    model = models.build("gru")
    patched = patched_copy(model.stock)
    for module in (patched, model.stock):
        parametrizations.weight_norm(module, "weight_hh_l0")
    assert_matches(patched, model.stock, calls=model.calls, **model.inputs)
    fusedops.unpatch(patched)
    assert isinstance(patched, nn.GRU)
    assert_matches(patched, model.stock, calls={"gru_layer": 0}, **model.inputs)


def test_a_layer_added_to_a_sequential_block_runs():
    stock = randomized(models.esmfold().EsmFoldResidueMLP(WIDTH, HIDDEN))
    patched = patched_copy(stock)
    for module in (patched, stock):
        module.mlp.append(nn.Tanh())
    with pytest.warns(UserWarning, match="it computes something that no operator does"):
        assert_matches(patched, stock, sample(3, WIDTH), calls={"feedforward": 0})


def test_the_report_says_what_was_fused_and_why_the_rest_was_not():
    model = nn.ModuleDict(
        {
            "layers": nn.Sequential(*(nn.TransformerEncoderLayer(4, 2, 8) for _ in range(3))),
            "tanh": nn.TransformerDecoderLayer(4, 2, 8, activation=torch.tanh),
            "ours": fusedops.nn.GRU(4, 4),
        }
    )
    lines = [
        "fusedops.patch: 4 fused, 1 skipped",
        "  fused   layers.* (3): TransformerEncoderLayer",
        "  fused   ours: GRU",
        "  calls   none yet: run the model, and call `patch` again to see which calls ran on our kernels",
        "  skipped tanh: what lies between its linear layers is not relu, gelu or silu, plain or gated",
    ]
    assert str(fusedops.patch(model)).splitlines() == lines
    model["layers"].double()(sample(5, 3, 4))
    lines[3:4] = ["  calls   layers.*.self_attn (3): attention", "  calls   elsewhere (3): dropout"]
    if not SEES_INNER_CALLS:
        del lines[3]
    assert str(fusedops.patch(model)).splitlines() == lines


def test_the_report_on_a_model_without_blocks_says_what_can_still_run():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": 1}
    model = transformers.MPNetModel(transformers.MPNetConfig(vocab_size=9, **sizes))
    assert "only single calls of torch can run on our kernels" in str(fusedops.patch(model))
    model(torch.full((2, 5), 4))
    assert set(fusedops.patch(model).calls.values()) >= {"dropout"}


@pytest.mark.parametrize("function", [fusedops.patch, fusedops.unpatch])
def test_takes_only_modules(function):
    with pytest.raises(TypeError, match=r"patch: model must be a torch\.nn\.Module, got dict"):
        function({})
