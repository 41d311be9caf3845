// A strided view of a matrix on either device. It owns nothing; a vector is a matrix of one row.
#pragma once

#include <cstdint>
#include <type_traits>

#include <fusedops/detail/shared/dtype.h>

namespace fusedops {

struct Matrix {
  void* data = nullptr;  // null for an optional matrix that is absent
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;  // in elements
  int64_t col_stride = 1;

  template <typename T>
  static Matrix of(T* data, int64_t rows, int64_t cols, int64_t row_stride, int64_t col_stride = 1) {
    using Plain = std::remove_const_t<T>;
    return {const_cast<Plain*>(data), kDTypeOf<Plain>, rows, cols, row_stride, col_stride};
  }

  FUSEDOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  FUSEDOPS_HOST_DEVICE bool empty() const { return rows == 0 || cols == 0; }

  // T must be the type that `dtype` names.
  template <typename T>
  FUSEDOPS_HOST_DEVICE T* at(int64_t row, int64_t col = 0) const {
    return static_cast<T*>(data) + row * row_stride + col * col_stride;
  }

  FUSEDOPS_HOST_DEVICE Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }

  // A block of an absent matrix is absent.
  FUSEDOPS_HOST_DEVICE Matrix block(int64_t row, int64_t col, int64_t row_count, int64_t col_count) const {
    const int64_t offset = (row * row_stride + col * col_stride) * size_of(dtype);
    return {data ? static_cast<char*>(data) + offset : nullptr, dtype, row_count, col_count, row_stride, col_stride};
  }

  FUSEDOPS_HOST_DEVICE Matrix row_range(int64_t first, int64_t count) const { return block(first, 0, count, cols); }

  FUSEDOPS_HOST_DEVICE Matrix col_range(int64_t first, int64_t count) const { return block(0, first, rows, count); }
};

}  // namespace fusedops
