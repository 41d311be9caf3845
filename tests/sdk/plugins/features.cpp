// One op for each feature of a declaration.
#include "numbers.h"

// ---- Attributes

Tensor echo(const Tensor& x, bool flag, int small, int64_t large, float single, double real, const std::string& text,
            const std::vector<int>& smalls, const std::vector<int64_t>& larges, const std::vector<float>& singles,
            const std::vector<double>& reals, const std::vector<std::string>& texts) {
  Numbers numbers{double(flag), double(small), double(large), single, real};
  const auto append = [&](const auto& items) {
    for (const auto item : items) {
      numbers.push_back(item);
    }
  };
  append(std::vector<unsigned char>(text.begin(), text.end()));
  append(smalls);
  append(larges);
  append(singles);
  append(reals);
  for (const std::string& item : texts) {
    append(std::vector<unsigned char>(item.begin(), item.end()));
  }
  return vector_of(x, numbers);
}

FUSEDOPS_OP(echo)
    .Inputs({"x: []"})
    .Outputs({"out: [Count]"})
    .Attrs({"flag: bool", "small: int", "large: int64_t", "single: float", "real: double", "text: std::string",
            "smalls: std::vector<int>", "larges: std::vector<int64_t>", "singles: std::vector<float>",
            "reals: std::vector<double>", "texts: std::vector<std::string>"})
    .Cpu<echo>();

FUSEDOPS_OP(echo_defaults)
    .Inputs({"x: []"})
    .Outputs({"out: [Count]"})
    .Attrs({"flag: bool = true", "small: int = -3", "large: int64_t = 0x100000000", "single: float = 0.5f",
            "real: double = -inf", "text: std::string = 'a\"é'", "smalls: std::vector<int> = {1, 2}",
            "larges: std::vector<int64_t> = {3}", "singles: std::vector<float> = {1.5}",
            "reals: std::vector<double> = {1e-5, 2}", "texts: std::vector<std::string> = {'a,b', 'c'}"})
    .Cpu<echo>();

// Names that mean something in torch's schemas.
Tensor awkward(const Tensor& self, const Tensor& other, int64_t, double) { return product(self, other); }
FUSEDOPS_OP(awkward).Inputs({"self", "Tensor"}).Outputs({"out"}).Attrs({"int: int64_t", "str: double"}).Cpu<awkward>();

// ---- Orders of derivative

std::tuple<Tensor, Tensor> cube_double_grad(const Tensor& x, const Tensor& grad_out, const Tensor& grad_grad_x) {
  return {product(ZIP(x, grad_out, 6 * a * b), grad_grad_x), cube_grad(x, grad_grad_x)};
}

FUSEDOPS_OP(cube).Inputs({"x"}).Outputs({"out"});
FUSEDOPS_GRAD_OP(cube).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cpu<cube_grad>();
FUSEDOPS_DOUBLE_GRAD_OP(cube)
    .Inputs({"x", Grad("out"), Grad(Grad("x"))})
    .Outputs({Grad("x"), Grad(Grad("out"))})
    .Cpu<cube_double_grad>();

// Grad("out") is read as the upstream gradient, and written as the gradient of `out`.
Tensor exponential(const Tensor& x) { return ZIP(x, x, std::exp(a)); }
std::tuple<Tensor, Tensor> exponential_double_grad(const Tensor& out, const Tensor& grad_out,
                                                   const Tensor& grad_grad_x) {
  return {product(grad_out, grad_grad_x), product(out, grad_grad_x)};
}

FUSEDOPS_OP(exponential).Inputs({"x"}).Outputs({"out"}).Cpu<exponential>();
FUSEDOPS_GRAD_OP(exponential).Inputs({"out", Grad("out")}).Outputs({Grad("x")}).Cpu<product>();
FUSEDOPS_DOUBLE_GRAD_OP(exponential)
    .Inputs({"out", Grad("out"), Grad(Grad("x"))})
    .Outputs({Grad("out"), Grad(Grad("out"))})
    .Cpu<exponential_double_grad>();

FUSEDOPS_OP(forward_only).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();

FUSEDOPS_OP(first_only).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();
FUSEDOPS_GRAD_OP(first_only).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cpu<cube_grad>();

FUSEDOPS_OP(by_rule).Inputs({"x"}).Outputs({"out"}).Cpu<cube>();

FUSEDOPS_OP(kernel_and_rule).Inputs({"x: [...]"}).Outputs({"out: [...]"}).Batched().Cpu<cube>();
FUSEDOPS_GRAD_OP(kernel_and_rule).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cpu<cube_grad>();

