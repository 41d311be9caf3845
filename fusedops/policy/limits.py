"""When a kernel pays. Below these sizes our call costs more than it saves, and torch's code runs.

The CPU's limits were measured on Zen 3, Zen 4, Zen 5 and Ice Lake. The GPU's are estimates, and bind only patched
modules.
"""

import os
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from fusedops._torch import is_jit_tracing, traced_as_constant, transforms_active
from fusedops.policy import cpu

TOO_SMALL = "its input is too small to gain"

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
    "normalised": 2**13,  # elements
    # For a block in inference: rows times the square of the width, which its products grow with.
    "feedforward": 2**19,
    "gated_feedforward": 2**17,
    "encoder layer": 2**21,
    # To "watch" a module is to enter the function mode, which adds 1 µs to each call. The input's elements x its width:
    "watched": 2**24,
    "watched in training": 2**19,
    "watched tokens": 128,
}
_READING_KEYS = 4  # reading the keys takes as long as attending with this many queries
_DECODING_QUERIES = 3  # up to here, reading the keys where they lie beats torch

# The fewest steps that repay a patched recurrent layer's call: without and with gradients.
_LEAST_STEPS = {"RNN_TANH": (16, 5), "RNN_RELU": (16, 5), "GRU": (5, 2), "LSTM": (8, 0)}
# A large batch also repays it: this many elements of output count as one more step, without and with gradients.
_STATES_AS_A_STEP = 2**10, 2**14
_WIDEST_SHORT_LSTM = 128  # oneDNN reorders the weights at each call, so a wider one gains from its first step

# An input with fewer elements is not worth entering the function mode for: one of integers, and a floating-point one.
NEVER_WATCHED = LEAST["watched tokens"], 2**12
NARROW_WEIGHT = 2**14  # elements; a module with no larger weight gains nothing on such an input, even in training
OLDEST_PATCHED_GPU = 8.0
WIDEST_PATCHED_RECURRENCE = 128

# The fewest multiply-adds for which a matrix product runs on our kernels: without and with gradients.
_LEAST_WITHOUT_INSTRUCTIONS = 2**18, 2**17  # for a half type that the CPU cannot multiply
_LEAST_BESIDE_SLOW_BLAS = 2**18, 2**21  # for float32, where MKL leaves half of each AVX-512 vector empty
_LEAST_FOR_ZERO_ROWS = 2**25  # from here on, a gradient without zero rows costs no more than torch's
NARROWEST_LINEAR = 64
_FEWEST_TRAINED_ROWS = 16  # fewer do not repay packing for the weight's gradient
# On AMD without AVX-512, our GEMM beats MKL only up to this many rows, or from this many outputs (a vocabulary).
_FEW_ROWS, _MANY_OUTPUTS = 256, 2**14
_CACHED_CAST_ROWS = 4  # autocast casts a weight once for all of torch's calls, and we cast it for each


@traced_as_constant
def fuses_small() -> bool:
    """Whether the user has turned off every limit on sizes. It is asked last, since it takes half a microsecond."""
    return os.environ.get("FUSEDOPS_FUSE_SMALL") == "1"


def _has_sizes(x: Any) -> bool:
    """Whether the limits apply to `x`. A traced graph always gets the kernel, so that it serves every size."""
    return not is_compiling() and type(x) in (Tensor, Parameter) and x.is_cpu and not (x.is_nested or is_jit_tracing())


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
    """Whether torch wins on few queries. It does not with grouped heads or half types, where it copies more than we."""
    return query.shape[-2] > _DECODING_QUERIES and query.itemsize > 2 and query.shape[:-2] == key.shape[:-2]


def is_small_norm(x: Tensor) -> bool:
    return _has_sizes(x) and x.numel() < LEAST["normalised"] and not fuses_small()


def is_short_recurrence(cell: str, x: Tensor, batch_first: bool, width: int) -> bool:
    return _has_sizes(x) and has_few_steps(cell, x, batch_first, width) and not fuses_small()


def has_few_steps(cell: str, x: Tensor, batch_first: bool, width: int) -> bool:
    """For dense input. torch's own code is slow in a half type, and has no rules for torch.func's transforms."""
    if cell not in _LEAST_STEPS or not x.is_cpu or x.is_nested or x.itemsize < 4 or x.dim() < 2:
        return False
    trains, shape = is_grad_enabled(), x.shape
    steps = shape[-2] if batch_first else shape[0]
    if cell != "LSTM":
        steps += x.numel() // (shape[-1] or 1) * width // _STATES_AS_A_STEP[trains]
    elif width > _WIDEST_SHORT_LSTM:
        return False
    return steps < _LEAST_STEPS[cell][trains] and not (torch.is_autocast_enabled("cpu") or transforms_active())


