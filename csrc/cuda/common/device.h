// What host code may ask of the current device. Includes no CUDA header.
#pragma once

#include <cstddef>

namespace fusedops::cuda {

struct DeviceLimits {
  int multiprocessors;
  size_t shared_bytes_per_block;  // 99 KiB on sm_86 and sm_89, 163 KiB on sm_80, 227 KiB on sm_90.
};

DeviceLimits device_limits();

void fill_zero(void* address, size_t bytes, void* stream);

}  // namespace fusedops::cuda
