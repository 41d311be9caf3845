// One call of a kernel: everything that it may assume of its inputs, and that torch assumes of its outputs.
// This runs in C++ because inference_mode and compiled code skip the Python layers.
#pragma once

#include <fusedops/detail/channels_last.h>
#include <fusedops/detail/match.h>

// From torch 2.13 on, the text of an error that a stable-ABI call swallowed. Null before that.
extern "C" __attribute__((weak, visibility("default"))) const char* torch_exception_get_what_without_backtrace();

FUSEDOPS_BEGIN_WRAPPER
namespace fusedops::detail {

// Calls the author's function with `arguments`, and fills one Value for each tensor slot that it returns.
using Invoker = void (*)(const CheckPlan& plan, Value* arguments, Value& needs, Value* results);

// What few ops need is set by the statements that need it, so that other plugins do not compile it.
struct __attribute__((visibility("hidden"))) Hooks {
  static inline bool (*as_channels_last)(const Tensor& model, Tensor& output, bool copy) = nullptr;
};

class Call {
 public:
  Call(const CheckPlan& plan, const StableIValue* stack)
      : plan_(plan),
        arguments_(plan.arguments.size()),
        outputs_(plan.outputs.size()),
        matcher_(plan, arguments_.data()) {
    for (size_t index = 0; index < arguments_.size(); ++index) {
      unbox(stack[index], plan.arguments[index].kind, arguments_[index]);
    }
  }

  void run(Invoker invoke, StableIValue* stack) {
    check_attributes();
    check_tensors();
    matcher_.match(plan_.inputs, arguments_.data(), "");
    std::optional<torch::stable::accelerator::DeviceGuard> guard;
    if (first_ != nullptr && first_->is_cuda()) {
      guard.emplace(first_->get_device_index());
    }

    // A kernel that may not get the caller's own tensors gets a copy of the handles: `arguments_` keeps the caller's.
    std::vector<Value> copies;
    if (needs_staging()) {
      copies = std::vector<Value>(arguments_);  // assigning a copy takes far more code
      stage_inputs(copies);
    }
    std::vector<Value>& staged = copies.empty() ? arguments_ : copies;
    std::vector<Value> results(outputs_.size());
    invoke(plan_, staged.data(), staged[plan_.needs_at], results.data());
    collect_outputs(results);
    write_back(staged);

    for (size_t index = 0; index < outputs_.size(); ++index) {
      if (!plan_.outputs[index].in_place) {
        *stack++ = box(outputs_[index], plan_.outputs[index].is_list);
      }
    }
  }

 private:
  void check_attributes() {
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const ArgumentPlan& argument = plan_.arguments[index];
      const Value& value = arguments_[index];
      if (argument.symbol != kNone) {
        matcher_.bind(argument.symbol, static_cast<int64_t>(value.scalar));
      }
      for (size_t item = 0; argument.narrow && item <= value.scalars.size(); ++item) {
        const auto number = static_cast<long long>(item < value.scalars.size() ? value.scalars[item] : value.scalar);
        if (number != static_cast<int>(number)) {
          fail("`%s` must fit in a 32-bit int, got %lld", argument.name, number);
        }
      }
    }
  }

  static bool same_device(const Tensor& a, const Tensor& b) {
    return a.is_cpu() == b.is_cpu() && a.is_cuda() == b.is_cuda() && a.get_device_index() == b.get_device_index();
  }

  FUSEDOPS_COLD static std::string device_name(const Tensor& tensor) {
    return tensor.is_cpu()    ? std::string("cpu")
           : tensor.is_cuda() ? std::string("cuda:").append(std::to_string(tensor.get_device_index()))
                              : std::string("another device");
  }

  void check_device(const SlotPlan& slot, const Tensor& tensor, const char* role) const {
    const bool on_host = slot.host || first_ == nullptr;
    if (on_host ? !tensor.is_cpu() : !same_device(tensor, *first_)) {
      fail("%s`%s` must be on %s, got a tensor on %s", role, slot.name, on_host ? "cpu" : device_name(*first_).c_str(),
           device_name(tensor).c_str());
    }
  }

