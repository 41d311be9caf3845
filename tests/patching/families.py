"""A small model of any of transformers' language-model families, and one training step of it, stock beside patched."""

import copy
import inspect
import os
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

import fusedops
from tests.op_calls import RecordCalls

WIDTH, HEADS, LAYERS, VOCABULARY, BATCH, LENGTH = 128, 4, 2, 320, 2, 128
RATE = 0.1  # of every dropout
MOST_PARAMETERS = 30e6
# Of the norm of each parameter's gradient, in float32.
TOLERANCE = 1e-4
# A gradient that is zero but for rounding, as a key's bias has, counts as this share of the largest.
LEAST_SHARE = 1e-4

FAMILIES = {
    family: auto_class
    for auto_class, names in (
        (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
        (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    )
    for family in names
}
KINDS = {
    "feed-forward": ("feedforward", "gated_feedforward"),
    "attention": ("sdpa",),
    "loss": ("cross_entropy", "linear_cross_entropy"),
    "RMS norm": ("rms_norm",),
    "linear": ("linear",),
}

_ANSWERED = {F.scaled_dot_product_attention: "attention", F.cross_entropy: "loss", F.linear: "linear"}

_NAMES_BY_SIZE = {
    WIDTH: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size pooler_hidden_size mamba_d_ssm d_latents",
    2 * WIDTH: "intermediate_size d_ff ffn_dim n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff dim_ff "
    "ffn_hidden_size intermediate_size_mlp feed_forward_size shared_intermediate_size dense_intermediate_size",
    WIDTH // 2: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank",
    HEADS: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads num_encoder_attention_heads num_decoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads",
    WIDTH // HEADS: "head_dim d_kv d_head dim_head kv_channels v_head_dim qk_head_dim attention_head_size "
    "linear_key_head_dim linear_value_head_dim global_head_dim mamba_chunk_size chunk_size",
    WIDTH // HEADS // 2: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_d_state state_size ssm_state_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group n_groups first_k_dense_replace",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}


def small_config(config_class, fills_unset):
    """Made by the constructor, so that whatever it derives from the sizes fits them."""
    defaults = config_class()
    settings = {}
    for name in inspect.signature(config_class).parameters:
        value = vars(defaults).get(defaults.attribute_map.get(name, name))
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = small_config(type(value), fills_unset).to_dict()
        elif name in _SIZES and (type(value) is int or (value is None and fills_unset)):
            settings[name] = _SIZES[name]
        elif name.endswith("_token_id") and (value is None or (type(value) is int and value >= VOCABULARY)):
            settings[name] = 1
        elif "dropout" in name.replace("pdrop", "dropout") and type(value) is float:
            settings[name] = RATE
        elif name == "use_cache":
            settings[name] = False
    config = config_class(**settings)
    # A hybrid's first layer of attention may lie beyond the few that are kept.
    kept, usual = (list(vars(each).get("layer_types") or ()) for each in (config, defaults))
    if set(kept) == {"linear_attention"} and "full_attention" in usual:
        return config_class(**settings, layer_types=[*kept[1:], "full_attention"])
    return config


def build(family, fills_unset=False):
    config = small_config(transformers.CONFIG_MAPPING[family], fills_unset)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in FAMILIES[family].from_config(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"{size} parameters remain")
    torch.manual_seed(0)
    model = FAMILIES[family].from_config(config).float().train()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # a bias at 0 or a scale at 1 would hide a mistake
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def batch(model):
    tokens = torch.randint(10, VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[-1, -7:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    return inputs | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def step(model):
    """The loss, the gradient of each parameter, and the generator's state afterwards."""
    torch.manual_seed(0)
    loss = model(**batch(model)).loss
    loss.backward()
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in model.named_parameters()}
    model.zero_grad()
    return {"loss": loss.detach()}, gradients, {"generator": torch.get_rng_state()}


def _line(error):
    return f"{type(error).__name__}: {str(error).strip().splitlines()[0][:100] if str(error).strip() else ''}"


def _stock_and_results(family, fills_unset=False):
    """Some families do not run until the sizes that default to None are given."""
    try:
        stock = build(family, fills_unset)
        expected = step(copy.deepcopy(stock))
        if not all(each.isfinite().all() for tensors in expected for each in tensors.values()):
            raise ValueError("the stock model's results are not finite")
        return stock, expected
    except Exception:
        if fills_unset:
            raise
    return _stock_and_results(family, fills_unset=True)


def _distance(got, expected):
    """The largest among the tensors, each over its own norm."""
    norms = torch.stack([each.double().norm() for each in expected.values()])
    errors = torch.stack([(got[name].double() - each).norm() for name, each in expected.items()])
    return (errors / norms.clamp(min=LEAST_SHARE * norms.max())).max().item()


class _Calls(TorchFunctionMode):
    """The kinds of call that a stock model makes, and that a patched one must have answered."""

    def __init__(self):
        super().__init__()
        self.kinds = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _ANSWERED:
            self.kinds.add(_ANSWERED[function])
        return function(*args, **(kwargs or {}))


def _is_rounding(models, index, ours, theirs):
    """Some models magnify float32's rounding. The two must then agree in float64, and lie about as far from that."""
    ours_wide, exact = (step(copy.deepcopy(model).double())[index] for model in models)
    return _distance(ours_wide, exact) <= TOLERANCE and _distance(ours, exact) <= 2 * _distance(theirs, exact)


@mock.patch.dict(os.environ, FUSEDOPS_FUSE_SMALL="1")
def survey(family):
    """The kinds of operator that `ran`; and a `fault`, or why the stock model is `unbuilt`, if there is either."""
    try:
        stock, expected = _stock_and_results(family)
    except Exception as error:
        return {"unbuilt": f"({_line(error)})"}
    patched, result = copy.deepcopy(stock), {"ran": []}
    try:
        with _Calls() as calls, torch.no_grad():
            copy.deepcopy(stock)(**batch(stock))
        for keep_logits in (True, False):
            fusedops.patch(patched, keep_logits=keep_logits)
            with RecordCalls() as record:
                got = step(copy.deepcopy(patched))  # some keep a graph from one step to the next
            ran = [kind for kind, operators in KINDS.items() if any(map(record.count, operators))]
            result["ran"] = ran if keep_logits else result["ran"]
            result["linear loss"] = record.count("linear_cross_entropy") > 0
            if missed := sorted(calls.kinds - set(result["ran"])):
                result["fault"] = f"its calls of {missed[0]} are not reached"
            if not torch.equal(got[2]["generator"], expected[2]["generator"]):
                result["fault"] = "it leaves the generator in another state"
            for index, what in enumerate(("loss", "gradient")):
                difference = _distance(got[index], expected[index])
                result["difference"] = max(result.get("difference", 0), difference)
                if not (difference <= TOLERANCE or _is_rounding((patched, stock), index, got[index], expected[index])):
                    result["fault"] = f"its {what} differs by {difference:.1e} with {keep_logits=}"
    except Exception as error:
        result["fault"] = _line(error)
    return result
