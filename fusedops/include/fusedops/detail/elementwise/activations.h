// The built-in operators' activations and gates, written as any author's functions are. Their slopes come from the
// same dual numbers, on the CPU's vectors and bundles and on a GPU's floats.
#pragma once

#include <fusedops/detail/shared/activation.h>
#include <fusedops/function.h>

#if defined(__CUDACC__) || defined(FUSEDOPS_BACKEND_CUDA)
#include <fusedops/detail/elementwise/quick_lanes.cuh>
#endif

namespace fusedops {
namespace activations {

FUSEDOPS_FUNCTION(relu, auto x) { return where(x <= 0, 0, x); }  // a NaN passes, as in torch
FUSEDOPS_FUNCTION(gelu, auto x) { return x * normal_cdf(x); }
FUSEDOPS_FUNCTION(gelu_tanh, auto x) { return x * sigmoid(x * (kGeluTanhLinear + kGeluTanhCubic * (x * x))); }
FUSEDOPS_FUNCTION(silu, auto x) { return x * sigmoid(x); }

template <Activation Kind, typename Number>
FUSEDOPS_HOST_DEVICE Number apply(const Number& x) {
  if constexpr (Kind == Activation::kRelu) {
    return relu(x);
  } else if constexpr (Kind == Activation::kGelu) {
    return gelu(x);
  } else if constexpr (Kind == Activation::kGeluTanh) {
    return gelu_tanh(x);
  } else if constexpr (Kind == Activation::kSilu) {
    return silu(x);
  } else if constexpr (Kind == Activation::kSigmoid) {
    return sigmoid(x);
  } else if constexpr (Kind == Activation::kTanh) {
    return tanh(x);
  } else {
    return x;
  }
}

}  // namespace activations

template <typename V>
struct ValueAndSlope {
  V value;
  V slope;
};

// Where only the value is used, the compiler drops the slope's arithmetic. On a GPU, a result that will be stored as a
// half type S may be computed less exactly.
template <Activation Kind, typename S = void, typename V>
FUSEDOPS_HOST_DEVICE ValueAndSlope<V> evaluate(const V& v) {
  using namespace detail::elementwise;
#if defined(__CUDACC__) || defined(FUSEDOPS_BACKEND_CUDA)
  using R = Real<V, QuickLanes<V, S>>;
#else
  using R = Real<V>;
#endif
  const auto result = activations::apply<Kind>(Dual<R, 0>::parameter(R::of(v), 0));
  return {result.value.lanes, result.by[0].slope.lanes};
}

}  // namespace fusedops
