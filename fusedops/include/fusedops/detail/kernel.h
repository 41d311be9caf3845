// Adapts an author's function to the dispatcher, and describes its signature so that Python can check it.
#pragma once

#include <fusedops/detail/call.h>

#include <utility>

namespace fusedops::detail {

template <typename Parameter>
constexpr bool kIsMutable =
    std::is_lvalue_reference_v<Parameter> && !std::is_const_v<std::remove_reference_t<Parameter>>;

// Owns one parameter for the length of the call. A mutable one is stored back, since the kernel may assign to it.
template <typename Parameter>
struct Held {
  using Type = std::decay_t<Parameter>;

  explicit Held(Value& source) : source(source), value(Codec<Type>::load(source)) {}

  ~Held() {
    if constexpr (kIsMutable<Parameter> && Codec<Type>::kStores) {
      source.tensors.clear();
      Codec<Type>::store(value, source);
    }
  }

  Parameter&& get() { return static_cast<Parameter&&>(value); }

  Value& source;
  Type value;
};

template <typename Result>
struct Results {
  static constexpr bool kSupported = Codec<Result>::kStores;
  static std::string names() { return Codec<Result>::name() + ";"; }
  static void store(const Result& result, Value* values) { Codec<Result>::store(result, *values); }
};

template <>
struct Results<void> {
  static constexpr bool kSupported = true;
  static std::string names() { return ""; }
};

template <typename... Items>
struct Results<std::tuple<Items...>> {
  static constexpr bool kSupported = (Codec<Items>::kStores && ...);
  static std::string names() {
    std::string names;
    (names.append(Codec<Items>::name()).append(";"), ...);
    return names;
  }
  static void store(const std::tuple<Items...>& result, Value* values) {
    std::apply([&](const Items&... items) { (Codec<Items>::store(items, *values++), ...); }, result);
  }
};

template <auto Function, typename Result, typename... Parameters>
struct Adapter {
  // "Tensor&;float;->Tensor;"
  FUSEDOPS_COLD static std::string signature() {
    std::string text;
    (text.append(Codec<std::decay_t<Parameters>>::name()).append(kIsMutable<Parameters> ? "&;" : ";"), ...);
    return text.append("->").append(Results<Result>::names());
  }

  // A function with an unsupported type still compiles, so that loading can say what the declaration wants.
  static void invoke(const CheckPlan&, Value* arguments, Value& needs, Value* results) {
    if constexpr (Results<Result>::kSupported && (Codec<std::decay_t<Parameters>>::kLoads && ...)) {
      invoke_with(arguments, needs, results, std::index_sequence_for<Parameters...>());
    }
  }

  template <size_t... Index>
  static void invoke_with([[maybe_unused]] Value* arguments, [[maybe_unused]] Value& needs,
                          [[maybe_unused]] Value* results, std::index_sequence<Index...>) {
    const auto call = [&]() -> Result {
      return Function(
          Held<Parameters>(std::is_same_v<std::decay_t<Parameters>, Needs> ? needs : arguments[Index]).get()...);
    };
    if constexpr (std::is_void_v<Result>) {
      call();
    } else {
      Results<Result>::store(call(), results);
    }
  }
};

template <auto Function, typename Result, typename... Parameters>
Adapter<Function, std::decay_t<Result>, Parameters...> adapt(Result (*)(Parameters...));

struct Kernel {
  void (*boxed)(StableIValue* stack, uint64_t argument_count, uint64_t output_count);
  const CheckPlan** plan;
};

// A boxed kernel takes no context, so each attachment (a unique Tag) has a function and a plan of its own.
template <typename Tag, auto Function>
struct Attachment {
  using Adapted = decltype(adapt<Function>(Function));
  static inline const CheckPlan* plan = nullptr;
  static void boxed(StableIValue* stack, uint64_t, uint64_t) { call_kernel(*plan, &Adapted::invoke, stack); }
};

}  // namespace fusedops::detail
