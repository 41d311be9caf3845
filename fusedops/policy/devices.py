"""Whether a device can run our kernels. Each function returns the reason why not, or None."""

import functools

import torch
from torch import Tensor

from fusedops._torch import TRACING_TENSORS, is_in_backward, traced_as_constant
from fusedops.build import BuildError, backends, cuda, toolchain
from fusedops.ops import _builtin, _sources
from fusedops.ops._proof import ProofError
from fusedops.policy.limits import OLDEST_PATCHED_GPU
from fusedops.runtime.calling import formula

_failures: dict[tuple[str, torch.device], str | None] = {}  # the outcome of each attempt to load an operator


def dropout_obstacle(x: Tensor, patched: bool) -> str | None:
    """For a call with dropout. On the CPU, its masks come from a library of their own.

    A GPU kernel's masks are not torch's, so two runs of one call must not take different paths. Reentrant
    checkpointing runs it first without gradients and then inside the backward pass, with no link between the two.
    """
    if x.is_cpu:
        return device_obstacle("dropout", x, x.dtype, patched=patched, load=True)
    if x.is_cuda and not torch.compiler.is_compiling() and (not torch.is_grad_enabled() or is_in_backward()):
        return "on a GPU, torch draws the dropout masks that checkpointing may have to repeat"
    return None


def device_obstacle(operator: str | None, x: Tensor, dtype: torch.dtype, *, patched: bool, load: bool) -> str | None:
    """Why `operator` cannot run in `dtype` on the device of `x`. Only with `load` is anything compiled to find out.

    With `operator=None`, only the device is judged, and not whether anything builds.
    """
    needs_kernels = operator is not None and not x.is_meta and type(x) not in TRACING_TENSORS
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
