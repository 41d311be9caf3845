"""A backward pass that is compiled, after a forward pass that was not."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.compiled_backward import by_compiled_autograd, from_a_compiled_function
from tests.contract.checks import assert_same, of_tensors, upstream


@pytest.mark.parametrize(
    ("differentiate", "checkpointed"), [(by_compiled_autograd, False), (from_a_compiled_function, True)]
)
def test_it_gives_the_eager_gradients(case, differentiate, checkpointed):
    torch.compiler.reset()
    function, tensors = of_tensors(case.function, case.arguments() | dict(case.dropout or {}))

    def loss():
        torch.manual_seed(3)
        out = checkpoint(function, *tensors, use_reentrant=False) if checkpointed else function(*tensors)
        return (out * upstream(out)).sum()

    assert_same(differentiate(loss(), tensors), torch.autograd.grad(loss(), tensors))
