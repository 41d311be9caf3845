// Ops that get a formula.
#include "numbers.h"

FUSEDOPS_OP(no_grad_kernel).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();
FUSEDOPS_OP(with_rule).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();
FUSEDOPS_OP(any_formula).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();
FUSEDOPS_OP(cuda_only).Inputs({"x"}).Outputs({"out"}).Cuda<cube>();

std::tuple<Tensor, Tensor> cube_and_slope(const Tensor& x) { return {cube(x), MAP(x, 3 * a * a)}; }
FUSEDOPS_OP(grad_kernel).Inputs({"x: [...]"}).Outputs({"out", Saved("slope: [...]")}).Batched().Cpu<cube_and_slope>();
FUSEDOPS_GRAD_OP(grad_kernel).Inputs({"slope", Grad("out")}).Outputs({Grad("x")}).Cpu<product>();

std::tuple<Tensor, Tensor> cube_double_grad(const Tensor& x, const Tensor& grad_out, const Tensor& grad_grad_x) {
  return {product(ZIP(x, grad_out, 6 * a * b), grad_grad_x), cube_grad(x, grad_grad_x)};
}
FUSEDOPS_OP(double_grad_kernel).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();
FUSEDOPS_GRAD_OP(double_grad_kernel).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cpu<cube_grad>();
FUSEDOPS_DOUBLE_GRAD_OP(double_grad_kernel)
    .Inputs({"x", Grad("out"), Grad(Grad("x"))})
    .Outputs({Grad("x"), Grad(Grad("out"))})
    .Cpu<cube_double_grad>();

// Its grad kernel is for a device that the tests do not use.
FUSEDOPS_OP(cuda_grad_kernel).Inputs({"x"}).Outputs({"out"}).Cpu<cube>().Cuda<cube>();
FUSEDOPS_GRAD_OP(cuda_grad_kernel).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cuda<cube_grad>();

void cube_in_place(Tensor& x) { write(x, read(cube(x))); }
FUSEDOPS_OP(in_place_).Inputs({"x"}).Outputs({"out"}).Inplace({{"x", "out"}}).Cpu<cube_in_place>();

Tensor head(const Tensor& x, int64_t count) {
  Numbers numbers = read(x);
  numbers.resize(std::min<size_t>(count, numbers.size()));
  return vector_of(x, numbers);
}
FUSEDOPS_OP(head).Inputs({"x"}).Outputs({"out"}).Attrs({"count: int64_t"}).Cpu<head>();

std::tuple<Tensors, MaybeTensor> powers(const Tensors& xs, const MaybeTensor& y) {
  Tensors cubes;
  for (const Tensor& x : xs) {
    cubes.push_back(cube(x));
  }
  return {cubes, y ? MaybeTensor(product(*y, *y)) : std::nullopt};
}
FUSEDOPS_OP(powers).Inputs({Vec("xs"), Optional("y")}).Outputs({Vec("cubes"), Optional("square")}).Cpu<powers>();
FUSEDOPS_OP(powers_by_rule)
    .Inputs({Vec("xs"), Optional("y")})
    .Outputs({Vec("cubes"), Optional("square")})
    .Cpu<powers>();

// Tests give these Python kernels for the other device.
FUSEDOPS_OP(python_on_cuda).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();
FUSEDOPS_OP(python_on_cpu).Inputs({"x"}).Outputs({"out"}).Cuda<cube>();
FUSEDOPS_GRAD_OP(python_on_cpu).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cuda<cube_grad>();
