// Arguments and results between the dispatcher's stack and a kernel's own parameter types.
#pragma once

#include <fusedops/detail/check_plan.h>
#include <fusedops/detail/support.h>

#include <cstring>
#include <type_traits>

FUSEDOPS_BEGIN_WRAPPER
namespace fusedops::detail {

// One argument or result, of any kind, so that the checks are compiled once and not for each kernel.
struct Value {
  bool present = true;
  std::vector<Tensor> tensors;
  StableIValue scalar = 0;
  std::vector<StableIValue> scalars;
  std::vector<std::string> strings;
};

inline void require_success(AOTITorchError status) {
  if (status != 0) {
    throw std::runtime_error("a call into torch's stable ABI failed");
  }
}

// torch's own conversion leaks the handle before 2.14.
inline std::string take_string(StableIValue boxed) {
  const auto handle = reinterpret_cast<StringHandle>(boxed);
  size_t length = 0;
  const char* data = nullptr;
  require_success(torch_string_length(handle, &length));
  require_success(torch_string_c_str(handle, &data));
  std::string text(data, length);
  torch_delete_string(handle);
  return text;
}

// Takes ownership of a boxed argument.
inline void unbox(StableIValue boxed, Kind kind, Value& value) {
  if (static_cast<int64_t>(kind) >= kOrNone) {
    const auto held = torch::stable::detail::to<std::optional<StableIValue>>(boxed);
    value.present = held.has_value();
    if (held) {
      unbox(*held, static_cast<Kind>(static_cast<int64_t>(kind) - kOrNone), value);
    }
  } else if (kind == Kind::Scalar) {
    value.scalar = boxed;
  } else if (kind == Kind::String) {
    value.strings.push_back(take_string(boxed));
  } else if (kind == Kind::Tensor) {
    value.tensors.push_back(Tensor(reinterpret_cast<AtenTensorHandle>(boxed)));
  } else if (kind == Kind::OptionalTensor) {
    std::optional<Tensor> tensor = torch::stable::detail::to<std::optional<Tensor>>(boxed);
    value.present = tensor && tensor->defined();
    if (value.present) {
      value.tensors.push_back(std::move(*tensor));
    }
  } else {
    const auto list = reinterpret_cast<StableListHandle>(boxed);
    size_t size = 0;
    require_success(torch_list_size(list, &size));
    for (size_t index = 0; index < size; ++index) {
      StableIValue item = 0;
      require_success(torch_list_get_item(list, index, &item));
      if (kind == Kind::ScalarList) {
        value.scalars.push_back(item);
      } else {
        unbox(item, kind == Kind::TensorList ? Kind::Tensor : Kind::String, value);
      }
    }
    torch_delete_list(list);
  }
}

// An absent tensor reaches Python as None, and an absent list as an empty one.
inline StableIValue box(const Value& value, bool is_list) {
  if (!is_list) {
    return torch::stable::detail::from(value.tensors.empty() ? Tensor() : value.tensors[0]);
  }
  StableListHandle list = nullptr;
  require_success(torch_new_list_reserve_size(value.tensors.size(), &list));
  for (const Tensor& tensor : value.tensors) {
    require_success(torch_list_push_back(list, torch::stable::detail::from(tensor)));
  }
  return reinterpret_cast<StableIValue>(list);
}

template <typename T>
struct TensorCodec {
  static constexpr bool kKnown = false;
};

template <>
struct TensorCodec<Tensor> {
  static constexpr bool kKnown = true;
  static const Tensor& from_stable(const Tensor& tensor) { return tensor; }
  static const Tensor& to_stable(const Tensor& tensor) { return tensor; }
};

// The name under which Python knows a scalar type, and the type that the dispatcher boxes it as.
template <typename T>
constexpr const char* scalar_name() {
  constexpr bool is_int64 = std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) == 8;
  return std::is_same_v<T, bool>     ? "bool"
         : std::is_same_v<T, int>    ? "int"
         : is_int64                  ? "int64_t"
         : std::is_same_v<T, float>  ? "float"
         : std::is_same_v<T, double> ? "double"
                                     : nullptr;
}

