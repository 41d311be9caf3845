"""The models of `python -m benchmarks.models`, each with something to learn.

The text is the language reference that comes with Python. The images, sounds and protein features are synthetic.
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

from benchmarks.gpt import GPT

CLASSES = 2
CHAPTERS = sorted(topics.values(), key=len)[-CLASSES:]
IGNORED = -100

Run = Callable[[Any, dict[str, Tensor]], Tensor]


@dataclass
class Task:
    shape: str
    model: nn.Module
    inputs: dict[str, Tensor]
    predict: Run
    loss: Run
    learning_rate: float
    more_inference: dict[str, Run] = field(default_factory=dict)


def _with_labels(shape: str, model: nn.Module, inputs: dict[str, Tensor], **more_inference: Run) -> Task:
    """One of transformers' models, which takes its own loss."""

    def predict(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(**{name: tensor for name, tensor in inputs.items() if name != "labels"}).logits

    model.config.use_cache = False
    return Task(shape, model, inputs, predict, lambda model, inputs: model(**inputs).loss, 2e-5, more_inference)


def _passages(name: str, batch: int, length: int) -> Tensor:
    """`length` tokens from each chapter in turn."""
    texts = [" ".join(CHAPTERS[row % CLASSES].split()[row * length :][:length]) for row in range(batch)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids


def _classifier(name: str) -> nn.Module:
    """Tells which chapter a passage is from."""
    return transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=CLASSES)


def minilm() -> Task:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    mask = (torch.arange(128) < torch.linspace(32, 128, 16)[:, None]).long()
    inputs = {
        "input_ids": _passages(name, 16, 128) * mask,
        "attention_mask": mask,
        "labels": torch.arange(16) % CLASSES,
    }

    def query(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(inputs["input_ids"][:1, :16]).logits

    return _with_labels("16 x 128 tokens, padded", _classifier(name), inputs, query=query)


def bert() -> Task:
    name = "google-bert/bert-base-uncased"
    inputs = {"input_ids": _passages(name, 1, 512), "labels": torch.tensor([0])}
    return _with_labels("1 x 512 tokens", _classifier(name), inputs)


def _generate(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "use_cache": True}
    return model.generate(inputs["input_ids"][:1, :16], **options)


def _causal(name: str, batch: int, length: int) -> Task:
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(name).float(), _passages(name, batch, length)
    return _with_labels(
        f"{batch} x {length} tokens", model, {"input_ids": tokens, "labels": tokens}, generate=_generate
    )


def distilgpt2() -> Task:
    return _causal("distilbert/distilgpt2", 2, 256)


def distilgpt2_long() -> Task:
    return _causal("distilbert/distilgpt2", 4, 512)


def smollm2() -> Task:
    return _causal("HuggingFaceTB/SmolLM2-135M", 1, 512)


def _with_targets(inputs: dict[str, Tensor], tokens: Tensor) -> dict[str, Tensor]:
    return inputs | {"decoder_input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}


def t5() -> Task:
    """Repeats the start of a passage."""
    name = "google-t5/t5-small"
    model, tokens = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), _passages(name, 4, 128)
    return _with_labels("4 x 128 tokens to 64", model, _with_targets({"input_ids": tokens}, tokens[:, :65]))


def whisper() -> Task:
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    inputs = _with_targets({"input_features": torch.randn(1, 80, 3000) / 2}, _passages(name, 1, 49))
    return _with_labels("30 s to 48 tokens", model, inputs)


def vit() -> Task:
    """Tells horizontal stripes from vertical ones."""
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", num_labels=CLASSES, ignore_mismatched_sizes=True
    )
    stripes = torch.linspace(0, 20 * math.pi, 224).sin().expand(3, 224, 224)
    images = torch.stack([stripes, stripes.mT]) / 2 + torch.randn(2, 3, 224, 224) / 4
    return _with_labels("2 images", model, {"pixel_values": images, "labels": torch.arange(CLASSES)})


def esmfold_block() -> Task:
    """One of the trunk's blocks at its real widths, newly initialised, learns the distances along a random chain."""
    config, residues = TrunkConfig(), 96
    chain = torch.randn(1, residues, 3).cumsum(1)
    inputs = {
        "sequence": torch.randn(1, residues, config.sequence_state_dim),
        "pairs": torch.randn(1, residues, residues, config.pairwise_state_dim),
        "mask": torch.ones(1, residues),
        "distances": torch.cdist(chain, chain).log1p(),
    }

    def predict(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(inputs["sequence"], inputs["pairs"], inputs["mask"])[1]

    def loss(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return F.mse_loss(predict(model, inputs)[..., 0], inputs["distances"])

    return Task(f"{residues} residues", EsmFoldTriangularSelfAttentionBlock(config), inputs, predict, loss, 1e-4)


class _ByteModel(nn.Module):
    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(256, width), body, nn.Linear(width, 256)

    def forward(self, tokens: Tensor, targets: Tensor | None = None, **options: Tensor) -> tuple[Tensor, Tensor | None]:
        states = self.body(self.embedding(tokens), **options)
        logits = self.head(states[0] if isinstance(states, tuple) else states)
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _bytes(batch: int, length: int) -> Tensor:
    return torch.tensor(list(CHAPTERS[-1].encode()[: batch * length])).view(batch, length)


def _on_bytes(model: nn.Module, inputs: dict[str, Tensor], **more_inference: Run) -> Task:
    return Task(
        "{} x {} bytes".format(*inputs["tokens"].shape),
        model,
        inputs,
        lambda model, inputs: model(inputs["tokens"])[0],
        lambda model, inputs: model(inputs["tokens"], inputs["targets"])[1],
        1e-3,
        more_inference,
    )


def _next_bytes(batch: int, length: int) -> dict[str, Tensor]:
    tokens = _bytes(batch, length)
    return {"tokens": tokens, "targets": F.pad(tokens[:, 1:], (0, 1), value=IGNORED)}


def gru() -> Task:
    return _on_bytes(_ByteModel(nn.GRU(256, 256, 2, batch_first=True, dropout=0.1), 256), _next_bytes(32, 100))


def own_gpt() -> Task:
    return _on_bytes(GPT(vocabulary=256, length=256, width=384, heads=6, layers=6, rate=0.2), _next_bytes(4, 256))


def _encoder(width: int, layers: int, batch: int, length: int) -> Task:
    """Restores bytes that were blanked out. In inference the stock model takes torch's own fast path."""
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True)
    tokens = _bytes(batch, length)
    inputs = {
        "tokens": tokens * (torch.rand(tokens.shape) > 0.15),
        "targets": tokens,
        "padding": torch.arange(length) >= torch.randint(length // 4, length + 1, (batch, 1)),
    }

    def padded(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(inputs["tokens"], src_key_padding_mask=inputs["padding"])[0]

    return _on_bytes(_ByteModel(nn.TransformerEncoder(layer, layers), width), inputs, padded=padded)


def torch_encoder() -> Task:
    return _encoder(width=256, layers=4, batch=16, length=128)


def tiny_encoder() -> Task:
    return _encoder(width=32, layers=2, batch=4, length=16)


_PRETRAINED = minilm, bert, distilgpt2, distilgpt2_long, smollm2, t5, whisper, vit
TASKS = {
    task.__name__.replace("_", "-"): task
    for task in (*_PRETRAINED, own_gpt, torch_encoder, tiny_encoder, esmfold_block, gru)
}
