// out = norm(residual + dropout(input + bias)), and its derivative. Each reads and writes memory once: the passes
// that a row's statistics need run in L1.
#include <cmath>

#include <fusedops/detail/cpu/dropout_mask.h>
#include <fusedops/detail/cpu/row_blocks.h>
#include <fusedops/detail/shared/norm.h>

namespace fusedops {

using namespace cpu;

namespace {

template <typename T, typename Count>
FUSEDOPS_INLINE Vec<T> load_or(const T* row, int64_t col, Count count, T absent) {
  return row ? load(row + col, count) : broadcast(absent);
}

// The mean is kept in two parts, the second being the rounding error of the first, so that a row with a mean of 1e4
// and unit spread loses nothing to it.
template <typename T>
struct Normalizer {
  FUSEDOPS_INLINE Vec<T> operator()(Vec<T> v) const { return (v - mean - mean_error) * inverse_deviation; }

  T mean;
  T mean_error;
  T inverse_deviation;
};

// The statistics of a block's rows. Each step goes over all of them, so that short rows overlap their long latencies.
template <typename T>
class Normalizers {
 public:
  Normalizers(const Matrix block, double epsilon) {
    const T share = T(1) / block.cols;
    for (int64_t row = 0; row < block.rows; ++row) {
      Vec<T> sum = {};
      for_each_vector<T>(block.cols, [&](int64_t col, auto count) { sum += load(block.at<T>(row) + col, count); });
      rows_[row].mean = reduce_sum(sum) * share;
    }
    T mean_squares[RowBlocks::kMaxBlockRows];
    for (int64_t row = 0; row < block.rows; ++row) {
      const T mean = rows_[row].mean;
      Vec<T> offsets = {};
      Vec<T> squares = {};
      for_each_vector<T>(block.cols, [&](int64_t col, auto count) {
        const Vec<T> offset = first_lanes(load(block.at<T>(row) + col, count) - mean, count);
        offsets += offset;
        squares = fma(offset, offset, squares);
      });
      rows_[row].mean_error = reduce_sum(offsets) / block.cols;
      mean_squares[row] = reduce_sum(squares) * share;
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      const T variance = std::max(mean_squares[row] - rows_[row].mean_error * rows_[row].mean_error, T(0));
      rows_[row].inverse_deviation = 1 / std::sqrt(variance + T(epsilon));
    }
  }

  Normalizer<T> operator[](int64_t row) const { return rows_[row]; }

