// A borrowed callable: lets a loop that is compiled once call back into a lambda, with no allocation.
#pragma once

namespace fusedops::cpu {

template <typename Signature>
class FunctionRef;

template <typename Result, typename... Args>
class FunctionRef<Result(Args...)> {
 public:
  FunctionRef() = default;

  template <typename Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* erased, Args... args) {
          return Result((*static_cast<const Callable*>(erased))(args...));
        }) {}

  explicit operator bool() const { return call_ != nullptr; }

  Result operator()(Args... args) const { return call_(callable_, args...); }

 private:
  const void* callable_ = nullptr;
  Result (*call_)(const void*, Args...) = nullptr;
};

}  // namespace fusedops::cpu
