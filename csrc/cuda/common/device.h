// What host code may ask of the current device. Includes no CUDA header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fusedops::cuda {

struct DeviceLimits {
  int multiprocessors;
  size_t shared_bytes_per_block;  // 64 KiB on sm_75, 99 KiB on sm_86 and sm_89, 163 KiB on sm_80, 227 KiB on sm_90.
};

DeviceLimits device_limits();

// The compute capability that the code which this device runs was compiled for, as in 75 or 90.
int compiled_capability();

// Copies a table from the host as the arguments of kernels. A memcpy from pageable memory may wait for the stream, and
// in a CUDA graph would read the host's memory again at each replay.
void upload(int64_t* destination, const int64_t* source, int64_t count, void* stream);

}  // namespace fusedops::cuda
