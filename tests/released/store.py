"""Run by a release, in its own tree: stores each subject in every form, beside the results that the release gives."""

import os
import re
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
        assert re.search(r"torch\.ops\._?(fusedops|fused_|released)", each.graph_module.code)
        with open(folder / f"{name}.{form}", "wb") as file:
            torch.export.save(each, file)
    if hasattr(torch.jit, "trace"):  # this file also runs in the first release's tree, so it imports no other helper
        torch.jit.trace(module, inputs).save(folder / f"{name}.trace")


def store_frozen(folder, name, model, x):
    with torch.no_grad():
        torch.save((x, model(x), model.state_dict()), folder / f"{name}.served")
    torch.save(model, folder / f"{name}.pickle")
    with open(folder / f"{name}.exported", "wb") as file:
        torch.export.save(torch.export.export(model, (x,)), file)


if __name__ == "__main__":
    release, folder = Path.cwd(), Path(sys.argv[1])
    assert Path(fusedops.__file__).is_relative_to(release)
    os.environ["FUSEDOPS_FUSE_SMALL"] = "1"  # a patched module's pickle records whether small inputs are fused
    subjects.use_plugin(subjects.load_plugin(release))
    shutil.copy(subjects.plugin.path, folder / "plugin.so")
    if fusedops.__version__ != "0.1.0":
        from tests.released import since_0_3

        since_0_3.use_nests(since_0_3.load_nests(release))
        shutil.copy(since_0_3.nests.path, folder / "nests.so")
        for name, (model, x) in since_0_3.frozen_models().items():
            store_frozen(folder, name, model, x)
    for name, (module, inputs) in subjects.subjects().items():
        store(folder, name, module, inputs)
