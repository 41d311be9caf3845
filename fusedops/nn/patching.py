"""Where pickles, and programs written for release 0.1.0, look for `fusedops.patching`."""

from fusedops.patching import patch, unpatch
from fusedops.patching.classes import _new_patched
from fusedops.patching.report import PatchReport

__all__ = ["PatchReport", "_new_patched", "patch", "unpatch"]
