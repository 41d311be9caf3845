"""torch's own sample calls and error inputs, for the functions that stand in for torch.nn.functional's."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.op_calls import RecordCalls


def op_info(name):
    # Late, since the import takes seconds.
    from torch.testing._internal.common_methods_invocations import op_db

    found = [info for info in op_db if info.name == f"nn.functional.{name}" and not info.variant_test_name]
    if not found:
        pytest.skip(f"torch {torch.__version__} has no {name}")
    return found[0]


def assert_samples_match(name, function, device):
    """Outputs and gradients, in float64. Returns each sample with whether it reached a kernel."""
    info = op_info(name)
    outcomes = []
    for sample in info.sample_inputs(device.type, torch.float64, requires_grad=True):
        with RecordCalls() as record:
            got = _results(function, sample)
        torch.testing.assert_close(got, _results(info.op, sample), atol=1e-10, rtol=1e-10, equal_nan=True)
        outcomes.append((sample, bool(record.calls)))
    assert outcomes
    return outcomes


def assert_errors_match(name, function):
    errors = list(op_info(name).error_inputs("cpu"))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            function(sample.input, *sample.args, **sample.kwargs)


def _results(function, sample):
    args, kwargs = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad),
        ((sample.input, *sample.args), sample.kwargs),
    )
    leaves = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.requires_grad]
    out = function(*args, **kwargs)
    upstream = torch.linspace(0.5, 2, out.numel()).to(out).view_as(out)
    return out, torch.autograd.grad(out, leaves, upstream)
