// Snake, with a learned frequency for each channel. The gradient of alpha is summed over the dimensions that it lacks.
#include <fusedops/elementwise.h>

FUSEDOPS_FUNCTION(snake, auto x, auto alpha) {
  auto s = sin(alpha * x);
  return x + s * s / alpha;
}

FUSEDOPS_OP(snake).Inputs({"x: [..., C]", "alpha: [C]"}).Outputs({"out: [..., C]"}).Map<snake>();
