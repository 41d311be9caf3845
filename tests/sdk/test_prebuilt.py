"""A wheel's library: its name, and what happens where it cannot link."""

import os
import sysconfig

import pytest
import torch

import fusedops
from fusedops import _instruction_sets
from fusedops.build import backends, cache, prebuilt
from fusedops.cli import main
from fusedops.ops import _builtin, _sources
from tests.sdk.libraries import finish, start_python


def unlinkable(library):
    """Its bytes, asking for a system library that this machine lacks."""
    return library.read_bytes().replace(b"libstdc++.so.6", b"libstdc++.so.9")


@pytest.fixture
def foreign_wheel(ops, tmp_path, monkeypatch):
    backend = backends.default_backend("cpu")
    for name in _sources.operator_names():
        (tmp_path / (prebuilt.module_name(name, backend) + prebuilt.SUFFIX)).write_bytes(unlinkable(ops.path))
    monkeypatch.setattr(_sources, "PREBUILT", tmp_path)
    _builtin._builtins["gru"].unbind("cpu")


def one_step():
    return fusedops.gru(torch.zeros(1, 3), [1], torch.zeros(1, 3), h0=torch.ones(1, 1)).item()


def test_a_built_in_falls_back_on_its_sources(foreign_wheel, capsys):
    assert one_step() == 0.5
    main(["doctor"])
    assert "the prebuilt ones cannot be used: libstdc++.so.9" in capsys.readouterr().out


def test_without_a_compiler_the_error_gives_both_causes(foreign_wheel, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(fusedops.BuildError, match=r"(?s)no-such-compiler.*prebuilt library cannot be used: libstdc"):
        one_step()


def test_a_cached_library_that_cannot_link_is_a_build_error(foreign_wheel, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "build", lambda *_, **__: next(tmp_path.glob("*.so")))
    with pytest.raises(fusedops.BuildError, match=r"(?s)libstdc.*cache clear"):
        one_step()


def test_a_new_package_falls_back_on_its_sources(ops, tmp_path):
    assert main(["new", "--language", "cpp", str(tmp_path / "my_op")]) == 0
    package = tmp_path / "my_op" / "my_op"
    (package / "_C.abi3.so").write_bytes(unlinkable(ops.path))
    script = (
        "import fusedops, types; fusedops.load = lambda name, sources: types.SimpleNamespace(my_op=sources[0].name); "
        "import my_op; print('built', my_op.my_op)"
    )
    assert "built my_op.cpp" in finish(start_python("-c", script, cwd=package.parent))


def test_a_library_has_one_name_on_every_python(tmp_path, monkeypatch):
    from setuptools import Distribution, Extension
    from torch.utils.cpp_extension import BuildExtension

    monkeypatch.setenv("PATH", os.environ["PATH"])  # `extension` adds to it
    monkeypatch.setattr("setuptools.command.build_ext.get_abi3_suffix", lambda: ".abi3-x86_64-linux-gnu.so")
    (tmp_path / "empty.cpp").touch()
    modules = [fusedops.build.extension("mine._C", [tmp_path / "empty.cpp"]), Extension("mine.other", [])]
    command = BuildExtension(Distribution({"ext_modules": modules}))
    command.ensure_finalized()
    expected = {_instruction_sets.named_for("_C.abi3.so", name) for name in _instruction_sets.buildable()}
    expected.add("other" + sysconfig.get_config_var("EXT_SUFFIX"))
    assert {os.path.basename(path) for path in command.get_outputs()} == expected
