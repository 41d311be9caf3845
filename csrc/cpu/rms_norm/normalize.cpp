// Each direction reads and writes memory once: the second pass over a block of rows runs in L1. The first goes over the
// whole block, so that short rows overlap the long latencies of their sums and square roots.
#include <fusedops/detail/cpu/bundle.h>
#include <fusedops/detail/cpu/row_blocks.h>
#include <fusedops/detail/cpu/vec_math.h>

#include "ops/rms_norm/kernels.h"

namespace fusedops::rms_norm {

using namespace cpu;

namespace {

// Sums pass from T to double after this many columns or rows, so that their error does not grow with the size.
constexpr int64_t kRunCols = 2048;
constexpr int64_t kRunRows = 16;

// The mean of a row's terms, where add_terms(sums, col, count) gives `sums` with those from `col` on added.
template <typename T, typename AddTerms>
FUSEDOPS_INLINE T row_mean(int64_t cols, AddTerms add_terms) {
  double total = 0;
  for (int64_t first = 0; first < cols; first += kRunCols) {
    Bundle<Vec<T>, kBundleVectors> sums = {};
    for_each_bundle<T>(std::min(kRunCols, cols - first),
                       [&](int64_t col, auto count) { sums = add_terms(sums, first + col, count); });
    total += reduce_sum(fold_parts(sums, [](Vec<T> a, Vec<T> b) { return a + b; }));
  }
  return T(total * (1.0 / cols));
}

template <typename S, typename T = Acc<S>>
FUSEDOPS_INLINE T mean_square(const S* row, int64_t cols) {
  return row_mean<T>(cols, [=](const auto& sums, int64_t col, auto count) {
    const auto values = load(row + col, count);
    return fma(values, values, sums);
  });
}

// Turns each row's mean square into its scale.
template <typename T>
FUSEDOPS_INLINE void invert_roots(T* means, int64_t rows, double eps) {
  for_each_vector<T>(rows, [=](int64_t row, auto count) {
    store(means + row, T(1) / sqrt(load(means + row, count) + T(eps)), count);
  });
}

template <typename V, typename T, typename Count>
FUSEDOPS_INLINE V weighted(const V& values, const T* weight, int64_t col, Count count) {
  return weight ? values * load(weight + col, count) : values;
}

template <typename S, typename T = Acc<S>>
void normalize_block(const Matrix input, const T* weight, double eps, const Matrix out) {
  T scales[RowBlocks::kMaxBlockRows];
  for (int64_t row = 0; row < input.rows; ++row) {
    scales[row] = mean_square(input.at<S>(row), input.cols);
  }
  invert_roots(scales, input.rows, eps);
  for (int64_t row = 0; row < input.rows; ++row) {
    const S* source = input.at<S>(row);
    S* target = out.at<S>(row);
    const T scale = scales[row];
    for_each_vector<T>(input.cols, [=](int64_t col, auto count) {
      store(target + col, weighted(load(source + col, count) * scale, weight, col, count), count);
    });
  }
}

// Adds the block's share of the weight's gradient to `weight_sums`, unless that is null.
template <typename S, typename T = Acc<S>>
void normalize_block_grad(const Matrix input, const T* weight, double eps, const Matrix grad_out,
                          const Matrix grad_input, T* weight_sums) {
  T scales[RowBlocks::kMaxBlockRows];
  T projections[RowBlocks::kMaxBlockRows];
  for (int64_t row = 0; row < input.rows; ++row) {
    const S* source = input.at<S>(row);
    const S* upstream = grad_out.at<S>(row);
    projections[row] = row_mean<T>(input.cols, [=](const auto& sums, int64_t col, auto count) {
      return fma(weighted(load(upstream + col, count), weight, col, count), load(source + col, count), sums);
    });
    scales[row] = mean_square(source, input.cols);
  }
  invert_roots(scales, input.rows, eps);
  for (int64_t row = 0; row < input.rows; ++row) {
    const S* source = input.at<S>(row);
    const S* upstream = grad_out.at<S>(row);
    S* target = row_or_null<S>(grad_input, row);
    const T scale = scales[row];
    const T projection = projections[row] * scale;
    for_each_vector<T>(input.cols, [=](int64_t col, auto count) {
      const Vec<T> normal = load(source + col, count) * scale;
      const Vec<T> grad = load(upstream + col, count);
      if (target) {
        store(target + col, (weighted(grad, weight, col, count) - normal * projection) * scale, count);
      }
      if (weight_sums) {
        store(weight_sums + col, fma(grad, normal, load(weight_sums + col)));
      }
    });
  }
}

template <typename S, typename T = Acc<S>>
void normalize_as(const Norm& norm, const Matrix& out) {
  const RowBlocks blocks(norm.input);
  const WideRow<T> weight(norm.weight);
  parallel_workers(blocks.workers, [&](int worker) {
    blocks.for_each(worker, [&](Range rows) {
      normalize_block<S>(norm.input.row_range(rows.begin, rows.size()), weight.data(), norm.eps,
                         out.row_range(rows.begin, rows.size()));
    });
  });
}

template <typename S, typename T = Acc<S>>
void normalize_grad_as(const Norm& norm, const NormGrads& grads) {
  const RowBlocks blocks(norm.input);
  const WideRow<T> weight(norm.weight);
  const ColumnSums<T> grad_weight(grads.grad_weight, blocks.workers);
  const int64_t padded_cols = grads.grad_weight ? round_up(norm.input.cols, kLanes<T>) : 0;
  parallel_workers(blocks.workers, [&](int worker) {
    const Scratch<T> sums(padded_cols);
    int64_t summed_rows = 0;
    const auto start_run = [&] {
      std::fill_n(sums.data(), padded_cols, T(0));
      summed_rows = 0;
    };
    const auto end_run = [&] { grad_weight.add(worker, Matrix::of(sums.data(), 1, norm.input.cols, padded_cols)); };
    start_run();
    blocks.for_each(worker, [&](Range rows) {
      if (summed_rows >= kRunRows) {
        end_run();
        start_run();
      }
      const auto block = [&](const Matrix& matrix) { return matrix.row_range(rows.begin, rows.size()); };
      normalize_block_grad<S>(block(norm.input), weight.data(), norm.eps, block(grads.grad_out),
                              block(grads.grad_input), sums.data());
      summed_rows += rows.size();
    });
    end_run();
  });
  grad_weight.finish();
}

}  // namespace

void normalize(const Norm& norm, const Matrix& out, void*) {
  dispatch_dtype(out.dtype, [&](auto zero) { normalize_as<decltype(zero)>(norm, out); });
}

int64_t workspace_bytes(const NormGrads&) { return 0; }

void normalize_grad(const Norm& norm, const NormGrads& grads, void*, void*) {
  dispatch_dtype(norm.input.dtype, [&](auto zero) { normalize_grad_as<decltype(zero)>(norm, grads); });
}

}  // namespace fusedops::rms_norm
