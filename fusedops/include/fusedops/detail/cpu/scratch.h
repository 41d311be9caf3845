// Temporary memory for kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include <fusedops/detail/shared/portable.h>
#include <fusedops/detail/shared/sizes.h>

namespace fusedops::cpu {

namespace detail {
FUSEDOPS_PART(threads) void* push_scratch(size_t bytes);
FUSEDOPS_PART(threads) void pop_scratch();
}  // namespace detail

// An uninitialised array, aligned to a cache line. It comes from a stack that each thread keeps between calls, so it
// costs neither an allocation nor page faults; for that reason it must be a local variable, or be owned by one.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(count != 0 ? static_cast<T*>(detail::push_scratch(checked_product({count, sizeof(T)}))) : nullptr) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data_) {
      detail::pop_scratch();
    }
  }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  T* data_;
};

}  // namespace fusedops::cpu
