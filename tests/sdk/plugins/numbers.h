// Lets a test kernel be one formula: tensors go in and out as vectors of doubles.
#pragma once

#include <fusedops/extension.h>

using namespace fusedops;
using Numbers = std::vector<double>;
using Tensors = std::vector<Tensor>;
using MaybeTensor = std::optional<Tensor>;
using MaybeTensors = std::optional<Tensors>;

// Reads memory as if the tensor were contiguous.
inline Numbers read(const Tensor& tensor) {
  return FUSEDOPS_DISPATCH_FLOATING(tensor.scalar_type(), "read", [&] {
    const auto* data = static_cast<const scalar_t*>(tensor.const_data_ptr());
    Numbers numbers(tensor.numel());
    for (size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = data[i];
    }
    return numbers;
  });
}

inline Tensor write(Tensor tensor, const Numbers& numbers) {
  FUSEDOPS_DISPATCH_FLOATING(tensor.scalar_type(), "write", [&] {
    for (size_t i = 0; i < numbers.size(); ++i) {
      static_cast<scalar_t*>(tensor.mutable_data_ptr())[i] = numbers[i];
    }
  });
  return tensor;
}

inline Tensor fresh(const Tensor& like) { return torch::stable::new_empty(like, like.sizes()); }

inline Tensor vector_of(const Tensor& like, const Numbers& numbers) {
  return write(torch::stable::new_empty(like, {static_cast<int64_t>(numbers.size())}), numbers);
}

inline Tensor zip(const Tensor& a, const Tensor& b, double (*formula)(double, double)) {
  Numbers left = read(a);
  const Numbers right = read(b);
  for (size_t i = 0; i < left.size(); ++i) {
    left[i] = formula(left[i], right[i % right.size()]);
  }
  return write(fresh(a), left);
}

#define ZIP(first, second, formula) zip(first, second, [](double a, double b) -> double { return formula; })
#define MAP(tensor, formula) ZIP(tensor, tensor, formula)

inline Tensor cube(const Tensor& x) { return MAP(x, a * a * a); }
inline Tensor cube_grad(const Tensor& x, const Tensor& grad_out) { return ZIP(x, grad_out, 3 * a * a * b); }
inline Tensor product(const Tensor& x, const Tensor& y) { return ZIP(x, y, a * b); }
