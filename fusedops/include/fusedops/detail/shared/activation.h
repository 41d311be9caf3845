// The elementwise functions that operators take by name. Each operator accepts some of them.
#pragma once

#include <type_traits>

#include <fusedops/detail/shared/portable.h>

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

// Calls `body` with one of the feed-forwards' four as a std::integral_constant.
template <typename Body>
FUSEDOPS_HOST_DEVICE void dispatch_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kGelu:
      return body(std::integral_constant<Activation, Activation::kGelu>{});
    case Activation::kGeluTanh:
      return body(std::integral_constant<Activation, Activation::kGeluTanh>{});
    case Activation::kSilu:
      return body(std::integral_constant<Activation, Activation::kSilu>{});
    default:
      return body(std::integral_constant<Activation, Activation::kRelu>{});
  }
}

// (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the usual sqrt(2 / pi) and 0.044715 * sqrt(2 / pi).
inline constexpr double kGeluTanhLinear = 1.5957691216057308;
inline constexpr double kGeluTanhCubic = 0.044715 * kGeluTanhLinear;

}  // namespace fusedops
