// The four element types that kernels take, without torch.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include <fusedops/detail/shared/portable.h>

namespace fusedops {

// Storage only: each device converts with its own instructions and computes in float.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

namespace detail {

template <typename T>
struct Storage {
  using Limits = std::numeric_limits<T>;
  static constexpr bool kIsHalf = sizeof(T) == 2 && !Limits::is_integer;
  static_assert(kIsHalf || std::is_floating_point_v<T>, "elements must be double, float, bfloat16 or float16");
  using type = std::conditional_t<!kIsHalf || !Limits::is_specialized, T,
                                  std::conditional_t<Limits::digits == 8, BFloat16, Float16>>;
};

}  // namespace detail

// T, or for torch's own half types the one above that has the same bits.
template <typename T>
using StorageOf = typename detail::Storage<std::remove_const_t<T>>::type;

// The type in which elements stored as T are computed and summed.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<std::remove_const_t<T>, double>, double, float>;

enum class DType { kFloat64, kFloat32, kBFloat16, kFloat16 };

template <typename T>
inline constexpr DType kDTypeOf = std::is_same_v<StorageOf<T>, double>     ? DType::kFloat64
                                  : std::is_same_v<StorageOf<T>, float>    ? DType::kFloat32
                                  : std::is_same_v<StorageOf<T>, BFloat16> ? DType::kBFloat16
                                                                           : DType::kFloat16;

FUSEDOPS_HOST_DEVICE constexpr int64_t size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

FUSEDOPS_HOST_DEVICE constexpr DType acc_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Calls body(S{}) with the type S that `dtype` names, which must be one that is computed in T.
template <typename T, typename Body>
decltype(auto) dispatch_storage(DType dtype, Body&& body) {
  if constexpr (std::is_same_v<T, double>) {
    return body(double{});
  } else {
    switch (dtype) {
      case DType::kBFloat16:
        return body(BFloat16{});
      case DType::kFloat16:
        return body(Float16{});
      default:
        return body(float{});
    }
  }
}

// Calls body(T{}) with the type T, float or double, in which `dtype` is computed.
template <typename Body>
decltype(auto) dispatch_acc(DType dtype, Body&& body) {
  return dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

// Calls body(S{}) with the type S that `dtype` names.
template <typename Body>
decltype(auto) dispatch_dtype(DType dtype, Body&& body) {
  return dtype == DType::kFloat64 ? body(double{}) : dispatch_storage<float>(dtype, body);
}

}  // namespace fusedops
