#include "ops/attention/biases.h"

#include <torch/csrc/stable/ops.h>

namespace fusedops::attention {
namespace {

using torch::headeronly::ScalarType;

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

std::string text_of(Sizes sizes) {
  std::string text = "[";
  for (const int64_t size : sizes) {
    text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  }
  return text + "]";
}

Biases::Biases(ScoreGrid& grid, const Tensor& query, int trailing)
    : grid_(grid), leading_(query.sizes().begin(), query.sizes().end() - trailing) {
  grid.dtype = dtype_of(query);
  for (const int64_t size : leading_) {
    rows_ *= size;
    if (size != 1) {
      STD_TORCH_CHECK(grid.batch_axes < kMaxBatchAxes, "`query` may have at most ", kMaxBatchAxes,
                      " leading dimensions other than 1, got ", text_of(query.sizes()));
      grid.batch_sizes[grid.batch_axes++] = size;
    }
  }
}

std::vector<int64_t> Biases::shape(std::initializer_list<int64_t> sizes) const {
  std::vector<int64_t> result = leading_;
  result.insert(result.end(), sizes);
  return result;
}

Strides Biases::strides_of(const Tensor& bias) const {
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

void Biases::add(const char* name, const std::vector<Tensor>& biases) {
  const std::vector<int64_t> scores = shape({grid_.heads, grid_.queries, grid_.keys});
  for (const Tensor& given : biases) {
    STD_TORCH_CHECK(grid_.bias_count < kMaxBiases, "`", name, "`: at most ", kMaxBiases,
                    " masks and biases may be added to the scores; sum some of them first");
    STD_TORCH_CHECK(broadcasts(given.sizes(), scores), "`", name, "` must broadcast to the scores' shape ",
                    text_of(scores), ", got ", text_of(given.sizes()));
    const ScalarType type = given.scalar_type();
    const bool is_boolean = type == ScalarType::Bool;
    STD_TORCH_CHECK(is_boolean || type == ScalarType::Double || type == ScalarType::Float ||
                        type == ScalarType::BFloat16 || type == ScalarType::Half,
                    "`", name, "` must be bool, float64, float32, bfloat16 or float16, got ",
                    torch::headeronly::toString(type));
    const bool strided = given.numel() > 0 && strides_of(given).key > 1;
    const Tensor bias = strided ? copies_.emplace_back(with_contiguous_keys(given)) : given;
    const DType dtype = is_boolean ? grid_.dtype : dtype_of(bias);
    grid_.biases[grid_.bias_count++] = {bias.const_data_ptr(), dtype, is_boolean, strides_of(bias), nullptr, {}};
  }
}

std::vector<Tensor> Biases::start_gradients(const std::vector<Tensor>& biases, int first) {
  std::vector<Tensor> grads;
  for (const Tensor& given : biases) {
    Tensor& grad = grads.emplace_back(allocate(given, given.sizes(), acc_dtype(grid_.dtype)));
    torch::stable::zero_(grad);
    Bias& bias = grid_.biases[first++];
    bias.grad = bias.is_boolean ? nullptr : grad.data_ptr();
    bias.grad_strides = strides_of(grad);
  }
  return grads;
}

}  // namespace fusedops::attention