  void check_tensors() {
    for (size_t index = 0; index < plan_.inputs.size(); ++index) {
      const SlotPlan& slot = plan_.inputs[index];
      if (slot.given_at != kNone) {
        arguments_[index].present = unbox_scalar<bool>(arguments_[slot.given_at].scalar);
      }
      for (const Tensor& tensor : arguments_[index].tensors) {
        if (!tensor.defined()) {
          fail("`%s` must be a tensor, got None", slot.name);
        }
        if (first_ == nullptr && !slot.host) {
          first_ = &tensor;
        }
        check_device(slot, tensor, "");
        check_sizes(slot, tensor);
        check_storage(slot, tensor);
      }
    }
  }

  // An expanded or empty tensor can have sizes whose products would wrap around in a kernel.
  static void check_sizes(const SlotPlan& slot, const Tensor& tensor) {
    int64_t room = int64_t{1} << kMostElementsLog2;
    for (const int64_t size : tensor.sizes()) {
      room /= size > 1 ? size : 1;
    }
    if (room == 0) {
      fail("`%s` is too large: its sizes other than 0 may multiply to at most 2^%d, got %s", slot.name,
           kMostElementsLog2, Sizes::of(tensor).text().c_str());
    }
  }

  // How many elements of its storage a tensor that is not empty spans, from its first to its last.
  static int64_t span_of(const Tensor& tensor) {
    const auto sizes = tensor.sizes();
    const auto strides = tensor.strides();
    int64_t span = 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      span += (sizes[axis] - 1) * strides[axis];
    }
    return span;
  }

  // Sharding and offloading free a tensor's storage, and leave its shape.
  static void check_storage(const SlotPlan& slot, const Tensor& tensor) {
    if (tensor.numel() == 0) {
      return;
    }
    int64_t held = 0;
    require_success(aoti_torch_get_storage_size(tensor.get(), &held));
    const long long needed = (tensor.storage_offset() + span_of(tensor)) * tensor.element_size();
    if (held < needed) {
      fail("`%s` needs %lld bytes of storage, but has %lld: its storage was freed or shrunk", slot.name, needed,
           static_cast<long long>(held));
    }
  }

  // The bytes that a tensor's elements span, and the start of its storage.
  struct Extent {
    uintptr_t storage;
    uintptr_t begin;
    uintptr_t end;

    static Extent of(const Tensor& tensor) {
      if (tensor.numel() == 0) {
        return {0, 0, 0};
      }
      const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
      const size_t width = tensor.element_size();
      return {begin - tensor.storage_offset() * width, begin, begin + span_of(tensor) * width};
    }
  };

  static Tensor contiguous_copy(const Tensor& tensor) {
    return tensor.is_contiguous() ? torch::stable::clone(tensor) : torch::stable::contiguous(tensor);
  }

  bool needs_staging() const {
    bool needed = false;
    for (size_t index = 0; index < plan_.inputs.size(); ++index) {
      needed |= plan_.inputs[index].in_place;
      for (const Tensor& tensor : arguments_[index].tensors) {
        needed |= !plan_.inputs[index].strided && !tensor.is_contiguous();
      }
    }
    return needed;
  }

  // Makes inputs contiguous, and copies any input that a write to another one could change.
  void stage_inputs(std::vector<Value>& staged) const {
    std::vector<Extent> written;
    for (size_t index = 0; index < plan_.inputs.size(); ++index) {
      for (size_t item = 0; plan_.inputs[index].in_place && item < staged[index].tensors.size(); ++item) {
        const Tensor& tensor = staged[index].tensors[item];
        check_writable(plan_.inputs[index], tensor);
        written.push_back(Extent::of(tensor));
      }
    }
    for (size_t index = 0; index < plan_.inputs.size(); ++index) {
      const SlotPlan& slot = plan_.inputs[index];
      for (Tensor& tensor : staged[index].tensors) {
        bool copy = !slot.strided && !tensor.is_contiguous();
        if (!slot.in_place && !written.empty()) {
          const Extent read = Extent::of(tensor);
          for (const Extent& write : written) {
            copy |= read.begin < write.end && write.begin < read.end;
          }
        }
        if (copy) {
          tensor = contiguous_copy(tensor);
        }
      }
    }
  }

  static void check_writable(const SlotPlan& slot, const Tensor& tensor) {
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
      if (tensor.stride(axis) == 0 && tensor.size(axis) > 1 && tensor.numel() > 0) {
        fail("`%s` is written in place, but several of its elements share one memory location; clone() it", slot.name);
      }
    }
  }

  // An in-place input was worked on elsewhere if it was staged, or if the kernel assigned to its parameter.
  void write_back(const std::vector<Value>& staged) {
    for (size_t index = 0; index < plan_.inputs.size(); ++index) {
      std::vector<Tensor>& targets = arguments_[index].tensors;
      if (!plan_.inputs[index].in_place) {
        continue;
      }
      if (staged[index].tensors.size() != targets.size()) {
        fail("the kernel changed the number of tensors in `%s`", plan_.inputs[index].name);
      }
      for (size_t item = 0; item < targets.size(); ++item) {
        const Tensor& result = staged[index].tensors[item];
        check_like(plan_.inputs[index], result, targets[item].scalar_type(), Sizes::of(targets[item]));
        if (result.const_data_ptr() != targets[item].const_data_ptr()) {
          torch::stable::copy_(targets[item], result);
        }
      }
    }
  }

  void collect_outputs(std::vector<Value>& results) {
    const Needs needs = Codec<Needs>::load(arguments_[plan_.needs_at]);
    Value* result = results.data();
    for (size_t index = 0; index < outputs_.size(); ++index) {
      const SlotPlan& slot = plan_.outputs[index];
      if (slot.in_place) {
        continue;
      }
      Value& value = *result++;
      if (!needs[index]) {
        continue;
      }
      bool missing = !value.present;
      for (const Tensor& tensor : value.tensors) {
        missing |= !tensor.defined();
      }
      // A gradient is needed only where its input was given, so it may not be absent.
      if (missing && (!slot.optional || plan_.layouts_at != kNone || (slot.is_list && value.present))) {
        fail("the kernel left output `%s` undefined, but it is needed", slot.name);
      }
      if (!missing) {
        outputs_[index].tensors.swap(value.tensors);
      }
    }
    matcher_.match(plan_.outputs, outputs_.data(), "output ");
    check_mirrored_outputs(needs);
    detach_outputs();
  }

  // The input that a gradient is laid out like, if not contiguously: a transposed weight gets a transposed gradient.
  const Tensor* layout_model(const SlotPlan& slot, size_t item) const {
    if (plan_.layouts_at == kNone || slot.like < 0 || !plan_.inputs[slot.like].strided) {
      return nullptr;
    }
    const Tensor& model = arguments_[slot.like].tensors[item];
    return model.is_contiguous() ? nullptr : &model;
  }

  static bool same_strides(const Tensor& a, const Tensor& b) {
    return !(Sizes{a.strides().data(), a.dim()} != Sizes{b.strides().data(), b.dim()});
  }

  // torch requires fresh outputs, and tracing assumes their strides.
  void detach_outputs() {
    std::vector<uint64_t> storages;
    storages.reserve(plan_.inputs.size() + outputs_.size());
    for (size_t index = 0; index < plan_.inputs.size(); ++index) {
      for (const Tensor& tensor : arguments_[index].tensors) {
        storages.push_back(Extent::of(tensor).storage);
      }
    }
    for (size_t index = 0; index < outputs_.size(); ++index) {
      for (size_t item = 0; item < outputs_[index].tensors.size(); ++item) {
        Tensor& tensor = outputs_[index].tensors[item];
        check_device(plan_.outputs[index], tensor, "output ");
        const Extent extent = Extent::of(tensor);
        bool copy = extent.begin == extent.end || extent.begin != extent.storage;
        for (const uint64_t other : storages) {
          copy |= other == extent.storage;
        }
        if (const Tensor* model = layout_model(plan_.outputs[index], item)) {
          const bool dense = extent.end - extent.begin == tensor.numel() * tensor.element_size();
          if (copy || !dense || !same_strides(tensor, *model)) {
            Tensor fresh = torch::stable::empty_like(*model);
            tensor = copy || !same_strides(tensor, fresh) ? torch::stable::copy_(fresh, tensor) : tensor;
          }
        } else if (plan_.outputs[index].strided && Hooks::as_channels_last(arguments_[0].tensors[0], tensor, copy)) {
          // It is laid out, and fresh.
        } else if (copy || !tensor.is_contiguous()) {
          tensor = contiguous_copy(tensor);
        }
        storages.push_back(extent.storage);
      }
    }
  }

  static void check_like(const SlotPlan& slot, const Tensor& tensor, ScalarType dtype, Sizes sizes) {
    if (tensor.scalar_type() != dtype || Sizes::of(tensor) != sizes) {
      fail("output `%s` must be %s%s like its input, got %s%s%s", slot.name, dtype_name(dtype).c_str(),
           sizes.text().c_str(), dtype_name(tensor.scalar_type()).c_str(), Sizes::of(tensor).text().c_str(),
           std::strncmp(slot.name, "Grad(", 5) == 0 ? "" : "; declare its shape, or call set_infer");
    }
  }

  // A gradient always mirrors its input. A forward output with no shape must mirror the first input only in
  // compiled code, which was traced on that assumption.
  void check_mirrored_outputs(Needs needs) const {
    const bool gradients = plan_.layouts_at != kNone;
    if (!gradients && arguments_[plan_.version_at].strings[0].empty()) {
      return;
    }
    size_t cursor = 0;
    const auto read_layout = [&](int64_t words) {
      const std::vector<StableIValue>& layouts = arguments_[plan_.layouts_at].scalars;
      if (words < 0 || static_cast<size_t>(words) > layouts.size() - cursor) {
        fail("`layouts` does not describe the gradients");
      }
      cursor += words;
      return reinterpret_cast<const int64_t*>(layouts.data()) + cursor - words;
    };
    for (size_t index = 0; index < outputs_.size(); ++index) {
      const SlotPlan& slot = plan_.outputs[index];
      const std::vector<Tensor>& tensors = outputs_[index].tensors;
      if (slot.like == kNone || slot.in_place || !needs[index] || (!gradients && slot.optional && tensors.empty())) {
        continue;
      }
      const bool described = slot.like == kLikeLayout;
      const size_t count = described ? *read_layout(1) : arguments_[slot.like].tensors.size();
      if (slot.is_list ? tensors.size() != count : count == 0) {
        fail("output `%s` must have %zu tensors like its input, got %zu", slot.name, count, tensors.size());
      }
      for (size_t item = 0; item < tensors.size(); ++item) {
        if (described) {
          const int64_t* header = read_layout(2);
          check_like(slot, tensors[item], static_cast<ScalarType>(header[0]), {read_layout(header[1]), header[1]});
        } else {
          const Tensor& model = arguments_[slot.like].tensors[item];
          const bool own_dtype = !gradients && matcher_.dtype_of(slot) != kAnyDtype;
          check_like(slot, tensors[item], (own_dtype ? tensors[item] : model).scalar_type(), Sizes::of(model));
        }
      }
    }
  }

  const CheckPlan& plan_;
  std::vector<Value> arguments_;
  std::vector<Value> outputs_;
  Matcher matcher_;
  const Tensor* first_ = nullptr;  // the first input that is not a Host one: its device is the op's
};

[[noreturn]] FUSEDOPS_COLD inline void rethrow_with_name(const char* op, const char* what) {
  std::string message(op);
  message.append(": ");
  if (std::strncmp(what, message.c_str(), message.size()) == 0) {
    message.clear();
  }
  if (&torch_exception_get_what_without_backtrace != nullptr && std::strstr(what, " API call failed at ")) {
    message.append(torch_exception_get_what_without_backtrace()).append("\n");
  }
  throw std::runtime_error(message.append(what));
}

__attribute__((noinline)) inline void call_kernel(const CheckPlan& plan, Invoker invoke, StableIValue* stack) {
  try {
    Call(plan, stack).run(invoke, stack);
  } catch (const std::runtime_error& error) {
    rethrow_with_name(plan.name, error.what());
  }
}

}  // namespace fusedops::detail
FUSEDOPS_END_WRAPPER
