// The two products on cpu::gemm, with bias, activation, dropout and the bias's gradient in their epilogues.
//
// Rows go through in chunks, so that the hidden activations and their gradient pass from one product to the next in
// reused memory, and never exist whole.
#include <fusedops/detail/cpu/gemm.h>
#include <fusedops/detail/cpu/row_blocks.h>

#include "cpu/feedforward/activate.h"

namespace fusedops::feedforward {

using namespace cpu;

namespace {

// A chunk's hidden activations should stay in the L3 cache, but each chunk packs the weights again, which costs as
// much as some 12 rows do.
constexpr int64_t kChunkBytes = 4 << 20;
constexpr int64_t kMinChunkRows = 1024;
// Up to this many rows, the threads split the hidden units instead. Each takes at least a panel of them, and enough
// weights to pay for waking it. Its term of the result must be added to the others, so it takes a unit for each row.
constexpr int64_t kMostRowsByUnits = 256;
constexpr int64_t kLeastUnits = 64;
constexpr int64_t kLeastWeights = 1 << 14;

// `temporaries` matrices of a chunk's rows are alive at once.
int64_t chunk_rows(const Mlp& mlp, int temporaries) {
  const int64_t limit = std::max(kMinChunkRows / temporaries, kChunkBytes / (mlp.w1.cols * size_of(mlp.w1.dtype)));
  return ceil_div(mlp.a.rows, ceil_div(mlp.a.rows, limit * chunk_growth()));
}

// A temporary matrix. The odd cache line keeps rows of a power-of-two length out of each other's cache sets.
class Temporary {
 public:
  Temporary(int64_t rows, int64_t cols, DType dtype)
      : row_bytes_(round_up(cols * size_of(dtype), 128) + 64),
        memory_(checked_product({rows, row_bytes_})),
        matrix_{rows ? memory_.data() : nullptr, dtype, rows, cols, row_bytes_ / size_of(dtype)} {}

  Matrix first_rows(int64_t count) const { return matrix_.row_range(0, count); }

