// Mamba's recurrence. y lacks N, so it is summed over N.
#include <fusedops/elementwise.h>

FUSEDOPS_FUNCTION(step, auto h, auto u, auto delta, auto a, auto b, auto c) {
  h = exp(delta * a) * h + delta * u * b;
  return std::tuple(h, h * c);
}

FUSEDOPS_OP(selective_scan)
    .Inputs({"u: [B, T, D]", "delta: [B, T, D]", "a: [D, N]", "b: [B, T, N]", "c: [B, T, N]"})
    .States({"h: [B, D, N]"})
    .Outputs({"y: [B, T, D]"})
    .Scan<step>("T");
