// Between the wrapper's tensors and a loop nest, and the kernels that `.Map` and `.Scan` attach.
#pragma once

#include <fusedops/detail/allocate.h>
#include <fusedops/detail/declare.h>
#include <fusedops/detail/elementwise/nest.h>

FUSEDOPS_BEGIN_WRAPPER
namespace fusedops::detail::elementwise {

inline View view_of(const Tensor& tensor) {
  char* data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  return {data, static_cast<Type>(tensor.scalar_type()), tensor.dim(), tensor.sizes().data(), tensor.strides().data()};
}

inline Tensor zeroed_if(bool zeroed, Tensor tensor) {
  if (zeroed) {
    require_success(aoti_torch_zero_(tensor.get()));
  }
  return tensor;
}

// Allocates the results and fills in `nest`. Returns one of the inputs, or null if there is nothing to compute.
__attribute__((noinline)) inline const Tensor* prepare(const CheckPlan& plan, Value* arguments, Value& needs,
                                                       Value* results, Nest& nest) {
  View inputs[kMaxReads];
  uint64_t scalars[kMaxAttributes];
  const Tensor* like = nullptr;
  const size_t input_count = plan.inputs.size();
  for (size_t index = 0; index < input_count; ++index) {
    for (const Tensor& tensor : arguments[index].tensors) {
      inputs[index] = view_of(tensor);
      like = &tensor;
    }
  }
  for (size_t index = input_count; index < static_cast<size_t>(plan.needs_at); ++index) {
    scalars[index - input_count] = arguments[index].scalar;
  }

  const auto make_output = [&](int64_t index, View& view, bool zeroed) {
    const int64_t model = plan.outputs[index].like;
    const bool strided = model >= 0 && !arguments[model].tensors[0].is_contiguous();
    Tensor tensor = strided ? torch::stable::empty_like(arguments[model].tensors[0])
                            : allocate(*like, {view.sizes, size_t(view.rank)}, static_cast<ScalarType>(view.type));
    view = view_of(tensor);
    if (strided && tensor.is_cpu()) {
      prefer_huge_pages(view.data, tensor.numel() * width_of(view.type));
    }
    results[index].tensors.push_back(zeroed_if(zeroed, std::move(tensor)));
  };
  return arrange(plan, inputs, scalars, unbox_scalar<int64_t>(needs.scalar), make_output, nest) ? like : nullptr;
}

// The host's side of an op's CUDA kernels, which come from nvcc's pass over the same file.
template <typename Tag>
struct ToCuda {
  static inline const CudaRunner* runner = nullptr;

  static void invoke(const CheckPlan& plan, Value* arguments, Value& needs, Value* results) {
    if (*runner == nullptr) {
      fail("nvcc did not compile its function: #include <fusedops/elementwise.h> in the file that declares it");
    }
    Nest nest;
    if (const Tensor* like = prepare(plan, arguments, needs, results, nest)) {
      std::vector<Tensor> lent;
      const auto lend = [&](int64_t bytes, bool zeroed) {
        lent.push_back(zeroed_if(zeroed, allocate(*like, {bytes}, ScalarType::Byte)));
        return static_cast<char*>(lent.back().data_ptr());
      };
      (*runner)(nest, lend, current_stream());
    }
  }
};

// One for each of the ops that fusedops/meta/derived.py makes.
constexpr int kKernelCount = 12;

// A boxed kernel takes no context, so each has a function and a plan of its own.
template <typename Tag, typename Device>
struct Attachments {
  static inline const CheckPlan* plans[kKernelCount] = {};

  template <int Index>
  static void boxed(StableIValue* stack, uint64_t, uint64_t) {
    call_kernel(*plans[Index], &Device::invoke, stack);
  }

  template <int... Index>
  static void add(std::integer_sequence<int, Index...>) {
    static constexpr Kernel kKernels[] = {{&boxed<Index>, &plans[Index]}...};
    for (const Kernel& kernel : kKernels) {
      Registry::get().kernels.push_back(kernel);
    }
  }
};

// "swish(auto x, double beta)->1"
FUSEDOPS_COLD inline void add_function(const char* key, const char* name, const char* parameters, int results) {
  Registry::add(key, std::string(name).append("(").append(parameters).append(")->").append(1, char('0' + results)));
}

}  // namespace fusedops::detail::elementwise
FUSEDOPS_END_WRAPPER
