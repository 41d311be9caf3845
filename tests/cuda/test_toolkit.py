"""Finding nvcc and choosing architectures, with stand-ins for the toolkit and the GPUs."""

import dataclasses
import re

import pytest
import torch

from fusedops.build import BuildError, backends, cuda, parts, prebuilt
from fusedops.build.recipe import Recipe
from fusedops.ops import _builtin, _sources


def toolkit(folder, major):
    for path in ("bin/nvcc", "include/cuda_runtime_api.h", f"lib/libcudart.so.{major}"):
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_text(f"#define CUDART_VERSION  {major}010\n")
    return folder


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """The compute capabilities of a machine with a CUDA 13 torch."""
    capabilities = [(9, 0)]
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(_sources, "PREBUILT", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", capabilities.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    return capabilities


def targets(flags):
    return [flag.rpartition("code=")[2] for flag in flags if flag.startswith("-gencode")]


@pytest.mark.parametrize(
    ("version", "advice"), [("13.0", "pip install 'cuda-toolkit"), ("12.8", "Install the CUDA toolkit 12.8")]
)
def test_a_gpu_without_nvcc_is_told_what_to_install_and_how_to_do_without(gpus, monkeypatch, version, advice):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(cuda, "_candidate_homes", list)
    with pytest.raises(BuildError, match=rf"(?s)nvcc.* not found.*{advice}.*FUSEDOPS_USE_FORMULA=cuda"):
        _builtin.library_path("feedforward", backends.CUDA)


def test_a_toolkit_of_another_major_version_is_passed_over(gpus, monkeypatch, tmp_path):
    homes = [toolkit(tmp_path / "old", 12)]
    monkeypatch.setattr(cuda, "_candidate_homes", lambda: homes)
    with pytest.raises(BuildError, match=re.escape(f"{homes[0]} is for CUDA 12")):
        cuda.find_home()
    homes.append(toolkit(tmp_path / "new", 13))
    assert cuda.find_home() == homes[1]


def test_the_toolkit_from_pypi_is_found_and_linked(gpus, monkeypatch, tmp_path):
    home = toolkit(tmp_path / "nvidia/cu13", 13)
    record = tmp_path / "nvidia_cuda_nvcc-13.0.88.dist-info/RECORD"
    record.parent.mkdir()
    record.write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    for variable in ("CUDA_HOME", "CUDA_PATH", "LIBRARY_PATH"):
        monkeypatch.delenv(variable, raising=False)
    assert cuda.find_home() == home
    assert (tmp_path / cuda.link_environment()["LIBRARY_PATH"] / "libcudart.so").samefile(home / "lib/libcudart.so.13")

    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path / "chosen", 13)))
    assert cuda.find_home() == tmp_path / "chosen"


@pytest.fixture
def nvcc(gpus, monkeypatch, tmp_path):
    """One that knows the GPUs from 7.5 to 12.0."""
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path / "toolkit", 13)))
    known = " ".join(f"compute_{each}" for each in (75, 80, 86, 90, 100, 120))
    cuda.find_nvcc().write_text(f"#!/bin/sh\necho {known}\n")
    cuda.find_nvcc().chmod(0o755)


@pytest.mark.parametrize(
    ("listed", "present", "here", "in_a_wheel"),
    [
        ("", [(9, 0), (8, 6), (9, 0)], "sm_86 sm_90", None),
        ("", [(7, 5)], "sm_75", None),
        ("7.0 7.5 9.0a;12.0+PTX", [(9, 0)], "compute_120 sm_120 sm_75 sm_90a", None),
        ("8.0", [(8, 6)], "sm_80", None),
        ("8.0", [(9, 0)], "sm_80 sm_90", "sm_80"),
        ("Turing", [(9, 0)], "compute_75 sm_75 sm_90", "compute_75 sm_75"),
        ("Ampere;Hopper", [], "sm_80 compute_86 sm_86 compute_90 sm_90", None),
        ("", [(13, 0)], "compute_120", None),
        ("", [(10, 3), (9, 0)], "compute_100 sm_90", None),
    ],
)
def test_architectures_follow_the_list_the_gpus_and_nvcc(gpus, nvcc, monkeypatch, listed, present, here, in_a_wheel):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    gpus[:] = present
    recipe = _sources.recipe_for("feedforward", backends.CUDA)
    assert set(targets(recipe.nvcc_flags())) == set(here.split())
    for_wheel = dataclasses.replace(recipe, to_run_here=False)
    assert set(targets(for_wheel.nvcc_flags())) == set((in_a_wheel or here).split())


def test_an_unknown_name_in_the_list_is_refused(gpus, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_90")
    with pytest.raises(BuildError, match=r"such as '8.0;9.0\+PTX', or names such as 'Ampere', got 'sm_90'"):
        _builtin.library_path("feedforward", backends.CUDA)


@pytest.mark.parametrize("listed", ["", "8.0"])
def test_a_gpu_too_old_for_the_built_in_kernels_is_told_so(gpus, monkeypatch, listed):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    gpus[:] = [(7, 0)]
    with pytest.raises(BuildError, match=r"(?s)capability 7.5 or more, got 7.0.*FUSEDOPS_USE_FORMULA=cuda"):
        _builtin.library_path("feedforward", backends.CUDA)


def test_an_amd_gpu_is_not_told_to_install_nvcc(gpus, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(BuildError, match=r"(?s)ROCm.*FUSEDOPS_USE_FORMULA=cuda"):
        _builtin.library_path("feedforward", backends.CUDA)


@pytest.mark.parametrize(
    ("built_for", "version", "present", "usable"),
    [
        ("8.0;9.0", "13.2", [(8, 6), (9, 0)], True),
        ("8.0;9.0", "12.8", [(9, 0)], False),
        ("8.0;9.0", "13.0", [(9, 0), (12, 0)], False),
        ("9.0+PTX", "13.0", [(12, 0)], True),
        ("8.6+PTX", "13.0", [(8, 0)], False),
        ("7.5+PTX", "13.0", [(7, 5)], True),
        ("7.5+PTX", "13.0", [(8, 0)], False),
        ("10.0f", "13.0", [(10, 3)], True),
        ("10.0a+PTX", "13.0", [(10, 3)], False),
    ],
)
def test_a_prebuilt_library_is_used_only_where_it_can_run(
    gpus, monkeypatch, tmp_path, built_for, version, present, usable
):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", built_for)
    library = tmp_path / f"{prebuilt.module_name('gru', backends.CUDA)}.abi3.so"
    library.touch()
    monkeypatch.setattr(torch.version, "cuda", version)
    gpus[:] = present
    assert _sources.find_prebuilt("gru", backends.CUDA) == (library if usable else None)


def test_only_a_real_architecture_flag_replaces_ours(nvcc, tmp_path):
    sources = (tmp_path / "op.cu",)
    assert targets(Recipe("search", sources, include_paths=(tmp_path / "research",)).nvcc_flags()) == ["sm_90"]
    assert targets(Recipe("op", sources, cuda_cflags=("-arch=sm_80",)).nvcc_flags()) == []


def test_every_built_in_kernel_states_its_launch_bounds():
    """Without them nvcc may use more registers than a block can have, which no emulator would notice."""
    sources = {path: path.read_text() for root in (_sources.CSRC, parts.SOURCE_DIR) for path in root.rglob("*.cu*")}
    assert any("__global__" in text for text in sources.values())
    assert not [
        path for path, text in sources.items() if re.search(r"__global__(?!\s+(void\s+)?__launch_bounds__)", text)
    ]
