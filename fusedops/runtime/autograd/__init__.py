"""Records calls of kernel ops, and differentiates them in both modes."""
