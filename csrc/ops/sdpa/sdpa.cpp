// Scaled dot-product attention on the CPU. ops/attention/kernels.h gives the formula.
//
// A and B are the heads and the queries, or the other way round if `length_first`; C and D are the same for the keys.
// Results are contiguous, so this is how they get the layout of a model's projections.
#include <fusedops/detail/host/arguments.h>
#include <fusedops/extension.h>

#include "ops/attention/biases.h"
#include "ops/attention/kernels.h"

namespace fusedops::sdpa {
namespace {

struct Options {
  double scale;
  double dropout_rate;
  bool causal;
  bool length_first;
};

class Problem {
 public:
  Problem(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
          const OptionalTensor& seed, const Options& options)
      : biases(attention, query, 3), length_first_(options.length_first) {
    attention.rows = biases.rows();
    attention.heads = query.size(head_axis(query));
    attention.queries = query.size(length_axis(query));
    attention.keys = key.size(length_axis(key));
    const int64_t key_heads = key.size(head_axis(key));
    STD_TORCH_CHECK(key_heads > 0 && attention.heads % key_heads == 0, "the heads of `key` must divide the ",
                    attention.heads, " of `query`, got ", key_heads);
    STD_TORCH_CHECK(query.sizes().back() > 0, "the heads of `query` must be at least 1 wide, got 0");
    attention.group = attention.heads / key_heads;
    attention.scale = options.scale;
    attention.causal = options.causal;
    attention.skips_hidden = true;
    const double rate = options.dropout_rate;
    const int64_t score_rows = query.numel() / query.sizes().back();
    attention.dropout = checked_dropouts(seed, {{"dropout_rate", rate, upscale(rate), score_rows, attention.keys}})[0];
    attention.q = heads_of(query);
    attention.k = heads_of(key);
    attention.v = heads_of(value);
    if (mask) {
      biases.add("mask", {*mask});
    }
    // The kernels count their multiply-adds.
    checked_product(
        {query.numel() / query.sizes().back(), attention.keys, query.sizes().back() + value.sizes().back()});
    is_empty = query.numel() == 0 || value.numel() == 0;
  }

  attention::Heads heads_of(const Tensor& given) {
    const std::optional<int64_t> row_stride = row_stride_of(given);
    if (!row_stride) {
      return heads_of(copies_.emplace_back(torch::stable::contiguous(given)));
    }
    const int64_t length = length_axis(given);
    const Matrix first = {const_cast<void*>(given.const_data_ptr()),
                          attention.dtype,
                          given.size(length),
                          given.sizes().back(),
                          given.stride(length),
                          given.strides().back()};
    return {first, *row_stride, given.stride(head_axis(given))};
  }

  // Room for what the kernel writes to `heads`: zeros where it will not be called.
  Tensor result(const Tensor& like, Sizes sizes, attention::Heads& heads) {
    Tensor tensor = allocate(like, sizes, attention.dtype);
    heads = heads_of(tensor);
    return is_empty ? torch::stable::zero_(tensor) : tensor;
  }

  attention::Attention attention = {};
  attention::Biases biases;
  bool is_empty;

 private:
  int64_t head_axis(const Tensor& tensor) const { return tensor.dim() - 3 + length_first_; }
  int64_t length_axis(const Tensor& tensor) const { return tensor.dim() - 2 - length_first_; }

  // The one stride that steps through all the leading dimensions, if there is one.
  static std::optional<int64_t> row_stride_of(const Tensor& tensor) {
    int64_t stride = 0;
    int64_t rows = 1;
    for (int64_t axis = tensor.dim() - 4; axis >= 0 && tensor.numel() > 0; --axis) {
      if (rows == 1) {
        stride = tensor.stride(axis);
      } else if (tensor.size(axis) > 1 && tensor.stride(axis) != rows * stride) {
        return std::nullopt;
      }
      rows *= tensor.size(axis);
    }
    return stride;
  }

  const bool length_first_;
  std::vector<Tensor> copies_;
};

std::tuple<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const OptionalTensor& mask, const OptionalTensor& seed, double scale,
                                   double dropout_rate, bool causal, bool length_first, Needs needs) {
  Problem problem(query, key, value, mask, seed, {scale, dropout_rate, causal, length_first});
  std::vector<int64_t> sizes(query.sizes().begin(), query.sizes().end());
  sizes.back() = value.sizes().back();
  const Tensor out = problem.result(query, sizes, problem.attention.out);
  Tensor softmax;
  if (needs[1]) {
    sizes.back() = 2;
    softmax = allocate(query, sizes, acc_dtype(problem.attention.dtype));
    problem.attention.softmax = softmax.data_ptr();
  }
  if (!problem.is_empty) {
    attention::forward(problem.attention);
  } else if (needs[1]) {
    torch::stable::zero_(softmax);
  }
  return {out, softmax};
}

std::tuple<Tensor, Tensor, Tensor, OptionalTensor> backward(const Tensor& query, const Tensor& key, const Tensor& value,
                                                            const OptionalTensor& mask, const OptionalTensor& seed,
                                                            const Tensor& softmax, const Tensor& grad_out, double scale,
                                                            double dropout_rate, bool causal, bool length_first,
                                                            Needs needs) {
  Problem problem(query, key, value, mask, seed, {scale, dropout_rate, causal, length_first});
  problem.attention.softmax = const_cast<void*>(softmax.const_data_ptr());
  attention::Gradients grads = {problem.heads_of(grad_out)};
  const Tensor d_query = needs[0] ? problem.result(query, query.sizes(), grads.q) : Tensor();
  const Tensor d_key = needs[1] ? problem.result(key, key.sizes(), grads.k) : Tensor();
  const Tensor d_value = needs[2] ? problem.result(value, value.sizes(), grads.v) : Tensor();
  OptionalTensor d_mask;
  if (mask && needs[3]) {
    d_mask = problem.biases.start_gradients({*mask}, 0)[0];
  }
  if (!problem.is_empty) {
    attention::backward(problem.attention, grads);
  }
  if (d_mask && d_mask->scalar_type() != mask->scalar_type()) {
    d_mask = torch::stable::to(*d_mask, mask->scalar_type());
  }
  return {d_query, d_key, d_value, d_mask};
}

}  // namespace

#define SDPA_ATTRIBUTES \
  "scale: double = 1.0", "dropout_rate: double = 0.0", "causal: bool = false", "length_first: bool = false"

// `softmax` has those sizes, but the kernels' own layout.
FUSEDOPS_OP(sdpa)
    .Inputs({"query: [..., A, B, E]", "key: [..., C, D, E]", "value: [..., C, D, V]", Optional("mask: any"),
             Optional("seed: any")})
    .Outputs({"out: [..., A, B, V]", Saved("softmax: acc[..., A, B, 2]")})
    .Attrs({SDPA_ATTRIBUTES})
    .Strided({"query", "key", "value", "mask"})
    .Batched({"seed"})
    .Autocast("lower")
    .Cpu<forward>();

FUSEDOPS_GRAD_OP(sdpa)
    .Inputs({"query", "key", "value", "mask", "seed", "softmax", Grad("out")})
    .Outputs({Grad("query"), Grad("key"), Grad("value"), Grad("mask")})
    .Attrs({SDPA_ATTRIBUTES})
    .Cpu<backward>();

}  // namespace fusedops::sdpa
