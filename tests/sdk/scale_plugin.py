"""A small plugin for the loading tests to edit: out = kFactor * x, with kFactor in a header."""

import torch

import fusedops
from tests.sdk.libraries import QUICK

SOURCE = """// Scales by a constant, and is saved as Windows does: é
#include <fusedops/extension.h>
#include "factor.h"
using fusedops::Grad, fusedops::Tensor;
Tensor times(const Tensor& x, double factor) { return torch::stable::subtract(x, x, 1 - factor); }
Tensor scale(const Tensor& x) { return times(x, kFactor); }
Tensor scale_grad(const Tensor& grad_out) { return times(grad_out, SLOPE); }
FUSEDOPS_OP(scale).Inputs({"x"}).Outputs({"out"}).Cpu<scale>();
FUSEDOPS_GRAD_OP(scale).Inputs({Grad("out")}).Outputs({Grad("x")}).Cpu<scale_grad>();
FUSEDOPS_OP(other).Inputs({"x"}).Outputs({"out"}).Cpu<scale>();
"""


def write_source(folder, slope="kFactor"):
    (folder / "scale it.cpp").write_text(SOURCE.replace("SLOPE", slope), encoding="utf-8-sig", newline="\r\n")


def write_header(folder, factor):
    (folder / "my headers").mkdir(exist_ok=True)
    (folder / "my headers" / "factor.h").write_text(f"constexpr double kFactor = {factor};\n")


def load(folder, **options):
    options |= {"extra_cflags": QUICK, "extra_include_paths": [folder / "my headers"]}
    return fusedops.load("scaling", [folder / "scale it.cpp"], **options)


def value_and_slope(op):
    x = torch.ones(3, requires_grad=True)
    out = op(x)
    return out[0].item(), torch.autograd.grad(out, x, torch.ones(3))[0][0].item()


def compiled_results(ops):
    """Through both of the op's names, with torch.compile's default back end and disk cache."""
    torch.compiler.reset()
    functions = lambda x: ops.scale(x), lambda x: torch.ops.scaling.scale(x)
    return {value_and_slope(torch.compile(function, fullgraph=True)) for function in functions}
