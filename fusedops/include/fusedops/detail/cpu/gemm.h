// Matrix products of any size, blocked for the caches and spread over threads.
//
// Operands are read where they lie, with any strides. They are all float64, or else each is float32, bfloat16 or
// float16, and sums are kept in float32 until the one store to c. The same thread count gives the same bits.
#pragma once

#include <array>

#include <fusedops/detail/cpu/function_ref.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops::cpu {

// A finished piece of the result, still in cache and not yet rounded.
struct Strip {
  Matrix sums;  // float32 or float64, with contiguous rows
  int64_t row;  // its place in c
  int64_t col;
  int worker;  // below thread_count(); one worker's strips come one at a time, in a fixed order
};

struct GemmOptions {
  bool accumulate = false;  // adds to what c holds
  Matrix bias = {};         // optional row, added to every row
  // Optional. Sees every element once, and may change it before it is stored.
  FunctionRef<void(const Strip&)> epilogue = {};
  // Optional matrices shaped like c that the epilogue reads or writes. They are fetched ahead of it.
  std::array<Matrix, 2> beside = {Matrix{}, Matrix{}};
};

// c = a @ b. Any size may be 0. Inside a parallel body it runs on the calling thread.
FUSEDOPS_PART(gemm) void gemm(const Matrix& a, const Matrix& b, const Matrix& c, const GemmOptions& options = {});

// out = the sum of the rows of `matrix`, or out += that: the gradient of a bias.
FUSEDOPS_PART(gemm) void sum_rows(const Matrix& matrix, const Matrix& out, bool accumulate = false);

namespace detail {

// Rows that lie a multiple of this apart crowd into a few of the L2 cache's sets, so gemm copies them before it reads
// them by column.
constexpr int64_t kAliasingBytes = 2048;

// Whether torch's mm beats gemm on this product.
FUSEDOPS_PART(gemm) bool torch_is_faster(const Matrix& a, const Matrix& b, const Matrix& c);

}  // namespace detail
}  // namespace fusedops::cpu
