"""A custom-operator SDK for PyTorch, and fused operators built with it."""

from fusedops import build, meta
from fusedops._version import __version__
from fusedops.build import BuildError
from fusedops.loading import load, load_inline, load_library
from fusedops.meta import DeclarationError
from fusedops.ops.feedforward import fused_feedforward

__all__ = [
    "BuildError",
    "DeclarationError",
    "__version__",
    "build",
    "fused_feedforward",
    "load",
    "load_inline",
    "load_library",
    "meta",
]
