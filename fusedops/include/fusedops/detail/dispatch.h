// From a dtype to a C++ type. Each macro calls its lambda with `scalar_t` as that type, and returns the result.
#pragma once

#include <fusedops/detail/support.h>

#include <stdexcept>
#include <string_view>

namespace fusedops::detail {

template <typename T>
struct TypeTag {
  using type = T;
};

template <typename... Types>
struct TypeList {
  [[noreturn]] static void refuse(ScalarType dtype, std::string message) {
    message.append(": the dtype must be ");
    size_t left = sizeof...(Types);
    for (const ScalarType each : {torch::headeronly::CppTypeToScalarType<Types>::value...}) {
      --left;
      message.append(dtype_name(each)).append(left == 1 ? " or " : ", ");
    }
    throw std::runtime_error(message.append("got ").append(dtype_name(dtype)));
  }

  template <typename Body>
  static auto dispatch(ScalarType dtype, std::string_view name, const Body& body) {
    return try_each<Body, Types...>(dtype, name, body);
  }

  template <typename Body, typename First, typename... Rest>
  static auto try_each(ScalarType dtype, std::string_view name, const Body& body) {
    if (dtype == torch::headeronly::CppTypeToScalarType<First>::value) {
      return body(TypeTag<First>{});
    }
    if constexpr (sizeof...(Rest) > 0) {
      return try_each<Body, Rest...>(dtype, name, body);
    } else {
      refuse(dtype, std::string(name));
    }
  }
};

}  // namespace fusedops::detail

#define FUSEDOPS_DETAIL_UNWRAP(...) __VA_ARGS__

// For a list of types in brackets, such as (float, double, int64_t).
#define FUSEDOPS_DISPATCH(types, dtype, name, ...)                                                           \
  ::fusedops::detail::TypeList<FUSEDOPS_DETAIL_UNWRAP types>::dispatch(dtype, name, [&](auto fusedops_tag) { \
    using scalar_t [[maybe_unused]] = typename decltype(fusedops_tag)::type;                                 \
    return (__VA_ARGS__)();                                                                                  \
  })

// The others are switches, since nvcc allows no __device__ lambda inside a generic one.
#define FUSEDOPS_DETAIL_CASE(dtype, type, ...) \
  case ::fusedops::ScalarType::dtype: {        \
    using scalar_t [[maybe_unused]] = type;    \
    return (__VA_ARGS__)();                    \
  }

#define FUSEDOPS_DETAIL_SWITCH(dtype, name, wanted, ...)                                      \
  [&] {                                                                                       \
    switch (dtype) {                                                                          \
      __VA_ARGS__                                                                             \
      default:                                                                                \
        throw std::runtime_error(std::string(name) + ": the dtype must be " wanted ", got " + \
                                 ::fusedops::detail::dtype_name(dtype));                      \
    }                                                                                         \
  }()

// clang-format off
#define FUSEDOPS_DISPATCH_FLOATING(dtype, name, ...)                           \
  FUSEDOPS_DETAIL_SWITCH(dtype, name, "float64, float32, bfloat16 or float16", \
    FUSEDOPS_DETAIL_CASE(Double, double, __VA_ARGS__)                          \
    FUSEDOPS_DETAIL_CASE(Float, float, __VA_ARGS__)                            \
    FUSEDOPS_DETAIL_CASE(BFloat16, ::c10::BFloat16, __VA_ARGS__)               \
    FUSEDOPS_DETAIL_CASE(Half, ::c10::Half, __VA_ARGS__))

#define FUSEDOPS_DISPATCH_FLOAT_AND_DOUBLE(dtype, name, ...) \
  FUSEDOPS_DETAIL_SWITCH(dtype, name, "float64 or float32",  \
    FUSEDOPS_DETAIL_CASE(Double, double, __VA_ARGS__)        \
    FUSEDOPS_DETAIL_CASE(Float, float, __VA_ARGS__))

#define FUSEDOPS_DISPATCH_INTEGRAL(dtype, name, ...)                        \
  FUSEDOPS_DETAIL_SWITCH(dtype, name, "int64, int32, int16, int8 or uint8", \
    FUSEDOPS_DETAIL_CASE(Long, int64_t, __VA_ARGS__)                        \
    FUSEDOPS_DETAIL_CASE(Int, int32_t, __VA_ARGS__)                         \
    FUSEDOPS_DETAIL_CASE(Short, int16_t, __VA_ARGS__)                       \
    FUSEDOPS_DETAIL_CASE(Char, int8_t, __VA_ARGS__)                         \
    FUSEDOPS_DETAIL_CASE(Byte, uint8_t, __VA_ARGS__))

#define FUSEDOPS_DISPATCH_COMPLEX(dtype, name, ...)                          \
  FUSEDOPS_DETAIL_SWITCH(dtype, name, "complex128 or complex64",             \
    FUSEDOPS_DETAIL_CASE(ComplexDouble, ::c10::complex<double>, __VA_ARGS__) \
    FUSEDOPS_DETAIL_CASE(ComplexFloat, ::c10::complex<float>, __VA_ARGS__))
// clang-format on
