// For a kernel that leaves out rows without a gradient as it goes. Host code has detail/host/live_rows.h.
#pragma once

#include <fusedops/detail/shared/matrix.h>

namespace fusedops::cpu {

// One past the last row with an element other than zero. The matrix has contiguous rows.
FUSEDOPS_PART(host) int64_t end_of_live_rows(const Matrix& grad);

}  // namespace fusedops::cpu
