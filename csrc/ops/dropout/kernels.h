// out[i] = dropout(x[i]), with the mask of one row that holds all the elements.
#pragma once

#include <fusedops/detail/shared/dropout.h>
#include <fusedops/detail/shared/dtype.h>

namespace fusedops::dropout {

void apply(const Dropout& dropout, DType dtype, const void* x, void* out, int64_t size);

}  // namespace fusedops::dropout
