"""The feed-forward half of a transformer layer."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusedops.nn._feedforward_block import FeedForwardBlock
from fusedops.nn._shards import Uncopied, keep_own_shard, may_drop, seeded, summed
from fusedops.ops._dropout import draw_seeds
from fusedops.ops._sharding import Share
from fusedops.policy.tools import refuse_script

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": functools.partial(nn.GELU, approximate="tanh"),
    "silu": nn.SiLU,
}
_BLOCKS = {
    form: FeedForwardBlock("linear1", "linear2", "activation", "dropout", "dropout2", *form)
    for form in itertools.product((None, "norm2"), (False, True), (False, True))
}


def _activation_layer(owner: str, activation: str | Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    if not callable(activation) and activation not in list(_ACTIVATIONS):
        raise ValueError(f"{owner}: activation must be callable or one of {list(_ACTIVATIONS)}, got {activation!r}")
    return _ACTIVATIONS[activation]() if isinstance(activation, str) else activation


class FeedForward(nn.Module):
    """The second half of `torch.nn.TransformerEncoderLayer`, with its arguments and its names for the children.

        y   = dropout2(linear2(dropout(activation(linear1(norm2(x) if norm_first else x)))))
        out = x + y if norm_first else norm2(x + y)

    It maps `[..., d_model]` to the same shape, with `fusedops.fused_feedforward`.

    Args:
        d_model, dim_feedforward: the widths of the input and of the hidden layer.
        dropout: the rate of `dropout2`.
        activation: "relu", "gelu", "gelu_tanh" or "silu", or a function or module. Only those four are fused.
        norm_first: whether the norm comes before the block or after it.
        bias: False leaves out the biases of both linear layers and of the norm.
        layer_norm: False leaves out `norm2`.
        add_residual: False leaves out `x +`.
        activation_dropout: the rate of the dropout that follows the activation. By default it is `dropout`.
        process_group: the ranks among which `dim_feedforward` is divided. Each holds its part of `linear1` and of
            `linear2.weight`, passes the same input, and gets the same result.
    """

    _group: Uncopied | None = None  # older pickles lack it

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = True,
        add_residual: bool = True,
        activation_dropout: float | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.linear1 = nn.Linear(d_model, dim_feedforward, **options)
        self.activation = _activation_layer("FeedForward", activation)
        self.dropout = nn.Dropout(dropout if activation_dropout is None else activation_dropout)
        self.linear2 = nn.Linear(dim_feedforward, d_model, **options)
        self.dropout2 = nn.Dropout(dropout)
        self.norm2 = nn.LayerNorm(d_model, layer_norm_eps, **options) if layer_norm else None
        self.norm_first = norm_first
        self.add_residual = add_residual
        if process_group is not None:
            self._group = keep_own_shard("FeedForward", [self.linear1], self.linear2, process_group)

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        return None if self._group is None else self._group.group

    def forward(self, x: Tensor) -> Tensor:
        return self._block().run(self, type(self)._unfused, x, self.process_group)

    def _block(self) -> FeedForwardBlock:
        return _BLOCKS[None if self.norm2 is None else "norm2", bool(self.norm_first), bool(self.add_residual)]

    def _obstacle(self) -> str | None:
        return self._block().obstacle(self)

    def _unfused(self, x: Tensor) -> Tensor:
        a = self.norm2(x) if self.norm2 is not None and self.norm_first else x
        if self.process_group is None:
            y = self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(a)))))
        else:
            y = self._unfused_shard(a, self.process_group)
        z = x + y if self.add_residual else y
        return self.norm2(z) if self.norm2 is not None and not self.norm_first else z

    def _unfused_shard(self, a: Tensor, group: "dist.ProcessGroup") -> Tensor:
        """As in the operator, the first mask differs between the ranks, and the second is rank 0's."""
        first_seed = second_seed = 0
        if may_drop(self.dropout) or may_drop(self.dropout2):
            seeds = draw_seeds(2, a.device)
            dist.broadcast(seeds[1:], group=group, group_src=0)
            first_seed, second_seed = seeds.tolist()
        hidden = self.activation(self.linear1(Share.apply(a, group)))
        with seeded(a.device, first_seed + group.rank()):
            hidden = self.dropout(hidden)
        y = summed(self.linear2, hidden, group)
        with seeded(a.device, second_seed):
            return self.dropout2(y)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script(self, patched=False)

    def extra_repr(self) -> str:
        return f"norm_first={self.norm_first}, add_residual={self.add_residual}"
