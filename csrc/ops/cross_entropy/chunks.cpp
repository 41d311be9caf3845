// Takes a head's rows in chunks. A chunk's logits become their gradient in place, and go straight into the products of
// the backward pass.
#include "ops/cross_entropy/chunks.h"

#include <algorithm>

#include <fusedops/detail/host/live_rows.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops::cross_entropy {
namespace {

// Each chunk reads the weight twice, and adds to all of its gradient. So there are few, unless they would be huge.
constexpr int64_t kUsualChunks = 5;
constexpr int64_t kFewestRows = 128;
constexpr int64_t kFewestBytes = 1 << 20;
constexpr int64_t kAmpleRows = 2048;
constexpr int64_t kAmpleBytes = 64 << 20;
// A parameter's gradient in a half type is rounded once for each chunk.
constexpr int64_t kMostRoundings = 8;

int64_t chunk_rows(const Head& head) {
  const int64_t rows = head.input.rows;
  const int64_t row_bytes = std::max<int64_t>(1, head.weight.rows * size_of(head.input.dtype));
  const bool rounds = head.input.dtype != head.criterion.dtype && (head.grad_weight || head.grad_bias);
  const int64_t least = std::max(kFewestRows, kFewestBytes / row_bytes);
  const int64_t ample = std::max({kAmpleRows, kAmpleBytes / row_bytes, rounds ? ceil_div(rows, kMostRoundings) : 0});
  const int64_t limit = std::clamp(ceil_div(rows, kUsualChunks), least, ample);
  return rows <= limit ? rows : round_up(ceil_div(rows, ceil_div(rows, limit)), 8);
}

void run_in_chunks(const Tensor& like, const Head& whole) {
  const int64_t step = chunk_rows(whole);
  const int64_t classes = whole.weight.rows;
  const DType dtype = whole.input.dtype;
  // Aligned rows for tensor cores. The odd cache line keeps them out of each other's cache sets.
  const int64_t row_bytes = round_up(classes * size_of(dtype), 128) + 64;
  const Buffer memory(like, checked_product({step, row_bytes}));
  const Buffer softmax_memory(like, step * 2 * size_of(whole.criterion.dtype));
  int64_t first = 0;
  do {  // with no rows too, so that the parameters' gradients become zeros
    const int64_t rows = std::min(step, whole.input.rows - first);
    const Head head = whole.row_range(first, rows);
    const Matrix logits = {memory.data(), dtype, rows, classes, row_bytes / size_of(dtype)};
    const Matrix softmaxes = {softmax_memory.data(), head.criterion.dtype, rows, 2, 2};
    matmul(like, head.input, head.weight.transposed(), logits, {false, head.bias});
    row_losses(head.criterion, logits, softmaxes, head.losses, current_stream());
    if (head.has_grads()) {
      logit_grads(head.criterion, logits, softmaxes, head.upstream, logits, current_stream());
    }
    if (head.grad_input) {
      matmul(like, logits, head.weight, head.grad_input);
    }
    if (head.grad_weight) {
      matmul(like, logits.transposed(), head.input, head.grad_weight, {first > 0});
    }
    if (head.grad_bias) {
      sum_rows(like, logits, head.grad_bias, first > 0);
    }
    first += step;
  } while (first < whole.input.rows);
}

// A row counts unless it is ignored, or its loss has a gradient of zero.
LiveRows counted_rows(const Head& head) {
  std::vector<int64_t> indices;
  dispatch_acc(head.criterion.dtype, [&](auto zero) {
    for (int64_t row = 0; row < head.criterion.rows; ++row) {
      if (head.criterion.has_grad<decltype(zero)>(row, head.upstream)) {
        indices.push_back(row);
      }
    }
  });
  return {head.criterion.rows, std::move(indices)};
}

void run_on_rows(const Tensor& like, const Head& head, const LiveRows& counted) {
  std::vector<int64_t> targets(counted.size());
  for (int64_t place = 0; place < counted.size(); ++place) {
    targets[place] = head.criterion.targets[counted.indices()[place]];
  }
  Head dense = head.row_range(0, counted.size());
  dense.criterion.targets = targets.data();
  std::vector<Tensor> copies;
  for (const auto field : {&Head::input, &Head::upstream}) {
    if (const Matrix& whole = head.*field) {
      dense.*field = matrix_of(copies.emplace_back(allocate(like, {counted.size(), whole.cols}, whole.dtype)));
      counted.gather(whole, dense.*field);
    }
  }
  run_in_chunks(like, dense);
  counted.spread(dense.losses, head.losses);
  counted.spread(dense.grad_input, head.grad_input);
}

}  // namespace

// Padding, a prompt and the unmasked tokens of BERT cost nothing, where the host can see which rows they are.
void run(const Tensor& like, const Head& head) {
  if (LiveRows::can_skip()) {
    if (const LiveRows counted = counted_rows(head); counted.size() < head.criterion.rows) {
      return run_on_rows(like, head, counted);
    }
  }
  run_in_chunks(like, head);
}

}  // namespace fusedops::cross_entropy
