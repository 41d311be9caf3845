"""Small instances of the real classes that `patch` knows, each with inputs and the operator calls of one forward."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.nn.checks import HEADS, HIDDEN, WIDTH, randomized, sample

LAYERS, VOCABULARY = 2, 30

_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_TEXT = {**_SIZES, "vocab_size": VOCABULARY, "max_position_embeddings": 20, "pad_token_id": 0}
_CONFIGS = {
    "bert": _TEXT,
    "roberta": _TEXT,
    "xlm-roberta": _TEXT,
    "esm": _TEXT,
    "distilbert": {"vocab_size": VOCABULARY, "dim": WIDTH, "hidden_dim": HIDDEN, "n_heads": HEADS, "n_layers": LAYERS}
    | {"dropout": 0.0, "attention_dropout": 0.0},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "use_cache": False}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 1},
    "vit": {**_SIZES, "image_size": 8, "patch_size": 4},
}
HUGGING_FACE = list(_CONFIGS)


@dataclass
class Model:
    stock: nn.Module
    inputs: dict
    calls: dict


def hugging_face(name, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **_CONFIGS[name] | options)
    if name == "vit":
        inputs = {"pixel_values": sample(3, 3, 8, 8)}
    else:
        inputs = {"input_ids": torch.randint(2, VOCABULARY, (3, 6)), "attention_mask": torch.ones(3, 6).tril(3).long()}
    return Model(randomized(transformers.AutoModel.from_config(config)), inputs, {"feedforward": LAYERS})


def esmfold():
    return pytest.importorskip("transformers.models.esm.modeling_esmfold")


def esmfold_block():
    config = pytest.importorskip("transformers.models.esm.configuration_esm").TrunkConfig(
        sequence_state_dim=WIDTH, pairwise_state_dim=8, sequence_head_width=8, pairwise_head_width=4
    )
    mask = torch.ones(2, 6, dtype=torch.float64).tril(4)
    inputs = {"sequence_state": sample(2, 6, WIDTH), "pairwise_state": sample(2, 6, 6, 8), "mask": mask}
    block = randomized(esmfold().EsmFoldTriangularSelfAttentionBlock(config))
    return Model(block, inputs, {"feedforward": 2, "gate_attention": 2})


def torch_transformer():
    model = nn.Transformer(WIDTH, HEADS, 1, 1, HIDDEN, dropout=0.0, activation="gelu", batch_first=True)
    return Model(randomized(model), {"src": sample(3, 6, WIDTH), "tgt": sample(3, 5, WIDTH)}, {"feedforward": 2})


def torch_gru():
    return Model(randomized(nn.GRU(5, WIDTH, LAYERS)), {"input": sample(6, 3, 5)}, {"gru_layer": LAYERS})


OTHERS = {"esmfold": esmfold_block, "transformer": torch_transformer, "gru": torch_gru}
ALL = [*HUGGING_FACE, *OTHERS]


def build(name):
    return OTHERS[name]() if name in OTHERS else hugging_face(name)
