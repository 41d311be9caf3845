"""Runs the examples. Most check their own op, with check_op."""

import importlib.util
import re
import runpy

import pytest
import torch

from tests.sdk.libraries import ROOT, finish, start_python

PLUGINS = ROOT / "examples" / "plugins"


def run(path):
    return runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("name", sorted({path.stem for path in PLUGINS.glob("*.py")} - {"pinn", "swiglu"}))
def test_plugin(name, capsys):
    assert run(PLUGINS / f"{name}.py")["ops"].path.is_file()
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    ("package", "name", "printed"),
    [("triton", "softmax_in_triton", "rows sum to"), ("numba", "neuron_in_numba", "forward and backward")],
)
def test_python_kernels(package, name, printed):
    """In a process of its own, since Triton picks its interpreter when it is imported."""
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    assert printed in finish(start_python(ROOT / "examples" / "python_kernels" / f"{name}.py"))


def test_a_library_that_uses_aten_names_its_torch():
    content = run(PLUGINS / "swiglu.py")["ops"].path.read_bytes()
    assert torch.__version__.startswith(re.search(rb"fusedops-plugin-torch=([\d.]+);", content)[1].decode())


def test_the_physics_informed_network_finds_the_solution():
    assert run(PLUGINS / "pinn.py")["error"] < 0.02


def test_train_block(capsys):
    run(ROOT / "examples" / "train_block.py")
    printed = capsys.readouterr().out
    losses = re.findall(r"loss (\S+) -> (\S+),", printed)
    assert len(losses) == 2 and all(float(last) < float(first) for first, last in losses)
    assert "speed-up over eager" in printed
