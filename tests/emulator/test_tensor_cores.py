"""The emulated mma and ldmatrix against NVIDIA's own description of them, so that a kernel and the emulator cannot
agree on a wrong layout. The description is read from the CuTe headers in the package nvidia-cutlass."""

import ast
import importlib.util
import itertools
import re
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="module")
def cute():
    package = importlib.util.find_spec("cutlass_library")
    if package is None:
        pytest.skip("needs NVIDIA's headers: pip install --no-deps nvidia-cutlass")
    atoms = Path(package.origin).parent / "source/include/cute/atom"
    return (atoms / "mma_traits_sm80.hpp").read_text() + (atoms / "copy_traits_sm75.hpp").read_text()


def layout(cute, instruction, name):
    """One of an instruction's layouts, as a table from (lane, value) to an offset."""
    traits = cute[cute.index(f"_Traits<{instruction}>\n") :]
    base = re.match(r".*\n\s*: \w+_Traits<(\w+)>", traits)
    if base:
        return layout(cute, base[1], name)
    text = re.search(rf"using {name}\s*=([^;]*);", traits)[1].strip()
    if not text.startswith("Layout"):
        text = re.search(rf"using {text}\s*=([^;]*);", cute)[1]
    nested = re.sub(r"Layout|Shape|Stride|_|\s", "", text).replace("<", "[").replace(">", "]")
    lanes, values = (offsets(shape, stride) for shape, stride in zip(*ast.literal_eval(nested), strict=True))
    return lanes[:, None] + values


def offsets(shape, stride):
    """In CuTe, the first coordinate of a shape varies fastest."""
    if isinstance(shape, int):
        return torch.arange(shape) * stride
    result = torch.zeros(1, dtype=torch.int64)
    for part in zip(shape, stride, strict=True):
        result = (offsets(*part)[:, None] + result).flatten()
    return result


def small_integers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


@pytest.mark.parametrize(("name", "types"), [("BFloat16", "F32BF16BF16F32"), ("Float16", "F32F16F16F32")])
def test_mma_has_nvidias_layout(probe, cute, name, types):
    a, b, c = small_integers(16, 16), small_integers(8, 16), small_integers(16, 8) * 100

    def fragments(matrix, role):  # CuTe's offsets are column-major, in A [M, K], B [N, K] and C [M, N].
        return matrix.T.flatten()[layout(cute, f"SM80_16x8x16_{types}_TN", f"{role}Layout")]

    registers = torch.cat([fragments(a, "A"), fragments(b, "B"), fragments(c, "C")], dim=1)
    probe(f"mma_registers<{name}>", registers, threads=32)
    assert torch.equal(registers[:, 12:], fragments(c + a @ b.T, "C"))


@pytest.mark.parametrize(
    ("instruction", "transposed", "count"),
    [
        ("U32x2_LDSM_N", "false", 2),
        ("U32x4_LDSM_N", "false", 4),
        ("U16x4_LDSM_T", "true", 2),
        ("U16x8_LDSM_T", "true", 4),
    ],
)
def test_ldmatrix_has_nvidias_layout(probe, cute, instruction, transposed, count):
    source, destination = (
        layout(cute, f"SM75_{instruction}", name)[:, ::16] // 16 for name in ("SrcLayout", "DstLayout")
    )
    assert torch.equal(source[: 8 * count].flatten(), torch.arange(64 * count))
    received = probe(f"ldmatrix_registers<{transposed}, {count}>", torch.zeros(32, 2 * count), threads=32)
    assert torch.equal(received.long(), destination)


@pytest.mark.parametrize(("transpose_a", "transpose_b"), list(itertools.product([0, 1], repeat=2)))
def test_fragment_loaders_and_chained_products(probe, transpose_a, transpose_b):
    a, b, result = probe("chain_products", small_integers(3, 16, 16), transpose_a, transpose_b, threads=32)
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    assert torch.equal(result, a @ b @ b)
