// Operators written as one element's maths. The declared shapes give the loops, the broadcasts and the sums.
//
//   FUSEDOPS_FUNCTION(swish, auto x, auto beta) { return x * sigmoid(beta * x); }
//   FUSEDOPS_OP(swish).Inputs({"x: [..., C]", "beta: [C]"}).Outputs({"out"}).Map<swish>();
//
// docs/elementwise.md has the rules. Where there is a GPU, the build passes such a file through nvcc as well, with
// FUSEDOPS_CUDA_PASS defined, and keeps only the CUDA kernels of that pass.
#pragma once

#include <fusedops/detail/elementwise/passes.h>
#include <fusedops/extension.h>

#if defined(FUSEDOPS_CUDA_PASS)
#include <fusedops/detail/elementwise/on_cuda.cuh>
#elif defined(__CUDACC__)
#error "declare a Map or a Scan in a .cpp file, which the build passes through nvcc by itself"
#elif defined(FUSEDOPS_BACKEND_CUDA)
#include <fusedops/detail/elementwise/host.h>
#else
#include <fusedops/detail/elementwise/on_cpu.h>
#endif

namespace fusedops::detail {

template <typename Tag, typename Function, bool IsScan>
struct Elementwise {
  static void attach([[maybe_unused]] const char* op) {
    using namespace elementwise;
    static_assert(kValueCount<Function> >= 1 && kValueCount<Function> <= kMaxValues,
                  "a FUSEDOPS_FUNCTION takes 1 to 16 values of tensors, each written `auto x`");
    static_assert(kAttributeCount<Function> <= kMaxAttributes, "a FUSEDOPS_FUNCTION takes at most 12 attributes");
    static_assert(kResultCount<Function> >= 1 && kResultCount<Function> <= kMaxResults,
                  "a FUSEDOPS_FUNCTION returns a value, or a std::tuple of up to 8");
#ifdef FUSEDOPS_CUDA_PASS
    cuda_runner(op) = run_on_cuda<Passes<Function>, IsScan>;
#else
#ifndef FUSEDOPS_BACKEND_CUDA
    add_function("cpu_function", Function::kName, Function::kParameters, kResultCount<Function>);
    Attachments<Tag, OnCpu<Passes<Function>, IsScan> >::add(Indices<kKernelCount>());
#endif
#ifdef FUSEDOPS_HAS_CUDA_PASS
    ToCuda<Tag>::runner = &cuda_runner(op);
    add_function("cuda_function", Function::kName, Function::kParameters, kResultCount<Function>);
    Attachments<Tag, ToCuda<Tag> >::add(Indices<kKernelCount>());
#endif
#endif
  }
};

}  // namespace fusedops::detail
