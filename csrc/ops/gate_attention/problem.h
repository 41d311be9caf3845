// What both passes derive from their arguments.
#pragma once

#include <algorithm>

#include "ops/attention/biases.h"
#include "ops/gate_attention/kernels.h"

namespace fusedops::gate_attention {

using torch::stable::Tensor;

struct Problem {
  // `source` is what keys and values are projected from.
  Problem(const Tensor& query, const Tensor& source, const Tensor& key_weight, int64_t heads)
      : biases(attention, query, 2), rows(biases.rows()), channels(key_weight.size(0)) {
    STD_TORCH_CHECK(heads > 0 && channels % heads == 0, "`num_heads` must be positive and divide the ", channels,
                    " rows of `query_weight`, got ", heads);
    STD_TORCH_CHECK(key_weight.size(1) == source.sizes().back(), "without `key`, `key_weight` must have the ",
                    source.sizes().back(), " columns of `query`, got ", attention::text_of(key_weight.sizes()));
    attention.heads = heads;
    attention.queries = query.size(query.dim() - 2);
    attention.keys = source.size(source.dim() - 2);
    attention.width = channels / heads;
    checked_product({rows, attention.queries, attention.keys, channels});  // the kernels count their multiply-adds
  }

  // Whether there is no score at all. The kernels are then not called, and what they would write is zero.
  bool is_empty() const { return rows == 0 || attention.queries == 0 || attention.keys == 0 || attention.width == 0; }

  // The rows to take at a time, at least 1.
  int64_t chunk_size(bool training) const {
    if (is_empty()) {
      return std::max<int64_t>(rows, 1);
    }
    const int64_t row_bytes =
        checked_product({3 * attention.queries + 2 * attention.keys, channels, size_of(attention.dtype)});
    return chunk_rows(rows, row_bytes, training);
  }

  Attention attention = {};
  attention::Biases biases;
  const int64_t rows;
  const int64_t channels;  // H * C
};

}  // namespace fusedops::gate_attention