 private:
  Normalizer<T> rows_[RowBlocks::kMaxBlockRows];
};

template <typename T>
void sum_row(const T* input, const T* bias, typename DropoutMask<T>::Factors factors, const T* residual, T* sum,
             int64_t cols) {
  for_each_vector<T>(cols, [=](int64_t col, auto count) {
    const Vec<T> biased = load(input + col, count) + load_or(bias, col, count, T(0));
    store(sum + col, fma(biased, factors[col], load_or(residual, col, count, T(0))), count);
  });
}

template <typename T>
void normalize_row(const T* sum, const T* scale, const T* shift, Normalizer<T> normalize, T* out, int64_t cols) {
  for_each_vector<T>(cols, [=](int64_t col, auto count) {
    const Vec<T> normal = normalize(load(sum + col, count));
    store(out + col, fma(normal, load_or(scale, col, count, T(1)), load_or(shift, col, count, T(0))), count);
  });
}

template <typename T>
void add_norm_as(const AddNormArgs& args) {
  const int64_t cols = args.input.cols;
  const RowBlocks blocks(args.input);
  const WideRow<T> bias(args.bias);
  const WideRow<T> scale(args.norm.scale);
  const WideRow<T> shift(args.norm.shift);
  const bool sum_is_input = !args.bias && !args.residual && args.dropout.scale == 1;
  const DType sum_dtype = !sum_is_input && args.input.dtype == args.out.dtype ? args.out.dtype : kDTypeOf<T>;
  parallel_workers(blocks.workers, [&](int worker) {
    const Staged<T> inputs(args.input, blocks);
    const Staged<T> residuals(args.residual, blocks);
    const Staged<T> sums(args.sum, blocks);
    const Staged<T> outs(args.out, blocks);
    const DropoutMask<T> mask(args.dropout, cols);
    // Not in place: a row's first load would wait for the partial store that ends the row before it.
    const int64_t spare_stride = round_up(cols, kLanes<T>);
    const Scratch<T> memory(args.norm.enabled && !args.sum ? blocks.block_rows * spare_stride : 0);
    blocks.for_each(worker, [&](Range rows) {
      const Matrix input = inputs.read(rows);
      const Matrix residual = residuals.read(rows);
      const Matrix out = outs.open(rows);
      const Matrix spare = Matrix::of(memory.data(), rows.size(), cols, spare_stride);
      const Matrix sum = args.sum ? sums.open(rows) : args.norm.enabled ? spare : out;
      for (int64_t row = 0; row < rows.size(); ++row) {
        sum_row(input.at<T>(row), bias.data(), mask.draw(rows.begin + row, 0, cols), row_or_null<T>(residual, row),
                sum.at<T>(row), cols);
      }
      if (args.norm.enabled) {
        round_in_place(sum, sum_dtype);
        const Normalizers<T> normalizers(sum, args.norm.epsilon);
        for (int64_t row = 0; row < rows.size(); ++row) {
          normalize_row(sum.at<T>(row), scale.data(), shift.data(), normalizers[row], out.at<T>(row), cols);
        }
      } else if (args.sum) {
        copy_matrix(sum, out);
      }
      sums.write(rows);
      outs.write(rows);
    });
  });
}

// With n the normalised row and s = grad * scale, the gradient of the row is
// (s - mean(s) - n * mean(s * n)) / deviation. `for_scale` receives grad * n, whose sum over rows is scale's gradient.
template <typename T>
void normalize_row_grad(const T* grad, const T* sum, const T* scale, Normalizer<T> normalize, T* for_scale, T* grad_sum,
                        int64_t cols) {
  Vec<T> plain = {};
  Vec<T> weighted = {};
  for_each_vector<T>(cols, [&](int64_t col, auto count) {
    const Vec<T> upstream = load(grad + col, count);
    const Vec<T> product = first_lanes(upstream * normalize(load(sum + col, count)), count);
    const Vec<T> weight = load_or(scale, col, count, T(1));
    plain = fma(upstream, weight, plain);
    weighted = fma(product, weight, weighted);
    store(for_scale + col, product, count);
  });
  const T plain_mean = reduce_sum(plain) / cols;
  const T weighted_mean = reduce_sum(weighted) / cols;
  for_each_vector<T>(cols, [=](int64_t col, auto count) {
    const Vec<T> scaled = load(grad + col, count) * load_or(scale, col, count, T(1));
    const Vec<T> centred = scaled - plain_mean - normalize(load(sum + col, count)) * weighted_mean;
    store(grad_sum + col, centred * normalize.inverse_deviation, count);
  });
}

template <typename T>
void sum_row_grad(const T* grad, const T* skip, typename DropoutMask<T>::Factors factors, T* grad_sum, T* grad_input,
                  int64_t cols) {
  for_each_vector<T>(cols, [=](int64_t col, auto count) {
    const Vec<T> total = load(grad + col, count) + load_or(skip, col, count, T(0));
    if (grad_sum) {
      store(grad_sum + col, total, count);
    }
    store(grad_input + col, total * factors[col], count);
  });
}

template <typename T>
void add_norm_grad_as(const AddNormGradArgs& args) {
  const int64_t cols = args.grad_out.cols;
  const RowBlocks blocks(args.grad_out);
  const WideRow<T> scale(args.norm.scale);
  const ColumnSums<T> grad_bias(args.grad_bias, blocks.workers);
  const ColumnSums<T> grad_scale(args.grad_scale, blocks.workers);
  const ColumnSums<T> grad_shift(args.grad_shift, blocks.workers);
  parallel_workers(blocks.workers, [&](int worker) {
    const Staged<T> grad_outs(args.grad_out, blocks);
    const Staged<T> sums(args.sum, blocks);
    const Staged<T> skips(args.grad_skip, blocks);
    const Staged<T> grad_sums(args.grad_sum, blocks);
    const Staged<T> grad_inputs(args.grad_input, blocks);
    const DropoutMask<T> mask(args.dropout, cols);
    const Scratch<T> memory(2 * blocks.block_rows * cols);
    blocks.for_each(worker, [&](Range rows) {
      const Matrix spare = Matrix::of(memory.data(), rows.size(), cols, cols);
      Matrix grad = grad_outs.read(rows);
      if (args.norm.enabled) {
        const Matrix sum = sums.read(rows);
        const Matrix for_scale = Matrix::of(spare.at<T>(rows.size()), rows.size(), cols, cols);
        const Normalizers<T> normalizers(sum, args.norm.epsilon);
        for (int64_t row = 0; row < rows.size(); ++row) {
          normalize_row_grad(grad.at<T>(row), sum.at<T>(row), scale.data(), normalizers[row], for_scale.at<T>(row),
                             spare.at<T>(row), cols);
        }
        grad_scale.add(worker, for_scale);
        grad_shift.add(worker, grad);
        grad = spare;
      }
      const Matrix skip = skips.read(rows);
      const Matrix grad_sum = grad_sums.open(rows);
      const Matrix grad_input = args.grad_input ? grad_inputs.open(rows) : spare;
      for (int64_t row = 0; row < rows.size(); ++row) {
        sum_row_grad(grad.at<T>(row), row_or_null<T>(skip, row), mask.draw(rows.begin + row, 0, cols),
                     row_or_null<T>(grad_sum, row), grad_input.at<T>(row), cols);
      }
      grad_bias.add(worker, grad_input);
      grad_sums.write(rows);
      grad_inputs.write(rows);
    });
  });
  grad_bias.finish();
  grad_scale.finish();
  grad_shift.finish();
}

}  // namespace

void add_norm(const AddNormArgs& args, void*) {
  dispatch_acc(args.input.dtype, [&](auto zero) { add_norm_as<decltype(zero)>(args); });
}

size_t workspace_bytes(const AddNormGradArgs&) { return 0; }

void add_norm_grad(const AddNormGradArgs& args, void*, void*) {
  dispatch_acc(args.grad_out.dtype, [&](auto zero) { add_norm_grad_as<decltype(zero)>(args); });
}

}  // namespace fusedops
