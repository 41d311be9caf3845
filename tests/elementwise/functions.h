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
    case 23:
      return round(x);
    case 24:
      return sign(x);
    case 25:
      return softplus(x);
    case 26:
      return softplus(exponent) * sigmoid(exponent) * rsqrt(which) * max(exponent, which) * min(which, exponent) * x;
    case 27:
      return round(exponent) * sign(exponent) * clamp(exponent, -1, 2) * where(which > 0, detach(exponent), 0) * x;
    case 28:
      return normal_cdf(exponent) * normal_pdf(exponent) * exp(exponent) * log(which) * clamp(exponent, x, 9);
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
  auto kinks = clamp(x * x, 0.6 * x, 2 + 0.1 * x) + sign(x) * round(x + 0.1) * softplus(x);
  return roots + logs + kinks + sin(x) * cos(x) + erf(x) + normal_cdf(x) + max(x, 1) * abs(x) +
         where(x > 1, x * x, floor(x));
}

FUSEDOPS_OP(every).Inputs({"x"}).Outputs({"out"}).Map<every>();

FUSEDOPS_OP(broadcast).Inputs({"a", "b", "c: any"}).Outputs({"out", "total: []"}).Attrs({"k: double"}).Map<mix>();

FUSEDOPS_OP(counts)
    .Inputs({"a: float32[N]", "b: int16[N]", "c: uint8[N]"})
    .Outputs({"whole: int32[N]", "nonzero: bool[N]"})
    .Attrs({"k: double"})
    .Map<mix>();

FUSEDOPS_FUNCTION(clip, auto x, auto low, auto high) { return clamp(x, low, high); }

FUSEDOPS_OP(clip).Inputs({"x", "low", "high"}).Outputs({"out"}).Map<clip>();

// In the order of test_integers.INTEGER_MATHS.
FUSEDOPS_FUNCTION(integer_maths, auto a, auto b, int which, int64_t n) {
  switch (which) {
    case 0:
      return a * b - a + n;
    case 1:
      return (a < b) + 2 * (a <= b) + 4 * (a == b) + 8 * (a != n) + 16 * (a - b && b);
    case 2:
      return where(a > b, min(a, n), max(-a, b));
    case 3:
      return abs(a) + sign(b) + floor(round(detach(a))) + clamp(b, -n, n);
    case 4:
      return pow(a, 3);
    default:
      return (a - b) / 4;
  }
}

// `total` counts exactly, and `weight` adds x where two neighbours in time have the same a.
FUSEDOPS_FUNCTION(tally, auto total, auto last, auto weight, auto x, auto a, auto b, int which, int64_t n) {
  weight = where(a == last, weight * x, 0) + x;
  return std::tuple(total + a, a, weight, integer_maths(a, b, which, n), a, weight);
}

FUSEDOPS_OP(tally)
    .Inputs({"x: [T, N]", "a: int64[T, N]", "b: any[T, N]", Optional(Initial("total"))})
    .States({"total: int64[N]", "last: [N]", "weight: [N]"})
    .Outputs({"out: int64[T, N]", "sum: int64[]", "y: [T, N]", Final("total")})
    .Attrs({"which: int = 0", "n: int64_t = 0"})
    .Scan<tally>("T");

FUSEDOPS_FUNCTION(product, auto x, auto a, auto b) { return where(a == b, x * x, 0) + (a - b) * x; }

FUSEDOPS_OP(product).Inputs({"x", "a: any", "b: any"}).Outputs({"out"}).Map<product>();
FUSEDOPS_OP(product_sum).Inputs({"x: any[N]", "a: int32[I, N]", "b: any[N]"}).Outputs({"sum: int64[I]"}).Map<product>();

// An author's own functions win over the provided ones of the same names.
namespace authors {

template <typename Number>
FUSEDOPS_HOST_DEVICE Number sign(Number x) {
  return x + 1;
}

FUSEDOPS_FUNCTION(round, auto x) { return x + 10; }
FUSEDOPS_FUNCTION(softplus, auto x) { return round(sign(x)); }
FUSEDOPS_OP(own_softplus).Inputs({"x"}).Outputs({"out"}).Map<softplus>();

}  // namespace authors

FUSEDOPS_FUNCTION(smooth, auto h, auto x) { return h + 0.001 * (x - h); }

FUSEDOPS_OP(average)
    .Inputs({"x: [T, C]", Optional(Initial("h"))})
    .States({"h: [C]"})
    .Outputs({Final("h")})
    .Autocast("lower")
    .Scan<smooth>("T");

FUSEDOPS_OP(stream)
    .Inputs({"a: [B, T, C]", "b: [B, T, C]", "c: [C]", Optional(Initial("h")), Optional(Initial("s"))})
    .States({"h: [B, C]", "s: [B, C]"})
    .Outputs({"y: [B, T, C]", "z: [B, T]", Final("h"), Final("s")})
    .Attrs({"k: double = 0.25"})
    .Scan<recur>("T");
