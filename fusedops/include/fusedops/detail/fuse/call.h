// One call of a generated kernel: its tensors, as arrays of the types that it computes in.
#pragma once

#include <fusedops/detail/fuse/blocks.h>
#include <fusedops/extension.h>

FUSEDOPS_BEGIN_WRAPPER
namespace fusedops::fuse {

using Shape = std::vector<int64_t>;

// The dimensions that `...` stands for, in a tensor with `before` declared ones before it and `after` after it.
inline Shape rest_of(const Tensor& tensor, int before, int after) {
  return Shape(tensor.sizes().begin() + before, tensor.sizes().end() - after);
}

inline int64_t volume(const Shape& shape) {
  int64_t product = 1;
  for (const int64_t size : shape) {
    product = checked_product({product, size});
  }
  return product;
}

inline Shape around(Shape before, const Shape& rest, const Shape& after) {
  before.insert(before.end(), rest.begin(), rest.end());
  before.insert(before.end(), after.begin(), after.end());
  return before;
}

inline void require(bool holds, const char* message) {
  if (!holds) {
    throw std::runtime_error(message);
  }
}

inline ScalarType floating(const Tensor& tensor, const char* op) {
  FUSEDOPS_DISPATCH_FLOATING(tensor.scalar_type(), op, [] {});
  return tensor.scalar_type();
}

class Call {
 public:
  Call(std::initializer_list<Tensor> inputs, Needs needs) : inputs_(inputs), needs_(needs) {}

  void declare_output(Shape shape, ScalarType dtype) {
    wanted_ |= uint64_t(needs_[outputs_.size()]) << outputs_.size();
    outputs_.push_back({std::move(shape), dtype, std::nullopt});
  }

  // One more output, after the op's own: for each of the function's checks, how many elements fail it.
  void declare_counts(int64_t checks) {
    wanted_ |= uint64_t{1} << outputs_.size();
    outputs_.push_back({{checks}, ScalarType::Float, std::nullopt});
  }

  template <typename E>
  void require_zero_counts(std::initializer_list<const char*> messages) {
    const E* count = static_cast<const E*>(outputs_.back().tensor->data_ptr());
    for (const char* message : messages) {
      require(*count++ == 0, message);
    }
  }

  // Whether any of the outputs in these bits is wanted.
  FUSEDOPS_INLINE bool wants(uint64_t outputs) const { return (wanted_ & outputs) != 0; }

  template <typename E>
  const E* input(int index) {
    return static_cast<const E*>(converted(inputs_[index], kDType<E>).data_ptr());
  }

  template <typename E>
  bool has_nonzero(int index) {
    const E* values = input<E>(index);
    return std::any_of(values, values + inputs_[index].numel(), [](E value) { return value != 0; });
  }

  // Null if it is not wanted.
  template <typename E>
  E* output(int index) {
    return static_cast<E*>(allocate_output(index, kDType<E>));
  }

  // Before the results are rounded to a half type, in which the largest float32 would be infinite.
  template <typename E>
  void narrow_largest_floats() {
    for (const Output& output : outputs_) {
      if (!output.tensor || output.tensor->scalar_type() != kDType<E> ||
          (output.dtype != ScalarType::Half && output.dtype != ScalarType::BFloat16)) {
        continue;
      }
      const E wide = std::numeric_limits<float>::max();
      const E narrow = output.dtype == ScalarType::Half ? 0x1.FFCp15 : 0x1.FEp127;
      E* const values = static_cast<E*>(output.tensor->data_ptr());
      for (int64_t index = 0, count = output.tensor->numel(); index < count; ++index) {
        values[index] = values[index] == wide ? narrow : values[index] == -wide ? -narrow : values[index];
      }
    }
  }

  Tensor result(int index) {
    Output& output = outputs_[index];
    if (!needs_[index]) {
      return Tensor();
    }
    if (!output.tensor) {  // only another value of a boolean attribute gives it one
      allocate_output(index, output.dtype);
      torch::stable::zero_(*output.tensor);
    }
    return converted(*output.tensor, output.dtype);
  }

 private:
  struct Output {
    Shape shape;
    ScalarType dtype;
    std::optional<Tensor> tensor;
  };

  template <typename E>
  static constexpr ScalarType kDType = std::is_same_v<E, int64_t>  ? ScalarType::Long
                                       : std::is_same_v<E, double> ? ScalarType::Double
                                                                   : ScalarType::Float;

  static const Tensor& converted(Tensor& tensor, ScalarType dtype) {
    if (tensor.scalar_type() != dtype) {
      Tensor copy = allocate(tensor, tensor.sizes(), dtype);
      torch::stable::copy_(copy, tensor);
      tensor = copy;
    }
    return tensor;
  }

  void* allocate_output(int index, ScalarType dtype) {
    Output& output = outputs_[index];
    const bool is_wanted = wants(uint64_t{1} << index);
    return is_wanted ? output.tensor.emplace(allocate(inputs_[0], output.shape, dtype)).data_ptr() : nullptr;
  }

  std::vector<Tensor> inputs_;
  std::vector<Output> outputs_;
  Needs needs_;
  uint64_t wanted_ = 0;
};

}  // namespace fusedops::fuse
FUSEDOPS_END_WRAPPER