template <typename T>
constexpr bool kIsScalar = scalar_name<T>() != nullptr;

template <typename T>
T unbox_scalar(StableIValue boxed) {
  using Wide = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;
  return static_cast<T>(torch::stable::detail::to<std::conditional_t<std::is_same_v<T, bool>, bool, Wide>>(boxed));
}

// Codec<T>: name() for the signature check, load() for parameters, and store() where T holds tensors.
template <typename T, typename = void>
struct Codec {
  static constexpr bool kLoads = false;
  static constexpr bool kStores = false;
  static std::string name() { return "an unsupported type"; }
};

struct AttributeCodec {
  static constexpr bool kLoads = true;
  static constexpr bool kStores = false;
};

struct SlotCodec {
  static constexpr bool kLoads = true;
  static constexpr bool kStores = true;
};

template <typename T>
struct Codec<T, std::enable_if_t<kIsScalar<T>>> : AttributeCodec {
  static std::string name() { return scalar_name<T>(); }
  static T load(const Value& value) { return unbox_scalar<T>(value.scalar); }
};

template <typename T>
struct Codec<std::vector<T>, std::enable_if_t<kIsScalar<T>>> : AttributeCodec {
  static std::string name() { return std::string("std::vector<") + scalar_name<T>() + ">"; }
  static std::vector<T> load(const Value& value) {
    std::vector<T> items(value.scalars.size());
    for (size_t index = 0; index < items.size(); ++index) {
      items[index] = unbox_scalar<T>(value.scalars[index]);
    }
    return items;
  }
};

template <>
struct Codec<std::string> : AttributeCodec {
  static std::string name() { return "std::string"; }
  static std::string load(const Value& value) { return value.strings[0]; }
};

template <>
struct Codec<std::vector<std::string>> : AttributeCodec {
  static std::string name() { return "std::vector<std::string>"; }
  static std::vector<std::string> load(const Value& value) { return value.strings; }
};

template <>
struct Codec<ScalarType> : AttributeCodec {
  static std::string name() { return "ScalarType"; }
  static ScalarType load(const Value& value) { return torch::stable::detail::to<ScalarType>(value.scalar); }
};

template <>
struct Codec<Needs> : AttributeCodec {
  static std::string name() { return "Needs"; }
  static Needs load(const Value& value) { return Needs(unbox_scalar<int64_t>(value.scalar)); }
};

template <typename T>
struct Codec<T, std::enable_if_t<TensorCodec<T>::kKnown>> : SlotCodec {
  static std::string name() { return "Tensor"; }
  static T load(const Value& value) { return TensorCodec<T>::from_stable(value.tensors[0]); }
  static void store(const T& tensor, Value& value) { value.tensors.push_back(TensorCodec<T>::to_stable(tensor)); }
};

template <typename T>
struct Codec<std::vector<T>, std::enable_if_t<TensorCodec<T>::kKnown>> : SlotCodec {
  static std::string name() { return "std::vector<Tensor>"; }
  static std::vector<T> load(const Value& value) {
    std::vector<T> tensors;
    for (const Tensor& tensor : value.tensors) {
      tensors.push_back(TensorCodec<T>::from_stable(tensor));
    }
    return tensors;
  }
  static void store(const std::vector<T>& tensors, Value& value) {
    for (const T& tensor : tensors) {
      Codec<T>::store(tensor, value);
    }
  }
};

template <typename T>
struct Codec<std::optional<T>, std::enable_if_t<Codec<T>::kLoads>> {
  static constexpr bool kLoads = true;
  static constexpr bool kStores = Codec<T>::kStores;
  static std::string name() { return "std::optional<" + Codec<T>::name() + ">"; }
  static std::optional<T> load(const Value& value) {
    return value.present ? std::optional<T>(Codec<T>::load(value)) : std::nullopt;
  }
  static void store(const std::optional<T>& held, Value& value) {
    value.present = held.has_value();
    if (held) {
      Codec<T>::store(*held, value);
    }
  }
};

}  // namespace fusedops::detail
FUSEDOPS_END_WRAPPER
