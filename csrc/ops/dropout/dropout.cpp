// Dropout on the CPU. It is linear in x, so the backward is the forward again, and keeps only the seed.
#include <fusedops/detail/host/arguments.h>
#include <fusedops/extension.h>

#include "ops/dropout/kernels.h"

namespace fusedops::dropout {
namespace {

Tensor drop(const Tensor& x, const Tensor& seed, double rate) {
  const Dropout dropout = checked_dropout("rate", rate, rate < 1 ? 1 / (1 - rate) : 0, seed, 0);
  Tensor out = allocate(x, x.sizes(), dtype_of(x));
  apply(dropout, dtype_of(x), x.const_data_ptr(), out.data_ptr(), x.numel());
  return out;
}

}  // namespace

FUSEDOPS_OP(dropout)
    .Inputs({"x: [...]", "seed: int64[]"})
    .Outputs({"out: [...]"})
    .Attrs({"rate: double = 0.5"})
    .Cpu<drop>();
FUSEDOPS_GRAD_OP(dropout).Inputs({Grad("out"), "seed"}).Outputs({Grad("x")}).Attrs({"rate: double"}).Cpu<drop>();

}  // namespace fusedops::dropout
