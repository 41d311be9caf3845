// The cross-entropy's kernels. csrc/cpu and csrc/cuda each implement them. For a row x of C logits whose target is t,
// with class weights w, smoothing s and p = softmax(x):
//
//   q[c] = (1 - s) * w[t] * (c == t) + s / C * w[c]
//   loss = -sum(q * log(p))
//   grad = upstream * (sum(q) * p - q) / divisor
//
// The divisor is the sum of w[t] over the rows for a mean, and otherwise 1. An ignored row is never read: its loss and
// its gradient are zero. So is the gradient of a row whose upstream is zero. Every other target is in 0 .. C.
//
// Logits and their gradient have contiguous rows at any alignment. All else is contiguous, in the type T that the
// logits are computed in. Any size may be 0, and every sum is deterministic.
#pragma once

#include <fusedops/detail/shared/matrix.h>

namespace fusedops::cross_entropy {

// What `weigh` finds for the whole batch.
struct Totals {
  double divisor;
  double class_weight;  // the sum of w
};

// What the backward pass keeps of a row. Folded into one number, a large `most` would swallow the digits of the other.
template <typename T>
struct Softmax {
  T most;
  T sum;  // of exp(x - most)
};

// A row's q, in its parts.
template <typename T>
struct RowWeights {
  T on_target;
  T spread;  // times w[c]
  T total;
};

struct Criterion {
  DType dtype;  // T
  int64_t rows;
  int64_t classes;
  const int64_t* targets;
  const void* weight;  // optional
  int64_t ignore_index;
  double smoothing;
  bool mean;
  Totals* totals;

  Criterion row_range(int64_t first, int64_t count) const {
    return {dtype, count, classes, targets + first, weight, ignore_index, smoothing, mean, totals};
  }

  FUSEDOPS_HOST_DEVICE bool ignores(int64_t row) const { return targets[row] == ignore_index; }

  // `upstream` is a column, or absent for ones.
  template <typename T>
  FUSEDOPS_HOST_DEVICE bool has_grad(int64_t row, const Matrix& upstream) const {
    return !ignores(row) && (!upstream || *upstream.at<T>(row) != T(0));
  }

  template <typename T>
  FUSEDOPS_HOST_DEVICE T weight_of(int64_t index) const {
    return weight ? static_cast<const T*>(weight)[index] : T(1);
  }

  template <typename T>
  FUSEDOPS_HOST_DEVICE RowWeights<T> row_weights(int64_t row, double factor = 1) const {
    const double on_target = factor * (1 - smoothing) * weight_of<T>(targets[row]);
    const double spread = smoothing > 0 ? factor * smoothing / double(classes) : 0;
    return {T(on_target), T(spread), T(smoothing > 0 ? on_target + spread * totals->class_weight : on_target)};
  }

  // The same, times upstream / divisor.
  template <typename T>
  FUSEDOPS_HOST_DEVICE RowWeights<T> grad_weights(int64_t row, const Matrix& upstream) const {
    return row_weights<T>(row, (upstream ? *upstream.at<T>(row) : T(1)) / totals->divisor);
  }
};

// Fills in the totals, which the other kernels read.
void weigh(const Criterion& criterion, void* stream);

// `softmaxes` has two columns, and `losses` one.
void row_losses(const Criterion& criterion, const Matrix& logits, const Matrix& softmaxes, const Matrix& losses,
                void* stream);

// out = sum(losses) / divisor
void reduce(const Criterion& criterion, const Matrix& losses, void* out, void* stream);

// `grad` may be `logits`.
void logit_grads(const Criterion& criterion, const Matrix& logits, const Matrix& softmaxes, const Matrix& upstream,
                 const Matrix& grad, void* stream);

}  // namespace fusedops::cross_entropy
