import ctypes

import pytest
import torch

from tests.emulator import probe_library

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]  # in the order of the C++ enum


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (131, 70), (1700, 33)], ids=str)
def test_sum_rows(shape, dtype, accumulate):
    """Small integers add up exactly in float32, and would not in a half type."""
    rows, cols = shape
    x = torch.randint(0, 8, (rows, 2 * cols + 1)).to(dtype)[:, 1::2]
    out = torch.ones(cols, dtype=torch.promote_types(dtype, torch.float32))
    x_pointer, out_pointer = ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(out.data_ptr())
    layout = (ctypes.c_int64 * 4)(*x.shape, *x.stride())
    library = ctypes.CDLL(str(probe_library()))
    library.run_sum_rows(x_pointer, DTYPES.index(dtype), layout, out_pointer, DTYPES.index(out.dtype), accumulate)
    assert torch.equal(out, x.sum(0, dtype=out.dtype) + accumulate)
