// The feed-forward block, on either device:
//
//   a   = LN1(x) if ln1 else x
//   y   = dropout2(dropout1(activation(a @ linear1_weight + linear1_bias)) @ linear2_weight + linear2_bias)
//   sum = x + y if add_residual else y
//   out = LN2(sum) if ln2 else sum
//
// A dropout drops at its rate and multiplies the rest by its scale. x, and with it `sum` and `out`, may be float32
// beside weights of a half type, as a residual stream is under autocast.
#include <fusedops/detail/host/arguments.h>
#include <fusedops/detail/host/live_rows.h>
#include <fusedops/detail/host/norm.h>

#include "ops/feedforward/mlp.h"
#include "ops/feedforward/ops.h"

namespace fusedops::feedforward {
namespace {

// The checked arguments, as views.
struct Block {
  Block(const Inputs& in, const Options& options)
      : x(in.x),
        dtype(dtype_of(in.w1)),
        stream_dtype(checked_dtype("x", in.x, dtype)),
        input(matrix_of(in.x)),
        residual(options.add_residual ? input : Matrix{}),
        norm1(checked_norm("ln1", options.ln1, in.ln1_scale, in.ln1_bias, options.ln1_epsilon, dtype)),
        norm2(checked_norm("ln2", options.ln2, in.ln2_scale, in.ln2_bias, options.ln2_epsilon, dtype)),
        mlp{input,
            matrix_of(in.w1),
            matrix_of(in.w2),
            matrix_of(in.bias1),
            matrix_of(in.bias2),
            checked_activation(options.activation),
            {},
            {}} {
    const std::vector<Dropout> dropouts =
        checked_dropouts(in.seed, {{"dropout1_rate", options.rate1, options.scale1, input.rows, mlp.w1.cols},
                                   {"dropout2_rate", options.rate2, options.scale2, input.rows, input.cols}});
    mlp.dropout = dropouts[0];
    dropout2 = dropouts[1];
    mlp.a.dtype = dtype;
  }

  // The block of only these rows, each with its own dropout masks.
  void keep(const LiveRows& live) {
    x = live.gather(x);
    input = matrix_of(x);
    residual = residual ? input : Matrix{};
    mlp.a = input;
    mlp.a.dtype = dtype;
    mlp.dropout.row_indices = dropout2.row_indices = live.indices();
  }

  bool a_is_x() const { return !norm1.enabled && stream_dtype == dtype; }

  Tensor allocate_like_x(DType of) const { return allocate(x, x.sizes(), of); }

  // Points mlp.a at the first product's input. The result owns it, if it is not x.
  OptionalTensor compute_a() {
    if (a_is_x()) {
      return std::nullopt;
    }
    const Tensor a = allocate_like_x(dtype);
    mlp.a = matrix_of(a);
    run(AddNormArgs{input, {}, {}, {}, norm1, {}, mlp.a});
    return a;
  }

  bool y_is_unmasked() const { return !dropout2.drops() && dropout2.scale == 1; }

