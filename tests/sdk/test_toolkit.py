"""<fusedops/cpu.h> and <fusedops/cuda.h>, as a plugin's author meets them."""

import functools
import math
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops.build import backends, cache, parts
from fusedops.build.recipe import Recipe
from fusedops.build.user_recipe import for_backend
from tests import emulator
from tests.contract.checks import threads
from tests.sdk.libraries import PLUGINS, QUICK, ROOT

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# The CUDA kernel is attached to the CPU, whose tensors the emulator takes.
EMULATED = f"""
#include <fusedops/extension.h>
FUSEDOPS_OP(softmax).Inputs({{"x: [R, C]"}}).Outputs({{"out: [R, C]"}});
#define Cuda Cpu
#include "{ROOT}/examples/fast_kernels/softmax.cu"
"""


@functools.cache
def toolkit_for(backend):
    name = f"fusedops_toolkit_user_{backend.name}"
    if backend == emulator.EMULATED:
        options = {
            "extra_include_paths": [emulator.HERE / "include"],
            "extra_ldflags": [str(emulator.runtime_object())],
        }
        return fusedops.load_inline(name, EMULATED, extra_cflags=[*QUICK, "-fno-strict-aliasing"], **options)
    if backend == backends.CUDA:
        return fusedops.load(name, sorted(ROOT.glob("examples/fast_kernels/softmax.c*")))
    with mock.patch.dict(os.environ, FUSEDOPS_CPU_ISA=backend.name):
        return fusedops.load(name, PLUGINS / "toolkit.cpp", extra_cflags=QUICK)


@pytest.fixture
def kit(backend):
    return toolkit_for(backend)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 1), (3, 13), (12, 3001)], ids=str)
def test_softmax(kit, device, dtype, shape):
    """All below zero, so that a lane past the end would win the maximum."""
    x = (torch.randn(shape) - 200).to(device, dtype)
    torch.testing.assert_close(kit.softmax(x), x.double().softmax(-1).to(dtype))


@pytest.mark.cpu_kernels
class TestCpu:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("format", ["float32", "bfloat16", "float16", "int8"])
    def test_a_packed_product(self, kit, format, dtype):
        """Each format holds -1, 0 and 1 exactly."""
        for rows, inputs, outputs in ((3, 7, 5), (210, 1101, 150)):
            shapes = (inputs, rows), (inputs, outputs), (outputs, 1), (outputs, rows)
            x, weight, bias, start = (torch.randint(-1, 2, shape).float().t() for shape in shapes)
            expected = start + F.linear(x, weight, bias[0]) + torch.arange(rows)[:, None] - torch.arange(outputs)
            got = kit.packed_product(*(each.to(dtype) for each in (x, weight, bias[0], start)), format)
            torch.testing.assert_close(got.float(), expected, atol=1e-3, rtol=torch.finfo(dtype).eps)

    @pytest.mark.parametrize(
        ("shape", "count", "message"),
        [
            ((2, 2**61), 1, r"`x` is too large: .*\[2, 2305843009213693952\]"),
            ((0, 2**61), 1, "`x` is too large"),
            ((2**24, 2**24), 2**16, "too large: 16777216 x 16777216 x 65536"),
            ((1, 1), 2**61, "too large: 2305843009213693952 x 8"),
            ((1, 1), -1, "-1 x 8 is not between 0 and"),
        ],
    )
    def test_sizes_do_not_wrap_around(self, kit, shape, count, message):
        assert kit.fill_scratch(torch.ones(2, 3), 5) == 30
        with pytest.raises(RuntimeError, match=f"fill_scratch: .*{message}"):
            kit.fill_scratch(torch.ones(()).expand(shape), count)

    def test_each_step_of_the_example_agrees(self, kit):
        x = torch.randn(40, 1001)
        for step in (kit.with_scalars, kit.with_threads, kit.with_vectors):
            torch.testing.assert_close(step(x), x.softmax(-1))

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("sizes", [(1, 5, 3), (4, 0, 3), (130, 70, 131)], ids=str)
    def test_a_product_with_an_epilogue(self, kit, dtype, sizes):
        rows, depth, cols = sizes
        arguments = [torch.randn(shape).to(dtype) / 2 for shape in ((rows, depth), (cols, depth), (cols,))]
        expected = F.silu(F.linear(*(each.double() for each in arguments)))
        torch.testing.assert_close(kit.linear_silu(*arguments), expected.to(dtype))

    @pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
    @pytest.mark.parametrize("cols", [1, 7, 30, 61])
    def test_a_deep_and_narrow_product(self, kit, dtype, cols):
        """It is formed transposed. Sums of -1, 0 and 1 are exact until they are stored."""
        a, b, start = (torch.randint(-1, 2, shape).double() for shape in ((1030, 512), (1030, cols), (512, cols)))
        for count in (1, 4):
            with threads(count):
                got = kit.add_weight_gradient(a.to(dtype), b.to(dtype), start.to(dtype))
            assert torch.equal(got, (start + a.t() @ b).to(dtype))

    def test_a_product_names_shapes_that_do_not_fit(self, kit):
        # What std::invalid_argument becomes is torch's choice, and in 2.16 it is a RuntimeError.
        with pytest.raises((ValueError, RuntimeError), match=r"cannot multiply \[2, 3\] by \[2, 3\]"):
            kit.misshapen_product(torch.ones(6))

    def test_threads_share_a_sum_that_float16_could_not_keep(self, kit):
        x = torch.rand(5000, 19).half()
        torch.testing.assert_close(kit.column_roots(x), x.double().sqrt().sum(0).half())

    def test_exp_over_its_whole_range(self, kit):
        x = torch.cat([torch.linspace(-86, 88.7, 999), torch.tensor([-math.inf, -200, 89, 1e9, math.inf, math.nan])])
        torch.testing.assert_close(kit.exponential(x), x.exp(), rtol=1e-6, atol=0, equal_nan=True)

    @pytest.mark.parametrize(("col", "count"), [(0, 1), (5, 1100), (2**40 + 3, 9)])
    def test_random_bits_depend_on_the_position_alone(self, kit, col, count):
        drawn, defined = kit.draws(torch.ones(1), col, count)
        assert torch.equal(drawn, defined)

    def test_running_out_of_memory_is_torchs_own_error(self, kit):
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            kit.draws(torch.ones(1), 0, 2**50)

    @pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="AddressSanitizer's builds reuse nothing")
    def test_libraries_share_one_scratch_stack(self, kit, tmp_path):
        twin = tmp_path / "twin.so"
        twin.write_bytes(kit.path.read_bytes().replace(b"toolkit_user", b"toolkit_twin"))
        x = torch.zeros((), dtype=torch.float64)
        assert fusedops.load_library(twin, only=["scratch_address"]).scratch_address(x) == kit.scratch_address(x)


