import pytest
import torch
import torch._functorch.config
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from benchmarks.harness.memory import peak_bytes
from tests.contract.case import floats
from tests.contract.checks import MEDIUM, assert_identical, assert_same, gradients, of_tensors, results, upstream
from tests.op_calls import RecordCalls


def seeded(function):
    def run(*args, **kwargs):
        with torch.random.fork_rng():
            torch.default_generator.manual_seed(3)
            if torch.cuda.is_available():
                torch.cuda.manual_seed(3)
            return function(*args, **kwargs)

    return run


def test_gradcheck(case, variant, device):
    arguments = case.arguments(device, **variant) | dict(case.dropout or {})
    assert torch.autograd.gradcheck(
        *of_tensors(seeded(case.function), arguments), fast_mode=True, check_forward_ad=True
    )


def test_gradgradcheck(case, variant):
    arguments = case.arguments(**variant) | dict(case.dropout or {})
    function, tensors = of_tensors(seeded(case.function), arguments)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, check_fwd_over_rev=True)


def test_jacobians_agree_every_way(case, device):
    """With dropout, this holds only if the tangents use the mask of the kernels."""
    arguments = case.arguments(device, length=2, width=4) | dict(case.dropout or {})
    function, (x,) = of_tensors(seeded(case.function), arguments, [case.data])
    expected = torch.autograd.functional.jacobian(function, x)
    assert_same(torch.func.jacfwd(function, randomness="same")(x), expected)
    assert_same(torch.autograd.functional.jacobian(function, x, vectorize=True), expected)


def test_hessian(case):
    arguments = case.arguments(length=2, width=4)
    (ours, (x,)), (reference, _) = (of_tensors(f, arguments, [case.data]) for f in (case.function, case.reference))
    with sdpa_kernel(SDPBackend.MATH):  # torch's fused attention has no second derivative
        expected = torch.autograd.functional.hessian(lambda x: reference(x).sin().sum(), x)
    assert_same(torch.func.hessian(lambda x: ours(x).sin().sum())(x), expected)


def test_backward_runs_twice(case, device):
    arguments = case.arguments(device, **MEDIUM) | dict(case.dropout or {})
    out = case.function(**arguments)
    assert_same(gradients(out, arguments, retain_graph=True), gradients(out, arguments))


def test_backward_runs_in_evaluation(dropout_case, device):
    arguments = dropout_case.arguments(device)
    evaluation = arguments | dict(dropout_case.dropout) | {"training": False}
    assert_same(results(dropout_case.function, evaluation), results(dropout_case.reference, evaluation))


def test_each_gradient_is_right_when_it_alone_is_needed(case, variant, device):
    arguments = case.arguments(device, **variant)
    expected = results(case.function, arguments)
    frozen = arguments | {name: value.detach() for name, value in floats(arguments).items()}
    for name, leaf in floats(arguments).items():
        out = case.function(**frozen | {name: leaf})
        grad = gradients(out, {name: leaf})[name] if out.requires_grad else torch.zeros_like(leaf)
        assert_same((out, grad), (expected["out"], expected[name]))


def test_gradients_of_frozen_weights_are_not_computed(weighted_case, device):
    """With few rows, the weights' gradients are much of what a step allocates. A loss may form them in its forward."""
    case = weighted_case
    arguments = case.arguments(device, torch.float32, batch=1, length=2, width=128)
    frozen = arguments | {name: arguments[name].detach() for name in case.weights}

    grad_out = upstream(case.function(**arguments))

    def peak(arguments):
        return peak_bytes(lambda: gradients(case.function(**arguments), arguments, grad_out), device)

    weight_bytes = sum(arguments[name].nbytes for name in case.weights)
    assert peak(frozen) <= peak(arguments) - weight_bytes // 2


def intermediates_alive_after(forward):
    with RecordCalls() as record:
        out = forward()
    tensors = [tensor for call in record.calls for tensor in tree_leaves(call.result) if torch.is_tensor(tensor)]
    storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.numel()}
    storages -= {StorageWeakRef(out.untyped_storage())}
    del record, tensors
    return out, [storage for storage in storages if not storage.expired()]


def test_nothing_is_kept_under_no_grad(case, device):
    arguments = case.arguments(device, **MEDIUM)
    with torch.no_grad():
        out, alive = intermediates_alive_after(lambda: case.function(**arguments))
    assert out.grad_fn is None
    assert not alive


def test_offloading_hooks_see_all_that_is_kept(case, device):
    arguments = case.arguments(device, **MEDIUM)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        out, alive = intermediates_alive_after(lambda: case.function(**arguments))
    assert not alive
    assert_same(gradients(out, arguments), gradients(case.function(**arguments), arguments))


def test_dropout_follows_the_seed_and_differs_between_calls(dropout_case, device):
    arguments = dropout_case.arguments(device, **MEDIUM) | dict(dropout_case.dropout)
    torch.manual_seed(1)
    first, second = dropout_case.function(**arguments), dropout_case.function(**arguments)
    torch.manual_seed(1)
    assert_identical(dropout_case.function(**arguments), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same(case, reentrant):
    arguments = case.arguments(**MEDIUM) | dict(case.dropout or {})
    function, tensors = of_tensors(case.function, arguments)

    def run(forward):
        torch.manual_seed(1)
        forward(*tensors).sin().sum().backward()
        grads = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in tensors]
        for tensor in tensors:
            tensor.grad = None
        return grads

    assert_same(run(lambda *tensors: checkpoint(function, *tensors, use_reentrant=reentrant)), run(function))


@torch._functorch.config.patch(donated_buffer=False)  # gradcheck runs one graph's backward several times
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_dropout_has_one_mask_for_forward_and_backward(dropout_case, checkpointed):
    arguments = dropout_case.arguments() | dict(dropout_case.dropout)
    function, tensors = of_tensors(dropout_case.function, arguments, [dropout_case.data])

    def forward(x):
        return checkpoint(function, x, use_reentrant=False) if checkpointed else function(x)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager_decomp_partition")
    assert not torch.equal(compiled(*tensors), compiled(*tensors))
    assert torch.autograd.gradcheck(seeded(compiled), tensors, fast_mode=True, check_undefined_grad=False)
