// Splits a product among threads. Each worker then packs for itself, so none ever waits for another.
#include <fusedops/detail/cpu/gemm.h>

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/threads.h>

#include "products.h"

namespace fusedops::cpu {
namespace {

using detail::Destination;

// Costs are in multiply-adds. Moving an element from beyond the L2 cache takes as long as about kMoveCost of them, and
// waking a thread pays from about kWorkerGrain (some 4 microseconds).
constexpr int64_t kMoveCost = 12;
constexpr int64_t kWorkerGrain = 1 << 19;

struct Split {
  int rows = 1;
  int cols = 1;
  int depth = 1;

  int workers() const { return rows * cols * depth; }
};

// The split whose busiest worker finishes first. Splitting the depth suits a small result, such as a weight's gradient.
template <typename T>
Split choose_split(int64_t rows, int64_t cols, int64_t depth) {
  const int workers = worker_count((rows + kMoveCost) * cols * depth, kWorkerGrain);
  Split best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int depth_parts = 1; depth_parts <= workers; depth_parts *= 2) {
    for (int row_parts = 1; row_parts * depth_parts <= workers; ++row_parts) {
      const Split split = {row_parts, workers / (row_parts * depth_parts), depth_parts};
      const int64_t m = ceil_div(rows, split.rows);
      const int64_t n = round_up(ceil_div(cols, split.cols), kLanes<T>);
      const int64_t k = ceil_div(depth, split.depth);
      const int64_t merge = depth_parts > 1 ? kWorkerGrain + 4 * kMoveCost * m * n : 0;
      const int64_t cost = m * n * k + kMoveCost * (m + n) * k + merge;
      if (cost < least) {
        least = cost;
        best = split;
      }
    }
  }
  return best;
}

// Adds up the partial results, stacked in `partials`, in a fixed order.
template <typename T>
void merge(const Matrix& partials, int parts, const Destination<T>& out, int workers) {
  const int64_t rows = out.c.rows;
  const int64_t cols = out.c.cols;
  parallel_workers(workers, [&](int worker) {
    const Range range = share(rows, worker, workers);
    for (int64_t row = range.begin; row < range.end; ++row) {
      Destination<T> line = out.block(row, 0, 1, cols);
      line.worker = worker;
      for (int part = 1; part < parts; ++part) {
        add_row(partials.at<T>(part * rows + row), partials.at<T>(row), cols);
      }
      line.add_and_finish(partials.row_range(row, 1));
    }
  });
}

template <typename T>
void multiply(const Matrix& a, const Matrix& b, const Destination<T>& out) {
  const Split split = choose_split<T>(a.rows, b.cols, a.cols);
  const int64_t partial_rows = split.depth > 1 ? split.depth * a.rows : 0;
  const Scratch<T> memory(partial_rows * b.cols);
  const Matrix partials = Matrix::of(memory.data(), partial_rows, b.cols, b.cols);
  parallel_workers(split.workers(), [&](int worker) {
    const int part = worker / (split.rows * split.cols);
    const Range rows = share(a.rows, worker / split.cols % split.rows, split.rows);
    const Range cols = share(b.cols, worker % split.cols, split.cols, kLanes<T>);
    const Range depth = share(a.cols, part, split.depth, kLanes<T>);
    if (rows.size() == 0 || cols.size() == 0) {
      return;
    }
    const Destination<T> whole = split.depth > 1 ? Destination<T>{partials.row_range(part * a.rows, a.rows)} : out;
    Destination<T> mine = whole.block(rows.begin, cols.begin, rows.size(), cols.size());
    mine.worker = worker;
    const Matrix left = a.block(rows.begin, depth.begin, rows.size(), depth.size());
    const Matrix right = b.block(depth.begin, cols.begin, depth.size(), cols.size());
    if (detail::has_few_rows(left, right)) {
      detail::multiply_few_rows(left, right, mine);
    } else if (detail::is_shallow(left)) {
      detail::multiply_shallow(left, right, mine);
    } else {
      detail::multiply_packed(left, right, mine);
    }
  });
  if (split.depth > 1) {
    merge(partials, split.depth, out, split.workers());
  }
}

// A tile would fill one lane of each vector, with one long sum. Dot products fill every lane, and round less.
template <typename T>
void multiply_by_vector(const Matrix& a, const Matrix& b, const Matrix& c, bool accumulate, const T* bias) {
  const Scratch<T> biases(bias ? c.rows : 0);
  if (bias) {
    std::fill_n(biases.data(), c.rows, *bias);
  }
  multiply<T>(b.transposed(), a.transposed(), {c.transposed(), accumulate, bias ? biases.data() : nullptr});
}

std::string shape_of(const Matrix& matrix) {
  return "[" + std::to_string(matrix.rows) + ", " + std::to_string(matrix.cols) + "]";
}

void check_operands(const Matrix& a, const Matrix& b, const Matrix& c, const Matrix& bias) {
  if (a.cols != b.rows || c.rows != a.rows || c.cols != b.cols) {
    throw std::invalid_argument("gemm cannot multiply " + shape_of(a) + " by " + shape_of(b) + " into " + shape_of(c));
  }
  checked_product({a.rows, a.cols, b.cols});  // what choose_split counts
  if (bias && (bias.rows != 1 || bias.cols != c.cols)) {
    throw std::invalid_argument("gemm's bias must be one row of " + shape_of(c) + ", got " + shape_of(bias));
  }
  for (const Matrix* operand : {&a, &b, &bias}) {
    if (*operand && acc_dtype(operand->dtype) != acc_dtype(c.dtype)) {
      throw std::invalid_argument("gemm cannot mix float64 with another dtype");
    }
  }
}

}  // namespace

void gemm(const Matrix& a, const Matrix& b, const Matrix& c, const GemmOptions& options) {
  check_operands(a, b, c, options.bias);
  if (c.empty()) {
    return;
  }
  if (c.col_stride != 1 && c.row_stride == 1 && !options.bias && !options.epilogue) {
    return gemm(b.transposed(), a.transposed(), c.transposed(), options);
  }
  dispatch_acc(c.dtype, [&](auto zero) {
    using T = decltype(zero);
    const WideRow<T> bias(options.bias);
    if (b.cols == 1 && a.col_stride == 1 && !options.epilogue) {
      return multiply_by_vector<T>(a, b, c, options.accumulate, bias.data());
    }
    if (!options.bias && !options.epilogue && detail::packs_better_transposed<T>(a, b)) {
      return multiply<T>(b.transposed(), a.transposed(), {c.transposed(), options.accumulate});
    }
    multiply<T>(a, b, {c, options.accumulate, bias.data(), options.epilogue, options.beside.data()});
  });
}

void sum_rows(const Matrix& matrix, const Matrix& out, bool accumulate) {
  dispatch_acc(out.dtype, [&](auto zero) {
    const decltype(zero) one = 1;
    gemm(Matrix::of(&one, 1, matrix.rows, 0, 0), matrix, out, {accumulate});
  });
}

bool detail::torch_is_faster(const Matrix& a, const Matrix& b, const Matrix& c) {
  if (a.dtype != b.dtype || a.dtype != c.dtype || a.rows <= 8 ||
      checked_product({a.rows, b.rows, b.cols}) < (1 << 21)) {
    return false;
  }
#if defined(FUSEDOPS_BACKEND_AVX512)
  return a.dtype == DType::kBFloat16 && __builtin_cpu_supports("avx512bf16") && !cpu::multiplies_pairs(a.dtype);
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return false;
#else
  return size_of(a.dtype) > 2;
#endif
}

}  // namespace fusedops::cpu
