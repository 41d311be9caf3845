"""Gated recurrent units: Paddle's variable-length operator, and one layer of `fusedops.nn.GRU`."""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.ops._builtin import builtin
from fusedops.ops._inference_tensors import savable
from fusedops.ops._recurrent import promoted
from fusedops.ops.gru import formula

_ops = builtin("gru")
_ops.gru.set_formula(formula.gru)
_ops.gru_layer.set_formula(formula.gru_layer)


def gru(
    input: Tensor,
    lengths: Sequence[int] | Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
    is_test: bool = False,
) -> Tensor:
    """Paddle's GRU operator: runs N sequences that lie end to end, and returns the state after each row, `[T, D]`.

    With `h` the previous state, and `xu, xr, xc` the three blocks of `input[t] + bias`:

        u = gate_activation(xu + h @ Wu)
        r = gate_activation(xr + h @ Wr)
        c = activation(xc + (r * h) @ Wc)
        h = u * h + (1 - u) * c if origin_mode else (1 - u) * h + u * c

    The dtype is float64, float32, bfloat16 or float16. The state is carried between steps in float32 or better. For
    torch's GRU, see `fusedops.nn.GRU`.

    Args:
        input: `[T, 3D]`, already projected.
        lengths: N integers that sum to T, in any order. Zeros are allowed. Use a list or a CPU tensor, since reading a
            CUDA tensor waits for the GPU.
        weight: `[D, 3D]`, but **not** three column blocks. Flattened, it is the `[D, 2D]` matrix of `Wu` beside `Wr`,
            and then the `[D, D]` matrix `Wc`.
        bias: `[1, 3D]`.
        h0: `[N, D]`, each sequence's first state, in the order of `lengths`. Zeros by default.
        activation, gate_activation: "sigmoid", "tanh", "relu" or "identity".
        is_reverse: walk each sequence from its last row to its first. Results stay in their rows.
        origin_mode: which way round `u` blends.
        is_test: has no effect.
    """
    tensors = savable((input, _host_lengths(lengths), weight, bias, h0))
    out = _ops.gru(*tensors, activation, gate_activation, is_reverse, origin_mode)
    return promoted(out, input, bias, h0)


def gru_layer(
    input: Tensor, hx: Tensor, weights: Sequence[Tensor | None], batch_sizes: Tensor | None, reset_after: bool
) -> tuple[Tensor, Tensor]:
    """Run one layer in torch's layout over time-major or packed `input`. Returns the outputs and the last states.

    `weights` holds weight_ih, weight_hh, bias_ih and bias_hh, then the same four for the reverse direction.
    """
    out, h_n = _ops.gru_layer(*savable((input, hx, *weights, batch_sizes)), reset_after)
    return promoted(out, input, hx), promoted(h_n, input, hx)


def _host_lengths(lengths: Sequence[int] | Tensor) -> Tensor:
    if isinstance(lengths, Tensor):
        if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
            raise TypeError(f"gru: lengths must hold integers, got a tensor of {lengths.dtype}")
        return lengths.long() if lengths.is_meta else lengths.to("cpu", torch.int64)
    if not hasattr(lengths, "__iter__"):
        raise TypeError(f"gru: lengths must be a list of integers or an integer tensor, got {type(lengths).__name__}")
    for length in lengths:
        if not isinstance(length, (int, torch.SymInt, numbers.Integral)) or isinstance(length, bool):
            raise TypeError(f"gru: lengths must hold integers, got {length!r}")
        if not -(2**63) <= length < 2**63:
            raise ValueError(f"gru: lengths must fit in 64 bits, got {length}")
    return torch.tensor(lengths, dtype=torch.int64, device="cpu")
