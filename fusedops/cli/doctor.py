"""`python -m fusedops doctor`. Each finding returns what it saw, or raises with what to fix."""

import os
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

import fusedops
from fusedops.build import BuildError, backends, cache, cuda, gpus, toolchain
from fusedops.cli.cache import summary
from fusedops.ops import _builtin, _sources

OLDEST_TORCH = (2, 11)


def _version_of(tool: Path) -> str:
    result = subprocess.run([tool, "--version"], capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0 or not result.stdout.strip():
        raise BuildError(f"`{tool} --version` failed; install it again. {result.stderr.strip()}")
    return f"{result.stdout.splitlines()[0]} ({tool})"


def _torch() -> str:
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        raise ValueError(f"{torch.__version__} is too old. Run `pip install --upgrade torch`.")
    return f"{torch.__version__}, {torch.get_num_threads()} threads, on Python {platform.python_version()}"


def _cuda() -> str:
    if torch.version.cuda is None:
        return "this torch has none, so .cu sources are left out. With an NVIDIA GPU, install a CUDA build of torch."
    if not cuda.is_wanted():
        return (
            f"torch has CUDA {torch.version.cuda} but sees no GPU, so .cu sources are left out. "
            "Set TORCH_CUDA_ARCH_LIST to build them."
        )
    names = [
        "{} ({}.{})".format(torch.cuda.get_device_name(index), *torch.cuda.get_device_capability(index))
        for index in range(torch.cuda.device_count())
    ]
    gpus.targets(backends.OLDEST_GPU)
    return f"{torch.version.cuda}, toolkit in {cuda.find_home()}; {', '.join(names) or 'no GPU'}"


def _instruction_set() -> str:
    runnable = ", ".join(backend.name for backend in backends.runnable_cpu_backends())
    return f"{backends.default_backend('cpu').name}; this machine can run {runnable}"


def _cache() -> str:
    root = cache.private_cache_dir()
    if not os.access(root, os.W_OK):
        raise BuildError(f"{root} is not writable. Set FUSEDOPS_CACHE_DIR to a folder of your own.")
    return f"{root}: {summary()}"


def _built_ins() -> str:
    backend = backends.runnable_cpu_backends()[0]
    for name in _sources.operator_names():
        if not (path := _sources.find_prebuilt(name, backend)):
            return "each is compiled on its first use"
        if fault := _builtin.why_unusable(path):
            return f"each is compiled on its first use, since the prebuilt ones cannot be used: {fault}"
    return "prebuilt"


_FINDINGS: dict[str, Callable[[], str]] = {
    "fusedops": lambda: f"{fusedops.__version__} ({Path(fusedops.__file__).parent})",
    "torch": _torch,
    "compiler": lambda: _version_of(toolchain.find_compiler()),
    "ninja": lambda: _version_of(toolchain.find_ninja()),
    "CUDA": _cuda,
    "instruction set": _instruction_set,
    "cache": _cache,
    "operators": _built_ins,
}


def run(*, check_kernels: bool) -> bool:
    """Returns whether all is well."""
    healthy = True
    for subject, find in _FINDINGS.items():
        try:
            print(f"ok   {subject:16} {find()}", flush=True)
        except (BuildError, OSError, ValueError) as error:
            print(f"FIX  {subject:16} {error}", flush=True)
            healthy = False
    if check_kernels:
        from fusedops.cli import check

        print(flush=True)
        healthy &= check.run()
    return healthy
