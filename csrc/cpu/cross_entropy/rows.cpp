// Each direction passes over the logits once. The forward takes a row in runs: a run's maximum, and then its
// exponentials from L1, while the next run is fetched.
#include <cmath>
#include <limits>

#include <fusedops/cpu.h>

#include "ops/cross_entropy/kernels.h"

namespace fusedops::cross_entropy {

using namespace cpu;

namespace {

// A run and the next take a quarter of L1. It also bounds the additions in T, as runs are added up in double.
constexpr int64_t kRunBytes = 4096;
// About 4 microseconds of work, where a row costs as much as kRowCost logits beside its own.
constexpr int64_t kWorkerLogits = 1 << 13;
constexpr int64_t kRowCost = 64;

template <typename Body>
void for_each_row(const Matrix& logits, Body body) {
  parallel_for(logits.rows, ceil_div(kWorkerLogits, logits.cols + kRowCost), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      body(row);
    }
  });
}

template <typename T>
constexpr int64_t whole_bundles(int64_t size) {
  return size / (kBundleVectors * kLanes<T>)*(kBundleVectors * kLanes<T>);
}

// Folds term(col, count) over 0 .. size. Whole bundles come first, and then single vectors, which suit a short row.
template <typename T, typename Term, typename Combine>
FUSEDOPS_INLINE T fold(int64_t size, T start, Term term, Combine combine) {
  constexpr Several<kBundleVectors> kBundle;
  const int64_t bundled = whole_bundles<T>(size);
  auto parts = generate<T>(kBundle, [&](int) { return broadcast(start); });
  for (int64_t col = 0; col < bundled; col += kBundleVectors * kLanes<T>) {
    parts = zip(combine, parts, term(col, kBundle));
  }
  Vec<T> lanes = fold_parts(parts, combine);
  for_each_vector<T>(size - bundled, [&](int64_t col, auto count) {
    lanes = combine(lanes, first_lanes(term(bundled + col, count), count, broadcast(start)));
  });
  return fold_lanes<1>(lanes, combine)[0];
}

template <typename T, typename Term>
FUSEDOPS_INLINE T sum_of(int64_t size, Term term) {
  return fold(size, T(0), term, [](Vec<T> a, Vec<T> b) { return a + b; });
}

template <typename S, typename T = Acc<S>>
Softmax<T> softmax_of(const S* row, int64_t cols) {
  constexpr int64_t kRunCols = kRunBytes / sizeof(S);
  constexpr int kBundleBytes = kBundleVectors * kLanes<T> * sizeof(S);
  T most = std::numeric_limits<T>::lowest();  // finite, so that a run of -inf adds zeros
  double sum = 0;
  for (int64_t first = 0; first < cols; first += kRunCols) {
    const S* const run = row + first;
    const int64_t size = std::min(kRunCols, cols - first);
    const T before = most;
    most = fold(
        size, most, [=](int64_t col, auto count) { return load(run + col, count); },
        [](Vec<T> a, Vec<T> b) { return max(b, a); });
    if (first > 0 && most > before) {
      sum *= std::exp(double(before) - most);
    }
    sum += sum_of<T>(size, [=](int64_t col, auto count) __attribute__((always_inline)) {
      for (int line = 0; line < kBundleBytes; line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(run + col) + kRunBytes + line));
      }
      return exp_bounded(load(run + col, count) - most);
    });
  }
  return {most, T(sum)};
}

// The sum of weight * (most - row), for smoothing.
template <typename S, typename T = Acc<S>>
T weighted_gaps(const S* row, const T* weight, int64_t cols, T most) {
  constexpr int64_t kRunCols = kRunBytes / sizeof(S);
  double sum = 0;
  for (int64_t first = 0; first < cols; first += kRunCols) {
    sum += sum_of<T>(std::min(kRunCols, cols - first), [=](int64_t col, auto count) {
      const auto gaps = most - load(row + first + col, count);
      return weight ? gaps * load(weight + first + col, count) : gaps;
    });
  }
  return T(sum);
}

