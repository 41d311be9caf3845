"""Sample calls of gated attention."""

from collections.abc import Callable, Iterator
from typing import Any

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.gate_attention import formula


def small() -> Iterator[Trial]:
    yield attention(2, 70, 133, 24, heads=2, head_width=12)
    yield attention(2, 70, 83, 24, heads=1, head_width=64)
    yield attention(1, 20, 40, 24, heads=1, head_width=128)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield attention(16 * scale, 256, 256, 128, heads=4, head_width=32), formula.gate_attention


def attention(rows: int, queries: int, keys: int, width: int, heads: int, head_width: int) -> Trial:
    randn, channels = Normal(), heads * head_width
    arguments = {
        "query": randn(rows, queries, width),
        "key": randn(rows, keys, width),
        **{f"{name}_weight": randn(channels, width, fan_in=width) for name in ("query", "key", "value", "gate")},
        **{f"{name}_bias": randn(channels) for name in ("query", "value", "gate")},
        "key_bias": None,  # the softmax cancels it, so its gradient is nothing but rounding
        "out_weight": randn(width, channels, fan_in=channels),
        "out_bias": randn(width),
        "score_masks": [randn(rows, 1, 1, keys) < 1],
        "score_biases": [randn(heads, queries, keys)],
        "num_heads": heads,
    }
    detail = f"{rows} rows of {queries}, {heads} head{'s' * (heads > 1)} of {head_width}"
    return Trial("gate_attention", detail, formula.gate_attention, arguments, needs_tensor_cores=True)
