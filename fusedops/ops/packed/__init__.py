"""Inference with packed weights, for `freeze`. The layouts are known only to the toolkit, in `fusedops/src/packed`."""

from fusedops.ops._builtin import builtin

ops = builtin("packed")
