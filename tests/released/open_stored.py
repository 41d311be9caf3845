"""Opens what a release stored. scripts/check_released.py runs this; its name keeps it out of the ordinary suite."""

import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fusedops
from tests.op_calls import RecordCalls
from tests.released import subjects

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
    "trace": torch.jit.load,
}
NAMES = sorted(path.stem for path in STORED.glob("*.expected"))


@pytest.fixture(scope="module", autouse=True)
def _plugin():
    assert NAMES
    subjects.use_plugin(fusedops.load_library(STORED / "plugin.so"))


@pytest.mark.parametrize("form", OPENERS)
@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_values_and_gradients_that_the_release_gave(name, form):
    inputs, expected = torch.load(STORED / f"{name}.expected")
    module = OPENERS[form](STORED / f"{name}.{form}")
    assert_close(subjects.results(module, inputs), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("patched_")])
def test_a_patched_model_is_still_fused_and_can_be_unpatched(name):
    inputs, expected = torch.load(STORED / f"{name}.expected")
    module = OPENERS["pickle"](STORED / f"{name}.pickle")
    for fused in (True, False):
        with RecordCalls() as record:
            assert_close(subjects.results(module, inputs), expected, rtol=1e-10, atol=1e-10)
        assert bool(record.calls) == fused
        fusedops.unpatch(module)
