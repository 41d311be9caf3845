// Sums over rows that several threads share, such as the gradient of a parameter.
#pragma once

#include <algorithm>

#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/vec_memory.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops::cpu {

// The sum over rows for an optional `out`. Each worker keeps totals of its own in double, so the error does not grow
// with the number of rows, and they are added in a fixed order.
template <typename T>
class ColumnSums {
 public:
  ColumnSums(const Matrix& out, int workers)
      : out_(out),
        workers_(workers),
        stride_(out ? round_up(out.cols, kLanes<float>) + kLanes<float> : 0),
        totals_(checked_product({workers, stride_})) {
    std::fill_n(totals_.data(), workers * stride_, 0.0);
  }

  // Adds a block of T with contiguous rows, whose first column is `col`.
  void add(int worker, const Matrix block, int64_t col = 0) const {
    if (!out_) {
      return;
    }
    double* totals = &totals_[worker * stride_ + col];
    for_each_vector<T>(block.cols, [&](int64_t index, auto count) {
      Vec<T> sum = {};
      for (int64_t row = 0; row < block.rows; ++row) {
        sum += load(block.at<T>(row) + index, count);
      }
      add_lanes(totals + index, sum);
    });
  }

  // Adds the lanes of `v` to the columns from `col` on. Lanes past the last column are ignored.
  FUSEDOPS_INLINE void add(int worker, Vec<T> v, int64_t col) const {
    if (out_) {
      add_lanes(&totals_[worker * stride_ + col], v);
    }
  }

  // Stores the sums, once the workers have ended.
  void finish() const {
    if (!out_) {
      return;
    }
    for (int worker = 1; worker < workers_; ++worker) {
      for (int64_t col = 0; col < out_.cols; ++col) {
        totals_[col] += totals_[worker * stride_ + col];
      }
    }
    dispatch_dtype(out_.dtype, [&](auto zero) {
      using S = decltype(zero);
      for (int64_t col = 0; col < out_.cols; ++col) {
        store_scalar(out_.at<S>(0, col), Acc<S>(totals_[col]));
      }
    });
  }

 private:
  static FUSEDOPS_INLINE void add_lanes(double* totals, Vec<T> v) {
    T lanes[kLanes<T>];
    store(lanes, v);
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      totals[lane] += lanes[lane];
    }
  }

  Matrix out_;
  int workers_;
  int64_t stride_;
  Scratch<double> totals_;
};

}  // namespace fusedops::cpu
