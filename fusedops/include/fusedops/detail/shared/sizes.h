// Arithmetic on sizes that cannot wrap around.
//
// An expanded or empty tensor has sizes that no memory backs. The wrapper bounds each tensor's own, so a kernel may
// multiply those freely. Sizes of different tensors are multiplied with checked_product.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace fusedops {

// More than any memory holds, and still far from overflow when multiplied by a tile and an element's size.
inline constexpr int kMostElementsLog2 = 48;
// A few such products can still be added up.
inline constexpr int kMostProductLog2 = 60;

namespace detail {

[[noreturn]] __attribute__((cold, noinline)) inline void refuse_product(std::initializer_list<int64_t> factors) {
  std::string text;
  for (const int64_t factor : factors) {
    text.append(text.empty() ? "" : " x ").append(std::to_string(factor));
  }
  throw std::runtime_error("the sizes are too large: " + text + " is not between 0 and 2^" +
                           std::to_string(kMostProductLog2));
}

}  // namespace detail

// Throws std::runtime_error if a factor is negative, or the product is too large. For host code.
inline int64_t checked_product(std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  int64_t signs = 0;
  bool overflows = false;
  bool has_zero = false;
  for (const int64_t factor : factors) {
    overflows |= __builtin_mul_overflow(product, factor, &product);
    signs |= factor;
    has_zero |= factor == 0;
  }
  if (signs < 0 || (overflows && !has_zero) || product > int64_t{1} << kMostProductLog2) {
    detail::refuse_product(factors);
  }
  return product;
}

}  // namespace fusedops
