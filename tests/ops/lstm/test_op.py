"""What is particular to the LSTM's cell. tests/ops/recurrent has the time loop."""

import pytest
import torch

from tests.contract.case import convert
from tests.contract.checks import results
from tests.ops.lstm.cases import LSTM


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gate", [0, 1, 3], ids=["input", "forget", "output"])
def test_a_gate_left_ajar_passes_a_gradient(gate, dtype, device):
    """Either half type rounds sigmoid(9) to 1, but the memory is carried in float32 and does feel the rest."""
    arguments = LSTM.arguments(device, dtype, length=5, width=12)
    for name in ("weight_ih", "weight_hh", "bias_ih"):
        arguments[name].detach().split(12)[gate].zero_()
    arguments["bias_hh"].detach().split(12)[gate].fill_(9)
    loss_scale = 256  # keeps these gradients out of float16's subnormal numbers
    got = results(lambda **given: LSTM.function(**given) * loss_scale, arguments)
    exact = results(lambda **given: LSTM.reference(**given) * loss_scale, convert(arguments, dtype=torch.float64))
    got, exact = (grads["bias_hh"].split(12)[gate] for grads in (got, exact))
    assert (got - exact).norm() < 8 * torch.finfo(dtype).eps * exact.norm()


def test_the_memory_is_not_rounded_between_steps(device):
    """It gains 1 at each of 600 steps. In bfloat16 it would stop at 256."""
    arguments = {
        "input": torch.zeros(600, 1, 1),
        "hx": torch.zeros(1, 1, 1),
        "cx": torch.zeros(1, 1, 1),
        "weight_ih": torch.zeros(4, 1),
        "weight_hh": torch.zeros(4, 1),
        "bias_hh": torch.full([4], 50.0),
    }
    assert LSTM.function(**convert(arguments, device, torch.bfloat16), batch_sizes=None)[-1] == 600
