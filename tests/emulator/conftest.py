import ctypes

import pytest

from tests.emulator import probe_library


@pytest.fixture(scope="session")
def probe():
    """Launches a kernel of probes.cu on a float32 tensor, which it returns."""
    run_probe = ctypes.CDLL(str(probe_library())).run_probe
    run_probe.restype = ctypes.c_char_p

    def run(name, data, first=0, second=0, *, grid=(1, 1, 1), threads=128, shared_bytes=2048, wrapped=True):
        pointer, sizes = ctypes.c_void_p(data.data_ptr()), (ctypes.c_int64 * 3)(*grid)
        error = run_probe(name.encode(), pointer, first, second, sizes, threads, shared_bytes, wrapped)
        if error is not None:
            raise RuntimeError(error.decode())
        return data

    return run
