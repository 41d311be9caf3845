"""Dropout as a pure function of `seed`: an int64 seed or a uint8 mask, as detail/shared/dropout.h defines them."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_DRAW_RANGE = 65536
_DRAWS_PER_GROUP = 8


def checked_rate(function: str, name: str, rate: float) -> float:
    if not isinstance(rate, float) and (isinstance(rate, bool) or not isinstance(rate, numbers.Real)):
        raise TypeError(f"{function}: `{name}` must be a number, got {type(rate).__name__}")
    if not 0 <= rate <= 1:
        raise ValueError(f"{function}: `{name}` must be between 0 and 1, got {rate}")
    return float(rate)


def product_size(x: Tensor, weight: Any) -> int:
    """The elements of `x @ weight`, or 0 where the op is about to refuse the two."""
    if not isinstance(weight, Tensor) or weight.dim() != 2 or x.dim() == 0 or x.is_nested or weight.is_nested:
        return 0
    return math.prod(x.shape[:-1]) * weight.shape[1]


def draw_seeds(count: int, device: torch.device) -> Tensor:
    """Seeds from torch's generator. They stop short of int64's limit, so that a rank can be added to one."""
    return torch.randint(2**62, (count,), device=device)


def upscale(rate: float) -> float:
    """What keeps the mean as it was."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def philox(counter: tuple[Tensor, ...], key: Tensor) -> tuple[Tensor, ...]:
    """Philox4x32-10, with each of the four 32-bit words in an int64. Products wrap, which keeps all their bits."""
    key0, key1 = key & _WORD, (key >> 32) & _WORD
    for _ in range(10):
        product0, product1 = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = (
            ((product1 >> 32) ^ counter[1] ^ key0) & _WORD,
            product1 & _WORD,
            ((product0 >> 32) ^ counter[3] ^ key1) & _WORD,
            product0 & _WORD,
        )
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return counter


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def pack_mask(kept: Tensor) -> Tensor:
    """From one axis of booleans to a bit for each."""
    padded = torch.nn.functional.pad(kept, (0, -len(kept) % 8))
    return (padded.view(-1, 8) * _bit_values(kept.device)).sum(1, dtype=torch.uint8)


def split_seed(seed: Tensor | None, first_count: int) -> tuple[Tensor | None, Tensor | None]:
    """For two dropouts, of which the first draws for `first_count` elements."""
    if seed is None:
        return None, None
    if seed.dtype != torch.uint8:
        return seed[0], seed[1]
    first_bytes = (first_count + 7) // 8
    return seed[:first_bytes], seed[first_bytes:]


def keep_mask(shape: torch.Size, rate: float, seed: Tensor) -> Tensor:
    """Which elements of a tensor of this shape are kept."""
    if seed.dtype == torch.uint8:
        return (seed[:, None] & _bit_values(seed.device) != 0).flatten()[: math.prod(shape)].reshape(shape)
    rows = torch.arange(math.prod(shape[:-1]), device=seed.device).unsqueeze(-1)
    groups = torch.arange((shape[-1] + _DRAWS_PER_GROUP - 1) // _DRAWS_PER_GROUP, device=seed.device)
    words = torch.stack(philox((groups & _WORD, groups >> 32, rows & _WORD, rows >> 32), seed), -1)
    draws = torch.stack((words & 0xFFFF, words >> 16), -1).flatten(1)[:, : shape[-1]]
    return (draws >= int(rate * _DRAW_RANGE + 0.5)).reshape(shape)


def dropout(x: Tensor, rate: float, scale: float, seed: Tensor | None) -> Tensor:
    """Drops elements at `rate`, and multiplies the others by `scale`."""
    if rate > 0:
        if seed is None:
            raise ValueError("a positive dropout rate needs a seed, got None")
        x = x * keep_mask(x.shape, rate, seed)
    return x if scale == 1 else x * scale
