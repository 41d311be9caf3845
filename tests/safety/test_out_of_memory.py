"""Callers such as accelerate's batch-size finder know a failed allocation by torch's own type and text."""

import pytest
import torch

import fusedops


def test_a_failed_allocation_raises_torchs_own_error(device):
    """The two weights are views of one number, but their product needs a petabyte."""
    x, one = torch.ones(2**12, 1, device=device, requires_grad=True), torch.ones(1, 1, device=device)
    with pytest.raises(RuntimeError) as theirs:
        x.new_empty(2**12, 2**36)
    with pytest.raises(RuntimeError, match=r"can't allocate memory|CUDA out of memory") as ours:
        fusedops.fused_feedforward(x, one.expand(1, 2**36), one.expand(2**36, 1), training=False)
    assert ours.type is theirs.type
