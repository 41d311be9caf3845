// The only CPU code that is compiled for each function: one pass over rows of whole vectors.
#pragma once

#include <fusedops/detail/elementwise/host.h>
#include <fusedops/detail/elementwise/passes.h>

namespace fusedops::detail::elementwise {

// A write with no data is skipped, and with it the work that only it needs.
template <typename Passes, Pass P, typename T, int... I, int... O>
FUSEDOPS_INLINE void run_rows(const Rows<T>* reads, const Rows<T>* writes, int64_t count, int64_t width,
                              const Nest& nest, std::integer_sequence<int, I...>, std::integer_sequence<int, O...>) {
  using R = NumberOf<cpu::Vec<T>>;
  // Copies, which no store can alias.
  const unsigned integer_values = nest.integer_values;
  const unsigned integer_results = nest.integer_results;
  Attribute plain[Passes::kAttributes + 1];
  for (int index = 0; index < Passes::kAttributes; ++index) {
    plain[index] = nest.attributes[index];
  }
  for (int64_t row = 0; row < count; ++row) {
    const T* const sources[] = {reads[I].data + row * reads[I].pitch...};
    T* const targets[] = {writes[O].data + row * writes[O].pitch...};
    for (int64_t at = 0; at < width; at += cpu::kLanes<T>) {
      const R in[] = {R::of_word(cpu::load(sources[I] + at), Passes::reads_integer(integer_values, I))...};
      R out[sizeof...(O)];
      Passes::template run<P>(in, out, plain);
      const cpu::Vec<T> words[] = {out[O].word(Passes::template writes_integer<P>(integer_results, O))...};
      ((targets[O] != nullptr ? cpu::store(targets[O] + at, words[O]) : void()), ...);
    }
  }
}

template <typename Passes, Pass P, typename T>
[[gnu::flatten]] void row_kernel(const Rows<T>* reads, const Rows<T>* writes, int64_t count, int64_t width,
                                 const Nest& nest) {
  run_rows<Passes, P>(reads, writes, count, width, nest, Indices<Passes::template kReads<P>>(),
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

  static void invoke(const CheckPlan& plan, Value* arguments, Value& needs, Value* results) {
    Nest nest;
    if (prepare(plan, arguments, needs, results, nest) == nullptr) {
      return;
    }
    if (nest.is_double) {
      settle_integers(nest, Passes::template integer_results<cpu::Vec<double>>);
      run_in<double>(nest);
    } else {
      run_in<float>(nest);
    }
  }
};

}  // namespace fusedops::detail::elementwise
