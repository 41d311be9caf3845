// A gradient and a double gradient, written by hand: out = log(1 + exp(beta * x)) / beta. A Map would derive both.
#include <fusedops/cpu.h>
#include <fusedops/extension.h>
#include <fusedops/function.h>

namespace cpu = fusedops::cpu;
using fusedops::Grad, fusedops::Needs, fusedops::Tensor;

// result = formula(beta, first, rest...), a vector at a time.
template <typename Formula, typename... Rest>
Tensor elementwise(Formula formula, double beta, const Tensor& first, const Rest&... rest) {
  Tensor result = fusedops::allocate(first);
  FUSEDOPS_DISPATCH_FLOATING(first.scalar_type(), "softplus", [&] {
    using T = fusedops::Acc<scalar_t>;
    scalar_t* results = result.mutable_data_ptr<scalar_t>();
    const auto fill = [&](const auto*... inputs) {
      fusedops::parallel_for(0, first.numel(), 16384, [&](int64_t begin, int64_t end) {
        cpu::for_each_vector<T>(end - begin, [=](int64_t i, auto count) {
          cpu::store(results + begin + i, formula(T(beta), cpu::load(inputs + begin + i, count)...), count);
        });
      });
    };
    fill(first.const_data_ptr<scalar_t>(), rest.template const_data_ptr<scalar_t>()...);
  });
  return result;
}

FUSEDOPS_FUNCTION(smooth_ramp, auto x) { return max(x, 0) + log1p(exp(-abs(x))); }

Tensor softplus(const Tensor& x, double beta) {
  return elementwise([](auto b, auto v) { return fusedops::differentiate(smooth_ramp, b * v).value / b; }, beta, x);
}

Tensor softplus_grad(const Tensor& x, const Tensor& grad_out, double beta) {
  return elementwise([](auto b, auto v, auto g) { return g * cpu::sigmoid(b * v); }, beta, x, grad_out);
}

// The grad op read x and grad_out, so this returns a gradient for each.
std::tuple<Tensor, Tensor> softplus_double_grad(const Tensor& x, const Tensor& grad_out, const Tensor& grad_grad_x,
                                                double beta, Needs needs) {
  const auto by_x = [](auto b, auto v, auto g, auto gg) {
    return gg * g * b * cpu::sigmoid(b * v) * cpu::sigmoid(-b * v);
  };
  return {needs[0] ? elementwise(by_x, beta, x, grad_out, grad_grad_x) : Tensor(),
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
