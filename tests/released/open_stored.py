"""Opens what a release stored. scripts/check_released.py runs this; its name keeps it out of the ordinary suite."""

import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fusedops
from tests.op_calls import RecordCalls
from tests.released import since_0_3, subjects
from tests.sdk import storage_faults
from tests.torchscript import HAS_TORCHSCRIPT

STORED = Path(os.environ["FUSEDOPS_STORED"])


def open_program(path):
    with path.open("rb") as file:
        return torch.export.load(file).module()


def open_state(path):
    module, _ = subjects.subjects()[path.stem]
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    module.load_state_dict(torch.load(path))
    return module


OPENERS = {
    "state": open_state,
    "pickle": lambda path: torch.load(path, weights_only=False),
    "exported": open_program,
    "decomposed": open_program,
    **({"trace": torch.jit.load} if HAS_TORCHSCRIPT else {}),
}
NAMES = sorted(path.stem for path in STORED.glob("*.expected"))
PLUGIN_NAMES = [name for name in NAMES if name.startswith("plugin")]
assert PLUGIN_NAMES


# Rebuilt comes first, while nothing that the release's own binary registers can help it.
@pytest.fixture(scope="module", params=["rebuilt", "stored binary"])
def ops(request):
    has_nests = "plugin_nests" in NAMES
    if request.param == "rebuilt":
        with pytest.MonkeyPatch.context() as patched:
            patched.setenv("FUSEDOPS_CACHE_DIR", str(STORED.parent / "cache"))
            subjects.use_plugin(subjects.load_plugin(STORED.parent / "tree"))
            since_0_3.use_nests(has_nests and since_0_3.load_nests(STORED.parent / "tree"))
    else:
        subjects.use_plugin(fusedops.load_library(STORED / "plugin.so"))
        since_0_3.use_nests(has_nests and fusedops.load_library(STORED / "nests.so"))
    return subjects.plugin


def assert_gives_what_the_release_gave(module, name):
    inputs, expected = torch.load(STORED / f"{name}.expected")
    assert_close(subjects.results(module, inputs), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("form", OPENERS)
@pytest.mark.parametrize("name", PLUGIN_NAMES)
def test_a_plugin(ops, name, form):
    assert_gives_what_the_release_gave(OPENERS[form](STORED / f"{name}.{form}"), name)


@pytest.mark.parametrize("check", storage_faults.CHECKS, ids=lambda check: check.__name__)
def test_a_plugin_refuses_storage_that_is_not_there(ops, check):
    check(ops)


@pytest.mark.parametrize("form", OPENERS)
@pytest.mark.parametrize("name", [name for name in NAMES if name not in PLUGIN_NAMES])
def test_a_built_in(name, form):
    assert_gives_what_the_release_gave(OPENERS[form](STORED / f"{name}.{form}"), name)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("patched_")])
def test_a_patched_model_is_still_fused_and_can_be_unpatched(name):
    module = OPENERS["pickle"](STORED / f"{name}.pickle")
    for fused in (True, False):
        with RecordCalls() as record:
            assert_gives_what_the_release_gave(module, name)
        assert bool(record.calls) == fused
        fusedops.unpatch(module)


@pytest.mark.parametrize("form", ["pickle", "exported"])
@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.glob("*.served")))
def test_a_frozen_model(name, form):
    x, expected, state = torch.load(STORED / f"{name}.served")
    model = OPENERS[form](STORED / f"{name}.{form}")
    assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)
    # A change in float32's last bit can move an int8 input by one step.
    with torch.no_grad():
        assert_close(model(x), expected, rtol=0, atol=2e-2 if "int8" in name else 1e-4)
