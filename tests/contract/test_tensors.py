import re

import pytest
import torch

from tests.contract.case import floats
from tests.contract.checks import (
    DTYPES,
    MEDIUM,
    assert_as_accurate_as_torch,
    assert_same,
    gradients,
    results,
    upstream,
)
from tests.op_calls import RecordCalls

ERRORS = (RuntimeError, TypeError, ValueError, IndexError)


def surrounded(tensor, shape, view):
    """The tensor's values in a view of a larger one, with NaN everywhere else."""
    return view(tensor.new_full(shape, torch.nan)).copy_(tensor.detach())


LAYOUTS = {
    "reversed_axes": lambda t: surrounded(t, t.shape[::-1], lambda big: big.permute(*range(t.dim())[::-1])),
    "every_other": lambda t: surrounded(t, (*t.shape, 2), lambda big: big[..., 1]),
    "padded_rows": lambda t: surrounded(t, (*t.shape[:-1], t.shape[-1] + 3), lambda big: big[..., 2:-1]),
    "unaligned": lambda t: surrounded(t, (t.numel() + 2,), lambda big: big[1:-1].view(t.shape)),
    "expanded": lambda t: t.detach()[:1].expand_as(t),
}


def assert_close_in(dtype, got, expected):
    """Layouts may take different paths, which round differently."""
    for name, value in expected.items():
        slack = (64 if dtype.itemsize > 2 else 8) * torch.finfo(dtype).eps * max(value.abs().max().item(), 1)
        torch.testing.assert_close(got[name], value, atol=slack, rtol=0, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_alignment(case, layout, dtype, device):
    arguments = case.arguments(device, DTYPES[dtype], **MEDIUM)
    strided = {name: LAYOUTS[layout](value).requires_grad_() for name, value in floats(arguments).items()}
    dense = {name: value.detach().contiguous().clone().requires_grad_() for name, value in strided.items()}
    out, expected = case.function(**arguments | strided), case.function(**arguments | dense)
    grad_out = LAYOUTS[layout](upstream(out)) if out.dim() else upstream(out)
    assert_close_in(DTYPES[dtype], {"out": out}, {"out": expected})
    if dtype == "float32" or not case.has_kink(arguments):
        grads = gradients(out, strided, grad_out)
        assert_close_in(DTYPES[dtype], grads, gradients(expected, dense, grad_out.contiguous().clone()))


def test_gradient_of_sum(case, device):
    arguments = case.arguments(device, **MEDIUM)
    got, expected = (gradients(f(**arguments).sum(), arguments) for f in (case.function, case.reference))
    assert_same(got, expected)


def test_transposed_weight_is_not_copied(case, device):
    if case.flat_weights:
        pytest.skip("the weight is not used as a matrix")

    def copies(arguments):
        sizes = {arguments[name].numel() for name in case.weights}
        with torch.no_grad(), torch.autograd.profiler.profile(record_shapes=True) as profile:
            case.function(**arguments)
        events = [event for event in profile.function_events if event.name == "aten::copy_"]
        return sum(torch.Size(event.input_shapes[0]).numel() in sizes for event in events)

    arguments = case.arguments(device, torch.float32, **MEDIUM)
    transposed = {name: case.transpose(name, arguments[name]) for name in case.weights}
    assert copies(arguments | transposed) <= copies(arguments)


def test_offsets_are_64_bit(case, device):
    """Each weight in turn is spread over more than 2^31 elements, of which only the pages that it uses are touched."""
    arguments = case.arguments(device, torch.bfloat16)
    expected = results(case.function, arguments)
    for name in case.weights:
        weight = arguments[name].detach()
        axis = next(axis for axis, size in enumerate(weight.shape) if size > 2)
        strides = list(weight.stride())
        strides[axis] = 2**31 // (weight.shape[axis] - 2)
        spread = torch.empty_strided(weight.shape, strides, dtype=weight.dtype, device=device).copy_(weight)
        got = results(case.function, arguments | {name: spread})
        assert_close_in(torch.bfloat16, got, {key: value for key, value in expected.items() if key != name})


@pytest.mark.parametrize(
    "sizes",
    [{"batch": 0}, {"length": 0}, {"width": 0}, {"batch": 1}, {"length": 1}, {"batch": 1, "length": 1, "width": 1}],
    ids=lambda sizes: "-".join(f"{name}{size}" for name, size in sizes.items()),
)
def test_sizes_of_0_and_1(case, variant, sizes, device):
    assert_as_accurate_as_torch(case, case.arguments(device, **variant | sizes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nothing_given_or_saved_is_written_to(case, variant, dtype, device):
    arguments = case.arguments(device, DTYPES[dtype], **MEDIUM | variant) | dict(case.dropout or {})
    watched = []

    def bits(tensor):
        return tensor.detach().reshape(-1).view(torch.uint8)

    def watch(tensor):
        watched.append((tensor.detach(), bits(tensor).clone()))
        return tensor.detach()

    for value in filter(torch.is_tensor, arguments.values()):
        watch(value)
    with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
        out = case.function(**arguments)
    gradients(out, arguments, watch(upstream(out)))
    assert all(torch.equal(bits(tensor), before) for tensor, before in watched)


def test_mistakes_are_named(case, device):
    arguments = case.arguments(device, torch.float32)
    assert case.mistakes
    for mistake in case.mistakes:
        with pytest.raises(ERRORS, match=mistake.message):
            case.function(**arguments | mistake.change(arguments))


@pytest.mark.parametrize("wrong", [torch.int32, torch.float64, "meta"], ids=str)
def test_weight_of_another_dtype_or_device_is_refused(weighted_case, wrong):
    case = weighted_case
    arguments = case.arguments(dtype=torch.float32)
    name = case.weights[-1]
    arguments[name] = arguments[name].detach().to(wrong)
    if case.mixes_dtypes and wrong != "meta":
        torch.testing.assert_close(case.function(**arguments), case.reference(**arguments))
    else:
        with pytest.raises(ERRORS, match="weight" if "weight" in name else name):
            case.function(**arguments)


def wrong_values(value):
    """What a careless caller of torch.ops might pass in the place of a valid argument."""
    if torch.is_tensor(value):
        value = value.detach()
        yield from (None, value[None], value.flatten(), value.new_zeros(()), value.new_zeros(0))
        yield from (value.to(dtype) for dtype in (torch.float64, torch.float16, torch.int64, torch.uint8, torch.bool))
        for axis, size in enumerate(value.shape):
            yield from (value.narrow(axis, 0, size // 2).clone(), torch.cat([value, value], axis))
        if value.dtype in (torch.int32, torch.int64):
            yield from (-value, value + 1, torch.full_like(value, torch.iinfo(value.dtype).max))
    elif isinstance(value, list | tuple):
        yield from ([], [*value, *value], list(value[1:]))
        for index, item in enumerate(value):
            yield from ([*value[:index], wrong, *value[index + 1 :]] for wrong in wrong_values(item))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (0, -1, value + 1, 2**31 - 1, 2**62)
    elif isinstance(value, float):
        yield from (-1.0, 0.5, 2.0, float("inf"), float("nan"))
    elif isinstance(value, str):
        yield from ("", "unknown")
    else:
        yield torch.ones(1)


# Every value of these is valid, or they are the runtime's own. An epsilon is free beside no norm, or as in torch.
ANY_VALUE = re.compile(r".*(scale|epsilon)|eps|needs|version|layouts__|rule_tensors__")
# As many masks as one likes, of booleans too.
MASKS = ("mask", "score_masks", "score_biases")


def faults(value, wrong):
    """The ways in which `wrong` differs. Each argument has to refuse each way, in one call at least."""
    if isinstance(value, list):
        return {
            fault for pair in zip(value, wrong, strict=False) for fault in faults(*pair) if len(value) == len(wrong)
        }
    if torch.is_tensor(value) and torch.is_tensor(wrong):
        if wrong.is_floating_point() != value.is_floating_point():
            return {wrong.dtype}
        return {"shape"} if wrong.shape != value.shape else set()
    return {"value"} if type(value) in (int, float, str) and wrong is not value else set()


def is_free(name, fault, valid):
    if fault == "shape":  # nothing else fixes it
        return sum(torch.is_tensor(value) and value.dim() > 0 for value in valid) == 1
    if fault == "value":
        return bool(ANY_VALUE.fullmatch(name))
    return name in MASKS and (fault == torch.bool or fault.is_floating_point)


def test_each_argument_refuses_wrong_values_through_torch_ops(case, variant, device):
    """Every argument of every op, grad ops included, is made wrong in turn. The sanitizers watch those that run."""
    arguments = case.arguments(device, torch.float32, **variant) | dict(case.dropout or {})
    if device.type == "cuda" and "target" in arguments:
        pytest.skip("a target out of range stops a GPU, as in torch")
    with RecordCalls() as record:
        results(case.function, arguments)
    assert record.calls
    for call in record.calls:
        schema = call.op._schema.arguments
        # The dispatcher leaves out trailing arguments that have their default value.
        valid = [*call.args, *(argument.default_value for argument in schema[len(call.args) :])]
        for index, value in enumerate(valid):
            tried, refused = set(), set()
            for wrong in wrong_values(value):
                tried |= faults(value, wrong)
                try:
                    with torch.no_grad():
                        call.op(*valid[:index], wrong, *valid[index + 1 :], **call.kwargs)
                except ERRORS:
                    refused |= faults(value, wrong)
            name = schema[index].name
            missed = [fault for fault in tried - refused if not is_free(name, fault, valid)]
            assert not missed, f"`{name}` of {call.op._opname} takes any wrong {missed}"
