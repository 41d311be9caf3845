"""One layer of `fusedops.nn.LSTM`."""

from collections.abc import Sequence

from torch import Tensor

from fusedops.ops._builtin import builtin
from fusedops.ops._inference_tensors import savable
from fusedops.ops._recurrent import promoted
from fusedops.ops.lstm import formula

_ops = builtin("lstm")
_ops.lstm_layer.set_formula(formula.lstm_layer)


def lstm_layer(
    input: Tensor, hx: Tensor, cx: Tensor, weights: Sequence[Tensor | None], batch_sizes: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Run one layer over time-major or packed `input`. Returns the outputs, h_n and c_n.

    `weights` holds weight_ih, weight_hh, bias_ih, bias_hh and weight_hr, then the same five for the reverse direction.
    """
    out, h_n, c_n = _ops.lstm_layer(*savable((input, hx, cx, *weights, batch_sizes)))
    if weights[4] is None:  # or else they come out of a product
        out, h_n = promoted(out, cx), promoted(h_n, cx)
    return out, h_n, promoted(c_n, cx)
