"""Dropout as a pure function of a seed. The mask is the one that detail/shared/dropout.h defines for the kernels."""

import math
import numbers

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


def keep_mask(shape: torch.Size, rate: float, seed: Tensor) -> Tensor:
    """Which elements of a tensor of this shape are kept."""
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
