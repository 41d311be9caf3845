"""Where a block keeps its original code: on a device that cannot run our kernels, or where a vendor's probably wins.

Each function returns the reason, or None.
"""

import functools

import torch
from torch import Tensor

from fusedops._torch import traced_as_constant
from fusedops.build import BuildError, backends, cuda, toolchain
from fusedops.ops import _builtin, _sources
from fusedops.ops._proof import ProofError
from fusedops.runtime.calling import formula

# These limits are estimates, and bind only patched modules: whoever builds one of our layers has chosen its kernels.
OLDEST_PATCHED_GPU = 8.0
WIDEST_PATCHED_RECURRENCE = 128

_failures: dict[tuple[str, torch.device], str | None] = {}  # the outcome of each attempt to load an operator


def recurrence_obstacle(x: Tensor, width: int) -> str | None:
    if x.is_cuda and width > WIDEST_PATCHED_RECURRENCE:
        return f"cuDNN is likely to be faster at widths above {WIDEST_PATCHED_RECURRENCE}"
    return None


def attention_obstacle(x: Tensor, dtype: torch.dtype, training: bool) -> str | None:
    """`dtype` is that of the products, and `training` says whether a backward pass is being recorded."""
    if x.is_cuda and training and dtype == torch.float32:
        return "torch is likely to be faster at training in float32 on a GPU"
    return None


@functools.cache
def blas_is_slow() -> bool:
    """Whether MKL runs on an AMD core. Elsewhere torch's float32 products are about as fast as ours."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.mkl.is_available() and backends.default_backend("cpu").name != "baseline"


@functools.cache
def blas_wastes_lanes() -> bool:
    """A slow MKL has only AVX2 kernels, so it trails at any shape on a core with AVX-512."""
    return backends.default_backend("cpu").name == "avx512"


def vendor_flag_obstacle(x: Tensor, flag: str | None) -> str | None:
    """`flag` is the argument, if any, by which a call asks for a vendor's kernel. None of those runs on the CPU."""
    return f"`{flag}` asks for another library's kernel" if x.is_cuda and flag else None


def device_obstacle(operator: str | None, x: Tensor, dtype: torch.dtype, *, patched: bool, load: bool) -> str | None:
    """Why `operator` cannot run in `dtype` on the device of `x`. Only with `load` is anything compiled to find out.

    None is for any operator, and leaves its build out of account.
    """
    needs_kernels = (
        operator is not None and not x.is_meta and type(x).__name__ not in ("FakeTensor", "FunctionalTensor")
    )
    # One of our own layers lets its operator raise the error of a failed build.
    return _device_obstacle(operator or "", x.device, dtype, patched, patched and needs_kernels, load)


@traced_as_constant
def _device_obstacle(
    operator: str, device: torch.device, dtype: torch.dtype, patched: bool, needs_kernels: bool, load: bool
) -> str | None:
    kind = device.type
    if kind not in ("cpu", "cuda", "meta"):
        return f"there are no kernels for {kind}"
    if kind in formula.formula_devices:
        return f"FUSEDOPS_USE_FORMULA turns the kernels for {kind} off"
    if kind == "cuda" and (obstacle := _gpu_obstacle(operator, device, dtype, patched)):
        return obstacle
    if not needs_kernels:
        return None
    key = operator, device
    if load and key not in _failures:
        _failures[key] = _load(operator, device)
    return _failures[key] if key in _failures else _missing_compiler(operator, kind)


def _gpu_obstacle(operator: str, device: torch.device, dtype: torch.dtype, patched: bool) -> str | None:
    if torch.version.hip:
        return "there are no kernels for ROCm"
    oldest = OLDEST_PATCHED_GPU if patched else backends.OLDEST_GPU
    if operator == "gate_attention" and dtype.itemsize == 2:
        oldest = max(oldest, _sources.OLDEST_GPU_FOR_HALF_TYPES)
    capability = compute_capability(device)
    if capability is not None and capability < oldest:
        return f"the GPU's compute capability, {capability}, is below {oldest}"
    return None


def compute_capability(device: torch.device) -> float | None:
    """None for a fake tensor's GPU, which need not exist."""
    try:
        major, minor = torch.cuda.get_device_capability(device)
    except (AssertionError, RuntimeError):
        return None
    return (10 * major + minor) / 10


def _load(operator: str, device: torch.device) -> str | None:
    try:
        _builtin._builtins[operator].provide(device)
    except ProofError as error:
        return str(error).splitlines()[0]
    except BuildError as error:
        return _cannot_build(error)
    return None


@functools.cache
def _missing_compiler(operator: str, device_type: str) -> str | None:
    try:
        if not _sources.find_prebuilt(operator, backends.default_backend(device_type)):
            toolchain.find_compiler()
            if device_type == "cuda":
                cuda.find_home()
    except BuildError as error:
        return _cannot_build(error)
    return None


def _cannot_build(error: BuildError) -> str:
    return f"the kernels cannot be built: {str(error).splitlines()[0]}"
