// hidden = dropout(activation(gate) * up), and its derivative, each in one pass: as a product's epilogue, or by itself.
#include <fusedops/detail/cpu/dropout_mask.h>
#include <fusedops/detail/cpu/gemm.h>
#include <fusedops/detail/cpu/row_blocks.h>
#include <fusedops/detail/elementwise/activations.h>

#include "ops/gated_feedforward/kernels.h"

namespace fusedops::gated_feedforward {

using namespace cpu;

namespace {

// A chunk's temporaries should stay in the L3 cache, but each chunk packs the weights again, and passes over
// their gradients.
constexpr int64_t kChunkBytes = 4 << 20;
constexpr int64_t kMinChunkRows = 1024;

// Here the matrices hold T, and their first column is `first_col` of the whole.
template <Activation Kind, bool Backward, typename T>
__attribute__((flatten)) void gate_rows(const Gating& block, int64_t first_col) {
  const int64_t cols = block.gate.cols;
  const DropoutMask<T> mask(block.dropout, cols);
  for (int64_t row = 0; row < block.gate.rows; ++row) {
    const T* gate = block.gate.at<T>(row);
    const T* up = block.up.at<T>(row);
    T* hidden = row_or_null<T>(block.hidden, row);
    T* grad = row_or_null<T>(block.grad, row);
    T* grad_up = row_or_null<T>(block.grad_up, row);
    const auto factors = mask.draw(row, first_col, cols);
    for_each_bundle<T, kBundleVectors / 2>(cols, [=](int64_t col, auto count) __attribute__((always_inline)) {
      const auto [value, slope] = evaluate<Kind>(load(gate + col, count));
      const auto factor = generate<T>(count, [&](int offset) { return factors[col + offset]; });
      const auto linear = load(up + col, count);
      if (!Backward || hidden) {
        store(hidden + col, value * linear * factor, count);
      }
      if constexpr (Backward) {
        // relu selects where the others multiply, so that a NaN gradient stops at a unit that is off.
        const auto chain = [](Vec<T> upstream, Vec<T> by) {
          return Kind == Activation::kRelu ? (by == T(0) ? Vec<T>{} : upstream) : upstream * by;
        };
        const auto upstream = load(grad + col, count) * factor;
        store(grad_up + col, upstream * value, count);
        store(grad + col, zip(chain, upstream * linear, slope), count);
      }
    });
  }
}

template <typename T>
void gate_block(const Gating& block, int64_t first_col) {
  dispatch_activation(block.activation, [&](auto kind) {
    block.grad ? gate_rows<kind(), true, T>(block, first_col) : gate_rows<kind(), false, T>(block, first_col);
  });
}

// One worker's share of `blocks`. Matrices of a half type go through buffers.
template <typename T>
void gate_share(const Gating& whole, int64_t first_col, const RowBlocks& blocks, int worker) {
  const Staged<T> gate(whole.gate, blocks);
  const Staged<T> up(whole.up, blocks);
  const Staged<T> hidden(whole.hidden, blocks);
  const Staged<T> grad(whole.grad, blocks);
  const Staged<T> grad_up(whole.grad_up, blocks);
  blocks.for_each(worker, [&](Range rows) {
    Dropout dropout = whole.dropout;
    dropout.first_row += rows.begin;
    gate_block<T>({whole.activation, dropout, gate.read(rows), up.read(rows), hidden.open(rows), grad.read(rows),
                   grad_up.open(rows)},
                  first_col);
    hidden.write(rows);
    grad.write(rows);
    grad_up.write(rows);
  });
}

template <typename T>
void gate_strip(const Gating& whole, const Strip& strip) {
  const auto under = [&](const Matrix& matrix) {
    const bool is_product = matrix.data == whole.product().data;
    return is_product ? strip.sums : matrix.block(strip.row, strip.col, strip.sums.rows, strip.sums.cols);
  };
  if (!whole.grad) {
    round_in_place(strip.sums, whole.up.dtype);
  }
  Gating block = {whole.activation,    whole.dropout,     under(whole.gate),   under(whole.up),
                  under(whole.hidden), under(whole.grad), under(whole.grad_up)};
  block.dropout.first_row += strip.row;
  RowBlocks blocks(strip.sums);
  blocks.workers = 1;
  gate_share<T>(block, strip.col, blocks, 0);
}

}  // namespace

void run(const Gating& gating, void*) {
  const RowBlocks blocks(gating.gate);
  parallel_workers(blocks.workers, [&](int worker) {
    dispatch_acc(gating.gate.dtype, [&](auto zero) { gate_share<decltype(zero)>(gating, 0, blocks, worker); });
  });
}

bool try_after_product(const Matrix& a, const Matrix& b, const Matrix& bias, const Gating& gating) {
  if (a.empty() || cpu::detail::torch_is_faster(a, b, gating.product())) {
    return false;
  }
  const auto epilogue = [&](const Strip& strip) {
    dispatch_acc(a.dtype, [&](auto zero) { gate_strip<decltype(zero)>(gating, strip); });
  };
  gemm(a, b, gating.product(), {false, bias, epilogue, {gating.gate, gating.grad ? gating.up : gating.hidden}});
  return true;
}

int64_t chunk_rows(const Matrix& gate) {
  const int64_t limit = std::max(kMinChunkRows, kChunkBytes / (gate.cols * size_of(gate.dtype)));
  return ceil_div(gate.rows, ceil_div(gate.rows, limit * chunk_growth()));
}

}  // namespace fusedops::gated_feedforward
