"""What decides whether torch's matrix products or ours are the faster on this CPU."""

import functools
from dataclasses import dataclass

import torch

from fusedops.build import backends


@dataclass(frozen=True)
class Features:
    instruction_set: str  # of our kernels
    has_slow_blas: bool  # MKL on an AMD core, where it uses at most AVX2
    multiplies_bfloat16: bool
    multiplies_float16: bool
    has_amx: bool


@functools.cache
def _detected() -> Features:
    found, instruction_set = torch.cpu.get_capabilities(), backends.default_backend("cpu").name
    # ATEN_CPU_CAPABILITY can hold torch to AVX2, which has no half-precision products.
    is_held_back = torch.backends.cpu.get_cpu_capability() == "AVX2"

    def has(*names: str) -> bool:
        return not is_held_back and any(found.get(name) for name in names)

    return Features(
        instruction_set,
        has_slow_blas="AMD" in found.get("cpu_name", "") and torch.backends.mkl.is_available(),
        multiplies_bfloat16=has("avx512_bf16", "amx_bf16", "bf16"),
        multiplies_float16=has("avx512_fp16", "amx_fp16", "fp16_arith"),
        has_amx=has("amx_bf16"),
    )


def features() -> Features:
    return _detected()
