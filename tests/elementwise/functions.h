// The functions that the tests compile. drawn.py declares many ops over the first two.
#include <fusedops/elementwise.h>

using fusedops::Final, fusedops::Initial, fusedops::Optional;

FUSEDOPS_FUNCTION(squash, auto x, auto scale) { return tanh(x * scale); }

FUSEDOPS_FUNCTION(mix, auto a, auto b, auto c, double k) { return std::tuple(a * b + k * c, squash(a + c, 0.5) * b); }

FUSEDOPS_FUNCTION(recur, auto h, auto s, auto a, auto b, auto c, double k) {
  h = 0.5 * squash(h, a) + b;
  s += k * (h * c - s);
  return std::tuple(h, s, h * s, s + a);
}

// In the order of test_maths.MATHS.
FUSEDOPS_FUNCTION(maths, auto x, auto y, int which, float exponent) {
  switch (which) {
    case 0:
      return x / y - x * y;
    case 1:
      return min(x, y);
    case 2:
      return max(x, y);
    case 3:
      return abs(x);
    case 4:
      return floor(x);
    case 5:
      return sqrt(x);
    case 6:
      return rsqrt(x);
    case 7:
      return exp(x);
    case 8:
      return expm1(x);
    case 9:
      return log(x);
    case 10:
      return log1p(x);
    case 11:
      return pow(x, y);
    case 12:
      return pow(x, exponent);
    case 13:
      return sin(x);
    case 14:
      return cos(x);
    case 15:
      return tanh(x);
    case 16:
      return sigmoid(x);
    case 17:
      return erf(x);
    case 18:
      return normal_cdf(x);
    case 19:
      return (x < y) + 2 * (x <= y) + 4 * (x > y) + 8 * (x >= y) + 16 * (x == y) + 32 * (x != y);
    case 20:
      return (x && y) + 2 * (x || y) + 4 * !x;
    case 21:
      return x * detach(y);
    case 22:
      return sqrt(max(x, 0));
    default:
      return where(x > 0, log(x), -y);
  }
}

// As a Scan, which spares the compiler the second derivatives of every case.
FUSEDOPS_FUNCTION(maths_step, auto h, auto x, auto y, int which, float exponent) {
  return std::tuple(h, maths(x, y, which, exponent));
}

FUSEDOPS_OP(maths)
    .Inputs({"x: [T, N]", "y: [T, N]"})
    .States({"h: [N]"})
    .Outputs({"out"})
    .Attrs({"which: int", "exponent: float"})
    .Scan<maths_step>("T");

FUSEDOPS_FUNCTION(every, auto x) {
  auto roots = sqrt(x) + rsqrt(x) + pow(x, 1.5) + pow(x, x) + 1 / x;
  auto logs = exp(x) + expm1(x) + log(x) + log1p(x) + tanh(x) + sigmoid(x);
  return roots + logs + sin(x) * cos(x) + erf(x) + normal_cdf(x) + max(x, 1) * abs(x) + where(x > 1, x * x, floor(x));
}

FUSEDOPS_OP(every).Inputs({"x"}).Outputs({"out"}).Map<every>();

FUSEDOPS_OP(broadcast).Inputs({"a", "b", "c: any"}).Outputs({"out", "total: []"}).Attrs({"k: double"}).Map<mix>();

FUSEDOPS_OP(counts)
    .Inputs({"a: float32[N]", "b: int16[N]", "c: uint8[N]"})
    .Outputs({"whole: int32[N]", "nonzero: bool[N]"})
    .Attrs({"k: double"})
    .Map<mix>();

FUSEDOPS_OP(stream)
    .Inputs({"a: [B, T, C]", "b: [B, T, C]", "c: [C]", Optional(Initial("h")), Optional(Initial("s"))})
    .States({"h: [B, C]", "s: [B, C]"})
    .Outputs({"y: [B, T, C]", "z: [B, T]", Final("h"), Final("s")})
    .Attrs({"k: double = 0.25"})
    .Scan<recur>("T");
