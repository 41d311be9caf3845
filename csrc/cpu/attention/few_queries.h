// The forward for a few queries against many keys, as in generating text.
//
// Packing the keys would cost more than the products, so they are read where they lie, once for all the heads of a
// group. The keys are also what threads split.
#pragma once

#include "ops/attention/kernels.h"

namespace fusedops::attention {

// Never where a backward follows, which must find the same bits in its scores.
bool has_few_queries(const Attention& attention);

void forward_few_queries(const Attention& attention);

}  // namespace fusedops::attention
