"""A wheel carries a fused op's kernels, and `fuse` finds them beside the op's module."""

import importlib
import os
import shutil
import sys
import zipfile

import pytest
import torch

import fusedops
from benchmarks.fuse import example
from fusedops import _instruction_sets
from fusedops.cli import main
from tests.sdk.libraries import ROOT, finish, start_python


@pytest.mark.slow
def test_a_new_package_builds_a_wheel_that_passes_its_test_without_a_compiler(tmp_path, monkeypatch):
    project = tmp_path / "my projects" / "my_op"
    assert main(["new", str(project)]) == 0
    finish(start_python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=project))

    (wheel,) = (project / "dist").glob("my_op-*-abi3-*.whl")
    installed = tmp_path / "installed"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed)
    assert len(list(installed.glob("my_op/fused_*.abi3.so"))) == len(_instruction_sets.buildable())
    (project / "tests").rename(installed / "checks")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path / "empty"))
    finish(start_python("-m", "pytest", "-p", "no:hypothesispytest", "checks", cwd=installed))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A folder to import from, with the layer norm example as `shipped.norm`."""
    (tmp_path / "shipped").mkdir()
    (tmp_path / "shipped" / "__init__.py").write_text("from shipped.norm import layer_norm\n")
    shutil.copy(ROOT / "examples" / "fuse" / "layer_norm.py", tmp_path / "shipped" / "norm.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    operator = example("layer_norm")._operator
    for name in ("origin", "imported_as"):  # the copy is the same operator
        monkeypatch.setattr(operator, name, getattr(operator, name))
    formula = operator.kernel.formula
    yield tmp_path / "shipped"
    operator.use_formula(formula)
    for name in ("shipped", "shipped.norm"):
        sys.modules.pop(name, None)


def test_the_file_beside_the_module_serves_until_the_function_changes(package, monkeypatch):
    operator = example("layer_norm")._operator
    shutil.copy(operator.origin[0], package / f"{operator.library_name}.abi3.so")
    monkeypatch.setenv("CXX", "no-such-compiler")
    x = torch.randn(3, 4)
    normalized = importlib.import_module("shipped").layer_norm(x, torch.ones(4), torch.zeros(4))
    torch.testing.assert_close(normalized, torch.nn.functional.layer_norm(x, [4]))

    edited = (package / "norm.py").read_text().replace("+ bias", "- bias")
    with pytest.raises(fusedops.BuildError, match="no-such-compiler"):
        exec(edited, vars(sys.modules["shipped.norm"]))


def test_a_file_that_cannot_be_used_is_built_again(package):
    operator = example("layer_norm")._operator
    (package / f"{operator.library_name}.abi3.so").write_bytes(operator.origin[0].read_bytes()[:4000])
    assert importlib.import_module("shipped").layer_norm(torch.ones(1), torch.ones(1), torch.ones(1)) == 1


def test_the_extensions_of_a_package(package, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"])  # `extension` adds to it
    (extension,) = fusedops.build.fused_extensions("shipped")
    assert extension.name == f"shipped.{example('layer_norm')._operator.library_name}"
    with pytest.raises(fusedops.BuildError, match="json defines no op"):
        fusedops.build.fused_extensions("json")
