"""The time loop in ordinary torch ops."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedops.ops._recurrent import Direction


def scan(
    cell: Callable[..., Sequence[Tensor]],
    packed: Tensor,
    batch_sizes: list[int],
    states: Sequence[Tensor],
    reverse: bool,
) -> tuple[Tensor, ...]:
    """Apply `cell(x, *states)` along time-major rows. Returns its first result for every row, then the last states.

    Step t advances the first `batch_sizes[t]` states and leaves the rest.
    """
    steps = packed.split(batch_sizes or [0])  # with no rows, one empty step keeps the result tied to every input
    outs = []
    for x in reversed(steps) if reverse else steps:
        advanced = cell(x, *(state[: x.shape[0]] for state in states))
        outs.append(advanced[0])
        states = [torch.cat([new, old[x.shape[0] :]]) for new, old in zip(advanced, states, strict=True)]
    return torch.cat(outs[::-1] if reverse else outs), *states


def layer(
    make_cell: Callable[[Direction], Callable[..., Sequence[Tensor]]],
    input: Tensor,
    states: Sequence[Tensor],
    directions: Sequence[Direction],
    batch_sizes: Tensor | None,
) -> tuple[Tensor, ...]:
    """One of torch's layers. Its cells take the projected input."""
    sizes = [states[0].shape[1]] * input.shape[0] if batch_sizes is None else batch_sizes.tolist()
    walks = []
    for index, direction in enumerate(directions):
        projected = torch.nn.functional.linear(input.flatten(0, -2), direction.weight_ih, direction.bias_ih)
        walks.append(scan(make_cell(direction), projected, sizes, [state[index] for state in states], index == 1))
    outs, *lasts = zip(*walks, strict=True)
    out = torch.cat(outs, dim=1)
    return out.view(*input.shape[:-1], out.shape[1]), *map(torch.stack, lasts)
