"""Compares a build's kernels with their formulas, the first time that it meets a model of GPU."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from fusedops.build import BuildError, cache
from fusedops.build.backends import Gpu
from fusedops.ops._trial import relative_error, small_trials
from fusedops.runtime.calling.operator import LoadedOperator

# Relative errors, by norm. A broken kernel is off by far more, and a sound one by a tenth of these or less, even where
# torch's products are allowed TF32. `doctor --check` is the fine comparison.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-2, torch.float16: 2e-2, torch.bfloat16: 0.15}


class ProofError(RuntimeError):
    """A kernel is wrong on this GPU."""


class Proofs:
    """One library's. A pass is kept in the build cache. A failure lasts for the process: a new driver may mend it."""

    def __init__(self, name: str, digest: str, ops: Callable[[], Mapping[str, LoadedOperator]]) -> None:
        self._name = name
        self._digest = digest
        self._ops = ops
        self._faults: dict[Gpu, str | None] = {}

    def has_passed(self, gpu: Gpu) -> bool:
        if gpu not in self._faults:
            with suppress(BuildError, OSError):
                if self._record(gpu).exists():
                    self._faults[gpu] = None
        return gpu in self._faults and self._faults[gpu] is None

    def require(self, gpu: Gpu, device: torch.device) -> None:
        """Raises ProofError unless the kernels are right. A stream that is being captured puts the proof off."""
        if not self.has_passed(gpu) and gpu not in self._faults and not _is_capturing(device):
            # A new thread has none of the caller's modes, hooks, transforms, autocast or stream.
            with ThreadPoolExecutor(1) as thread:
                self._faults[gpu] = thread.submit(self._find_fault, gpu, device).result()
            if self._faults[gpu] is None:
                self._keep(gpu)
        if fault := self._faults.get(gpu):
            raise ProofError(f"{fault}\nTo run unfused torch code instead, set FUSEDOPS_USE_FORMULA=cuda.")

    def _record(self, gpu: Gpu) -> Path:
        return cache.entry_dir(f"proof_{self._name}", self._digest, gpu, torch.__version__) / "passed"

    def _keep(self, gpu: Gpu) -> None:
        with suppress(BuildError):  # with no cache to write to, each process proves it anew
            record = self._record(gpu)
            with cache.entry_lock(record.parent):
                record.parent.mkdir(exist_ok=True)
                record.touch()

    def _find_fault(self, gpu: Gpu, device: torch.device) -> str | None:
        ops = self._ops()
        # The caller may be autograd's thread for this device, and is waiting for this one.
        with torch.autograd.set_multithreading_enabled(False):
            for trial in small_trials(self._name):
                exact = trial.exact_results()
                for dtype in trial.dtypes_on(gpu):
                    title = f"fusedops' {trial.op} is wrong on the {gpu.name} ({dtype}, {trial.detail})"
                    try:
                        got = trial.results(ops[trial.op].function, device, dtype)
                    except torch.OutOfMemoryError:
                        raise
                    except RuntimeError as error:
                        return f"{title}: {error}"
                    for name, value in exact.items():
                        if not (distance := relative_error(got[name], value)) <= _TOLERANCES[dtype]:
                            return f"{title}: {name} has a relative error of {distance:.2g}"
        return None


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
