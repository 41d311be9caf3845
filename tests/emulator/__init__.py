"""Runs the CUDA kernels on the CPU: the host compiler builds the same .cu files against include/ and src/."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from fusedops.build import BuildError, cache, parts, toolchain
from fusedops.build.backends import AVX2, CUDA, Backend, Gpu, runnable_cpu_backends
from fusedops.build.recipe import INCLUDE_DIR
from fusedops.ops._sources import _SHARED_CORES, CSRC

HERE = Path(__file__).resolve().parent
_TOOLKIT_HEADERS = tuple(INCLUDE_DIR / "fusedops/detail" / name for name in ("shared", "cuda", "elementwise"))
_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", f"-I{HERE / 'include'}", f"-I{CSRC}", f"-I{INCLUDE_DIR}")
# The thread sanitizer's hooks are the emulator's own (src/memory.cpp), so this flag must not reach the linker.
_KERNEL_FLAGS = ("-xc++", "-fsanitize=thread", "-fno-strict-aliasing", *CUDA.cuda_cflags)
# Like nvcc, fuse products into sums.
_KERNEL_FLAGS += ("-ffp-contract=fast", *["-mfma"] * (AVX2 in runnable_cpu_backends()))


class _Emulated(Backend):
    """The CUDA library, host code and all, with the emulator in the place of nvcc and the GPU."""

    tensor_device = "cpu"

    def gpus(self):
        name = os.environ.get("FUSEDOPS_EMULATED_GPU", "sm_90")
        return {torch.device("cpu"): Gpu(f"emulated {name}", int(name.removeprefix("sm_")) / 10)}

    def recipe(self, name, sources):
        host = super().recipe(name, tuple(path for path in sources if path.suffix != ".cu"))
        kernels = [*(path for path in sources if path.suffix == ".cu"), *sorted(parts.SOURCE_DIR.glob("*/*.cu"))]
        return dataclasses.replace(host, ldflags=(*host.ldflags, *map(str, _objects(kernels))))

    def sources_in(self, folder):
        """The toolkit's kernels are among every library's objects already."""
        in_toolkit = folder.is_relative_to(parts.SOURCE_DIR)
        return [path for path in super().sources_in(folder) if not (in_toolkit and path.suffix == ".cu")]


EMULATED = _Emulated("emulated", "cuda", CUDA.cflags)


@contextlib.contextmanager
def counted():
    """A list that, afterwards, holds the counts of each launch. src/counts.cpp defines them."""
    launches = []
    with tempfile.NamedTemporaryFile() as file, mock.patch.dict(os.environ, FUSEDOPS_EMULATOR_COUNTS=file.name):
        yield launches
        launches += map(json.loads, file)


@functools.cache
def probe_library():
    objects = _objects([HERE / "probes.cu", *sorted(parts.SOURCE_DIR.glob("device/*.cu"))])
    return _compile("probes.so", "-shared", *objects, inputs=[])


def cuda_pass_objects(source, *inputs):
    """What nvcc's pass over a file of Maps and Scans would give, and the emulator."""
    flags = ("-O1", "-DFUSEDOPS_CUDA_PASS", "-fwhole-program", "-isystem", Path(torch.__file__).parent / "include")
    headers = [*sorted(HERE.glob("*/*.h")), *sorted(INCLUDE_DIR.rglob("*.*h"))]
    kernels = _compile("pass.o", *_FLAGS, *_KERNEL_FLAGS, *flags, "-c", source, inputs=[source, *inputs, *headers])
    return [runtime_object(), kernels]


def runtime_object():
    """As one unit, so that the hooks and the fiber switch are inlined."""
    sources = sorted(HERE.glob("src/*.cpp"))
    unit = cache.store_source("emulator", ".cpp", "".join(f'#include "{path}"\n' for path in sources))
    return _compile("emulator.o", *_FLAGS, "-c", unit, inputs=[*sources, *sorted(HERE.glob("*/*.h"))])


def _objects(kernel_sources):
    headers = sorted(HERE.glob("*/*.h"))
    objects = [runtime_object()]
    for source in kernel_sources:
        names = (source.parent.name, *_SHARED_CORES.get(source.parent.name, ()))
        folders = [
            *_TOOLKIT_HEADERS,
            source.parent,
            *(CSRC / side / name for name in names for side in ("cuda", "ops")),
        ]
        inputs = [source, *headers, *sorted(path for folder in folders for path in folder.glob("*.*h"))]
        objects.append(_compile(f"{source.stem}.o", *_FLAGS, *_KERNEL_FLAGS, "-c", source, inputs=inputs))
    return objects


def _compile(name, *arguments, inputs):
    compiler = toolchain.find_compiler()
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in inputs]
    entry = cache.entry_dir(f"emulated_{Path(name).stem}", toolchain.identity(compiler), arguments, digests)
    with cache.entry_lock(entry):
        if not (entry / name).exists():
            entry.mkdir(exist_ok=True)
            run = subprocess.run([compiler, *arguments, "-o", entry / "partial"], capture_output=True, text=True)
            if run.returncode != 0:
                raise BuildError(f"{name} failed to build for the emulator:\n{run.stderr}")
            (entry / "partial").replace(entry / name)
    return entry / name
