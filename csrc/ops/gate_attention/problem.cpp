#include "ops/gate_attention/problem.h"

#include <torch/csrc/stable/ops.h>

#include <string>

namespace fusedops::gate_attention {
namespace {

using torch::headeronly::ScalarType;

std::string text_of(Sizes sizes) {
  std::string text = "[";
  for (const int64_t size : sizes) {
    text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  }
  return text + "]";
}

bool broadcasts(Sizes sizes, Sizes target) {
  for (size_t back = 1; back <= sizes.size(); ++back) {
    const int64_t size = sizes[sizes.size() - back];
    if (back > target.size() || (size != 1 && size != target[target.size() - back])) {
      return false;
    }
  }
  return true;
}

// The kernels read neighbouring keys together. A pair bias usually arrives permuted from [R, K, H], and one copy of it
// costs far less than a strided read for every row. Axes that were expanded stay unexpanded.
Tensor with_contiguous_keys(Tensor bias) {
  for (int64_t axis = 0; axis < bias.dim(); ++axis) {
    if (bias.stride(axis) == 0) {
      bias = torch::stable::narrow(bias, axis, 0, 1);
    }
  }
  return torch::stable::contiguous(bias);
}

}  // namespace

Problem::Problem(const Tensor& query, const Tensor& source, const Tensor& key_weight, int64_t heads)
    : channels(key_weight.size(0)), leading_(query.sizes().begin(), query.sizes().end() - 2) {
  STD_TORCH_CHECK(heads > 0 && channels % heads == 0, "`num_heads` must be positive and divide the ", channels,
                  " rows of `query_weight`, got ", heads);
  STD_TORCH_CHECK(key_weight.size(1) == source.sizes().back(), "without `key`, `key_weight` must have the ",
                  source.sizes().back(), " columns of `query`, got ", text_of(key_weight.sizes()));
  attention.dtype = dtype_of(query);
  attention.heads = heads;
  attention.queries = query.size(query.dim() - 2);
  attention.keys = source.size(source.dim() - 2);
  attention.width = channels / heads;
  for (const int64_t size : leading_) {
    rows *= size;
    if (size != 1) {
      STD_TORCH_CHECK(attention.batch_axes < kMaxBatchAxes, "`query` may have at most ", kMaxBatchAxes,
                      " leading dimensions other than 1, got ", text_of(query.sizes()));
      attention.batch_sizes[attention.batch_axes++] = size;
    }
  }
}

std::vector<int64_t> Problem::shape(std::initializer_list<int64_t> sizes) const {
  std::vector<int64_t> result = leading_;
  result.insert(result.end(), sizes);
  return result;
}

int64_t Problem::chunk_size(bool training) const {
  if (is_empty()) {
    return std::max<int64_t>(rows, 1);
  }
  const int64_t row_bytes = (3 * attention.queries + 2 * attention.keys) * channels * size_of(attention.dtype);
  return chunk_rows(rows, row_bytes, training);
}

Strides Problem::strides_of(const Tensor& bias) const {
  const Sizes sizes = bias.sizes();
  const Sizes strides = bias.strides();
  const auto from_end = [&](size_t back) {
    return back > sizes.size() || sizes[sizes.size() - back] == 1 ? 0 : strides[sizes.size() - back];
  };
  Strides result = {{}, from_end(3), from_end(2), from_end(1)};
  int axis = 0;
  for (size_t dim = 0; dim < leading_.size(); ++dim) {
    if (leading_[dim] != 1) {
      result.batch[axis++] = from_end(leading_.size() - dim + 3);
    }
  }
  return result;
}

void Problem::add_biases(const char* name, const std::vector<Tensor>& biases) {
  const std::vector<int64_t> scores = shape({attention.heads, attention.queries, attention.keys});
  for (const Tensor& given : biases) {
    STD_TORCH_CHECK(attention.bias_count < kMaxBiases, "`", name, "`: at most ", kMaxBiases,
                    " masks and biases may be added to the scores; sum some of them first");
    STD_TORCH_CHECK(broadcasts(given.sizes(), scores), "`", name, "` must broadcast to the scores' shape ",
                    text_of(scores), ", got ", text_of(given.sizes()));
    const ScalarType type = given.scalar_type();
    const bool is_boolean = type == ScalarType::Bool;
    STD_TORCH_CHECK(is_boolean || type == ScalarType::Double || type == ScalarType::Float ||
                        type == ScalarType::BFloat16 || type == ScalarType::Half,
                    "`", name, "` must be bool, float64, float32, bfloat16 or float16, got ",
                    torch::headeronly::toString(type));
    const bool strided = !is_empty() && strides_of(given).key > 1;
    const Tensor bias = strided ? copies_.emplace_back(with_contiguous_keys(given)) : given;
    const DType dtype = is_boolean ? attention.dtype : dtype_of(bias);
    attention.biases[attention.bias_count++] = {bias.const_data_ptr(), dtype,   is_boolean,
                                                strides_of(bias),      nullptr, {}};
  }
}

std::vector<Tensor> Problem::start_bias_gradients(const std::vector<Tensor>& biases, int first) {
  std::vector<Tensor> grads;
  for (const Tensor& given : biases) {
    Tensor& grad = grads.emplace_back(allocate(given, given.sizes(), acc_dtype(attention.dtype)));
    torch::stable::zero_(grad);
    Bias& bias = attention.biases[first++];
    bias.grad = bias.is_boolean ? nullptr : grad.data_ptr();
    bias.grad_strides = strides_of(grad);
  }
  return grads;
}

}  // namespace fusedops::gate_attention
