"""The models of `python -m benchmarks.models`, each with something to learn.

The text is the language reference that comes with Python. The images and the protein features are synthetic.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.esm.configuration_esm import TrunkConfig
from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

CLASSES = 2
CHAPTERS = sorted(topics.values(), key=len)[-CLASSES:]


@dataclass
class Task:
    shape: str
    model: nn.Module
    inputs: dict[str, Tensor]
    predict: Callable[[nn.Module, dict[str, Tensor]], Tensor]
    loss: Callable[[Tensor], Tensor]
    learning_rate: float
    more_inference: dict[str, Callable[[Any, dict[str, Tensor]], object]] = field(default_factory=dict)


def _logits(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    return model(**inputs).logits


def _classification(shape: str, model: nn.Module, inputs: dict[str, Tensor], labels: Tensor) -> Task:
    return Task(shape, model, inputs, _logits, lambda logits: F.cross_entropy(logits, labels.to(logits.device)), 2e-5)


def _next_token_loss(tokens: Tensor) -> Callable[[Tensor], Tensor]:
    targets = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
    return lambda logits: F.cross_entropy(logits.flatten(0, 1), targets.to(logits.device))


def _passages(name: str, labels: Tensor, length: int) -> Tensor:
    """For each label, `length` tokens from that chapter."""
    texts = [" ".join(CHAPTERS[label].split()[row * length :][:length]) for row, label in enumerate(labels)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids


def bert() -> Task:
    """Tells which chapter a passage is from."""
    name, labels = "google-bert/bert-base-uncased", torch.arange(4) % CLASSES
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=CLASSES)
    return _classification("4 x 128 tokens", model, {"input_ids": _passages(name, labels, 128)}, labels)


def distilgpt2() -> Task:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = _passages(name, torch.arange(4) % CLASSES, 128)

    def generate(model: Any, inputs: dict[str, Tensor]) -> Tensor:
        return model.generate(inputs["input_ids"][:1, :16], min_new_tokens=16, max_new_tokens=16, do_sample=False)

    inputs = {"input_ids": tokens}
    return Task("4 x 128 tokens", model, inputs, _logits, _next_token_loss(tokens), 5e-5, {"16 tokens": generate})


def vit() -> Task:
    """Tells horizontal stripes from vertical ones."""
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", num_labels=CLASSES, ignore_mismatched_sizes=True
    )
    stripes = torch.linspace(0, 20 * math.pi, 224).sin().expand(3, 224, 224)
    images = torch.stack([stripes, stripes.mT]) / 2 + torch.randn(2, 3, 224, 224) / 4
    return _classification("2 images", model, {"pixel_values": images}, torch.arange(CLASSES))


def esmfold_block() -> Task:
    """One of the trunk's blocks at its real widths, newly initialised, learns the distances along a random chain."""
    config, residues = TrunkConfig(), 96
    chain = torch.randn(1, residues, 3).cumsum(1)
    distances = torch.cdist(chain, chain).log1p()
    inputs = {
        "sequence_state": torch.randn(1, residues, config.sequence_state_dim),
        "pairwise_state": torch.randn(1, residues, residues, config.pairwise_state_dim),
        "mask": torch.ones(1, residues),
    }
    return Task(
        f"{residues} residues",
        EsmFoldTriangularSelfAttentionBlock(config),
        inputs,
        lambda model, inputs: model(**inputs)[1],
        lambda pairs: F.mse_loss(pairs[..., 0], distances.to(pairs.device)),
        1e-4,
    )


class _ByteModel(nn.Module):
    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(256, width), body, nn.Linear(width, 256)

    def forward(self, tokens: Tensor, **options: Tensor) -> Tensor:
        states = self.body(self.embedding(tokens), **options)
        return self.head(states[0] if isinstance(states, tuple) else states)


def _bytes(batch: int, length: int) -> Tensor:
    return torch.tensor(list(CHAPTERS[-1].encode()[: batch * length])).view(batch, length)


def gru() -> Task:
    """Predicts the next byte of text."""
    model, tokens = _ByteModel(nn.GRU(256, 256, 2, batch_first=True, dropout=0.1), 256), _bytes(32, 100)
    return Task(
        "32 x 100 bytes",
        model,
        {"tokens": tokens},
        lambda model, inputs: model(**inputs),
        _next_token_loss(tokens),
        3e-3,
    )


def torch_encoder() -> Task:
    """Restores bytes that were blanked out. In inference the stock model takes torch's own fast path."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)
    tokens = _bytes(16, 128)

    def padded(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(inputs["tokens"], src_key_padding_mask=inputs["padding"])

    return Task(
        "16 x 128 bytes",
        _ByteModel(nn.TransformerEncoder(layer, 4), 256),
        {
            "tokens": tokens * (torch.rand(tokens.shape) > 0.15),
            "padding": torch.arange(128) >= torch.randint(32, 129, (16, 1)),
        },
        lambda model, inputs: model(inputs["tokens"]),
        lambda logits: F.cross_entropy(logits.mT, tokens.to(logits.device)),
        1e-3,
        {"padded": padded},
    )


TASKS = {task.__name__.replace("_", "-"): task for task in (bert, distilgpt2, vit, esmfold_block, gru, torch_encoder)}
