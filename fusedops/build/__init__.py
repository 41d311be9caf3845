"""Compiles plugin sources into a shared library."""

from fusedops.build.errors import BuildError
from fusedops.build.packaging import extension, fused_extensions

__all__ = ["BuildError", "extension", "fused_extensions"]
