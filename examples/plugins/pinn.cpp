// A forward kernel alone. Its derivatives, of every order, come from a rule in Python.
#include <fusedops/extension.h>

using fusedops::Tensor;

// out = tanh(x + bias)
Tensor bias_tanh(const Tensor& x, const Tensor& bias) {
  Tensor out = torch::stable::empty_like(x);
  FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "bias_tanh", [&] {
    const scalar_t* xs = x.const_data_ptr<scalar_t>();
    const scalar_t* biases = bias.const_data_ptr<scalar_t>();
    scalar_t* outs = out.mutable_data_ptr<scalar_t>();
    for (int64_t row = 0, count = x.numel(), width = bias.numel(); row < count; row += width) {
      for (int64_t i = 0; i < width; ++i) {
        outs[row + i] = std::tanh(xs[row + i] + biases[i]);
      }
    }
  });
  return out;
}

FUSEDOPS_OP(bias_tanh).Inputs({"x: [..., D]", "bias: [D]"}).Outputs({"out: [..., D]"}).Batched().Cpu<bias_tanh>();
