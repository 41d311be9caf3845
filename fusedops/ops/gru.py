"""Gated recurrent units: Paddle's variable-length operator, and one layer of `fusedops.nn.GRU`."""

import itertools
import numbers
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedops.ops import _gru_onnx
from fusedops.ops._builtin import builtin
from fusedops.ops._inference_tensors import savable
from fusedops.runtime.formula import formula_rule, uses_formula

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "identity": lambda x: x,
}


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
    """Run a GRU over N sequences that lie end to end, and return the state after each row, [T, D].

    With `h` the previous state and `xu, xr, xc` the three blocks of `input[t] + bias`::

        u = gate_activation(xu + h @ Wu)
        r = gate_activation(xr + h @ Wr)
        c = activation(xc + (r * h) @ Wc)
        h = u * h + (1 - u) * c if origin_mode else (1 - u) * h + u * c

    Args:
        input: [T, 3D], already projected.
        lengths: N integers that sum to T, in any order. Zeros are allowed.
        weight: [D, 3D] in Paddle's layout: flattened, it is the [D, 2D] matrix `[Wu | Wr]`, then the [D, D] `Wc`.
        bias: [1, 3D].
        h0: [N, D], each sequence's first state. Zeros by default.
        activation: "sigmoid", "tanh", "relu" or "identity".
        gate_activation: the same choices.
        is_reverse: walk each sequence from its last row to its first.
        origin_mode: which way round the update gate blends.
        is_test: has no effect.
    """
    run: Callable[..., Tensor] = _ops.gru
    if uses_formula(input):
        run = _gru_onnx.gru if torch.onnx.is_in_onnx_export() else gru_formula
    tensors = savable((input, _host_lengths(lengths), weight, bias, h0))
    out = run(*tensors, activation, gate_activation, is_reverse, origin_mode)
    return _promoted(out, input, bias, h0)


def gru_layer(
    input: Tensor, hx: Tensor, weights: Sequence[Tensor | None], batch_sizes: Tensor | None, reset_after: bool
) -> tuple[Tensor, Tensor]:
    """Run one layer in torch's layout over time-major or packed `input`. Returns the outputs and the last states.

    `weights` holds weight_ih, weight_hh, bias_ih and bias_hh, then the same four for the reverse direction.
    """
    run: Callable[..., tuple[Tensor, Tensor]] = _ops.gru_layer
    if uses_formula(input):
        run = _gru_onnx.gru_layer if torch.onnx.is_in_onnx_export() else gru_layer_formula
    out, h_n = run(*savable((input, hx, *weights, batch_sizes)), reset_after)
    return _promoted(out, input, hx), _promoted(h_n, input, hx)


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


def _promoted(result: Tensor, *addends: Tensor | None) -> Tensor:
    """Undo autocast where unfused code would: it lowers only the products, so a float32 addend keeps the state wide."""
    for addend in addends:
        if addend is not None and addend.dtype != result.dtype:
            result = result.to(torch.promote_types(result.dtype, addend.dtype))
    return result