template <typename S, typename T = Acc<S>>
void row_losses_as(const Criterion& criterion, const Matrix& logits, Softmax<T>* softmaxes, T* losses) {
  for_each_row(logits, [&](int64_t row) {
    if (criterion.ignores(row)) {
      softmaxes[row] = {};
      losses[row] = 0;
      return;
    }
    const S* const values = logits.at<S>(row);
    const auto [most, sum] = softmaxes[row] = softmax_of(values, logits.cols);
    const RowWeights<T> q = criterion.row_weights<T>(row);
    losses[row] = q.total * std::log(sum) + q.on_target * (most - load_scalar(values + criterion.targets[row]));
    if (criterion.smoothing > 0) {
      losses[row] += q.spread * weighted_gaps(values, static_cast<const T*>(criterion.weight), logits.cols, most);
    }
  });
}

template <typename S, typename T = Acc<S>>
void row_grad(const S* row, int64_t cols, int64_t target, Softmax<T> softmax, RowWeights<T> q, const T* weight,
              S* grad) {
  const T factor = q.total / softmax.sum;
  const auto smooth_part = [=](int64_t col, auto count) __attribute__((always_inline)) {
    const auto pushed = exp_bounded(load(row + col, count) - softmax.most) * factor;
    return weight ? pushed - load(weight + col, count) * q.spread : pushed - q.spread;
  };
  const T at_target = smooth_part(target, 1)[0] - q.on_target;
  const int64_t bundled = whole_bundles<T>(cols);
  for (int64_t col = 0; col < bundled; col += kBundleVectors * kLanes<T>) {
    store(grad + col, smooth_part(col, Several<kBundleVectors>{}));
  }
  for_each_vector<T>(cols - bundled, [&](int64_t col, auto count) {
    store(grad + bundled + col, smooth_part(bundled + col, count), count);
  });
  store_scalar(grad + target, at_target);
}

template <typename S, typename T = Acc<S>>
void logit_grads_as(const Criterion& criterion, const Matrix& logits, const Softmax<T>* softmaxes,
                    const Matrix& upstream, const Matrix& grad) {
  const T* const weight = criterion.smoothing > 0 ? static_cast<const T*>(criterion.weight) : nullptr;
  for_each_row(logits, [&](int64_t row) {
    if (!criterion.has_grad<T>(row, upstream)) {
      std::fill_n(grad.at<S>(row), grad.cols, S{});
    } else {
      row_grad(logits.at<S>(row), logits.cols, criterion.targets[row], softmaxes[row],
               criterion.grad_weights<T>(row, upstream), weight, grad.at<S>(row));
    }
  });
}

}  // namespace

void weigh(const Criterion& criterion, void*) {
  dispatch_acc(criterion.dtype, [&](auto zero) {
    using T = decltype(zero);
    Totals totals = {criterion.mean ? 0.0 : 1.0, 0.0};
    for (int64_t row = 0; criterion.mean && row < criterion.rows; ++row) {
      totals.divisor += criterion.ignores(row) ? zero : criterion.weight_of<T>(criterion.targets[row]);
    }
    for (int64_t index = 0; criterion.smoothing > 0 && index < criterion.classes; ++index) {
      totals.class_weight += criterion.weight_of<T>(index);
    }
    *criterion.totals = totals;
  });
}

void row_losses(const Criterion& criterion, const Matrix& logits, const Matrix& softmaxes, const Matrix& losses,
                void*) {
  dispatch_dtype(logits.dtype, [&](auto zero) {
    using T = Acc<decltype(zero)>;
    row_losses_as<decltype(zero)>(criterion, logits, static_cast<Softmax<T>*>(softmaxes.data), losses.at<T>(0));
  });
}

void reduce(const Criterion& criterion, const Matrix& losses, void* out, void*) {
  dispatch_acc(criterion.dtype, [&](auto zero) {
    using T = decltype(zero);
    double sum = 0;
    for (int64_t row = 0; row < losses.rows; ++row) {
      sum += *losses.at<T>(row);
    }
    *static_cast<T*>(out) = T(sum / criterion.totals->divisor);
  });
}

void logit_grads(const Criterion& criterion, const Matrix& logits, const Matrix& softmaxes, const Matrix& upstream,
                 const Matrix& grad, void*) {
  dispatch_dtype(logits.dtype, [&](auto zero) {
    using T = Acc<decltype(zero)>;
    logit_grads_as<decltype(zero)>(criterion, logits, static_cast<const Softmax<T>*>(softmaxes.data), upstream, grad);
  });
}

}  // namespace fusedops::cross_entropy