 private:
  int64_t row_bytes_;
  Scratch<char> memory_;
  Matrix matrix_;
};

Matrix block_under(const Strip& strip, const Matrix& matrix) {
  return matrix.block(strip.row, strip.col, strip.sums.rows, strip.sums.cols);
}

// hidden = the activations of some of the hidden units.
template <typename T>
void form_hidden(const Mlp& mlp, Range units, const Matrix& hidden) {
  const Matrix product = mlp.product.col_range(units.begin, units.size());
  const auto epilogue = [&](const Strip& strip) {
    round_in_place(strip.sums, hidden.dtype);
    if (product) {
      copy_matrix(strip.sums, block_under(strip, product));
    }
    activate_block<T>({mlp.activation, mlp.dropout, strip.row, units.begin + strip.col, strip.sums, strip.sums});
  };
  gemm(mlp.a, mlp.w1.col_range(units.begin, units.size()), hidden,
       {false, mlp.bias1.col_range(units.begin, units.size()), epilogue, {product}});
}

// Each worker takes some hidden units through both products. They stay in its cache, and the threads meet only once.
template <typename T>
void forward_by_units(const Mlp& mlp, const Matrix& y, int workers) {
  const int64_t size = y.rows * y.cols;
  const Scratch<T> terms(workers * size);
  parallel_workers(workers, [&](int worker) {
    const Range units = share(mlp.w1.cols, worker, workers, kLanes<T>);
    const Temporary memory(y.rows, units.size(), mlp.w1.dtype);
    const Matrix hidden = memory.first_rows(y.rows);
    form_hidden<T>(mlp, units, hidden);
    gemm(hidden, mlp.w2.row_range(units.begin, units.size()), Matrix::of(&terms[worker * size], y.rows, y.cols, y.cols),
         {false, worker == 0 ? mlp.bias2 : Matrix{}});
  });
  sum_rows(Matrix::of(terms.data(), workers, size, size), {y.data, y.dtype, 1, size, size});
}

template <typename T>
void forward_by_rows(const Mlp& whole, const Matrix& y) {
  const int64_t step = chunk_rows(whole, 1);
  const Temporary hiddens(step, whole.w1.cols, whole.w1.dtype);
  for (int64_t first = 0; first < y.rows; first += step) {
    const int64_t rows = std::min(step, y.rows - first);
    const Mlp mlp = whole.row_range(first, rows);
    const Matrix hidden = hiddens.first_rows(rows);
    form_hidden<T>(mlp, {0, hidden.cols}, hidden);
    gemm(hidden, mlp.w2, y.row_range(first, rows), {false, mlp.bias2});
  }
}

template <typename T>
void forward(const Mlp& mlp, const Matrix& y) {
  const int workers = worker_count(mlp.w1.cols, std::max(kLeastUnits, kLeastWeights / mlp.w1.rows));
  if (workers > 1 && y.rows <= std::min(kMostRowsByUnits, mlp.w1.cols / workers) && y.row_stride == y.cols) {
    forward_by_units<T>(mlp, y, workers);
  } else {
    forward_by_rows<T>(mlp, y);
  }
}

// Turns a strip of the hidden activations' gradient into the product's, and recomputes `hidden` (optional) beside it.
template <typename T>
void activate_strip_grad(const Mlp& mlp, const Strip& strip, const Matrix& hidden) {
  ActivateBlock block = {
      mlp.activation, mlp.dropout, strip.row, strip.col, block_under(strip, mlp.product), block_under(strip, hidden),
      strip.sums};
  if (mlp.product.dtype == kDTypeOf<T>) {
    return activate_block<T>(block);
  }
  const Scratch<T> memory(strip.sums.rows * strip.sums.cols);
  const Matrix wide = Matrix::of(memory.data(), strip.sums.rows, strip.sums.cols, strip.sums.cols);
  copy_matrix(block.product, wide);
  block.product = block.hidden = wide;
  activate_block<T>(block);
  if (hidden) {
    copy_matrix(wide, block_under(strip, hidden));
  }
}

template <typename T>
void backward(const Mlp& whole, const MlpGrads& grads) {
  // A weight's gradient in a half type would be rounded once for each chunk.
  const bool summable = whole.w1.dtype == kDTypeOf<T> || !(grads.grad_w1 || grads.grad_w2);
  const int64_t step = summable ? chunk_rows(whole, 2) : whole.a.rows;
  const ColumnSums<T> grad_bias(grads.grad_bias, thread_count());
  const Temporary hiddens(grads.grad_w2 ? step : 0, whole.w1.cols, whole.w1.dtype);
  const Temporary grad_products(step, whole.w1.cols, whole.w1.dtype);
  for (int64_t first = 0; first < whole.a.rows; first += step) {
    const int64_t rows = std::min(step, whole.a.rows - first);
    const Mlp mlp = whole.row_range(first, rows);
    const Matrix grad_y = grads.grad_y.row_range(first, rows);
    const Matrix hidden = hiddens.first_rows(rows);
    const Matrix grad_product = grad_products.first_rows(rows);
    const auto epilogue = [&](const Strip& strip) {
      activate_strip_grad<T>(mlp, strip, hidden);
      grad_bias.add(strip.worker, strip.sums, strip.col);
    };
    gemm(grad_y, mlp.w2.transposed(), grad_product, {false, {}, epilogue, {mlp.product, hidden}});
    if (grads.grad_w2) {
      gemm(hidden.transposed(), grad_y, grads.grad_w2, {first > 0});
    }
    if (grads.grad_w1) {
      gemm(mlp.a.transposed(), grad_product, grads.grad_w1, {first > 0});
    }
    if (grads.grad_a) {
      gemm(grad_product, mlp.w1.transposed(), grads.grad_a.row_range(first, rows), {grads.accumulate_a});
    }
  }
  grad_bias.finish();
}

bool products_are_ours(const Mlp& mlp) {
  return !mlp.a.empty() && !mlp.w1.empty() && !cpu::detail::torch_is_faster(mlp.a, mlp.w1, mlp.a);
}

}  // namespace

bool try_fused(const Mlp& mlp, const Matrix& y) {
  if (!products_are_ours(mlp)) {
    return false;
  }
  dispatch_acc(y.dtype, [&](auto zero) { forward<decltype(zero)>(mlp, y); });
  return true;
}

bool try_fused(const Mlp& mlp, const MlpGrads& grads) {
  if (!grads.need_grad_product() || !products_are_ours(mlp)) {
    return false;
  }
  dispatch_acc(mlp.w1.dtype, [&](auto zero) { backward<decltype(zero)>(mlp, grads); });
  return true;
}

}  // namespace fusedops::feedforward
