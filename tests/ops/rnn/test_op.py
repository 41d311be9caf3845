import pytest
import torch

import fusedops
from benchmarks.harness.memory import saved_bytes
from tests.contract.checks import assert_same, results
from tests.ops.recurrent import layers
from tests.ops.rnn.cases import RNN


def test_it_keeps_one_state_more_than_torch():
    x = torch.randn(9, 4, 6, requires_grad=True)
    ours, torchs = (
        saved_bytes(lambda layer=layer: layer(x), (x, *layer.parameters()))
        for layer in (fusedops.nn.RNN(6, 10), torch.nn.RNN(6, 10))
    )
    assert ours <= torchs + torch.empty(4, 10).nbytes


def test_its_results_may_be_changed_in_place():
    def zero_some(layer, x):
        out, last = layer(x)
        out[0], last[:, 0] = 0, 0
        return layers.as_one_tensor(out, last)

    ours, torchs = fusedops.nn.RNN(6, 10).double(), torch.nn.RNN(6, 10).double()
    ours.load_state_dict(torchs.state_dict())
    arguments = {"x": torch.randn(9, 4, 6, dtype=torch.float64, requires_grad=True)}
    assert_same(*(results(zero_some, arguments | {"layer": layer}) for layer in (ours, torchs)))


@pytest.mark.parametrize("options", [{}, *RNN.variants.values()])
def test_the_op_that_stored_programs_name(options, device):
    def old(**arguments):
        return layers.as_one_tensor(*torch.ops.fusedops.rnn_layer(**arguments))

    arguments = RNN.arguments(device, batch=5, length=4, **options)
    assert_same(results(old, arguments), results(RNN.reference, arguments))
    assert hasattr(torch.ops._fusedops_rnn_layer_574bd3753b38ec70, "rnn_layer")
