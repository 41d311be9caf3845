// An op with an optional input and a saved output: out = x / sqrt(mean(x^2) + eps) * weight, along the last axis.
#include <fusedops/cpu.h>
#include <fusedops/extension.h>

namespace cpu = fusedops::cpu;
using fusedops::Grad, fusedops::Needs, fusedops::Optional, fusedops::Saved, fusedops::ScalarType, fusedops::Tensor;

// Fewer elements than this are not worth another thread.
constexpr int64_t kGrain = 16384;

// An absent weight is all ones.
template <typename S, typename Count>
auto load_weight(const S* weights, int64_t col, Count count) {
  return weights ? cpu::load(weights + col, count) : cpu::broadcast(fusedops::Acc<S>(1));
}

std::tuple<Tensor, Tensor> rms_norm(const Tensor& x, const std::optional<Tensor>& weight, double eps, Needs needs) {
  const int64_t width = x.size(x.dim() - 1);
  STD_TORCH_CHECK(width > 0, "`x` must have at least one column");
  Tensor out = fusedops::allocate(x);
  // Only the backward reads it, so under no_grad it is not needed.
  Tensor scale = needs[1] ? torch::stable::new_empty(x, x.sizes().slice(0, x.dim() - 1), ScalarType::Double) : Tensor();
  double* scales = needs[1] ? scale.mutable_data_ptr<double>() : nullptr;

  FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "rms_norm", [&] {
    using T = fusedops::Acc<scalar_t>;
    const scalar_t* weights = weight ? weight->const_data_ptr<scalar_t>() : nullptr;
    const int workers = cpu::worker_count(x.numel(), kGrain);
    cpu::parallel_workers(workers, [&](int worker) {
      const cpu::Range mine = cpu::share(x.numel() / width, worker, workers);
      const scalar_t* xs = x.const_data_ptr<scalar_t>() + mine.begin * width;
      scalar_t* outs = out.mutable_data_ptr<scalar_t>() + mine.begin * width;
      for (int64_t row = mine.begin; row < mine.end; ++row, xs += width, outs += width) {
        cpu::Vec<T> squares = {};
        cpu::for_each_vector<T>(width, [&](int64_t col, auto count) {
          squares += cpu::load(xs + col, count) * cpu::load(xs + col, count);
        });
        const T row_scale = 1 / std::sqrt(double(cpu::reduce_sum(squares)) / width + eps);
        cpu::for_each_vector<T>(width, [=](int64_t col, auto count) {
          cpu::store(outs + col, cpu::load(xs + col, count) * row_scale * load_weight(weights, col, count), count);
        });
        if (scales) {
          scales[row] = row_scale;
        }
      }
    });
  });
  return {out, scale};
}

// With n = x * scale and h = grad_out * weight: grad_x = (h - n * mean(h * n)) * scale,
// and grad_weight = sum(grad_out * n).
std::tuple<Tensor, std::optional<Tensor>> rms_norm_grad(const Tensor& x, const std::optional<Tensor>& weight,
                                                        const Tensor& scale, const Tensor& grad_out) {
  const int64_t width = x.size(x.dim() - 1);
  const double* scales = scale.const_data_ptr<double>();
  Tensor grad_x = fusedops::allocate(x);
  std::optional<Tensor> grad_weight;
  if (weight) {
    grad_weight = fusedops::allocate(*weight);
  }

  FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "rms_norm", [&] {
    using T = fusedops::Acc<scalar_t>;
    using fusedops::Matrix;
    const scalar_t* weights = weight ? weight->const_data_ptr<scalar_t>() : nullptr;
    const int workers = cpu::worker_count(x.numel(), kGrain);
    const cpu::ColumnSums<T> column_sums(
        weight ? Matrix::of(grad_weight->mutable_data_ptr<scalar_t>(), 1, width, width) : Matrix{}, workers);
    cpu::parallel_workers(workers, [&](int worker) {
      const cpu::Range mine = cpu::share(scale.numel(), worker, workers);
      const scalar_t* xs = x.const_data_ptr<scalar_t>() + mine.begin * width;
      const scalar_t* grads = grad_out.const_data_ptr<scalar_t>() + mine.begin * width;
      scalar_t* grad_xs = grad_x.mutable_data_ptr<scalar_t>() + mine.begin * width;
      for (int64_t row = mine.begin; row < mine.end; ++row, xs += width, grads += width, grad_xs += width) {
        const T row_scale = scales[row];
        const auto n = [=](int64_t col, auto count) { return cpu::load(xs + col, count) * row_scale; };
        const auto h = [=](int64_t col, auto count) {
          return cpu::load(grads + col, count) * load_weight(weights, col, count);
        };
        cpu::Vec<T> products = {};
        cpu::for_each_vector<T>(width, [&](int64_t col, auto count) {
          products += h(col, count) * n(col, count);
          column_sums.add(worker, cpu::load(grads + col, count) * n(col, count), col);
        });
        const T mean = cpu::reduce_sum(products) / width;
        cpu::for_each_vector<T>(width, [=](int64_t col, auto count) {
          cpu::store(grad_xs + col, (h(col, count) - n(col, count) * mean) * row_scale, count);
        });
      }
    });
    column_sums.finish();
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
