"""One layer of `fusedops.nn.RNN`."""

from collections.abc import Sequence

from torch import Tensor

from fusedops.ops._builtin import builtin
from fusedops.ops._inference_tensors import savable
from fusedops.ops.rnn import formula

_ops = builtin("rnn")
_ops.rnn_layer_v2.set_formula(formula.rnn_layer)
_ops.rnn_layer.set_formula(formula.rnn_layer)  # which only stored programs call


def rnn_layer(
    input: Tensor, hx: Tensor, weights: Sequence[Tensor | None], batch_sizes: Tensor | None, nonlinearity: str
) -> tuple[Tensor, Tensor]:
    """Run one layer over time-major or packed `input`. Returns the outputs and the last states.

    `weights` holds weight_ih, weight_hh, bias_ih and bias_hh, then the same four for the reverse direction.
    """
    return _ops.rnn_layer_v2(*savable((input, hx, *weights, batch_sizes)), nonlinearity)