def gru_formula(
    input: Tensor,
    lengths: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Tensor:
    """`torch.ops.fusedops.gru` in ordinary torch ops."""
    for name, value in (("activation", activation), ("gate_activation", gate_activation)):
        if value not in _ACTIVATIONS:
            raise ValueError(f"gru: {name} must be one of {', '.join(_ACTIVATIONS)}, got {value!r}")
    width = weight.shape[0]
    gate_weight = weight.flatten()[: 2 * width * width].view(width, 2 * width)
    candidate_weight = weight.flatten()[2 * width * width :].view(width, width)

    def cell(x: Tensor, h: Tensor) -> Tensor:
        u, r = _ACTIVATIONS[gate_activation](x[:, : 2 * width] + h @ gate_weight).tensor_split(2, dim=1)
        c = _ACTIVATIONS[activation](x[:, 2 * width :] + (r * h) @ candidate_weight)
        return u * h + (1 - u) * c if origin_mode else (1 - u) * h + u * c

    order, rows, batch_sizes = _by_time_step(lengths.tolist(), input.shape[0])
    packing = torch.tensor(rows, dtype=torch.int64, device=input.device)
    projected = input if bias is None else input + bias
    first = input.new_zeros(len(order), width) if h0 is None else h0[order]
    out, _ = _scan(cell, projected[packing], batch_sizes, first, is_reverse)
    return out[packing.argsort()]


def gru_layer_formula(
    input: Tensor,
    hx: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    weight_ih_reverse: Tensor | None = None,
    weight_hh_reverse: Tensor | None = None,
    bias_ih_reverse: Tensor | None = None,
    bias_hh_reverse: Tensor | None = None,
    batch_sizes: Tensor | None = None,
    reset_after: bool = True,
) -> tuple[Tensor, Tensor]:
    """`torch.ops.fusedops.gru_layer` in ordinary torch ops."""
    linear = torch.nn.functional.linear
    directions, sequences, width = hx.shape
    sizes = [sequences] * input.shape[0] if batch_sizes is None else batch_sizes.tolist()

    def walk(w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None, reverse: bool) -> tuple[Tensor, ...]:
        w_gates, w_candidate = w_hh.split(2 * width)
        b_gates, b_candidate = (None, None) if b_hh is None else b_hh.split(2 * width)

        def cell(x: Tensor, h: Tensor) -> Tensor:
            r, z = torch.sigmoid(x[:, : 2 * width] + linear(h, w_gates, b_gates)).tensor_split(2, dim=1)
            recurrent = (
                r * linear(h, w_candidate, b_candidate) if reset_after else linear(r * h, w_candidate, b_candidate)
            )
            return z * h + (1 - z) * torch.tanh(x[:, 2 * width :] + recurrent)

        return _scan(cell, linear(input.flatten(0, -2), w_ih, b_ih), sizes, hx[int(reverse)], reverse)

    walks = [walk(weight_ih, weight_hh, bias_ih, bias_hh, reverse=False)]
    if weight_ih_reverse is not None and weight_hh_reverse is not None:
        walks.append(walk(weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse, reverse=True))
    outs, lasts = zip(*walks, strict=True)
    return torch.cat(outs, dim=1).view(*input.shape[:-1], directions * width), torch.stack(lasts)


def _by_time_step(lengths: list[int], total: int) -> tuple[list[int], list[int], list[int]]:
    """Return the sequences longest first, their rows step by step in that order, and the size of each step."""
    if min(lengths, default=0) < 0 or sum(lengths) != total:
        raise ValueError(f"gru: lengths must be non-negative and sum to the {total} rows of input, got {lengths}")
    starts = [0, *itertools.accumulate(lengths)]
    order = sorted(range(len(lengths)), key=lambda n: -lengths[n])
    steps: list[list[int]] = [[] for _ in range(max(lengths, default=0))]
    for n in order:
        for t in range(lengths[n]):
            steps[t].append(starts[n] + t)
    return order, [row for step in steps for row in step], [len(step) for step in steps]


def _scan(
    cell: Callable[[Tensor, Tensor], Tensor], packed: Tensor, batch_sizes: list[int], state: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Apply `cell` along time-major rows. Step t advances the first `batch_sizes[t]` states and leaves the rest."""
    steps = packed.split(batch_sizes or [0])  # with no rows, one empty step keeps the result tied to every input
    outs = []
    for x in reversed(steps) if reverse else steps:
        outs.append(cell(x, state[: x.shape[0]]))
        state = torch.cat([outs[-1], state[x.shape[0] :]])
    return torch.cat(outs[::-1] if reverse else outs), state


_ops = builtin("gru")
_ops.gru.set_grad(formula_rule(_ops.gru, gru_formula))
_ops.gru_layer.set_grad(formula_rule(_ops.gru_layer, gru_layer_formula))
