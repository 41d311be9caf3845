"""The emulator runs right kernels, and refuses those that could go wrong on a GPU."""

import pytest
import torch

from tests.emulator import counted


def counting(count=256):
    return torch.arange(float(count))


@pytest.mark.parametrize("distance", [1, 64], ids=["warp", "block"])
def test_barriers_order_an_exchange(probe, distance):
    expected = counting(128)
    for _ in range(2):
        expected = expected + 2 * expected[torch.arange(128) ^ distance]
    assert torch.equal(probe("exchange", counting(128), distance), expected)


@pytest.mark.parametrize("removed", [1, 2], ids=["before-the-read", "before-the-next-write"])
@pytest.mark.parametrize(("distance", "barrier"), [(1, "__syncwarp"), (64, "__syncthreads")])
def test_a_removed_barrier_is_caught_in_every_order(probe, distance, barrier, removed):
    for _ in range(8):
        with pytest.raises(RuntimeError, match=f"race: .* shared byte .* no {barrier} between"):
            probe("exchange", counting(), distance, removed)


@pytest.mark.parametrize(("how", "message"), [(0, r"probes.cu:\d+ while .*probes.cu:\d+"), (1, "warp-wide.*finished")])
def test_divergence_is_caught(probe, how, message):
    with pytest.raises(RuntimeError, match=f"divergence: .*{message}"):
        probe("diverge", counting(), how)


def test_blocks_share_an_address_only_through_atomics(probe):
    assert probe("count_blocks", torch.zeros(1), 1, grid=(5, 3, 2)).item() == 30
    with pytest.raises(RuntimeError, match=r"race: reads global address .* written by another block"):
        probe("count_blocks", torch.zeros(1), 0, grid=(2, 1, 1))


def test_shared_memory_is_poisoned_for_each_block(probe):
    assert probe("read_shared", counting(), grid=(2, 1, 1)).isnan().all()


@pytest.mark.parametrize(("offset", "shared_bytes"), [(0, 508), (-1, 512)])
def test_shared_memory_has_bounds(probe, offset, shared_bytes):
    with pytest.raises(RuntimeError, match=f"out of bounds: .* of {shared_bytes} bytes of shared memory"):
        probe("read_shared", counting(), offset, threads=128 if offset == 0 else 1, shared_bytes=shared_bytes)


def test_a_misaligned_vector_is_refused(probe):
    assert probe("copy_vector", counting(), 4, -1)[128:132].tolist() == [4, 5, 6, 7]
    with pytest.raises(RuntimeError, match=r"misaligned address: .* multiple of 16"):
        probe("copy_vector", counting(), 2, -1)


@pytest.mark.parametrize(("start", "count", "expected"), [(1, 9, [1, 2, 3, 4]), (4, 3, [4, 5, 6, 0]), (4, 0, [0] * 4)])
def test_a_counted_load_takes_any_address(probe, start, count, expected):
    assert probe("copy_vector", counting(), start, count)[128:132].tolist() == expected


def test_an_asynchronous_copy_arrives_only_when_waited_for(probe):
    assert torch.equal(probe("stage", counting(), 0)[128:136], counting(8))
    early = probe("stage", counting(), 1)[128:136]
    assert torch.equal(early[:4], counting(4))
    assert early[4:].isnan().all()


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"threads": 1025}, "1 to 1024 threads"),
        ({"grid": (1, 65536, 1)}, "a grid has"),
        ({"grid": (1, 1, 65536)}, "a grid has"),
        ({"grid": (2**31, 1, 1)}, "a grid has"),
        ({"grid": (0, 1, 1)}, "a grid has"),
        ({"shared_bytes": 48 * 1024 + 1}, "opted in"),
    ],
)
def test_a_launch_past_the_limits_is_refused(probe, launch, message):
    with pytest.raises(RuntimeError, match=message):
        probe("count_blocks", counting(), 1, wrapped=False, **launch)


def test_the_launcher_counts_a_kernels_static_shared_memory(probe, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_EMULATED_STATIC_BYTES", "1024")
    for kib in (47, 48, 226):  # the most without opting in, just past that, and the most there is
        probe("scatter", counting(), 1, 1, threads=32, shared_bytes=kib * 1024)
    with pytest.raises(RuntimeError, match="static variables take 1024"):
        probe("scatter", counting(), 1, 1, threads=32, shared_bytes=226 * 1024 + 1)


@pytest.mark.parametrize(("gpu", "kib"), [("sm_80", 163), ("sm_86", 99), ("sm_90", 227)])
def test_the_launcher_opts_in_to_all_the_shared_memory_there_is(probe, monkeypatch, gpu, kib):
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", gpu)
    assert probe("read_shared", counting(), kib * 256 - 128, shared_bytes=kib * 1024)[:128].isnan().all()
    with pytest.raises(RuntimeError, match=f"needs {kib * 1024 + 1} bytes of shared memory; this GPU has {kib * 1024}"):
        probe("read_shared", counting(), shared_bytes=kib * 1024 + 1)


def test_the_launcher_skips_an_empty_grid_and_does_not_truncate_a_huge_one(probe):
    assert probe("count_blocks", torch.zeros(1), 1, grid=(3, 0, 1)).item() == 0
    with pytest.raises(RuntimeError, match=r"count_blocks needs a grid of \(4294967297, 1, 1\)"):
        probe("count_blocks", torch.zeros(1), 1, grid=(2**32 + 1, 1, 1))


@pytest.mark.parametrize("threads", [32, 96])
def test_reductions(probe, threads):
    values = torch.randperm(threads).float()
    sums, squares, maxima = probe("reduce", values.repeat(3), threads=threads).view(3, threads)
    assert (sums == values.sum()).all()
    assert (squares == values.square().sum()).all()
    assert torch.equal(maxima, values.view(-1, 4).amax(1).repeat_interleave(4))


@pytest.mark.parametrize(("name", "dtype"), [("BFloat16", torch.bfloat16), ("Float16", torch.float16)])
def test_conversions_round_as_torch_does(probe, name, dtype):
    every = torch.arange(2**16).to(torch.int16).view(dtype).double()
    ties = ((every[1:] + every[:-1]) / 2).float()
    values = torch.cat([every.float(), ties, ties.nextafter(2 * ties), torch.tensor([65519.9, 65520, 3.4e38, 1e-40])])
    rounded = probe(f"round_trip<{name}>", values.clone(), len(values))
    torch.testing.assert_close(rounded, values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("strides", "transactions", "conflicts"), [((1, 1), 4, 0), ((2, 2), 8, 1), ((8, 32), 32, 31), ((0, 33), 1, 0)]
)
def test_transactions_and_bank_conflicts_are_counted(probe, strides, transactions, conflicts):
    with counted() as launches:
        probe("scatter", counting(), *strides, threads=32, shared_bytes=8192)
    assert launches == [
        {"shared_bytes": 8192, "mma": 0, "requests": 1, "transactions": transactions, "conflicts": conflicts}
    ]
