// The gated feed-forward, on either device:
//
//   gate = x @ gate_weight + gate_bias        up = x @ up_weight + up_bias
//   out  = dropout(activation(gate) * up) @ down_weight + down_bias
//
// Only `gate` and `up` are kept. Both passes gate the rounded values, so they agree on the side of a kink.
#include <fusedops/detail/host/arguments.h>
#include <fusedops/detail/host/live_rows.h>
#include <fusedops/detail/host/matmul.h>
#include <fusedops/detail/host/structs.h>
#include <fusedops/extension.h>

#include "ops/gated_feedforward/kernels.h"

namespace fusedops::gated_feedforward {
namespace {

// The fields of these structs stand in their declared order.
struct Inputs {
  static constexpr int kFields = 8;

  const Tensor& x;
  const Tensor& gate_weight;
  const Tensor& up_weight;
  const Tensor& down_weight;
  const OptionalTensor& gate_bias;
  const OptionalTensor& up_bias;
  const OptionalTensor& down_bias;
  const OptionalTensor& seed;
};

struct Options {
  static constexpr int kFields = 2;

  const std::string& activation;
  double rate;
};

// The hidden layer, [R, F], of which a chunk of rows exists at a time.
class Hidden {
 public:
  Hidden(const Inputs& in, const Options& options)
      : like_(in.x),
        shape_{nullptr, dtype_of(in.x), matrix_of(in.x).rows, in.gate_weight.size(1)},
        activation_(checked_activation(options.activation)),
        dropout_(checked_dropouts(
            in.seed, {{"dropout_rate", options.rate, upscale(options.rate), shape_.rows, shape_.cols}})[0]) {}

  const Matrix& shape() const { return shape_; }

  // The layer of only these rows, each with its own dropout mask.
  void keep(const LiveRows& live) {
    shape_.rows = live.size();
    dropout_.row_indices = live.indices();
  }

  // Room for `rows` rows. The odd cache line keeps rows of a power-of-two length out of each other's cache sets.
  Matrix temporary(int64_t rows) {
    const int64_t row_bytes = round_up(shape_.cols * size_of(shape_.dtype), 128) + 64;
    char* data = buffers_.emplace_back(like_, checked_product({rows, row_bytes})).data();
    return {data, shape_.dtype, rows, shape_.cols, row_bytes / size_of(shape_.dtype)};
  }

  Gating gating(int64_t first_row, const Matrix& gate, const Matrix& up, const Matrix& hidden) const {
    Gating gating = {activation_, dropout_, gate, up, hidden};
    gating.dropout.first_row += first_row;
    return gating;
  }

  void multiply_and_gate(const Matrix& a, const Matrix& b, const Matrix& bias, const Gating& gating) const {
    if (!shape_.empty() && !try_after_product(a, b, bias, gating)) {
      matmul(like_, a, b, gating.product(), {false, bias});
      run(gating, current_stream());
    }
  }

