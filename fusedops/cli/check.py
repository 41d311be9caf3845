"""`doctor --check`: each built-in kernel against its formula, forward and backward, on this machine's devices."""

from collections.abc import Iterator

import torch

from fusedops.build.backends import Gpu
from fusedops.cli import speed
from fusedops.ops import _builtin
from fusedops.ops._sources import operator_names
from fusedops.ops._trial import Trial, relative_error, small_trials
from fusedops.runtime.calling import formula

_FLOAT64_TOLERANCE = 1e-10


def run(*, timed: bool = True) -> bool:
    """Prints a line for each trial on each device, and returns whether all passed."""
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    passed = True
    for device in devices:
        if device.type in formula.formula_devices:
            print(f"{device}: skipped, since FUSEDOPS_USE_FORMULA turns its kernels off")
            continue
        gpu = _builtin.backend_for(device.type).gpus().get(device)
        if not _check_device(device, gpu):
            passed = False
        elif timed:
            with torch.cuda.device(device if device.type == "cuda" else -1):  # where the timer's events go
                speed.run(device, gpu)
    return passed


def _check_device(device: torch.device, gpu: Gpu | None) -> bool:
    passed = True
    for trial in small_trials(*operator_names(device.type)):
        title = f"{device}: {trial.op}, {trial.detail}"
        try:
            faults = [fault for dtype in trial.dtypes_on(gpu) for fault in _faults(trial, device, dtype)]
        except (RuntimeError, OSError, ValueError) as error:
            # A missing compiler or a faulted GPU would fail every later trial in the same way.
            print(f"{title}: FAILED\n{error}", flush=True)
            return False
        print(f"{title}: {'FAILED' if faults else 'ok'}", *faults, sep="\n    ", flush=True)
        passed &= not faults
    return passed


def _faults(trial: Trial, device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    """Against float64, a kernel may be twice as far off as the formula in its dtype, plus a few roundings."""
    got = trial.results(getattr(torch.ops.fusedops, trial.op), device, dtype)
    unfused = trial.results(trial.formula, device, dtype)
    for name, exact in trial.exact_results().items():
        error = relative_error(got[name], exact)
        allowed = 2 * relative_error(unfused[name], exact) + max(4 * torch.finfo(dtype).eps, _FLOAT64_TOLERANCE)
        if not error <= allowed:
            yield f"{dtype}: {name} has a relative error of {error:.2g}, where {allowed:.2g} is allowed"
