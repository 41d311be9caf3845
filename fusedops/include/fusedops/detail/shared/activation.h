// The elementwise functions that operators take by name. Each operator accepts some of them.
#pragma once

namespace fusedops {

enum class Activation {
  kIdentity,
  kRelu,      // its derivative at 0 is 0
  kGelu,      // v * Phi(v), with Phi the standard normal distribution function
  kGeluTanh,  // v * sigmoid(v * (kGeluTanhLinear + kGeluTanhCubic * v^2))
  kSilu,      // v * sigmoid(v)
  kSigmoid,
  kTanh,
};

// (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the usual sqrt(2 / pi) and 0.044715 * sqrt(2 / pi).
inline constexpr double kGeluTanhLinear = 1.5957691216057308;
inline constexpr double kGeluTanhCubic = 0.044715 * kGeluTanhLinear;

}  // namespace fusedops