  Tensor x;
  DType dtype;         // of the weights and the products
  DType stream_dtype;  // of x
  Matrix input;
  Matrix residual;
  LayerNorm norm1;
  LayerNorm norm2;
  Dropout dropout2;
  Mlp mlp;
};

enum Output { kOut, kProduct, kSum };
enum Input { kX, kW1, kW2, kBias1, kBias2, kLn1Scale, kLn1Bias, kLn2Scale, kLn2Bias, kInputCount };

std::array<OptionalTensor, kInputCount> dense_backward(Block& block, const Inputs& in, const OptionalTensor& product,
                                                       const OptionalTensor& sum, const Tensor& grad_out,
                                                       const Options& options, Needs needs) {
  block.mlp.product = matrix_of(product);

  const OptionalTensor inputs[kInputCount] = {block.x,      in.w1,       in.w2,        in.bias1,   in.bias2,
                                              in.ln1_scale, in.ln1_bias, in.ln2_scale, in.ln2_bias};
  std::array<OptionalTensor, kInputCount> grads;
  Matrix grad[kInputCount];
  for (int index = 0; index < kInputCount; ++index) {
    grads[index] = allocate_grad(needs[index], inputs[index], block.x.numel() == 0);
    grad[index] = matrix_of(grads[index]);
  }
  if (block.x.numel() == 0) {
    return grads;
  }
  const auto temporary = [&](bool needed, DType dtype) {
    return needed ? OptionalTensor(block.allocate_like_x(dtype)) : std::nullopt;
  };
  const bool need_grad_a = grad[kX] || grad[kLn1Scale] || grad[kLn1Bias];
  const bool need_grad_y = need_grad_a || grad[kW1] || grad[kW2] || grad[kBias1];
  const bool need_skip = options.add_residual && grad[kX];

  // Back through LN2, the residual and dropout2. If a is x, the residual's gradient goes straight into x's, and the
  // last product adds to it.
  const bool grad_y_is_grad_out = !options.ln2 && block.y_is_unmasked() && dtype_of(grad_out) == block.dtype;
  const OptionalTensor grad_y = temporary(need_grad_y && !grad_y_is_grad_out, block.dtype);
  const OptionalTensor grad_sum =
      need_skip && block.a_is_x() ? grads[kX] : temporary(need_skip && options.ln2, block.stream_dtype);
  run(block.x, AddNormGradArgs{matrix_of(grad_out),
                               block.norm2,
                               checked_parameter("sum", sum, block.dtype),
                               {},
                               block.dropout2,
                               matrix_of(grad_sum),
                               matrix_of(grad_y),
                               grad[kBias2],
                               grad[kLn2Scale],
                               grad[kLn2Bias]});

  const OptionalTensor a = grad[kW1] ? block.compute_a() : std::nullopt;
  const OptionalTensor grad_a = block.a_is_x() ? grads[kX] : temporary(need_grad_a, block.dtype);
  run(block.x, block.mlp,
      MlpGrads{matrix_of(grad_y.value_or(grad_out)), matrix_of(grad_a), need_skip && block.a_is_x(), grad[kW1],
               grad[kW2], grad[kBias1]});

  if (need_grad_a && !block.a_is_x()) {
    const Matrix skip = need_skip ? matrix_of(grad_sum.value_or(grad_out)) : Matrix{};
    run(block.x, AddNormGradArgs{matrix_of(grad_a),
                                 block.norm1,
                                 options.ln1 ? block.input : Matrix{},
                                 skip,
                                 {},
                                 grad[kX],
                                 {},
                                 {},
                                 grad[kLn1Scale],
                                 grad[kLn1Bias]});
  }
  return grads;
}

}  // namespace

std::tuple<Tensor, OptionalTensor, OptionalTensor> forward(const Inputs& in, const Options& options, Needs needs) {
  Block block(in, options);
  OptionalTensor product;
  if (needs[kProduct]) {
    std::vector<int64_t> sizes = in.x.sizes().vec();
    sizes.back() = in.w1.size(1);
    product = allocate(in.x, sizes, block.dtype);
    block.mlp.product = matrix_of(product);
  }
  const OptionalTensor sum =
      options.ln2 && needs[kSum] ? OptionalTensor(block.allocate_like_x(block.stream_dtype)) : std::nullopt;
  const Tensor out = block.allocate_like_x(block.stream_dtype);
  const OptionalTensor a = block.compute_a();

  // The second product lands where the row kernel's result will, or else on its own input, which is spent by then.
  const Tensor y = block.stream_dtype == block.dtype ? sum.value_or(out) : *a;
  run(in.x, block.mlp, matrix_of(y));
  if (y.get() != out.get() || !block.y_is_unmasked() || options.add_residual || options.ln2) {
    run(AddNormArgs{matrix_of(y), {}, block.dropout2, block.residual, block.norm2, matrix_of(sum), matrix_of(out)});
  }
  return {out, product, sum};
}

Grads<kInputCount> backward(const Inputs& in, const OptionalTensor& product, const OptionalTensor& sum,
                            const Tensor& grad_out, const Options& options, Needs needs) {
  Block block(in, options);
  STD_TORCH_CHECK(product, "`product` must be given, got None");
  STD_TORCH_CHECK(sum.has_value() == options.ln2, "`sum` must be given if `ln2` is True, and only then");
  checked_dtype("Grad(out)", grad_out, block.dtype);
  const LiveRows live =
      LiveRows::of(matrix_of(grad_out), 2 * in.w1.numel(), {block.input, matrix_of(product), matrix_of(sum)},
                   needs[kX] ? block.input : Matrix{});
  if (!live.skips()) {
    return std::tuple_cat(dense_backward(block, in, product, sum, grad_out, options, needs));
  }
  block.keep(live);
  auto grads = dense_backward(block, in, live.gather(product), live.gather(sum), live.gather(grad_out), options, needs);
  grads[kX] = live.spread(grads[kX], in.x);
  return std::tuple_cat(grads);
}

}  // namespace fusedops::feedforward
