import math

import torch
from hypothesis import strategies as st

import fusedops
from tests.contract.case import Case, Mistake


def reference(
    query,
    key=None,
    query_weight=None,
    key_weight=None,
    value_weight=None,
    qkv_weight=None,
    gate_linear_weight=None,
    gate_linear_bias=None,
    out_linear_weight=None,
    out_linear_bias=None,
    nonbatched_bias=None,
    attn_mask=None,
    has_gating=True,
    merge_qkv=True,
):
    def project(x, weight):
        return torch.einsum("...ia,ahc->...hic", x, weight)

    if merge_qkv:
        query_weight, key_weight, value_weight = qkv_weight.permute(0, 3, 1, 2)
    key = query if key is None else key
    q, k, v = project(query, query_weight), project(key, key_weight), project(key, value_weight)
    scores = q / math.sqrt(q.shape[-1]) @ k.mT
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    if nonbatched_bias is not None:
        scores = scores + nonbatched_bias
    # The softmax of scaled_dot_product_attention: a row of -inf gives zeros.
    attended = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype) @ v
    if has_gating:
        gate = project(query, gate_linear_weight)
        if gate_linear_bias is not None:
            gate = gate + gate_linear_bias[:, None].to(gate.dtype)
        attended = attended * gate.sigmoid()
    out = torch.einsum("...hic,hce->...ie", attended, out_linear_weight)
    return out if out_linear_bias is None else out + out_linear_bias.to(out.dtype)


def make(batch=2, length=3, width=8, heads=2, head_width=None, keys=None, gated=True, pair_bias=True, mask="additive"):
    """With `keys`, cross attention to a source that has that many more keys than there are queries."""

    def randn(*shape, fan_in=1):
        return torch.randn(shape, dtype=torch.float64) / math.sqrt(max(fan_in, 1))

    channels = (heads, head_width or width // 4 + 1)
    key_count = length if keys is None else max(length + keys, 0)
    arguments = {"query": randn(batch, length, width), "has_gating": gated, "merge_qkv": keys is None}
    if keys is None:
        arguments["qkv_weight"] = randn(3, *channels, width, fan_in=width)
    else:
        arguments["key"] = randn(batch, key_count, width + 1)
        arguments["query_weight"] = randn(width, *channels, fan_in=width)
        arguments["key_weight"] = randn(width + 1, *channels, fan_in=width + 1)
        arguments["value_weight"] = randn(width + 1, *channels, fan_in=width + 1)
    arguments["out_linear_weight"] = randn(*channels, width, fan_in=math.prod(channels))
    if gated:
        arguments["gate_linear_weight"] = randn(width, *channels, fan_in=width)
        arguments["gate_linear_bias"] = randn(*channels)
        arguments["out_linear_bias"] = randn(width)
    if pair_bias:
        arguments["nonbatched_bias"] = randn(1, heads, length, key_count)
    if mask:
        keep = torch.rand(batch, 1, 1, key_count) < 0.8
        keep[..., :1] = True
        arguments["attn_mask"] = keep if mask == "boolean" else torch.where(keep, 0.0, -1e4).double()
    return arguments


def near(*boundaries):
    return st.sampled_from([size + step for size in boundaries for step in (-1, 0, 1)])


# Tiles of 4 queries, blocks of 32 and 64 queries, vectors of 2 to 16 keys, blocks of 256 keys; heads that fill half a
# vector, whole vectors, and one or more of CUDA's slices of 32 and 64.
SIZES = st.fixed_dictionaries(
    {
        "batch": st.integers(1, 2),
        "length": st.integers(1, 20) | near(32, 64),
        "width": st.integers(1, 20),
        "heads": st.integers(1, 3),
        "head_width": st.integers(1, 17) | near(32, 64),
        "keys": st.none() | st.integers(0, 50) | st.integers(235, 260),
        "gated": st.booleans(),
        "pair_bias": st.booleans(),
        "mask": st.sampled_from(["additive", "boolean", None]),
    }
)


def transpose(name, weight):
    """Heads and channels together are one side of the matrix, so it is the axis Q that moves."""
    axis, place = (0, -1) if name == "gate_linear_weight" else (-1, 0)
    return weight.movedim(axis, place).contiguous().movedim(place, axis)


def mistake(name, change, message):
    return Mistake(lambda arguments: {name: change(arguments.get(name))}, f"fused_gate_attention: {name} {message}")


CASES = [
    Case(
        name="gate_attention",
        function=fusedops.fused_gate_attention,
        reference=reference,
        make=make,
        variants={
            "merged": {},
            "cross": {"keys": 2, "mask": "boolean"},
            "plain": {"gated": False, "pair_bias": False, "mask": None},
        },
        sizes=SIZES,
        data="query",
        weights=("qkv_weight", "gate_linear_weight", "out_linear_weight"),
        transpose=transpose,
        mistakes=[
            mistake("query", lambda x: x[0, 0], r"must have shape \[\.\.\., R, Q\], got \[8\]"),
            mistake("query", lambda x: x.long(), "must be floating-point, got torch.int64"),
            mistake("key", lambda _: torch.zeros(2, 3, 8), "must be None or query when merge_qkv=True"),
            mistake("qkv_weight", lambda w: w[:2], r"must have shape \[qkv=3, H, C, Q=8\], got \[2, 2, 3, 8\]"),
            mistake("qkv_weight", lambda w: None, "must be a tensor, got NoneType"),
            mistake("gate_linear_weight", lambda w: None, "must be a tensor, got NoneType"),
            mistake("gate_linear_bias", lambda b: b.T, r"must have shape \[H=2, C=3\], got \[3, 2\]"),
            mistake(
                "out_linear_weight", lambda w: w.half(), "must have query's dtype torch.float32, got torch.float16"
            ),
            mistake("out_linear_bias", lambda b: b[1:], r"must have shape \[Q=8\], got \[7\]"),
            mistake("attn_mask", lambda m: m.int(), "must be floating-point or bool, got torch.int32"),
            mistake("attn_mask", lambda m: m[..., 1:], r"must broadcast to .* \[2, 2, 3, 3\], got \[2, 1, 1, 2\]"),
            mistake(
                "nonbatched_bias", lambda b: b[None], r"must broadcast to .* \[2, 2, 3, 3\], got \[1, 1, 2, 3, 3\]"
            ),
            Mistake(lambda _: {"merge_qkv": False}, "fused_gate_attention: query_weight must be a tensor"),
        ],
        golden="gate_attention",
    )
]
