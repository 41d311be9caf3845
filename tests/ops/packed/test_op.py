import itertools

import pytest
import torch
import torch.nn.functional as F

from fusedops.ops.packed import ops

pytestmark = pytest.mark.cpu_kernels

FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Rows, inputs and outputs, across the edges of a word, a tile, a panel, a block and a stretch.
SIZES = [(1, 1, 1), (2, 3, 17), (7, 33, 64), (13, 130, 100), (0, 8, 16), (5, 1025, 129), (203, 1601, 65), (431, 64, 48)]


def linear(x, weight, bias, format):
    return ops.packed_linear(x, ops.pack_weight(weight, format), bias, format, len(weight))


def round_trip(weight, format):
    return ops.unpack_weight(ops.pack_weight(weight, format), format, *weight.shape, weight.dtype)


@pytest.mark.parametrize("format", FLOATS)
def test_float_formats_keep_every_value(format, device):
    limits = torch.finfo(FLOATS[format])
    for _, inputs, outputs in SIZES:
        weight = torch.randn(outputs, inputs).to(FLOATS[format])
        special = torch.tensor([torch.inf, -0.0, limits.max, limits.tiny / 4])[: weight.numel()]
        weight.view(-1)[: len(special)] = special
        for given in (weight, weight.t().contiguous().t()):
            assert torch.equal(round_trip(given, format).view(torch.uint8), weight.view(torch.uint8))


def test_int8_rounds_each_row_to_its_own_nearest_step(device):
    for _, inputs, outputs in SIZES:
        weight = torch.randn(outputs, inputs) * 10.0 ** torch.randint(-20, 20, (outputs, 1))
        weight[outputs // 2] = 0
        rounded = round_trip(weight, "int8")
        assert ((rounded - weight).abs() <= 0.501 * weight.abs().amax(1, keepdim=True) / 127).all()
        torch.testing.assert_close(round_trip(rounded, "int8"), rounded, rtol=1e-6, atol=0)


def test_the_bytes_are_the_same_on_every_back_end(device):
    """Pickles hold them."""
    weight = torch.randint(-127, 128, (32, 8)).float()
    weight[:, 0] = 127

    def in_panels(rows):
        return rows.view(2, 16, -1).transpose(1, 2).flatten().view(torch.uint8)

    words = torch.cat([torch.ones(32, 1), (weight + 128).to(torch.uint8).view(torch.float32)], 1)
    expected = {"float32": weight, "float16": weight.half(), "bfloat16": weight.bfloat16().view(torch.int32)}
    for format, rows in (expected | {"int8": words.view(torch.int32)}).items():
        assert torch.equal(ops.pack_weight(weight, format), in_panels(rows))


@pytest.mark.parametrize("format", FLOATS)
def test_a_float_product(format, device):
    for (rows, inputs, outputs), has_bias in itertools.product(SIZES, (False, True)):
        x, weight, bias = (
            torch.randn(shape).to(FLOATS[format]) for shape in ((rows, inputs), (outputs, inputs), outputs)
        )
        exact = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
        got = linear(x, weight, bias if has_bias else None, format)
        torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps, atol=1e-6 * (inputs + 10))


@pytest.mark.parametrize("dtype", FLOATS.values())
def test_an_int8_product_is_within_the_rounding_of_its_input(dtype, device):
    for rows, inputs, outputs in SIZES:
        x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
        x[::3, inputs // 2] = 300
        x, bias, weight = x.to(dtype), bias.to(dtype), round_trip(weight, "int8")
        exact = F.linear(x.double(), weight.double(), bias.double())
        # Each element is off by at most half a step, so a sum's errors have a spread of 0.29 steps times the norm.
        steps = x.double().abs().amax(1, keepdim=True) / 127
        allowed = 2.5 * steps * weight.norm(dim=1) + torch.finfo(dtype).eps * exact.abs() + 1e-5
        assert ((linear(x, weight, bias, "int8") - exact).abs() <= allowed).all()


def test_an_outlier_leaves_the_rest_of_its_row_accurate(device):
    x, weight = torch.randn(9, 512), round_trip(torch.randn(64, 512), "int8")
    x[:, 7], weight[:, 7] = 500, 0  # at one step of 500 / 127, nearly all else would round to zero
    exact = F.linear(x, weight)
    assert (linear(x, weight, None, "int8") - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_does_not_saturate(sign, device):
    for inputs in (4, 1024, 140_000):
        got = linear(torch.full((7, inputs), float(sign)), torch.ones(20, inputs), None, "int8")
        torch.testing.assert_close(got, torch.full((7, 20), float(sign * inputs)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("format", ["float32", "int8"])
def test_a_row_depends_on_no_other(format, device):
    x, weight = torch.randn(200, 1100) ** 3 * 10.0 ** torch.randint(-9, 9, (200, 1)), torch.randn(70, 1100)
    x[3, 5], x[4, 1099], x[5] = torch.nan, torch.inf, 0
    together = linear(x, weight, None, format)
    assert together[3].isnan().all() and not together[4].isfinite().any() and not together[5].any()
    for row in (0, 2, 6, 101, 199):
        assert torch.equal(linear(x[row], weight, None, format), together[row])


def test_rows_are_looked_up(device):
    weight, indices = torch.randn(37, 21), torch.tensor([[36, 0, 16], [15, 0, 31]])
    for format in (*FLOATS, "int8"):
        packed = ops.pack_weight(weight, format)
        got = ops.packed_embedding(indices, packed, format, 37, 21, torch.float32)
        assert torch.equal(got, round_trip(weight, format)[indices])
        for index in (-1, 37):
            with pytest.raises((IndexError, RuntimeError), match=f"at row {index}"):
                ops.packed_embedding(torch.tensor([index]), packed, format, 37, 21, torch.float32)


def test_wrong_calls(device):
    packed = ops.pack_weight(torch.ones(20, 8), "int8")
    calls = {
        "one of float32, bfloat16, float16, int8, got 'int4'": lambda: ops.pack_weight(torch.ones(2, 2), "int4"),
        "infinity or a NaN": lambda: ops.pack_weight(torch.tensor([[1, torch.nan]]), "int8"),
        "`weight` must have 512 bytes .* got 384": lambda: ops.packed_linear(torch.ones(9), packed, None, "int8", 20),
        "got float64": lambda: ops.packed_linear(torch.ones(8).double(), packed, None, "int8", 20),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
