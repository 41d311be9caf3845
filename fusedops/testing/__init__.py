"""Tests and timings for a plugin's author to run on their own ops."""

from fusedops.testing._checks import check_op
from fusedops.testing._time_op import Timings, time_op

__all__ = ["Timings", "check_op", "time_op"]
