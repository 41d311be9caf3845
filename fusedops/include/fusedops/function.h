// One element's maths, written once for every device and dtype, with its derivatives for free.
//
//   FUSEDOPS_FUNCTION(swish, auto x, double beta) { return x * sigmoid(beta * x); }
//
// <fusedops/elementwise.h> makes a whole operator of such a function. This header includes none of torch's, and lets a
// hand-written kernel call one on a float, a double, or the CPU's vectors.
#pragma once

#if __cplusplus < 202002L
#error "FUSEDOPS_FUNCTION needs C++20: compile with -std=c++20"
#endif

#include <fusedops/detail/elementwise/dual.h>
#include <fusedops/detail/elementwise/plain.h>

#include <tuple>

#if !defined(__CUDACC__) && !defined(FUSEDOPS_BACKEND_CUDA)
#include <fusedops/detail/elementwise/vector_lanes.h>
#endif

// Device code can use only an object that lives on the device.
#ifdef __CUDA_ARCH__
#define FUSEDOPS_DETAIL_ON_DEVICE __device__
#else
#define FUSEDOPS_DETAIL_ON_DEVICE
#endif

// Defines the callable object `name`. The `auto` parameters are values of tensors, and those after them are plain.
// It belongs to its file, so two files of a library may each have a `step`.
//
// The body looks for a name among the author's FUSEDOPS_FUNCTIONs first. It alone sees those of plain.h: as if they
// were global, but for `round`, which must hide the C library's.
#define FUSEDOPS_FUNCTION(name, ...)                                                           \
  namespace {                                                                                  \
  namespace fusedops_scope {                                                                   \
  using namespace ::fusedops::detail::elementwise::plain;                                      \
  using ::fusedops::detail::elementwise::plain::round;                                         \
  namespace own {                                                                              \
  struct name##_function {                                                                     \
    static constexpr char kName[] = #name;                                                     \
    static constexpr char kParameters[] = #__VA_ARGS__;                                        \
    FUSEDOPS_HOST_DEVICE auto operator()(__VA_ARGS__) const;                                   \
  };                                                                                           \
  static_assert(name##_function::kName[0]); /* a use: nvcc ignores maybe_unused on a member */ \
  [[maybe_unused]] FUSEDOPS_DETAIL_ON_DEVICE constexpr name##_function name{};                 \
  }                                                                                            \
  }                                                                                            \
  using fusedops_scope::own::name;                                                             \
  using fusedops_scope::own::name##_function;                                                  \
  }                                                                                            \
  FUSEDOPS_HOST_DEVICE auto name##_function::operator()(__VA_ARGS__) const

namespace fusedops {

// A function's result, and its derivative by each of the Count values.
template <typename V, int Count>
struct Differentiated {
  V value;
  V partials[Count];
};

namespace detail::elementwise {

template <int Count>
using Indices = std::make_integer_sequence<int, Count>;

constexpr int count_parameters(const char* text, bool only_auto) {
  int count = 0;
  bool is_auto = false;
  for (const char* at = text; *at != '\0'; ++at) {
    const bool starts_word = at == text || at[-1] == ' ' || at[-1] == ',';
    if (starts_word && at[0] == 'a' && at[1] == 'u' && at[2] == 't' && at[3] == 'o') {
      is_auto |= at[4] == ' ' || at[4] == '&' || at[4] == ',' || at[4] == '\0';
    }
    if (at[1] == ',' || at[1] == '\0') {
      count += is_auto || !only_auto;
      is_auto = false;
    }
  }
  return count;
}

template <typename Function>
constexpr int kValueCount = count_parameters(Function::kParameters, true);

template <typename Function>
constexpr int kAttributeCount = count_parameters(Function::kParameters, false) - kValueCount<Function>;

template <int Index, int Values, typename R, typename Argument>
FUSEDOPS_HOST_DEVICE auto seeded(const Argument& argument) {
  if constexpr (Index < Values) {
    return DualOf<R, Values>::parameter(R::of(argument), Index);
  } else {
    return argument;
  }
}

template <typename V, typename L, int... K>
FUSEDOPS_HOST_DEVICE Differentiated<V, sizeof...(K)> unwrapped(const Dual<Real<V, L>, K...>& dual) {
  return {dual.value.lanes, {dual.by[K].slope.lanes...}};
}

template <typename R, typename Function, int... Index, typename... Arguments>
FUSEDOPS_HOST_DEVICE auto differentiate_as(Function function, std::integer_sequence<int, Index...>,
                                           const Arguments&... arguments) {
  const auto result = function(seeded<Index, kValueCount<Function>, R>(arguments)...);
  if constexpr (requires { result.value; }) {
    return unwrapped(result);
  } else {
    return std::apply([](const auto&... items) { return std::tuple(unwrapped(items)...); }, result);
  }
}

}  // namespace detail::elementwise

// The result of a FUSEDOPS_FUNCTION with its partial derivatives, or a tuple of those. All values have one type, V.
// The compiler drops whatever is not read, so `.value` alone costs no more than the function.
template <typename Function, typename V, typename... Rest>
FUSEDOPS_HOST_DEVICE auto differentiate(Function function, const V& first, const Rest&... rest) {
  using namespace detail::elementwise;
  return differentiate_as<Real<V>>(function, Indices<1 + sizeof...(Rest)>(), first, rest...);
}

}  // namespace fusedops
