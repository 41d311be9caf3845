"""One call of a feed-forward, plain or gated, with the dropouts, residual connection and layer norm around it."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fusedops.ops.dropout import dropout
from fusedops.ops.feedforward import fused_feedforward
from fusedops.ops.gated_feedforward import fused_gated_feedforward
from fusedops.ops.packed import layers
from fusedops.ops.packed.layers import Projection


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float
    is_first: bool


_NO_NORM = Norm(None, None, 0.0, False)


class FeedForwardCall(NamedTuple):
    first: Projection
    up: Projection | None  # what the activation gates
    last: Projection
    activation: str
    rates: tuple[float, float]  # of dropout after the activation, and after `last`
    norm: Norm | None
    add_residual: bool

    def run_frozen(self, x: Tensor) -> Tensor | None:
        """For frozen weights. None if the layers must be called one by one."""
        first, up, last, activation, rates, norm, add_residual = self
        return None if any(rates) else layers.feedforward(x, first, up, last, activation, norm, add_residual)

    def run(self, x: Tensor, process_group: Any = None) -> Tensor:
        if self.up is not None:
            return self._gated(x, self.up, process_group)
        weight, bias, epsilon, is_first = _NO_NORM if self.norm is None else self.norm
        return fused_feedforward(
            x,
            _in_by_out(self.first),
            _in_by_out(self.last),
            self.first[1],
            self.last[1],
            ln1_scale=weight,
            ln1_bias=bias,
            ln2_scale=weight,
            ln2_bias=bias,
            dropout1_rate=self.rates[0],
            dropout2_rate=self.rates[1],
            activation=self.activation,
            ln1_epsilon=epsilon,
            ln2_epsilon=epsilon,
            pre_layer_norm=is_first,
            layer_norm=self.norm is not None,
            add_residual=self.add_residual,
            process_group=process_group,
        )

    def _gated(self, x: Tensor, up: Projection, process_group: Any) -> Tensor:
        """The operator ends with its last product, so the rest of the formula surrounds it."""
        y = fused_gated_feedforward(
            self._normalised(x, is_first=True),
            _in_by_out(self.first),
            _in_by_out(up),
            _in_by_out(self.last),
            self.first[1],
            up[1],
            self.last[1],
            activation=self.activation,
            dropout_rate=self.rates[0],
            process_group=process_group,
        )
        y = dropout(y, self.rates[1]) if self.rates[1] else y
        return self._normalised(x + y if self.add_residual else y, is_first=False)

    def _normalised(self, x: Tensor, is_first: bool) -> Tensor:
        if self.norm is None or self.norm.is_first != is_first:
            return x
        return F.layer_norm(x, x.shape[-1:], self.norm.weight, self.norm.bias, self.norm.epsilon)


def _in_by_out(layer: Projection) -> Tensor:
    return layer[0].t() if layer[2] else layer[0]