def is_small_inference(x: Any, block: str) -> bool:
    if (
        is_grad_enabled()
        or block not in LEAST
        or is_compiling()
        or type(x) is not Tensor
        or not x.is_cpu
        or not x.dim()
    ):
        return False
    return x.numel() * x.size(-1) < LEAST[block] and not fuses_small()


def is_worth_watching(x: Tensor) -> bool:
    """Whether the calls of a module whose input is `x` are large enough to repay a function mode."""
    trains = is_grad_enabled()
    if x.is_nested:
        return False
    if not x.is_floating_point():  # tokens, which are on their way to a loss if the module trains
        return trains or x.numel() >= LEAST["watched tokens"] or fuses_small()
    least = LEAST["watched in training" if trains else "watched"]
    return x.numel() * max(x.shape[-2:], default=1) >= least or fuses_small()


def is_unwatched_inference(x: Tensor) -> bool:
    """A quick case of `not is_worth_watching(x)`, for a module that was patched with the limits on."""
    if is_grad_enabled() or x.is_nested or not x.is_floating_point():
        return False
    return x.numel() * max(x.shape[-2:]) < LEAST["watched"]


def product_gains(x: Tensor, outputs: int, is_layer: bool) -> bool:
    """Whether to multiply `x` by a matrix with so many columns on our kernels. A layer's matrix is its weight."""
    is_cast = torch.is_autocast_enabled("cpu") and x.dtype is not torch.float64
    dtype, inputs = torch.get_autocast_dtype("cpu") if is_cast else x.dtype, x.shape[-1]
    if is_compiling():  # which must not tie a graph to its present sizes
        if not is_layer:
            inputs = outputs = NARROWEST_LINEAR
        rows, inputs, outputs = 2 * _FEW_ROWS, int(inputs), int(outputs)
    else:
        rows = x.numel() // max(inputs, 1)
    if dtype is torch.float64 or (dtype is torch.float32 and not is_layer):
        return False
    if is_cast and rows <= _CACHED_CAST_ROWS and is_layer:
        return fuses_small()
    return _product_gains(dtype, rows, inputs, outputs, is_layer, is_grad_enabled()) or fuses_small()


@traced_as_constant
def _product_gains(dtype: torch.dtype, rows: int, inputs: int, outputs: int, is_layer: bool, trains: bool) -> bool:
    features, work, is_wide = cpu.features(), rows * inputs * outputs, min(inputs, outputs) >= NARROWEST_LINEAR
    has_instructions = features.multiplies_bfloat16 if dtype is torch.bfloat16 else features.multiplies_float16
    if dtype is not torch.float32 and not (has_instructions or features.has_amx):
        return work >= _LEAST_WITHOUT_INSTRUCTIONS[trains]
    if is_layer and trains and is_wide and work >= _LEAST_FOR_ZERO_ROWS:
        return True
    if not (is_layer and features.has_slow_blas) or features.instruction_set == "baseline":
        return False
    if dtype is torch.float32 and features.instruction_set == "avx512":
        return work >= _LEAST_BESIDE_SLOW_BLAS[trains] and (rows >= _FEWEST_TRAINED_ROWS or not trains)
    is_lopsided = outputs >= _MANY_OUTPUTS or (rows <= _FEW_ROWS and not trains)
    return is_wide and is_lopsided and inputs * outputs >= _LEAST_BESIDE_SLOW_BLAS[False]


def recurrence_obstacle(x: Tensor, width: int, onednn_dtype: torch.dtype | None) -> str | None:
    """`onednn_dtype` is the one in which torch would have oneDNN run the layer, if it would."""
    if x.is_cuda and width > WIDEST_PATCHED_RECURRENCE:
        return f"cuDNN is likely to be faster at widths above {WIDEST_PATCHED_RECURRENCE}"
    if onednn_dtype is torch.bfloat16 and cpu.features().multiplies_bfloat16:
        return "oneDNN is likely to be faster with this CPU's bfloat16 instructions"
    return None


def gate_attention_obstacle(x: Tensor, dtype: torch.dtype, is_recorded: bool, vendor_flag: str | None) -> str | None:
    """`dtype` is that of the products. `vendor_flag` is the argument, if any, that asks for a vendor's kernel."""
    if x.is_cuda and vendor_flag:
        return f"`{vendor_flag}` asks for another library's kernel"
    if x.is_cuda and is_recorded and dtype == torch.float32:
        return "torch is likely to be faster at training in float32 on a GPU"
    return None