// Each test gives these the rule that it needs.
Tensor scaled_product(const Tensor& x, const Tensor&, const Tensor& y, double scale) {
  return product(product(x, y), vector_of(x, {scale}));
}
FUSEDOPS_OP(any_rule).Inputs({"x", "tag", "y"}).Outputs({"out"}).Attrs({"scale: double"}).Cpu<scaled_product>();

Tensor add(const Tensor& x, const Tensor& y) { return torch::stable::subtract(x, y, -1); }
FUSEDOPS_OP(add).Inputs({"x", "y"}).Outputs({"out"}).Cpu<add>();

FUSEDOPS_OP(constant_y).Inputs({"x", "y"}).Outputs({"out"}).Cpu<product>();
FUSEDOPS_GRAD_OP(constant_y).Inputs({Grad("out"), "y"}).Outputs({Grad("x")}).Cpu<product>();

// ---- Slots

Tensor linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  std::vector<int64_t> sizes(x.sizes().begin(), x.sizes().end());
  const int64_t depth = weight.size(0);
  const int64_t width = sizes.back() = weight.size(1);
  const Tensor out = torch::stable::new_empty(x, sizes);
  const Numbers xs = read(x), weights = read(weight), biases = bias ? read(*bias) : Numbers(width);
  Numbers outs(out.numel());
  for (int64_t i = 0; i < out.numel(); ++i) {
    outs[i] = biases[i % width];
    for (int64_t k = 0; k < depth; ++k) {
      outs[i] += xs[i / width * depth + k] * weights[k * width + i % width];
    }
  }
  return write(out, outs);
}

// It takes no bias, so the runtime must describe that gradient to tracing.
std::tuple<Tensor, Tensor, MaybeTensor> linear_grad(const Tensor& x, const Tensor& weight, const Tensor& grad_out,
                                                    Needs needs) {
  const int64_t depth = weight.size(0), width = weight.size(1);
  const Numbers xs = read(x), weights = read(weight), grads = read(grad_out);
  Numbers by_x(xs.size()), by_weight(weights.size()), by_bias(width);
  for (size_t i = 0; i < grads.size(); ++i) {
    by_bias[i % width] += grads[i];
    for (int64_t k = 0; k < depth; ++k) {
      by_x[i / width * depth + k] += grads[i] * weights[k * width + i % width];
      by_weight[k * width + i % width] += grads[i] * xs[i / width * depth + k];
    }
  }
  return {needs[0] ? write(fresh(x), by_x) : Tensor(), needs[1] ? write(fresh(weight), by_weight) : Tensor(),
          needs[2] ? MaybeTensor(vector_of(x, by_bias)) : std::nullopt};
}

FUSEDOPS_OP(linear)
    .Inputs({"x: [..., K]", "weight: [K, N]", Optional("bias: [N]")})
    .Outputs({"out: [..., N]"})
    .Batched()
    .Autocast("lower")
    .Cpu<linear>();
FUSEDOPS_GRAD_OP(linear)
    .Inputs({"x", "weight", Grad("out")})
    .Outputs({Grad("x"), Grad("weight"), Grad(Optional("bias"))})
    .Cpu<linear_grad>();

std::tuple<Tensor, Tensor> sine(const Tensor& x, Needs needs) {
  return {MAP(x, std::sin(a)), needs[1] ? MAP(x, std::cos(a)) : Tensor()};
}
FUSEDOPS_OP(sine).Inputs({"x"}).Outputs({"out", Saved("slope")}).Cpu<sine>();
FUSEDOPS_GRAD_OP(sine).Inputs({"slope", Grad("out")}).Outputs({Grad("x")}).Cpu<product>();

std::tuple<Tensor, Tensor> sin_cos(const Tensor& x) { return {MAP(x, std::sin(a)), MAP(x, std::cos(a))}; }
Tensor sin_cos_grad(const Tensor& sin, const Tensor& cos, const Tensor& grad_sin, const Tensor& grad_cos) {
  return ZIP(product(cos, grad_sin), product(sin, grad_cos), a - b);
}
FUSEDOPS_OP(sin_cos).Inputs({"x"}).Outputs({"sin", "cos"}).Cpu<sin_cos>();
FUSEDOPS_GRAD_OP(sin_cos).Inputs({"sin", "cos", Grad("sin"), Grad("cos")}).Outputs({Grad("x")}).Cpu<sin_cos_grad>();

