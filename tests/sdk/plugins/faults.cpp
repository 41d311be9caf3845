// Ops with one planted fault each, and awkward ones with none, for check_op.
#include "numbers.h"

#define UNARY(name, forward, backward)                             \
  FUSEDOPS_OP(name).Inputs({"x"}).Outputs({"out"}).Cpu<forward>(); \
  FUSEDOPS_GRAD_OP(name).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cpu<backward>()

UNARY(sound, cube, cube_grad);

Tensor relu(const Tensor& x) { return MAP(x, a > 0 ? a : 0); }
Tensor relu_grad(const Tensor& x, const Tensor& grad_out) { return ZIP(x, grad_out, a > 0 ? b : 0); }
UNARY(kinked, relu, relu_grad);

Tensor single_cube(const Tensor& x) {
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float, "float32 only");
  return cube(x);
}
UNARY(single, single_cube, cube_grad);

Tensor slightly_off_grad(const Tensor& x, const Tensor& grad_out) { return ZIP(x, grad_out, 3.09 * a * a * b); }
UNARY(slightly_off, cube, slightly_off_grad);
UNARY(single_slightly_off, single_cube, slightly_off_grad);

Tensor no_upstream_grad(const Tensor& x, const Tensor&) { return MAP(x, 3 * a * a); }
UNARY(ignores_upstream, cube, no_upstream_grad);

Tensor no_tail_grad(const Tensor& x, const Tensor& grad_out) {
  Numbers gradient = read(cube_grad(x, grad_out));
  if (!gradient.empty()) {
    gradient.back() = 0;
  }
  return write(fresh(x), gradient);
}
UNARY(misses_the_tail, cube, no_tail_grad);

Tensor overwrite(const Tensor& x) { return write(x, read(cube(x))); }
UNARY(writes_its_input, overwrite, cube_grad);

Tensor overwrite_grad(const Tensor& x, const Tensor& grad_out) { return write(grad_out, read(cube_grad(x, grad_out))); }
UNARY(writes_its_upstream, cube, overwrite_grad);

Tensor not_empty(const Tensor& x) {
  STD_TORCH_CHECK(x.numel() > 0, "no elements");
  return cube(x);
}
UNARY(refuses_empty, not_empty, cube_grad);

FUSEDOPS_OP(omits_y).Inputs({"x", "y"}).Outputs({"out"}).Cpu<product>();
FUSEDOPS_GRAD_OP(omits_y).Inputs({Grad("out"), "y"}).Outputs({Grad("x")}).Cpu<product>();

std::tuple<Tensor, Tensor> confused_needs_grad(const Tensor& x, const Tensor& y, const Tensor& grad_out, Needs needs) {
  return {product(grad_out, y), needs[0] ? product(grad_out, x) : MAP(y, 0)};
}
FUSEDOPS_OP(confuses_needs).Inputs({"x", "y"}).Outputs({"out"}).Cpu<product>();
FUSEDOPS_GRAD_OP(confuses_needs)
    .Inputs({"x", "y", Grad("out")})
    .Outputs({Grad("x"), Grad("y")})
    .Cpu<confused_needs_grad>();

UNARY(halves_the_second, cube, cube_grad);
std::tuple<Tensor, Tensor> halved_double_grad(const Tensor& x, const Tensor& grad_out, const Tensor& grad_grad_x) {
  return {product(ZIP(x, grad_out, 3 * a * b), grad_grad_x), cube_grad(x, grad_grad_x)};
}
FUSEDOPS_DOUBLE_GRAD_OP(halves_the_second)
    .Inputs({"x", Grad("out"), Grad(Grad("x"))})
    .Outputs({Grad("x"), Grad(Grad("out"))})
    .Cpu<halved_double_grad>();

FUSEDOPS_OP(ignores_strides).Inputs({"x"}).Outputs({"out"}).Strided().Cpu<cube>();

Tensor flat_cube(const Tensor& x) { return vector_of(x, read(cube(x))); }
FUSEDOPS_OP(undeclared_shape).Inputs({"x"}).Outputs({"out"}).Cpu<flat_cube>();
FUSEDOPS_OP(wrong_infer).Inputs({"x"}).Outputs({"out"}).Cpu<flat_cube>();

FUSEDOPS_OP(no_backward).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();
FUSEDOPS_OP(untraceable_rule).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();
