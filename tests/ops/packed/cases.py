"""The packed operators have no gradient, so test_op.py stands in for the contract suite."""

import torch

from fusedops.ops.packed import ops

CASES = []


def call_each_packed_op():
    """For the tests that spoil valid calls."""
    for format, dtype in (("int8", torch.float32), ("bfloat16", torch.bfloat16)):
        x, hidden, width = torch.randn(3, 2, 5).to(dtype), torch.randn(20).to(dtype), torch.randn(5).to(dtype)
        first, last = (ops.pack_weight(torch.randn(shape).to(dtype), format) for shape in ((20, 5), (5, 20)))
        ops.unpack_weight(first, format, 20, 5, dtype)
        ops.packed_embedding(torch.tensor([19, 0, 7]), first, format, 20, 5, dtype)
        ops.packed_linear(x, first, hidden, format, 20)
        ops.packed_feedforward(x, first, hidden, first, hidden, last, width, width, width, format, 20, 5, "gelu", 1e-5)
        ops.packed_recurrence(x, x[0], x[1], first, first, hidden, hidden, None, None, format, "lstm")
