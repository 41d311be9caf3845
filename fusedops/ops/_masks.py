"""Draws what an op with dropout takes as `seed`. In eager mode on the CPU that is the very masks that torch would draw.

Torch's generator then ends where its own dropout would leave it. Whoever draws a mask, the op is the same, so
checkpointing saves the same tensors in both of its runs.
"""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from fusedops import _torch
from fusedops._forking import no_fork
from fusedops.ops import _generator
from fusedops.ops._builtin import builtin
from fusedops.ops._dropout import draw_seeds, pack_mask
from fusedops.runtime.calling import formula

ops = builtin("dropout")

_STATE_BYTES = 5056


def takes_seeds(x: Tensor) -> bool:
    """Whether a call on `x` gets seeds, and not masks. A graph must be free of the generator's present state."""
    return torch.compiler.is_compiling() or not x.is_cpu or _torch.is_recording_a_program()


def draw(x: Tensor, *dropouts: tuple[int, float]) -> Tensor | None:
    """The `seed` of a call on `x`. Each dropout is a number of elements and a rate, in the order of the formula."""
    active = [(count, rate) for count, rate in dropouts if rate > 0]
    if not active:
        return None
    if takes_seeds(x):
        seeds = draw_seeds(len(dropouts), x.device)
        return seeds if len(dropouts) > 1 else seeds[0]
    masks = [_draw_mask(count, rate, torch.default_generator) for count, rate in active]
    return masks[0] if len(masks) == 1 else torch.cat(masks)


def from_seed(seed: Tensor, count: int, rate: float) -> Tensor:
    """The mask that would follow `torch.manual_seed(seed)`. The default generator is left alone."""
    return _draw_mask(count, rate, Generator().manual_seed(int(seed)))


def is_left_to_torch(x: Tensor) -> bool:
    """Whether a drop-in must call torch's own function, since this torch draws in a way that we do not know."""
    return not (takes_seeds(x) or _needs_torch_ops() or _matches_torch())


def _needs_torch_ops() -> bool:
    """A mode or a transform has to see the draw, and may change it, as vmap does."""
    return bool(_torch.has_dispatch_modes()) or _torch.transforms_active() or "cpu" in formula.formula_devices


def _draw_mask(count: int, rate: float, generator: Generator) -> Tensor:
    if count == 0 or rate == 1:  # torch draws nothing
        return torch.zeros((count + 7) // 8, dtype=torch.uint8, device="cpu")
    if not _needs_torch_ops() and _matches_torch():
        with no_fork:
            mask = _generator.advance(generator, lambda state: ops.draw_mask(state, count, rate))
            return _by_bernoulli(count, rate, generator) if mask is None else mask
    return _by_dropout(count, rate) if generator is torch.default_generator else _by_bernoulli(count, rate, generator)


def _by_bernoulli(count: int, rate: float, generator: Generator) -> Tensor:
    return pack_mask(torch.empty(count, dtype=torch.bool, device="cpu").bernoulli_(1 - rate, generator=generator))


def _by_dropout(count: int, rate: float) -> Tensor:
    ones = torch.ones((), dtype=torch.float32, device="cpu").expand(count)
    return pack_mask(torch.ops.aten.dropout(ones, rate, True) != 0)


def _by_attention(count: int, rate: float, keys: int = 8) -> Tensor:
    """Attending to the identity shows the weights."""
    identity = torch.eye(keys, dtype=torch.float32, device="cpu").expand(2, 2, keys, keys)
    query = identity.new_zeros(2, 2, count // (4 * keys), keys)
    return pack_mask(torch.ops.aten.scaled_dot_product_attention(query, identity, identity, None, rate).flatten() != 0)


@functools.cache
def _matches_torch() -> bool:
    """The kernel follows what torch does, which torch does not promise."""
    count, rate, private = 1600, 0.3, Generator()
    checks: dict[Callable[[int, float], Tensor], Generator] = {
        functools.partial(_by_bernoulli, generator=private): private
    }
    # These two draw from the default generator, and rewinding it would hand another thread's words out again.
    if threading.active_count() == 1:
        checks[_by_dropout] = checks[_by_attention] = torch.default_generator
    with _torch.without_torch_function():
        for by_torch, generator in checks.items():
            before = generator.get_state()
            if len(before) != _STATE_BYTES:
                return False
            mask, after = ops.draw_mask(before, count, rate)
            try:
                if not (torch.equal(by_torch(count, rate), mask) and torch.equal(generator.get_state(), after)):
                    return False
            finally:
                generator.set_state(before)
    return True