FUSEDOPS_OP(unread_cos).Inputs({"x"}).Outputs({"sin", "cos"}).Cpu<sin_cos>();
FUSEDOPS_GRAD_OP(unread_cos).Inputs({"cos", Grad("sin")}).Outputs({Grad("x")}).Cpu<product>();

Tensors products(const Tensors& xs, const MaybeTensors& weights) {
  Tensors outs;
  for (size_t item = 0; item < xs.size(); ++item) {
    outs.push_back(weights ? product(xs[item], weights->at(item)) : MAP(xs[item], 2 * a));
  }
  return outs;
}
std::tuple<Tensors, MaybeTensors> products_grad(const Tensors& xs, const MaybeTensors& weights, const Tensors& grads) {
  return {products(grads, weights), weights ? MaybeTensors(products(grads, xs)) : std::nullopt};
}
FUSEDOPS_OP(products).Inputs({Vec("xs"), Optional(Vec("weights"))}).Outputs({Vec("outs")}).Cpu<products>();
FUSEDOPS_GRAD_OP(products)
    .Inputs({Vec("xs"), Optional(Vec("weights")), Vec(Grad("outs"))})
    .Outputs({Grad(Vec("xs")), Optional(Grad(Vec("weights")))})
    .Cpu<products_grad>();

FUSEDOPS_OP(products_by_rule).Inputs({Vec("xs"), Optional(Vec("weights"))}).Outputs({Vec("outs")}).Cpu<products>();

std::tuple<Tensor, Tensor> host_scale_grad(const Tensor& x, const Tensor& factor, const Tensor& grad_out) {
  double sum = 0;
  for (const double term : read(product(x, grad_out))) {
    sum += term;
  }
  return {product(grad_out, factor), write(fresh(factor), {sum})};
}
FUSEDOPS_OP(host_scale)
    .Inputs({"x: [...]", Host("factor: float64[]")})
    .Outputs({"out"})
    .Autocast("float32")
    .Cpu<product>();
FUSEDOPS_GRAD_OP(host_scale)
    .Inputs({"x", Host("factor"), Grad("out")})
    .Outputs({Grad("x"), Grad("factor")})
    .Cpu<host_scale_grad>();

std::tuple<Tensor, MaybeTensor> maybe(const MaybeTensor& y, const Tensor& x) {
  return {cube(x), y ? MaybeTensor(cube(*y)) : std::nullopt};
}
std::tuple<MaybeTensor, Tensor> maybe_grad(const MaybeTensor& y, const Tensor& x, const Tensor& grad_out,
                                           const MaybeTensor& grad_extra) {
  STD_TORCH_CHECK(y.has_value() == grad_extra.has_value(), "an absent output has a gradient, or the reverse");
  return {y ? MaybeTensor(cube_grad(*y, *grad_extra)) : std::nullopt, cube_grad(x, grad_out)};
}
FUSEDOPS_OP(maybe)
    .Inputs({Optional("y: [M]"), "x: [...]"})
    .Outputs({"out: [...]", Optional("extra: [M]")})
    .Cpu<maybe>();
FUSEDOPS_GRAD_OP(maybe)
    .Inputs({Optional("y"), "x", Grad("out"), Optional(Grad("extra"))})
    .Outputs({Optional(Grad("y")), Grad("x")})
    .Cpu<maybe_grad>();

// ---- In place

void cube_in_place(Tensor& x) { write(x, read(cube(x))); }
void cube_grad_in_place(const Tensor& x, Tensor& grad_out) { write(grad_out, read(cube_grad(x, grad_out))); }
FUSEDOPS_OP(cube_).Inputs({"x"}).Outputs({"out"}).Inplace({{"x", "out"}}).Cpu<cube_in_place>();
FUSEDOPS_GRAD_OP(cube_)
    .Inputs({"x", Grad("out")})
    .Outputs({Grad("x")})
    .Inplace({{Grad("out"), Grad("x")}})
    .Cpu<cube_grad_in_place>();

void add_in_place(Tensor& x, const Tensor& y) { x = add(x, y); }
FUSEDOPS_OP(add_).Inputs({"x", "y"}).Outputs({"out"}).Inplace({{"x", "out"}}).Cpu<add_in_place>();

