// What host code may ask of the current device. Includes no CUDA header.
#pragma once

#include <cstdint>

#include <fusedops/detail/shared/portable.h>

namespace fusedops::cuda {

// The compute capability that the code which this device runs was compiled for, as in 75 or 90.
FUSEDOPS_PART(device) int compiled_capability();

// Copies a table from the host as the arguments of kernels. A memcpy from pageable memory may wait for the stream, and
// in a CUDA graph would read the host's memory again at each replay.
FUSEDOPS_PART(device) void upload(int64_t* destination, const int64_t* source, int64_t count, void* stream);

}  // namespace fusedops::cuda
