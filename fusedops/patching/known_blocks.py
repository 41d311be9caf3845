"""The classes that `patch` fuses, by full name. One more model is one more entry."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from fusedops.nn import transformer
from fusedops.nn._attention_block import AttentionBlock
from fusedops.nn._feedforward_block import SEQUENTIAL, FeedForwardBlock


class Block(Protocol):
    @property
    def method(self) -> str:
        """The name of the method that `run` stands in for."""

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the module cannot run fused as it is now, if it cannot."""

    def run(self, module: nn.Module, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor: ...


def _hugging_face(model: str, name: str) -> str:
    return f"transformers.models.{model}.modeling_{model}.{name}"


def _like_bert(model: str, prefix: str, **differences: Any) -> dict[str, Block]:
    parts: dict[str, Any] = {"activation": "intermediate.intermediate_act_fn", "norm": "output.LayerNorm"}
    block = FeedForwardBlock(
        linear1="intermediate.dense",
        linear2="output.dense",
        dropout2="output.dropout",
        add_residual=True,
        containers={name: _hugging_face(model, prefix + name.title()) for name in ("intermediate", "output")},
        method="feed_forward_chunk",
        **(parts | differences),
    )
    return {_hugging_face(model, f"{prefix}Layer"): block}


def _like_openfold(name: str, **differences: Any) -> dict[str, Block]:
    return {name: AttentionBlock(name, **differences)}


KNOWN_BLOCKS: dict[str, Block] = {
    transformer.ENCODER_LAYER: transformer.TorchLayerBlock(transformer.TransformerEncoderLayer.forward, "src"),
    transformer.DECODER_LAYER: transformer.TorchLayerBlock(transformer.TransformerDecoderLayer.forward, "tgt"),
    **_like_bert("bert", "Bert"),
    **_like_bert("roberta", "Roberta"),
    **_like_bert("xlm_roberta", "XLMRoberta"),
    **_like_bert("esm", "Esm", activation=None, norm="LayerNorm", norm_first=True),
    _hugging_face("distilbert", "FFN"): FeedForwardBlock(
        "lin1", "lin2", "activation", dropout2="dropout", method="ff_chunk"
    ),
    _hugging_face("gpt2", "GPT2MLP"): FeedForwardBlock("c_fc", "c_proj", "act", dropout2="dropout"),
    _hugging_face("vit", "ViTMLP"): FeedForwardBlock("fc1", "fc2", "activation_fn"),
    "transformers.models.esm.modeling_esmfold.EsmFoldResidueMLP": FeedForwardBlock(
        norm="mlp.0",
        linear1="mlp.1",
        activation="mlp.2",
        linear2="mlp.3",
        dropout2="mlp.4",
        norm_first=True,
        add_residual=True,
        containers={"mlp": SEQUENTIAL},
    ),
    **_like_openfold("transformers.models.esm.modeling_esmfold.EsmFoldAttention"),
    **_like_openfold("openfold.model.primitives.Attention"),
    **_like_openfold("openfold3.core.model.primitives.attention.Attention"),
    **_like_openfold("protenix.model.triangular.layers.Attention"),
    **_like_openfold("protenix.model.modules.primitives.Attention", heads="num_heads", single_bias="attn_bias"),
}


def known_name(cls: type) -> str | None:
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return next((name for name in names if name in KNOWN_BLOCKS), None)
