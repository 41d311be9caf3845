// An elementwise op with a gradient and a double gradient: out = log(1 + exp(beta * x)) / beta.
#include <fusedops/extension.h>

using fusedops::Grad, fusedops::Needs, fusedops::Tensor;

// result[i] = formula(first[i], rest[i]...), computed in double.
template <typename Formula, typename... Rest>
Tensor elementwise(Formula formula, const Tensor& first, const Rest&... rest) {
  Tensor result = torch::stable::empty_like(first);
  FUSEDOPS_DISPATCH_FLOATING(first.scalar_type(), "softplus", [&] {
    scalar_t* results = result.mutable_data_ptr<scalar_t>();
    const auto fill = [&](const auto*... inputs) {
      fusedops::parallel_for(0, first.numel(), 4096, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          results[i] = formula(inputs[i]...);
        }
      });
    };
    fill(first.const_data_ptr<scalar_t>(), rest.template const_data_ptr<scalar_t>()...);
  });
  return result;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

Tensor softplus(const Tensor& x, double beta) {
  return elementwise(
      [=](double v) { return (std::fmax(beta * v, 0) + std::log1p(std::exp(-std::fabs(beta * v)))) / beta; }, x);
}

Tensor softplus_grad(const Tensor& x, const Tensor& grad_out, double beta) {
  return elementwise([=](double v, double g) { return g * sigmoid(beta * v); }, x, grad_out);
}

// The grad op read x and grad_out, so this returns a gradient for each.
std::tuple<Tensor, Tensor> softplus_double_grad(const Tensor& x, const Tensor& grad_out, const Tensor& grad_grad_x,
                                                double beta, Needs needs) {
  const auto by_x = [=](double v, double g, double gg) {
    return gg * g * beta * sigmoid(beta * v) * sigmoid(-beta * v);
  };
  return {needs[0] ? elementwise(by_x, x, grad_out, grad_grad_x) : Tensor(),
          needs[1] ? softplus_grad(x, grad_grad_x, beta) : Tensor()};
}

FUSEDOPS_OP(softplus)
    .Inputs({"x: [...]"})
    .Outputs({"out: [...]"})
    .Attrs({"beta: double = 1.0"})
    .Batched()
    .Cpu<softplus>();

FUSEDOPS_GRAD_OP(softplus).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Attrs({"beta: double"}).Cpu<softplus_grad>();

FUSEDOPS_DOUBLE_GRAD_OP(softplus)
    .Inputs({"x", Grad("out"), Grad(Grad("x"))})
    .Outputs({Grad("x"), Grad(Grad("out"))})
    .Attrs({"beta: double"})
    .Cpu<softplus_double_grad>();
