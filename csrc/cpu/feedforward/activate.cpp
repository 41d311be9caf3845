// hidden = dropout(activation(product)), and its derivative, each in one pass.
#include "cpu/feedforward/activate.h"

#include <fusedops/detail/cpu/dropout_mask.h>
#include <fusedops/detail/cpu/row_blocks.h>
#include <fusedops/detail/elementwise/activations.h>

namespace fusedops::feedforward {

using namespace cpu;

namespace {

template <Activation Kind, bool Backward, typename T>
__attribute__((flatten)) void activate_rows(const ActivateBlock& block) {
  const int64_t cols = block.product.cols;
  const DropoutMask<T> mask(block.dropout, cols);
  for (int64_t row = 0; row < block.product.rows; ++row) {
    const T* product = block.product.template at<T>(row);
    T* hidden = row_or_null<T>(block.hidden, row);
    T* grad = row_or_null<T>(block.grad, row);
    const auto factors = mask.draw(block.row + row, block.col, cols);
    for_each_bundle<T, kBundleVectors / 2>(cols, [=](int64_t col, auto count) __attribute__((always_inline)) {
      const auto [value, slope] = evaluate<Kind>(load(product + col, count));
      const auto factor = generate<T>(count, [&](int offset) { return factors[col + offset]; });
      if (!Backward || hidden) {
        store(hidden + col, value * factor, count);
      }
      if constexpr (Backward) {
        // relu selects where the others multiply, so that a NaN gradient stops at a unit that is off.
        const auto chain = [](Vec<T> upstream, Vec<T> by) {
          return Kind == Activation::kRelu ? (by == T(0) ? Vec<T>{} : upstream) : upstream * by;
        };
        store(grad + col, zip(chain, load(grad + col, count) * factor, slope), count);
      }
    });
  }
}

template <typename T>
void activate_matrix(const ActivateGradArgs& args) {
  const ActivateArgs& forward = args.forward;
  const RowBlocks blocks(forward.product);
  const ColumnSums<T> grad_bias(args.grad_bias, blocks.workers);
  parallel_workers(blocks.workers, [&](int worker) {
    const Staged<T> product(forward.product, blocks);
    const Staged<T> hidden(forward.hidden, blocks);
    const Staged<T> grad(args.grad, blocks);
    blocks.for_each(worker, [&](Range rows) {
      activate_block<T>(
          {forward.activation, forward.dropout, rows.begin, 0, product.read(rows), hidden.open(rows), grad.read(rows)});
      grad_bias.add(worker, grad.open(rows));
      hidden.write(rows);
      grad.write(rows);
    });
  });
  grad_bias.finish();
}

}  // namespace

template <typename T>
void activate_block(const ActivateBlock& block) {
  dispatch_activation(block.activation, [&](auto kind) {
    block.grad ? activate_rows<kind(), true, T>(block) : activate_rows<kind(), false, T>(block);
  });
}

template void activate_block<float>(const ActivateBlock&);
template void activate_block<double>(const ActivateBlock&);

size_t workspace_bytes(const ActivateGradArgs&) { return 0; }

void activate_grad(const ActivateGradArgs& args, void*, void*) {
  dispatch_acc(args.forward.product.dtype, [&](auto zero) { activate_matrix<decltype(zero)>(args); });
}

void activate(const ActivateArgs& args, void*) { activate_grad({args, {}, {}}, nullptr, nullptr); }

}  // namespace fusedops::feedforward
