"""What the cases of the three layers' ops share."""

import torch
from hypothesis import strategies as st
from torch.nn.functional import linear

KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
# Around the micro-kernel's 6 rows, its vectors and panels, and the few steps below which weights are not packed.
SIZES = {
    "batch": st.sampled_from([1, 2, 3, 5, 6, 7, 12, 13, 27]),
    "length": st.integers(1, 5),
    "width": st.sampled_from([1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65, 80]),
    "with_bias": st.booleans(),
}
LAYER_SIZES = SIZES | {"directions": st.integers(1, 2), "packed": st.booleans()}


def in_order(weights, kinds=KINDS):
    return [weights.get(kind + way) for way in ("", "_reverse") for kind in kinds]


def as_one_tensor(*results):
    """A row for each row of the output and for each sequence's last states, padded to the widest."""
    parts = [results[0].flatten(0, -2), *(last.transpose(0, 1).flatten(1) for last in results[1:])]
    return torch.cat([torch.nn.functional.pad(part, (0, parts[-1].shape[1] - part.shape[1])) for part in parts])


def masked_scan(cell, padded, present, states, reverse):
    """Over padded [steps, N, ...] input, leaving the states as they are where `present` [steps, N] is false."""
    outs = []
    for x, here in list(zip(padded, present, strict=True))[:: -1 if reverse else 1]:
        pairs = zip(cell(x, *states), states, strict=True)
        states = [torch.where(here[:, None], new, old.to(new.dtype)) for new, old in pairs]  # autocast may lower `new`
        outs.append(states[0])
    return torch.stack(outs[:: -1 if reverse else 1]) if outs else states[0].new_zeros(0, *states[0].shape), *states


def plain_layer(cell, input, states, batch_sizes, weights):
    """`cell(own, x, *states)` gets its direction's weights by name, and the projected input."""
    padded, present = input, torch.ones(input.shape[:2], dtype=torch.bool, device=input.device)
    if batch_sizes is not None:
        present = (torch.arange(states[0].shape[1]) < batch_sizes[:, None]).to(input.device)
        padded = input.new_zeros(*present.shape, input.shape[1]).index_put((present,), input)

    def walk(direction):
        own = {kind: weights.get(kind + "_reverse" * direction) for kind in (*KINDS, "weight_hr")}
        projected = linear(padded, own["weight_ih"], own["bias_ih"])
        firsts = [state[direction] for state in states]
        return masked_scan(lambda *given: cell(own, *given), projected, present, firsts, reverse=direction == 1)

    outs, *lasts = zip(*map(walk, range(len(states[0]))), strict=True)
    return as_one_tensor(torch.cat(outs, dim=2)[present], *map(torch.stack, lasts))


def ragged_lengths(batch, length):
    """Out of order, with a mean of `length`. From three sequences on, one is empty."""
    lengths = torch.full((batch,), length)
    for index in range(0, batch - 1, 2):
        moved = length if index == 0 and batch > 2 else (index + length // 2) % (length + 1)
        lengths[index] -= moved
        lengths[index + 1] += moved
    return lengths


def make_layer(blocks, batch=2, length=3, width=8, directions=1, packed=False, with_bias=True, projection=None):
    features, state_width = width + 1, width if projection is None else projection
    shapes = {"weight_ih": (blocks * width, features), "weight_hh": (blocks * width, state_width)}
    shapes |= dict.fromkeys(["bias_ih", "bias_hh"] * with_bias, (blocks * width,))
    shapes |= {} if projection is None else {"weight_hr": (projection, width)}
    weights = {
        kind + way: torch.randn(shape, dtype=torch.float64) / features**0.5
        for way in ("", "_reverse")[:directions]
        for kind, shape in shapes.items()
    }
    input, batch_sizes = torch.randn(length, batch, features, dtype=torch.float64), None
    if packed:
        lengths = ragged_lengths(batch, length - 1) + 1 if length else torch.zeros(batch, dtype=torch.int64)
        input = input.flatten(0, 1)
        batch_sizes = (lengths > torch.arange(max(lengths.tolist(), default=0))[:, None]).sum(1)
    hx = torch.randn(directions, batch, state_width, dtype=torch.float64) / 2
    return {"input": input, "hx": hx, "batch_sizes": batch_sizes, **weights}
