// An op with an optional input and a saved output: out = x / sqrt(mean(x^2) + eps) * weight, along the last axis.
#include <fusedops/extension.h>

using fusedops::Grad, fusedops::Needs, fusedops::Optional, fusedops::Saved, fusedops::ScalarType, fusedops::Tensor;

std::tuple<Tensor, Tensor> rms_norm(const Tensor& x, const std::optional<Tensor>& weight, double eps, Needs needs) {
  const int64_t width = x.size(x.dim() - 1);
  STD_TORCH_CHECK(width > 0, "`x` must have at least one column");
  Tensor out = torch::stable::empty_like(x);
  // Only the backward reads it, so under no_grad it is not needed.
  Tensor scale = needs[1] ? torch::stable::new_empty(x, x.sizes().slice(0, x.dim() - 1), ScalarType::Double) : Tensor();
  double* scales = needs[1] ? scale.mutable_data_ptr<double>() : nullptr;

  FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "rms_norm", [&] {
    const scalar_t* xs = x.const_data_ptr<scalar_t>();
    const scalar_t* weights = weight ? weight->const_data_ptr<scalar_t>() : nullptr;
    scalar_t* outs = out.mutable_data_ptr<scalar_t>();
    for (int64_t row = 0, rows = x.numel() / width; row < rows; ++row, xs += width, outs += width) {
      double squares = 0;
      for (int64_t i = 0; i < width; ++i) {
        squares += double(xs[i]) * double(xs[i]);
      }
      const double row_scale = 1 / std::sqrt(squares / width + eps);
      for (int64_t i = 0; i < width; ++i) {
        outs[i] = double(xs[i]) * row_scale * (weights ? double(weights[i]) : 1);
      }
      if (scales) {
        scales[row] = row_scale;
      }
    }
  });
  return {out, scale};
}

// With n = x * scale and h = grad_out * weight: grad_x = (h - n * mean(h * n)) * scale, grad_weight = sum(grad_out *
// n).
std::tuple<Tensor, std::optional<Tensor>> rms_norm_grad(const Tensor& x, const std::optional<Tensor>& weight,
                                                        const Tensor& scale, const Tensor& grad_out) {
  const int64_t width = x.size(x.dim() - 1);
  const double* scales = scale.const_data_ptr<double>();
  Tensor grad_x = torch::stable::empty_like(x);
  std::optional<Tensor> grad_weight;
  std::vector<double> column_sums(width);

  FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "rms_norm", [&] {
    const scalar_t* xs = x.const_data_ptr<scalar_t>();
    const scalar_t* grads = grad_out.const_data_ptr<scalar_t>();
    const scalar_t* weights = weight ? weight->const_data_ptr<scalar_t>() : nullptr;
    scalar_t* grad_xs = grad_x.mutable_data_ptr<scalar_t>();
    for (int64_t row = 0, rows = scale.numel(); row < rows; ++row, xs += width, grads += width, grad_xs += width) {
      const auto n = [&](int64_t i) { return double(xs[i]) * scales[row]; };
      const auto h = [&](int64_t i) { return double(grads[i]) * (weights ? double(weights[i]) : 1); };
      double mean = 0;
      for (int64_t i = 0; i < width; ++i) {
        mean += h(i) * n(i) / width;
        column_sums[i] += double(grads[i]) * n(i);
      }
      for (int64_t i = 0; i < width; ++i) {
        grad_xs[i] = (h(i) - n(i) * mean) * scales[row];
      }
    }
    if (weight) {
      grad_weight = torch::stable::empty_like(*weight);
      std::copy(column_sums.begin(), column_sums.end(), grad_weight->mutable_data_ptr<scalar_t>());
    }
  });
  return {grad_x, grad_weight};
}

FUSEDOPS_OP(rms_norm)
    .Inputs({"x: [..., D]", Optional("weight: [D]")})
    .Outputs({"out: [..., D]", Saved("scale: float64[...]")})
    .Attrs({"eps: double = 1e-6"})
    .Batched()
    .Autocast("float32")
    .Cpu<rms_norm>();

FUSEDOPS_GRAD_OP(rms_norm)
    .Inputs({"x", Optional("weight"), "scale", Grad("out")})
    .Outputs({Grad("x"), Optional(Grad("weight"))})
    .Cpu<rms_norm_grad>();
