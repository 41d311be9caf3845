// A second-order filter for each channel, in transposed direct form II. Its states go in and out, so it can stream.
#include <fusedops/elementwise.h>

using fusedops::Final, fusedops::Initial, fusedops::Optional;

FUSEDOPS_FUNCTION(step, auto s1, auto s2, auto x, auto b0, auto b1, auto b2, auto a1, auto a2) {
  auto y = b0 * x + s1;
  return std::tuple(b1 * x - a1 * y + s2, b2 * x - a2 * y, y);
}

FUSEDOPS_OP(biquad)
    .Inputs({"x: [B, T, C]", "b0: [C]", "b1: [C]", "b2: [C]", "a1: [C]", "a2: [C]", Optional(Initial("s1")),
             Optional(Initial("s2"))})
    .States({"s1: [B, C]", "s2: [B, C]"})
    .Outputs({"y: [B, T, C]", Final("s1"), Final("s2")})
    .Scan<step>("T");
