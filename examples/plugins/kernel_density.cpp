// A sum of Gaussian bumps at each point. All I x J pairs are computed, and none is stored, in either pass.
#include <fusedops/elementwise.h>

FUSEDOPS_FUNCTION(bump, auto points, auto centres, auto widths) {
  return normal_pdf((points - centres) / widths) / widths;
}

FUSEDOPS_OP(kernel_density)
    .Inputs({"points: [I]", "centres: [J]", "widths: [J]"})
    .Outputs({"density: [I]"})
    .Map<bump>();
