// A borrowed callable: lets a loop that is compiled once call back into a lambda, with no allocation.
#pragma once

namespace fusedops::cpu {

template <typename Signature>
class FunctionRef;

template <typename... Args>
class FunctionRef<void(Args...)> {
 public:
  FunctionRef() = default;

  template <typename Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable),
        call_([](const void* erased, Args... args) { (*static_cast<const Callable*>(erased))(args...); }) {}

  explicit operator bool() const { return call_ != nullptr; }

  void operator()(Args... args) const { call_(callable_, args...); }

 private:
  const void* callable_ = nullptr;
  void (*call_)(const void*, Args...) = nullptr;
};

}  // namespace fusedops::cpu
