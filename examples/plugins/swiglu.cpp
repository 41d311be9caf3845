// An op written with at::Tensor, which brings all of ATen: out = silu(gate) * value, where x = [gate, value].
// It takes longer to compile, and the library then loads only in the torch that built it.
#include <fusedops/aten.h>

using fusedops::Grad;

at::Tensor swiglu(const at::Tensor& x) {
  const std::vector<at::Tensor> halves = x.tensor_split(2, -1);
  return at::silu(halves[0]).mul_(halves[1]);
}

at::Tensor swiglu_grad(const at::Tensor& x, const at::Tensor& grad_out) {
  const std::vector<at::Tensor> halves = x.tensor_split(2, -1);
  // Each half is computed where it belongs, so nothing else is allocated.
  at::Tensor grad_x = at::empty(x.sizes(), x.options());
  std::vector<at::Tensor> grads = grad_x.tensor_split(2, -1);
  at::silu_backward_out(grads[0], grad_out, halves[0]).mul_(halves[1]);
  at::silu_out(grads[1], halves[0]).mul_(grad_out);
  return grad_x;
}

// ATen's ops take any strides, so the inputs need no copy.
FUSEDOPS_OP(swiglu).Inputs({"x: [..., 2*N]"}).Outputs({"out: [..., N]"}).Strided().Batched().Cpu<swiglu>();
FUSEDOPS_GRAD_OP(swiglu).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cpu<swiglu_grad>();
