"""A build is compared with its formulas when it first meets a GPU. The emulator is that GPU."""

import dataclasses
import os
import shutil

import pytest
import torch

import fusedops
from fusedops.build import backends, cache
from fusedops.ops import _builtin, _proof, _trial
from fusedops.policy import devices
from tests.contract.checks import assert_identical, assert_same
from tests.emulator import EMULATED
from tests.nn.checks import patched_copy


class Faulty(type(EMULATED)):
    """The GRU's library, with wrong float32 activations in thread blocks that only its second trial reaches."""

    def recipe(self, name, sources):
        wrong = "#include <fusedops/detail/elementwise/activations.h>\n"
        wrong += "#define evaluate (sizeof(T) == 4 && blockIdx.x >= 4 ? 0.9f : 1) * evaluate\n"
        wrong += f"// {super().recipe(name, sources).ldflags}\n"  # the sound objects change with the headers
        planted = cache.store_source("faulty_gru", ".cu", f'{wrong}#include "cuda/gru/gru.cu"\n')
        return super().recipe(name, tuple(planted if path.name == "gru.cu" else path for path in sources))


FAULTY = Faulty("faulty", *dataclasses.astuple(EMULATED)[1:])


def meet(backend):
    """As a new process would."""
    _builtin.select_backend(backend)
    _builtin._builtins["gru"].unbind("cpu")


def call():
    return fusedops.gru(torch.ones(2, 6), [2], torch.ones(2, 6))


@pytest.fixture
def trials_run(monkeypatch, tmp_path):
    """With an empty record of proofs."""
    run, results = [], _trial.Trial.exact_results
    monkeypatch.setattr(_trial.Trial, "exact_results", lambda trial: run.append(trial.op) or results(trial))
    monkeypatch.setattr(_proof.cache, "entry_dir", entry_dir_in(tmp_path))
    monkeypatch.setattr(devices, "_failures", {})
    yield run
    _builtin._builtins["gru"].unbind("cpu")


def entry_dir_in(folder):
    usual = cache.entry_dir
    return lambda name, *key: folder / usual(name, *key).name if name.startswith("proof") else usual(name, *key)


def test_a_pass_is_kept_for_each_model_of_gpu(trials_run, monkeypatch):
    for gpu, proves in [("sm_90", True), ("sm_90", False), ("sm_86", True), ("sm_90", False)]:
        monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", gpu)
        meet(EMULATED)
        trials_run.clear()
        call()
        assert set(trials_run) == ({"gru", "gru_layer"} if proves else set())
        assert "cpu" in _builtin._builtins["gru"].bound


def test_a_cache_that_takes_no_record_is_no_obstacle(trials_run, tmp_path):
    shutil.rmtree(tmp_path)
    os.symlink("nowhere", tmp_path)
    expected = call()
    meet(EMULATED)
    torch.testing.assert_close(call(), expected)
    assert trials_run


def test_the_callers_generator_modes_and_hooks_are_left_alone(trials_run):
    meet(EMULATED)
    state, packed = torch.get_rng_state(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: None)
    with hooks, torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        call()
    assert trials_run and not packed
    assert_identical(torch.get_rng_state(), state)


def test_a_capture_puts_the_proof_off(trials_run, monkeypatch):
    meet(EMULATED)
    with monkeypatch.context() as capture:
        capture.setattr(_proof, "_is_capturing", lambda device: True)
        captured = call()
    assert not trials_run
    assert_identical(call(), captured)
    assert trials_run


def test_a_wrong_kernel_is_an_error_on_every_call(trials_run):
    meet(FAULTY)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"gru is wrong on the emulated sm_90 \(torch.float32, .*relative error"):
            call()
    assert trials_run.count("gru") == 2  # up to the fault, and only once
    meet(FAULTY)
    with pytest.raises(RuntimeError, match="FUSEDOPS_USE_FORMULA=cuda"):
        call()


def test_a_patched_model_warns_and_runs_its_original_code(trials_run):
    meet(FAULTY)
    stock, x = torch.nn.GRU(3, 4), torch.randn(5, 3)
    patched = patched_copy(stock)
    with pytest.warns(UserWarning, match="runs unfused, because fusedops' gru is wrong on the emulated sm_90"):
        assert_identical(patched(x), stock(x))
    assert not fusedops.patch(patched).fused


def test_a_gpu_of_another_model_is_left_until_it_is_used(trials_run, monkeypatch):
    other = {torch.device("cuda", 1): backends.Gpu("unproved GPU", 8.0)}
    gpus = EMULATED.gpus() | other
    monkeypatch.setattr(type(EMULATED), "gpus", lambda self: gpus)
    x = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    gradient = lambda: torch.autograd.grad(fusedops.gru(x, [3], x[:2]).sum(), x)  # noqa: E731
    expected = gradient()
    meet(EMULATED)
    assert_same(gradient(), expected)
    assert "cpu" not in _builtin._builtins["gru"].bound
