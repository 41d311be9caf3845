// Sums over rows, as bias gradients need: deterministic, and in float32 or better. Includes no CUDA header.
#pragma once

#include <cstddef>

#include <fusedops/detail/shared/matrix.h>

namespace fusedops::cuda {

// out[0, :] (+)= the sum of the rows of x. Any strides; the two dtypes may differ unless one is float64.
struct RowSum {
  Matrix x;
  Matrix out;  // an absent one is skipped
  bool accumulate = false;
};

struct RowSums {
  RowSum each[3];
};

// Up to three sums of one shape and dtype in one launch, with one block for each 32 columns: for the few thousand rows
// of partial sums that another kernel leaves.
FUSEDOPS_PART(device) void sum_few_rows(const RowSums& sums, void* stream);

// Any number of rows. `workspace` is uninitialised device memory of the size given, which may be 0.
FUSEDOPS_PART(device) size_t sum_rows_workspace_bytes(const Matrix& x);
FUSEDOPS_PART(device) void sum_rows(const RowSum& sum, void* workspace, void* stream);

}  // namespace fusedops::cuda
