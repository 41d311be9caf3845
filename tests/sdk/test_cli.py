"""`python -m fusedops`."""

import hashlib
import zipfile
from pathlib import Path

import pytest
import torch

import fusedops
from fusedops import _instruction_sets
from fusedops.cli import main
from fusedops.runtime.stored.binary import open_binary
from tests.sdk.libraries import finish, start_python


@pytest.mark.slow
def test_a_new_package_builds_a_wheel_that_passes_its_test_without_a_compiler(tmp_path, monkeypatch):
    project = tmp_path / "my projects" / "my_op"
    assert main(["new", "--language", "cpp", str(project)]) == 0
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    finish(start_python("-c", build, cwd=project))

    (wheel,) = (project / "dist").glob("my_op-*-abi3-*.whl")
    installed = tmp_path / "installed"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed)
    assert (installed / "my_op" / "csrc" / "my_op.cpp").is_file()
    (project / "tests").rename(installed / "checks")
    monkeypatch.setenv("CXX", "no-such-compiler")
    finish(start_python("-m", "pytest", "-p", "no:hypothesispytest", "checks", cwd=installed))
    _the_best_build_is_chosen(installed / "my_op", monkeypatch)


def _the_best_build_is_chosen(package, monkeypatch):
    builds = {name: package / _instruction_sets.named_for("_C.abi3.so", name) for name in _instruction_sets.buildable()}
    assert set(package.glob("*.so")) == set(builds.values())
    for name in _instruction_sets.runnable():
        monkeypatch.setenv("FUSEDOPS_CPU_ISA", name)
        assert open_binary(builds["baseline"]).digest == hashlib.sha256(builds[name].read_bytes()).hexdigest()[:16]
        assert (f"instructions={name};".encode() in builds[name].read_bytes()) == (name != "baseline")
    if "avx2" in _instruction_sets.runnable():
        monkeypatch.setenv("FUSEDOPS_CPU_ISA", "avx2")
        builds["avx2"].unlink()
        with pytest.warns(UserWarning, match="is missing, so a slower build"):
            open_binary(builds["baseline"])


@pytest.mark.parametrize("name", ["my-op", "2x", "class", "torch", "json", "aten", "op_", "é"])
def test_new_refuses_a_name_that_would_not_work(tmp_path, capsys, name):
    assert main(["new", str(tmp_path / name)]) == 1
    assert repr(name) in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_new_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "setup.py").write_text("precious")
    assert main(["new", str(tmp_path / "mine")]) == 1
    assert "exists already" in capsys.readouterr().err
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["precious"]


def test_inspect(ops, capsys):
    assert main(["inspect", str(ops.path)]) == 0
    printed = capsys.readouterr().out
    assert "torch.ops.fusedops_features.linear\n" in printed
    assert "linear(x: [..., K], weight: [K, N], Optional(bias: [N])) -> out: [..., N]" in printed
    assert "cube_double_grad(" in printed

    assert main(["inspect", __file__]) == 1
    assert "not a fusedops plugin" in capsys.readouterr().err


def test_doctor(capsys, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert all(subject in printed for subject in (torch.__version__, "compiler", "CUDA", "instruction set", "cache"))

    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("FUSEDOPS_CPU_ISA", "mmx")
    assert main(["doctor"]) == 1
    compiler, instructions = (line for line in capsys.readouterr().out.splitlines() if line.startswith("FIX"))
    assert "Install one with" in compiler and "FUSEDOPS_CPU_ISA" in instructions


def test_build_leaves_nothing_for_a_first_call_to_compile(capsys, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert main(["build", "gru"]) == 0
    assert Path(capsys.readouterr().out.split(": ")[1].strip()).is_file()
    call = "import fusedops, torch; fusedops.gru(torch.ones(1, 3), [1], torch.ones(1, 3))"
    assert finish(start_python("-c", call)) == ""

    assert main(["build", "gru", "lstn"]) == 1
    assert "no operator 'lstn'" in capsys.readouterr().err


def test_a_build_for_the_cpu_says_nothing_of_cuda(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    cuda_torch = "import torch; torch.version.cuda = '13.0'; torch.cuda._is_compiled = lambda: True"
    cuda_torch += "; torch.cuda.is_available = lambda: False"
    code = f"{cuda_torch}; from fusedops.build import toolchain; print(toolchain.cpp_extension().CUDA_HOME)"
    assert finish(start_python("-c", code)).strip() == str(tmp_path)


def test_cache_lists_and_clears_only_its_own_entries(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes").mkdir()
    source = fusedops.build.cache.store_source("mine", ".cpp", "int x;")
    assert main(["cache", "list"]) == 0
    assert source.parent.name in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert not source.exists() and (tmp_path / "notes").exists()
    assert main(["cache"]) == 0
    assert "0 entries" in capsys.readouterr().out
