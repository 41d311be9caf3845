// Required, optional and ScalarType attributes, the dtype switches, and channels_last.
#include "numbers.h"

using std::optional;

Tensor affine(const Tensor& x, const MaybeTensor& bias, double shift, int times) {
  Numbers numbers = read(x);
  for (double& number : numbers) {
    number = number * times + shift + (bias ? read(*bias)[0] : 0);
  }
  return write(fresh(x), numbers);
}

Tensor scale(const Tensor& x, int times) { return affine(x, {}, 0, times); }

FUSEDOPS_OP(affine)
    .Inputs({"x", Optional("bias")})
    .Outputs({"out"})
    .Attrs({"shift: double = 0.5", Required("times: int")})
    .Cpu<affine>();
FUSEDOPS_OP(scale).Inputs({"x"}).Outputs({"out"}).Attrs({Required("times: int")}).Cpu<scale>();
FUSEDOPS_GRAD_OP(scale).Inputs({Grad("out")}).Outputs({Grad("x")}).Attrs({"times: int"}).Cpu<scale>();

// -9 stands for None. The text and the lists give their lengths.
Tensor echo(const Tensor& x, optional<bool> flag, optional<int> small, optional<int64_t> large, optional<double> real,
            const optional<std::string>& text, const optional<std::vector<int64_t>>& larges,
            const optional<std::vector<std::string>>& texts) {
  const auto number = [](const auto& held) { return held ? double(*held) : -9; };
  const auto length = [](const auto& held) { return held ? double(held->size()) : -9; };
  return vector_of(
      x, {number(flag), number(small), number(large), number(real), length(text), length(larges), length(texts)});
}

FUSEDOPS_OP(echo)
    .Inputs({"x"})
    .Outputs({"out: [7]"})
    .Attrs({"flag: std::optional<bool>", "small: std::optional<int>", "large: std::optional<int64_t> = 4",
            "real: std::optional<double>", "text: std::optional<std::string>",
            "larges: std::optional<std::vector<int64_t>>", "texts: std::optional<std::vector<std::string>>"})
    .Cpu<echo>();

Tensor cast(const Tensor& x, ScalarType dtype) { return write(allocate(x, x.sizes(), dtype), read(x)); }
Tensor cast_grad(const Tensor& x, const Tensor& grad_out) { return cast(grad_out, x.scalar_type()); }
Tensor maybe_cast(const Tensor& x, optional<ScalarType> dtype) { return cast(x, dtype.value_or(x.scalar_type())); }
Tensor never_cast(const Tensor& x, ScalarType) { return cube(x); }

FUSEDOPS_OP(cast).Inputs({"x"}).Outputs({"out: dtype"}).Attrs({"dtype: ScalarType = float32"}).Cpu<cast>();
FUSEDOPS_GRAD_OP(cast).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cpu<cast_grad>();
FUSEDOPS_OP(maybe_cast)
    .Inputs({"x: [N]"})
    .Outputs({"out: into[N]"})
    .Attrs({"into: std::optional<ScalarType>"})
    .Cpu<maybe_cast>();
FUSEDOPS_OP(never_cast).Inputs({"x"}).Outputs({"out: dtype"}).Attrs({"dtype: ScalarType"}).Cpu<never_cast>();

template <typename T>
Tensor squares(const Tensor& x) {
  Tensor out = allocate(x);
  for (int64_t i = 0; i < x.numel(); ++i) {
    out.mutable_data_ptr<T>()[i] = x.const_data_ptr<T>()[i] * x.const_data_ptr<T>()[i];
  }
  return out;
}

Tensor square(const Tensor& x, const std::string& family) {
  const ScalarType dtype = x.scalar_type();
  if (family == "integral") {
    return FUSEDOPS_DISPATCH_INTEGRAL(dtype, "square", [&] { return squares<scalar_t>(x); });
  }
  if (family == "complex") {
    return FUSEDOPS_DISPATCH_COMPLEX(dtype, "square", [&] { return squares<scalar_t>(x); });
  }
  if (family == "wide") {
    return FUSEDOPS_DISPATCH_FLOAT_AND_DOUBLE(dtype, "square", [&] { return squares<scalar_t>(x); });
  }
  return FUSEDOPS_DISPATCH((c10::Half, int, c10::complex<float>), dtype, "square",
                           [&] { return squares<scalar_t>(x); });
}

FUSEDOPS_OP(square).Inputs({"x"}).Outputs({"out"}).Attrs({"family: std::string"}).Cpu<square>();

// The first row of each image, twice: laid out as it should be, and contiguous. Then the first one's address.
std::tuple<Tensor, Tensor, Tensor> top_row(const Tensor& x) {
  Tensor images = x;
  const Tensor row = torch::stable::narrow(images, 2, 0, 1);
  Tensor kept = is_channels_last(x) ? allocate(x, row.sizes(), x.scalar_type(), channels_last_strides(row.sizes()))
                                    : allocate(row);
  Tensor plain = allocate(row);
  return {torch::stable::copy_(kept, row), torch::stable::copy_(plain, row),
          vector_of(x, {double(reinterpret_cast<uintptr_t>(kept.data_ptr()))})};
}

Tensor same(const Tensor& x) { return x; }
Tensor same_grad(const Tensor&, const Tensor& grad_out) { return grad_out; }

FUSEDOPS_OP(top_row)
    .Inputs({"x: [N, C, H, ...]"})
    .Outputs({"kept: [N, C, 1, ...]", "plain: [N, C, 1, ...]", "address: [1]"})
    .Strided()
    .KeepChannelsLast()
    .Cpu<top_row>();
FUSEDOPS_OP(same).Inputs({"x"}).Outputs({"out"}).Strided().KeepChannelsLast().Cpu<same>();
FUSEDOPS_GRAD_OP(same).Inputs({"x", Grad("out")}).Outputs({Grad("x")}).Cpu<same_grad>();
