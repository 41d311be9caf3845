// The only CPU code that is compiled for each function: one pass over rows of whole vectors.
#pragma once

#include <fusedops/detail/elementwise/host.h>
#include <fusedops/detail/elementwise/passes.h>

namespace fusedops::detail::elementwise {

// A write with no data is skipped, and with it the work that only it needs.
template <typename Passes, Pass P, typename T, int... I, int... O>
FUSEDOPS_INLINE void run_rows(const Rows<T>* reads, const Rows<T>* writes, int64_t count, int64_t width,
                              const Attribute* attributes, std::integer_sequence<int, I...>,
                              std::integer_sequence<int, O...>) {
  using R = Real<cpu::Vec<T>>;
  // A copy, which no store can alias.
  Attribute plain[Passes::kAttributes + 1];
  for (int index = 0; index < Passes::kAttributes; ++index) {
    plain[index] = attributes[index];
  }
  for (int64_t row = 0; row < count; ++row) {
    const T* const sources[] = {reads[I].data + row * reads[I].pitch...};
    T* const targets[] = {writes[O].data + row * writes[O].pitch...};
    for (int64_t at = 0; at < width; at += cpu::kLanes<T>) {
      const R in[] = {R::of(cpu::load(sources[I] + at))...};
      R out[sizeof...(O)];
      Passes::template run<P>(in, out, plain);
      ((targets[O] != nullptr ? cpu::store(targets[O] + at, out[O].lanes) : void()), ...);
    }
  }
}

template <typename Passes, Pass P, typename T>
[[gnu::flatten]] void row_kernel(const Rows<T>* reads, const Rows<T>* writes, int64_t count, int64_t width,
                                 const Attribute* attributes) {
  run_rows<Passes, P>(reads, writes, count, width, attributes, Indices<Passes::template kReads<P>>(),
                      Indices<Passes::template kWrites<P>>());
}

template <typename Passes, bool IsScan>
struct OnCpu {
  template <typename T>
  static void run_in(const Nest& nest) {
    RowKernel<T> kernels[] = {row_kernel<Passes, Pass::Forward, T>, row_kernel<Passes, Pass::Backward, T>,
                              row_kernel<Passes, Pass::Tangent, T>, nullptr};
    if constexpr (!IsScan) {
      kernels[int(Pass::Second)] = row_kernel<Passes, Pass::Second, T>;
    }
    run_on_cpu(nest, kernels);
  }

  static void invoke(const Plan& plan, Value* arguments, Value& needs, Value* results) {
    Nest nest;
    if (prepare(plan, arguments, needs, results, nest) != nullptr) {
      nest.is_double ? run_in<double>(nest) : run_in<float>(nest);
    }
  }
};

}  // namespace fusedops::detail::elementwise
