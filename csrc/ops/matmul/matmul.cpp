// Matrix products on the toolkit's GEMM, which widens half types as it reads them and sums in float32.
//
//   matmul             one product for each index of the leading dimensions, with both factors read where they lie
//   live_rows_matmul   a gradient times a frozen weight. A row of zeros gives zeros, and costs no product.
#include <fusedops/extension.h>

#include <fusedops/detail/cpu/gemm.h>
#include <fusedops/detail/cpu/threads.h>

#include "ops/linear/products.h"

namespace fusedops::products {
namespace {

// In multiply-adds: what pays for waking a thread, and what a call of gemm costs before it has multiplied anything.
constexpr int64_t kWorkerGrain = 1 << 19;
constexpr int64_t kCallCost = 1 << 14;
// With this many products for each thread, uneven shares lose less than splitting every product would.
constexpr int64_t kAmpleProducts = 4;

// A [..., rows, cols] with any strides.
class Stack {
 public:
  explicit Stack(const Tensor& tensor) : sizes_(tensor.sizes()), strides_(tensor.strides()), axes_(tensor.dim() - 2) {
    const int64_t rows = sizes_[axes_];
    const int64_t cols = sizes_[axes_ + 1];
    // The stride of a dimension of size 1 is arbitrary, and must not hide that the matrix is contiguous.
    first_ = {tensor.data_ptr(),
              dtype_of(tensor),
              rows,
              cols,
              rows > 1 ? strides_[axes_] : cols,
              cols > 1 ? strides_[axes_ + 1] : 1};
  }

  Matrix operator[](int64_t index) const {
    int64_t offset = 0;
    for (int64_t axis = axes_ - 1; axis >= 0; --axis) {
      offset += index % sizes_[axis] * strides_[axis];
      index /= sizes_[axis];
    }
    Matrix matrix = first_;
    matrix.data = first_ ? static_cast<char*>(first_.data) + offset * size_of(first_.dtype) : nullptr;
    return matrix;
  }

 private:
  Sizes sizes_;
  Sizes strides_;
  int64_t axes_;  // the leading ones
  Matrix first_;
};

Tensor allocate_product(const Tensor& input, const Tensor& other) {
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.back() = other.sizes().back();
  return allocate(input, sizes, dtype_of(input));
}

Tensor multiply_stacks(const Tensor& input, const Tensor& other) {
  const Tensor out = allocate_product(input, other);
  if (out.numel() == 0) {
    return out;
  }
  const Stack a(input);
  const Stack b(other);
  const Stack c(out);
  const int64_t count = out.numel() / (c[0].rows * c[0].cols);
  const int64_t work = checked_product({c[0].rows, c[0].cols, a[0].cols}) + kCallCost;
  const int64_t threads = cpu::thread_count();
  const auto multiply = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      cpu::gemm(a[index], b[index], c[index]);
    }
  };
  if (count % threads == 0 || count >= kAmpleProducts * threads || work / kWorkerGrain < std::min(count, threads)) {
    cpu::parallel_for(count, ceil_div(kWorkerGrain, work), multiply);
  } else {
    multiply(0, count);
  }
  return out;
}

Tensor multiply_live_rows(const Tensor& input, const Tensor& other) {
  const Tensor out = allocate_product(input, other);
  linear::run(input, {matrix_of(input), {}, matrix_of(other), matrix_of(out), {}, {}});
  return out;
}

}  // namespace

FUSEDOPS_OP(matmul)
    .Inputs({"input: [..., M, K]", "other: [..., K, N]"})
    .Outputs({"out: [..., M, N]"})
    .Strided({"input", "other"})
    .Batched()
    .Autocast("lower")
    .Cpu<multiply_stacks>();

FUSEDOPS_OP(live_rows_matmul)
    .Inputs({"input: [..., K]", "other: [K, N]"})
    .Outputs({"out: [..., N]"})
    .Strided({"other"})
    .Batched()
    .Autocast("lower")
    .Cpu<multiply_live_rows>();

}  // namespace fusedops::products