 private:
  const Tensor& like_;
  Matrix shape_;
  Activation activation_;
  Dropout dropout_;
  std::vector<Buffer> buffers_;
};

Tensor allocate_rows(const Tensor& x, int64_t width) {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = width;
  return allocate(x, sizes, dtype_of(x));
}

std::tuple<Tensor, OptionalTensor, OptionalTensor> forward(const Inputs& in, const Options& options, Needs needs) {
  Hidden layer(in, options);
  const Matrix& shape = layer.shape();
  const bool keeps = needs[1] || needs[2];
  const Tensor out = allocate_rows(in.x, in.down_weight.size(1));
  const OptionalTensor gates = keeps ? OptionalTensor(allocate_rows(in.x, shape.cols)) : std::nullopt;
  const OptionalTensor ups = keeps ? OptionalTensor(allocate_rows(in.x, shape.cols)) : std::nullopt;

  const int64_t step = shape.empty() ? shape.rows : chunk_rows(shape);
  const Matrix hiddens = layer.temporary(step);
  const Matrix spare = layer.temporary(keeps ? 0 : step);
  for (int64_t first = 0; first < shape.rows; first += step) {
    const int64_t rows = std::min(step, shape.rows - first);
    const Matrix x = matrix_of(in.x).row_range(first, rows);
    const Matrix hidden = hiddens.row_range(0, rows);
    const Matrix gate = keeps ? matrix_of(gates).row_range(first, rows) : spare.row_range(0, rows);
    const Matrix up = keeps ? matrix_of(ups).row_range(first, rows) : hidden;
    matmul(in.x, x, matrix_of(in.gate_weight), gate, {false, matrix_of(in.gate_bias)});
    layer.multiply_and_gate(x, matrix_of(in.up_weight), matrix_of(in.up_bias), layer.gating(first, gate, up, hidden));
    matmul(in.x, hidden, matrix_of(in.down_weight), matrix_of(out).row_range(first, rows),
           {false, matrix_of(in.down_bias)});
  }
  return {out, gates, ups};
}

enum Input { kX, kGateWeight, kUpWeight, kDownWeight, kGateBias, kUpBias, kDownBias, kInputCount };
using Grads = std::array<OptionalTensor, kInputCount>;

// `x` stands in for in.x, of which it may be only some rows.
Grads dense_backward(Hidden& layer, const Inputs& in, const Tensor& x, const OptionalTensor& gates,
                     const OptionalTensor& ups, const Tensor& grad_out, Needs needs) {
  const Matrix& shape = layer.shape();
  const OptionalTensor inputs[kInputCount] = {x,          in.gate_weight, in.up_weight, in.down_weight, in.gate_bias,
                                              in.up_bias, in.down_bias};
  Grads grads;
  Matrix grad[kInputCount];
  for (int index = 0; index < kInputCount; ++index) {
    grads[index] = allocate_grad(needs[index], inputs[index], shape.empty());
    grad[index] = matrix_of(grads[index]);
  }
  if (grad[kDownBias] && shape.rows > 0) {
    sum_rows(x, matrix_of(grad_out), grad[kDownBias]);
  }
  const bool sums_hidden_grads = grad[kGateWeight] || grad[kUpWeight] || grad[kGateBias] || grad[kUpBias];
  const bool needs_hidden_grads = sums_hidden_grads || grad[kX];
  if (shape.empty() || !(needs_hidden_grads || grad[kDownWeight])) {
    return grads;
  }

  // A parameter's gradient in a half type would be rounded once for each chunk.
  const bool is_whole = shape.dtype != acc_dtype(shape.dtype) && (sums_hidden_grads || grad[kDownWeight]);
  const int64_t step = is_whole ? shape.rows : chunk_rows(shape);
  const Matrix hiddens = layer.temporary(grad[kDownWeight] ? step : 0);
  const Matrix grad_gates = layer.temporary(needs_hidden_grads ? step : 0);
  const Matrix grad_ups = layer.temporary(needs_hidden_grads ? step : 0);
  for (int64_t first = 0; first < shape.rows; first += step) {
    const int64_t rows = std::min(step, shape.rows - first);
    const auto rows_of = [&](const OptionalTensor& whole) { return matrix_of(whole).row_range(first, rows); };
    const Matrix grad_y = rows_of(grad_out);
    Gating gating = layer.gating(first, rows_of(gates), rows_of(ups), hiddens.row_range(0, rows));
    if (needs_hidden_grads) {
      gating.grad = grad_gates.row_range(0, rows);
      gating.grad_up = grad_ups.row_range(0, rows);
      layer.multiply_and_gate(grad_y, matrix_of(in.down_weight).transposed(), {}, gating);
    } else {
      run(gating, current_stream());
    }
    if (grad[kDownWeight]) {
      matmul(x, gating.hidden.transposed(), grad_y, grad[kDownWeight], {first > 0});
    }
    const auto back_through = [&](const Matrix& grad_product, Input weight, Input bias, bool is_second) {
      if (grad[weight]) {
        matmul(x, rows_of(x).transposed(), grad_product, grad[weight], {first > 0});
      }
      if (grad[bias]) {
        sum_rows(x, grad_product, grad[bias], first > 0);
      }
      if (grad[kX]) {
        matmul(x, grad_product, matrix_of(inputs[weight]).transposed(), rows_of(grads[kX]), {is_second});
      }
    };
    back_through(gating.grad, kGateWeight, kGateBias, false);
    back_through(gating.grad_up, kUpWeight, kUpBias, true);
  }
  return grads;
}

decltype(std::tuple_cat(Grads{})) backward(const Inputs& in, const OptionalTensor& gates, const OptionalTensor& ups,
                                           const Tensor& grad_out, const Options& options, Needs needs) {
  STD_TORCH_CHECK(gates && ups, "`gate` and `up` must be given, got None");
  Hidden layer(in, options);
  const Matrix x = matrix_of(in.x);
  const LiveRows live = LiveRows::of(matrix_of(grad_out), 2 * in.up_weight.numel() + in.down_weight.numel(),
                                     {x, matrix_of(gates), matrix_of(ups)}, needs[kX] ? x : Matrix{});
  if (!live.skips()) {
    return std::tuple_cat(dense_backward(layer, in, in.x, gates, ups, grad_out, needs));
  }
  layer.keep(live);
  Grads grads =
      dense_backward(layer, in, live.gather(in.x), live.gather(gates), live.gather(ups), live.gather(grad_out), needs);
  grads[kX] = live.spread(grads[kX], in.x);
  return std::tuple_cat(grads);
}

}  // namespace

FUSEDOPS_OP(gated_feedforward)
    .Inputs({"x: [..., D]", "gate_weight: [D, F]", "up_weight: [D, F]", "down_weight: [F, E]",
             Optional("gate_bias: [F]"), Optional("up_bias: [F]"), Optional("down_bias: [E]"), Optional("seed: any")})
    .Outputs({"out: [..., E]", Optional(Saved("gate: [..., F]")), Optional(Saved("up: [..., F]"))})
    .Attrs({"activation: std::string = \"silu\"", "dropout_rate: double = 0.0"})
    .Strided({"gate_weight", "up_weight", "down_weight"})
    .Batched({"seed"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<with_structs<forward>>();

FUSEDOPS_GRAD_OP(gated_feedforward)
    .Inputs({"x", "gate_weight", "up_weight", "down_weight", "gate_bias", "up_bias", "down_bias", "seed", "gate", "up",
             Grad("out")})
    .Outputs({Optional(Grad("x")), Optional(Grad("gate_weight")), Optional(Grad("up_weight")),
              Optional(Grad("down_weight")), Grad("gate_bias"), Grad("up_bias"), Grad("down_bias")})
    .Attrs({"activation: std::string", "dropout_rate: double"})
    .FUSEDOPS_DEVICE<with_structs<backward>>();

}  // namespace fusedops::gated_feedforward
