"""Finds feed-forwards and RMS norms by what their code computes.

`tracing` runs a method on the symbols of `symbols`, and notes in `facts` all that the code read. `matching` compares
the resulting `algebra` with the operators' formulas, and `plans` keeps the outcome for as long as those facts hold.
"""
