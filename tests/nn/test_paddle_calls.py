"""Paddle's whole calls, with the arguments that change no value."""

import pytest
import torch

import fusedops
from tests.contract.checks import assert_identical
from tests.nn.checks import sample


def test_feedforward_takes_all_twenty_arguments_by_position():
    tensors = sample(2, 3, 4), sample(4, 6), sample(6, 4), sample(6), *(sample(4) for _ in range(5))
    options = 0.5, 0.5, "gelu", 1e-5, 1e-5, True, False, "upscale_in_train"
    branch = fusedops.fused_feedforward(*tensors, *options, -1, False, "ffn")
    assert_identical(branch, fusedops.fused_feedforward(*tensors, *options, add_residual=False))
    whole = fusedops.fused_feedforward(*tensors, *options, ring_id=-1, name=None)
    torch.testing.assert_close(whole, tensors[0] + branch)


@pytest.mark.parametrize("ring_id", [0, 3, -2, None, False, "-1", torch.tensor([-1, -1])], ids=repr)
def test_another_ring_id_names_process_group(ring_id):
    with pytest.raises(ValueError, match=r"`ring_id` must be -1, got .*`process_group`"):
        fusedops.fused_feedforward(sample(3, 4), sample(4, 6), sample(6, 4), ring_id=ring_id)


def test_gru_takes_is_test():
    arguments = sample(5, 6), [2, 3], sample(2, 6)
    assert_identical(fusedops.gru(*arguments, is_test=True), fusedops.gru(*arguments))
