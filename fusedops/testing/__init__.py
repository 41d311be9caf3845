"""Tests for a plugin's author to run on their own ops."""

from fusedops.testing._checks import check_op

__all__ = ["check_op"]
