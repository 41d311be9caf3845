// The rows that a backward pass has to work on. A padded token, an ignored label and a token that pooling drops have a
// gradient of exactly zero, and add nothing to any product. The other rows are gathered, go through the dense code, and
// their results are spread out again.
#pragma once

#include <initializer_list>
#include <vector>

#include <fusedops/detail/host/tensors.h>

namespace fusedops {

// Every matrix here has contiguous rows, and one for each of the whole batch unless it is called `compact`.
class LiveRows {
 public:
  // Only the CPU's kernels leave rows out. A GPU's host would have to wait to learn which.
  FUSEDOPS_PART(host) static bool can_skip();

  // `indices` ascend.
  LiveRows(int64_t total, std::vector<int64_t> indices) : total_(total), indices_(std::move(indices)), skips_(true) {}

  // The rows of `grad` with an element other than zero, or all of them where leaving some out would not pay.
  // `row_work` is the multiply-adds of one row. `saved` would be gathered beside `grad`, and `result` spread; any may
  // be absent. If a saved matrix is not finite in a zero row, rows are left out whatever it costs. So whether that NaN
  // reaches a sum over rows does not depend on the sizes.
  FUSEDOPS_PART(host)
  static LiveRows of(const Matrix& grad, int64_t row_work, std::initializer_list<Matrix> saved, const Matrix& result);

  // If not, the rest is of no use.
  bool skips() const { return skips_; }

  int64_t size() const { return int64_t(indices_.size()); }

  const int64_t* indices() const { return indices_.data(); }

  // compact = the live rows of `whole`, which has its dtype.
  FUSEDOPS_PART(host) void gather(const Matrix& whole, const Matrix& compact) const;

  // The reverse, with zeros in the other rows. `compact` may be the first rows of `whole`, which may be absent.
  FUSEDOPS_PART(host) void spread(const Matrix& compact, const Matrix& whole) const;

  // The live rows of a contiguous [..., cols], as a new [size(), cols].
  Tensor gather(const Tensor& whole) const {
    const Tensor compact = allocate(whole, {size(), whole.sizes().back()});
    gather(matrix_of(whole), matrix_of(compact));
    return compact;
  }

  OptionalTensor gather(const OptionalTensor& whole) const { return whole ? gather(*whole) : OptionalTensor(); }

  // The reverse of that, into a new tensor with the sizes and the dtype of `model`.
  OptionalTensor spread(const OptionalTensor& compact, const Tensor& model) const {
    if (!compact) {
      return std::nullopt;
    }
    const Tensor whole = allocate(model);
    spread(matrix_of(compact), matrix_of(whole));
    return whole;
  }

 private:
  LiveRows() = default;

  int64_t total_ = 0;
  std::vector<int64_t> indices_;
  bool skips_ = false;
};

}  // namespace fusedops
