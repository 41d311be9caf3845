"""Run by a release, in its own tree: stores each subject in every form, beside the results that the release gives."""

import shutil
import sys
from pathlib import Path

import torch

import fusedops
from tests.released import subjects


def store(folder, name, module, inputs):
    torch.save((inputs, subjects.results(module, inputs)), folder / f"{name}.expected")
    torch.save(module.state_dict(), folder / f"{name}.state")
    torch.save(module, folder / f"{name}.pickle")
    program = torch.export.export(module, inputs)
    for form, each in {"exported": program, "decomposed": program.run_decompositions()}.items():
        assert "fusedops" in each.graph_module.code or "released" in each.graph_module.code
        with open(folder / f"{name}.{form}", "wb") as file:
            torch.export.save(each, file)
    if hasattr(torch.jit, "trace"):  # this file also runs in the first release's tree, so it imports no other helper
        torch.jit.trace(module, inputs).save(folder / f"{name}.trace")


if __name__ == "__main__":
    release, folder = Path.cwd(), Path(sys.argv[1])
    assert Path(fusedops.__file__).is_relative_to(release)
    subjects.use_plugin(subjects.load_plugin(release))
    shutil.copy(subjects.plugin.path, folder / "plugin.so")
    for name, (module, inputs) in subjects.subjects().items():
        store(folder, name, module, inputs)
