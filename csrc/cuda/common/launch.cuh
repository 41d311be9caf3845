// Launching: on the caller's stream and the current device, checked, and without ever waiting for the device.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "cuda/common/device.h"

namespace fusedops::cuda {

constexpr int64_t kMaxGridX = 0x7fffffff;
constexpr int64_t kMaxGridYZ = 65535;
constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;

// 64-bit, so that a grid past the limits is refused rather than truncated.
struct Grid {
  int64_t x;
  int64_t y = 1;
  int64_t z = 1;
};

struct Launch {
  const char* name;
  Grid grid;
  int threads;
  size_t shared_bytes;
  void* stream;
};

// Throws std::runtime_error, naming `what`.
void check(cudaError_t error, const char* what);

// Throws if the grid or the shared memory is past the device's limits.
cudaLaunchConfig_t configure(const Launch& launch);

// An empty grid launches nothing.
template <class... Parameters, class... Arguments>
void launch(const Launch& spec, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (spec.grid.x == 0 || spec.grid.y == 0 || spec.grid.z == 0) {
    return;
  }
  const cudaLaunchConfig_t config = configure(spec);
  if (spec.shared_bytes > kSharedBytesWithoutOptIn) {
    // The most there is: asking for less could undercut another host thread's launch of the same kernel.
    const int most = static_cast<int>(device_limits().shared_bytes_per_block);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), spec.name);
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments...), spec.name);
}

}  // namespace fusedops::cuda