// Doubles `xs` and `y`, and returns the cube of `z`, read after those writes.
Tensor double_all(Tensors& xs, MaybeTensor& y, const Tensor& z) {
  for (Tensor& x : xs) {
    write(x, read(MAP(x, 2 * a)));
  }
  if (y) {
    *y = MAP(*y, 2 * a);
  }
  return cube(z);
}
std::tuple<Tensors, MaybeTensor, Tensor> double_all_grad(const Tensor& z, const Tensors& grad_xs,
                                                         const MaybeTensor& grad_y, const Tensor& grad_cubed) {
  return {products(grad_xs, std::nullopt), grad_y ? MaybeTensor(MAP(*grad_y, 2 * a)) : std::nullopt,
          cube_grad(z, grad_cubed)};
}
FUSEDOPS_OP(double_all_)
    .Inputs({Vec("xs"), Optional("y"), "z: [...]"})
    .Outputs({Vec("new_xs"), Optional("new_y"), "cubed: [...]"})
    .Inplace({{"xs", "new_xs"}, {"y", "new_y"}})
    .Cpu<double_all>();
FUSEDOPS_GRAD_OP(double_all_)
    .Inputs({"z", Grad(Vec("new_xs")), Optional(Grad("new_y")), Grad("cubed")})
    .Outputs({Grad(Vec("xs")), Optional(Grad("y")), Grad("z")})
    .Cpu<double_all_grad>();

// ---- Shapes and dtypes

Tensor shaped(const Tensor& x, const Tensor&, const Tensor& index, const Tensor&, const Tensor& total, int64_t times) {
  std::vector<int64_t> sizes(x.sizes().begin(), x.sizes().end());
  sizes.front() = times * index.size(0) + 1;
  sizes.back() = (sizes.back() / 2 + 1) / 2;
  return torch::stable::new_zeros(total, sizes);
}
FUSEDOPS_OP(shaped)
    .Inputs({"x: [3, ..., 2*N]", "y: [..., N]", "index: int64[M]", "mask: any[M - 1]", "total: acc[]"})
    .Outputs({"out: acc[times*M + 1, ..., (N + 1) // 2]"})
    .Attrs({"times: int64_t = 2"})
    .Cpu<shaped>();

Tensor first_element(const Tensor& x) { return vector_of(x, {read(x).at(0)}); }
FUSEDOPS_OP(breaks_declared).Inputs({"x: [N]"}).Outputs({"out: [N]"}).Cpu<first_element>();
FUSEDOPS_OP(breaks_default).Inputs({"x"}).Outputs({"out"}).Cpu<first_element>();

// As many inputs as an op and its grad op may have.
#define TEN(a) a "0", a "1", a "2", a "3", a "4", a "5", a "6", a "7", a "8", a "9"
#define SIXTY TEN("a"), TEN("b"), TEN("c"), TEN("d"), TEN("e"), TEN("f")
template <size_t>
using Input = const Tensor&;
template <size_t... Index>
Tensor last(Input<Index>... inputs) {
  return Tensors{inputs...}.back();
}
template <size_t... Index>
constexpr auto last_of(std::index_sequence<Index...>) {
  return &last<Index...>;
}
FUSEDOPS_OP(widest).Inputs({SIXTY, "x", "y"}).Outputs({"out"}).Cpu<last_of(std::make_index_sequence<62>())>();
FUSEDOPS_GRAD_OP(widest)
    .Inputs({SIXTY, Grad("out")})
    .Outputs({Grad("y")})
    .Cpu<last_of(std::make_index_sequence<61>())>();

// ---- What a kernel may assume, and may do

Tensor strides(const Tensor& x) { return vector_of(x, Numbers(x.strides().begin(), x.strides().end())); }
FUSEDOPS_OP(strides).Inputs({"x: [A, B]"}).Outputs({"out: [2]"}).Cpu<strides>();
FUSEDOPS_OP(own_strides).Inputs({"x: [A, B]"}).Outputs({"out: [2]"}).Strided().Cpu<strides>();

std::tuple<Tensor, Tensor> aliases(const Tensor& x) { return {x, torch::stable::transpose(cube(x), 0, 1)}; }
FUSEDOPS_OP(aliases).Inputs({"x: [A, B]"}).Outputs({"same: [A, B]", "turned: [B, A]"}).Cpu<aliases>();

Tensor fails(const Tensor& x, const std::string& how) {
  STD_TORCH_CHECK(how != "check", "checked ", x.numel(), " elements");
  if (how == "logic") {
    throw std::invalid_argument("a logic error");
  }
  if (how == "thread") {
    parallel_for(0, 64, 1, [](int64_t, int64_t) { throw std::runtime_error("in a thread"); });
  }
  return Tensor();
}
FUSEDOPS_OP(fails).Inputs({"x"}).Outputs({"out"}).Attrs({"how: std::string"}).Cpu<fails>();

// A statement apart from the declaration attaches this kernel.
FUSEDOPS_OP(cube).Cpu<cube>();
