"""The sizes below which a patched model keeps torch's code on the CPU, since our call would cost more than it saves.

The drop-ins' own are in ops/_small_calls.py, whose rule about masks holds here too.
"""

from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch._C import _is_tracing as is_tracing
from torch.compiler import is_compiling

from fusedops.nn._tools import is_inference

TOO_SMALL = "its input is too small to gain"

# Rows times the square of the width, which the products grow with. Measured on two Skylake cores.
_LEAST_INFERENCE = {"feedforward": 2**19, "gated_feedforward": 2**17, "torch_layer": 2**21, "rms_norm": 0}
LEAST_NORMALISED = 2**13  # elements

# Multiply-adds times the weight's shorter side, without and with gradients. Measured on two Zen 4 cores.
_LEAST_LINEAR = 2**30, 2**32
NARROWEST_LINEAR = 64
_READING_WEIGHTS = 12  # takes as long as multiplying by so many rows, and there we gain the most
# Beside AVX2 we gain only with at most so many rows in inference, or with a vocabulary's outputs. Measured on Zen 3.
_FEW_ROWS, _MANY_OUTPUTS = 256, 2**14


def is_small_linear(elements: int, inputs: int, outputs: int) -> bool:
    records, side = is_grad_enabled(), min(inputs, outputs)
    work = (elements + (0 if records else _READING_WEIGHTS * inputs)) * outputs
    return side < NARROWEST_LINEAR or work * side < _LEAST_LINEAR[records]


def is_lopsided_linear(elements: int, inputs: int, outputs: int) -> bool:
    return outputs >= _MANY_OUTPUTS or (elements <= _FEW_ROWS * inputs and not is_grad_enabled())


def is_small_inference(module: nn.Module, x: Any, block: str) -> bool:
    if module.training or is_compiling() or type(x) is not Tensor or not x.is_cpu or not is_inference():
        return False
    # torch.jit.trace would warn of a branch on a size.
    return not is_tracing() and x.dim() > 0 and x.numel() * x.size(-1) < _LEAST_INFERENCE[block]
