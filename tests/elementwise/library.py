"""The one library that these tests share, built once for each back end."""

import functools
import os
from pathlib import Path
from unittest import mock

import fusedops
from fusedops.build import cache
from fusedops.runtime.loading import binding
from tests import emulator
from tests.elementwise.drawn import DECLARATIONS

FUNCTIONS = Path(__file__).with_name("functions.h")
SOURCE = f'#include "{FUNCTIONS}"\n' + "".join(declaration.source() for declaration in DECLARATIONS)


@functools.cache
def library(backend):
    name = f"elementwise_{backend.name}"
    if backend == emulator.EMULATED:
        objects = emulator.cuda_pass_objects(cache.store_source(name, ".cpp", SOURCE), FUNCTIONS)
        flags = ["-O0", *backend.cflags, "-DFUSEDOPS_HAS_CUDA_PASS"]
        with mock.patch.object(binding, "DISPATCH_KEYS", {"cuda": "CPU"}):
            return fusedops.load_inline(name, SOURCE, extra_cflags=flags, extra_ldflags=map(str, objects))
    with mock.patch.dict(os.environ, {"FUSEDOPS_CPU_ISA": backend.name} if backend.device == "cpu" else {}):
        return fusedops.load_inline(name, SOURCE, extra_cflags=["-O1"])
