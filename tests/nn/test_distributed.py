"""Two real gloo processes on the loopback interface, against one process. ranks.py is what they run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedops
from tests.contract.checks import assert_identical, assert_same
from tests.nn import ranks
from tests.nn.ranks import RANKS, feedforward_results, feedforward_tensors, share

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    """For each scenario, what the two ranks got."""
    folder = tmp_path_factory.mktemp("ranks")
    commands = [[sys.executable, "-m", "tests.nn.ranks", str(rank), folder] for rank in range(RANKS)]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | LOOPBACK | {"FUSEDOPS_FUSE_SMALL": "1"})
        for command in commands
    ]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    saved = [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
    return {name: [each[name] for each in saved] for name in ranks.SCENARIOS}


def shares(whole, rank):
    return {name: share(name, tensor, rank) for name, tensor in whole.items()}


def test_data_parallel_training_is_fused_and_gives_one_process_s_gradients(by_rank):
    expected = ranks.train(*ranks.model_and_batch())["gradients"]
    for scenario, feedforwards in (("ddp", 4), ("patch shard", 4), ("shard patch", 4), ("patch shard unpatch", 3)):
        for got in by_rank[scenario]:
            assert_same(got["gradients"], expected)
            assert got["calls"] == {"feedforward": feedforwards, "gate_attention": 1, "gru": 1}, scenario
            assert not got.get("skipped")


def test_a_sharded_feedforward_equals_the_whole(by_rank):
    forms = ranks.FORMS | {"second order": {"second_order": True, **ranks.FORMS["post"]}}
    forms["compiled pre"] = forms["pre"]
    for name, options in forms.items():
        whole = feedforward_results(feedforward_tensors(), **options)
        for rank, got in enumerate(by_rank[name]):
            assert_same(got, shares(whole, rank))


def test_a_sharded_gated_feedforward_equals_the_whole(by_rank):
    for rank, got in enumerate(by_rank["gated"]):
        assert_same(got, shares(ranks.gated_results(), rank))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("name", ranks.LAYERS)
def test_a_sharded_layer_equals_the_whole(by_rank, name, hooked):
    out, grad_x, grad_weight = ranks.layer_results(name)
    for rank, got in enumerate(by_rank[name, hooked, 0.0]):
        assert_same(got, (out, grad_x, grad_weight.tensor_split(RANKS)[rank]))
    first, second = by_rank[name, hooked, 0.3]
    assert_identical(first[:2], second[:2])
    assert not torch.allclose(first[0], out)
    assert_same(by_rank[name, hooked, 0.3], by_rank[name, not hooked, 0.3])


def test_autocast_gives_the_dtypes_and_accuracy_of_the_whole(by_rank):
    tensors = feedforward_tensors(dtype=torch.float32)
    exact = feedforward_results(tensors, **ranks.FORMS["post"])
    whole = feedforward_results(tensors, ranks.autocast_feedforward, **ranks.FORMS["post"])
    for rank, got in enumerate(by_rank["autocast"]):
        for name, expected in shares(exact, rank).items():
            assert got[name].dtype == whole[name].dtype
            assert (got[name] - expected).norm() <= 2 * (whole[name] - exact[name]).norm(), name


def test_one_all_reduce_runs_in_each_direction_between_fused_halves(by_rank):
    forward = ["dropout_add_norm", "feedforward", "allreduce_", "dropout_add_norm"]
    backward = ["dropout_add_norm_grad", "feedforward_grad", "allreduce_", "dropout_add_norm_grad"]
    assert by_rank["calls"] == [forward + backward] * RANKS


def test_ranks_share_the_second_mask_and_not_the_first_however_they_are_seeded(by_rank):
    for seeding in ("same seed", "own seed"):
        for dtype in ranks.DROPOUT_DTYPES:
            out, other = by_rank[seeding, dtype]  # second mask * (first mask + 1)
            assert_identical(out, other)
            assert (out == 0).float().mean().item() == pytest.approx(0.5, abs=0.03)
            first, second = out.chunk(RANKS, dim=1)
            both_show = (first != 0) & (second != 0)
            assert (first == second)[both_show].float().mean().item() == pytest.approx(0.5, abs=0.07)


def test_replicated_tensors_get_the_same_gradients_with_dropout(by_rank):
    first, second = ({k: v for k, v in got.items() if k not in ranks.SHARDED_AXES} for got in by_rank["dropout"])
    assert_identical(first, second)


def test_checkpointing_and_compiling_draw_the_same_masks(by_rank):
    assert_same(by_rank["checkpointed"], by_rank["dropout"])
    assert_same(by_rank["compiled"], by_rank["seeds"])


def test_only_the_given_group_takes_part(by_rank):
    for got, error in by_rank["subgroup"]:
        assert_same(got, feedforward_results(feedforward_tensors()))
        assert "`process_group` must be a ProcessGroup that has this rank" in error


def test_a_ring_id_is_no_process_group():
    with pytest.raises(TypeError, match="`process_group` must be a ProcessGroup that has this rank, got 0"):
        fusedops.fused_feedforward(**feedforward_tensors(), process_group=0)


def test_the_torchrun_example():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "examples/tensor_parallel.py"]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=900)
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.7 * losses[0]
    assert "the 2 ranks' outputs differ by at most 0.0" in output.splitlines()
