"""Sample calls of scaled dot-product attention."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.sdpa import formula


def small() -> Iterator[Trial]:
    yield attention(heads=4, key_heads=2, length=70, width=24, causal=True)
    yield attention(heads=1, key_heads=1, length=300, width=12, causal=False)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield attention(heads=8 * scale, key_heads=8 * scale, length=256, width=64, causal=True), _torch_attention


def attention(heads: int, key_heads: int, length: int, width: int, causal: bool) -> Trial:
    randn = Normal()
    arguments = {
        "query": randn(2, heads, length, width),
        "key": randn(2, key_heads, length, width),
        "value": randn(2, key_heads, length, width),
        "mask": None if causal else randn(length, length),
        **{"seed": torch.tensor(15), "scale": width**-0.5, "dropout_rate": 0.25, "causal": causal},
    }
    return Trial("sdpa", f"length {length}, {heads} on {key_heads} heads of {width}", formula.sdpa, arguments)


def _torch_attention(query: Tensor, key: Tensor, value: Tensor, dropout_rate: float, causal: bool, **_: Any) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, None, dropout_rate, causal)
