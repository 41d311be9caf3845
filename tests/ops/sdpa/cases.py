import functools

import torch
from hypothesis import strategies as st

import fusedops
from tests.contract.case import Case, Mistake


def attend(library, query, key, value, dropout_p=0.0, training=True, **options):
    rate = dropout_p if training else 0.0
    return library.nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=rate, **options)


def function(**arguments):
    return attend(fusedops, **arguments)


def make(
    batch=2, length=3, width=8, keys=None, key_heads=2, group=1, value_width=None, mask=None, views=False, **options
):
    keys = length + 1 if keys is None else keys

    def heads(count, length, width):
        values = torch.randn(batch, length, count, width, dtype=torch.float64).transpose(1, 2)
        return values if views else values.contiguous()

    arguments = {
        "query": heads(key_heads * group, length, width),
        "key": heads(key_heads, keys, width),
        "value": heads(key_heads, keys, width if value_width is None else value_width),
        "enable_gqa": group > 1,
    }
    position = torch.arange(keys)
    if mask == "causal":
        arguments["is_causal"] = True
    elif mask == "padding":
        arguments["attn_mask"] = position < torch.linspace(keys, 1, batch).view(batch, 1, 1, 1)
    elif mask == "window":
        arguments["attn_mask"] = (position - torch.linspace(0, keys - 1, length)[:, None]).abs() <= 1 + keys / 8
    elif mask == "bias":
        arguments["attn_mask"] = torch.randn(key_heads * group, length, keys, dtype=torch.float64)
    return arguments | options


# Lengths cross a tile, a block of queries and the limit of few queries; keys cross a skipped run and a block.
SIZES = st.fixed_dictionaries(
    {
        "batch": st.sampled_from([1, 2]),
        "length": st.sampled_from([1, 2, 5, 8, 9, 33, 70]),
        "keys": st.sampled_from([2, 7, 16, 17, 65, 257, 300]),
        "width": st.sampled_from([2, 4, 8, 9, 16, 40]),
        "value_width": st.sampled_from([None, 1, 4, 16, 33]),
        "key_heads": st.sampled_from([1, 3]),
        "group": st.sampled_from([1, 3]),
        "mask": st.sampled_from([None, "causal", "padding", "window", "bias"]),
        "views": st.booleans(),
    }
)

CASE = Case(
    name="sdpa",
    function=function,
    reference=functools.partial(attend, torch),
    make=make,
    variants={
        "causal_groups": {"mask": "causal", "group": 2, "views": True},
        "window": {"mask": "window", "value_width": 5, "scale": 0.3},
        "bias": {"mask": "bias"},
    },
    sizes=SIZES,
    data="query",
    weights=("key", "value"),
    mistakes=[
        Mistake(lambda a: {"key": a["key"][..., :-1]}, r"\[4, 8\] but got: \[4, 7\]"),
        Mistake(lambda a: {"value": a["value"].half()}, "same dtype"),
        Mistake(lambda a: {"attn_mask": torch.ones(3, 4, dtype=torch.int64)}, "attn_mask dtype"),
        Mistake(lambda a: {"attn_mask": torch.ones(3, 5)}, r"4.*5|5.*4"),
        Mistake(lambda a: {"dropout_p": 1.5}, "dropout probability"),
    ],
    dropout={"dropout_p": 0.3},
    devices=("cpu",),
)
CASES = [CASE]