@pytest.mark.parametrize("jobs", ["", "1"])
def test_an_expected_part_is_compiled_ahead_and_linked_only_if_it_is_called(own_cache, tmp_path, monkeypatch, jobs):
    monkeypatch.setenv("MAX_JOBS", jobs)
    monkeypatch.setattr(parts, "SOURCE_DIR", tmp_path)
    for name, text in {"spare": "int fusedops_part_spare = 1;", "broken": "#error planted"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "part.cpp").write_text(text)
    source = cache.store_source("caller", ".cpp", "void nothing() {}")

    def build(part):
        return cache.build(for_backend(Recipe(part, (source,), expected_parts=(part,)), backends.BASELINE))

    assert parts.named_in([build("spare")]) == set()
    assert parts.named_in(own_cache.glob("*/*.o")) == {"spare"}
    with pytest.raises(fusedops.BuildError, match="planted"):
        build("broken")
    assert not list(own_cache.glob("*/build-*"))


def test_a_part_is_compiled_once_and_only_if_it_is_called(own_cache, tmp_path, monkeypatch):
    sources = tmp_path / "src"
    shutil.copytree(parts.SOURCE_DIR, sources)
    monkeypatch.setattr(parts, "SOURCE_DIR", sources)
    text = "#include <fusedops/cpu.h>\nvoid draw(uint16_t* out) { fusedops::cpu::random_bits(1, 2, 3, 4, out); }"
    source = cache.store_source("caller", ".cpp", text)

    def build(name, *flags):
        cache.build(for_backend(Recipe(name, (source,), flags), backends.BASELINE))
        return {path: path.stat().st_mtime_ns for path in own_cache.glob("*/*.o")}

    first = build("first")
    assert [parts.named_in([path]) for path in first] == [{"random"}]
    assert build("second", "-O1") == first
    with (sources / "random/draws.cpp").open("a") as file:
        file.write("#error edited\n")
    with pytest.raises(fusedops.BuildError, match="edited"):
        build("first")
