"""The calls on the CPU that a drop-in leaves to torch's own function, since ours would cost more than it saves.

Wherever masks are drawn, the choice must not depend on whether gradients are on: checkpointing runs a block once
without and once with them, and both runs have to drop the same elements. The limits were measured on Zen 3 and Zen 4.
"""

import os
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_tracing
from torch.compiler import is_compiling
from torch.nn import Parameter

LEAST = {
    "dropped": 2**14,  # elements
    "logits": 2**16,
    "classes": 8,  # a shorter row leaves a vector mostly empty
    "head": 2**19,  # multiply-adds of a linear loss
    "attention": 2**20,  # multiply-adds of the scores
    "attention with dropout": 2**17,
    # Each head's keys, values and their gradients are packed, which fewer queries do not repay.
    "queries": 33,
    "queries with dropout": 5,
}
_READING_KEYS = 4  # takes as long as this many queries
_DECODING_QUERIES = 3  # up to here, reading the keys where they lie beats torch


def fuses_small() -> bool:
    """Whether the user has turned off every limit on sizes. It is asked last, since it takes half a microsecond."""
    return os.environ.get("FUSEDOPS_FUSE_SMALL") == "1"


def _has_sizes(x: Any) -> bool:
    """A graph gets the kernel at any size, or it would be tied to one side of the limit."""
    return not is_compiling() and type(x) in (Tensor, Parameter) and x.is_cpu and not (x.is_nested or _is_tracing())


def is_small_dropout(x: Any) -> bool:
    return _has_sizes(x) and x.numel() < LEAST["dropped"] and not fuses_small()


def is_small_loss(logits: Any) -> bool:
    if not _has_sizes(logits):
        return False
    has_few_classes = logits.dim() > 1 and logits.shape[1] < LEAST["classes"]
    return (logits.numel() < LEAST["logits"] or has_few_classes) and not fuses_small()


def is_small_head(x: Tensor, weight: Tensor) -> bool:
    return _has_sizes(x) and x.numel() * len(weight) < LEAST["head"] and not fuses_small()


def is_small_attention(query: Any, key: Any, value: Any, rate: Any) -> bool:
    if not (_has_sizes(query) and _has_sizes(key) and isinstance(value, Tensor)) or min(query.dim(), key.dim()) < 2:
        return False
    return _has_few_scores(query, key, value, rate) and not fuses_small()


def _has_few_scores(query: Tensor, key: Tensor, value: Tensor, rate: Any) -> bool:
    queries = query.shape[-2]
    work = query.numel() // max(queries, 1) * (queries + _READING_KEYS) * key.shape[-2]
    if rate:
        return work < LEAST["attention with dropout"] or queries < LEAST["queries with dropout"]
    trains = is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    if queries < LEAST["queries"] and (trains or _packs_keys_in_vain(query, key)):
        return True
    return work < LEAST["attention"]


def _packs_keys_in_vain(query: Tensor, key: Tensor) -> bool:
    """With few queries. Where heads are grouped or the dtype is a half type, torch's kernel copies more than ours."""
    return query.shape[-2] > _DECODING_QUERIES and query.itemsize > 2 and query.shape[:-2] == key.shape[:-2]
