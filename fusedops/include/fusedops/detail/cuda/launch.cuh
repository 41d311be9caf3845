// Launching: on the caller's stream and the current device, checked, and without ever waiting for the device.
#pragma once

#include <cuda_runtime.h>

#include <cinttypes>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <stdexcept>

#include <fusedops/detail/cuda/device.h>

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

struct DeviceLimits {
  int multiprocessors;
  size_t shared_bytes_per_block;  // 64 KiB on sm_75, 99 KiB on sm_86 and sm_89, 163 KiB on sm_80, 227 KiB on sm_90.
};

template <class... Values>
[[noreturn]] void fail(const char* format, Values... values) {
  char text[768];
  snprintf(text, sizeof(text), format, values...);
  throw std::runtime_error(text);
}

// Throws std::runtime_error, naming `what`.
inline void check(cudaError_t error, const char* what) {
  if (error != cudaSuccess) {
    cudaGetLastError();  // Clears it, or torch would blame its own next launch.
    fail("CUDA error in %s: %s", what, cudaGetErrorString(error));
  }
}

inline DeviceLimits device_limits() {
  int device = 0;
  int multiprocessors = 0;
  int shared_bytes = 0;
  check(cudaGetDevice(&device), "device_limits");
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device), "device_limits");
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "device_limits");
  return {multiprocessors, static_cast<size_t>(shared_bytes)};
}

// Throws if the grid is past the device's limits.
inline cudaLaunchConfig_t configure(const Launch& launch) {
  const Grid grid = launch.grid;
  if (grid.x > kMaxGridX || grid.y > kMaxGridYZ || grid.z > kMaxGridYZ) {
    fail("%s needs a grid of (%" PRId64 ", %" PRId64 ", %" PRId64 ") blocks; CUDA allows (%" PRId64 ", %" PRId64
         ", %" PRId64 ")",
         launch.name, grid.x, grid.y, grid.z, kMaxGridX, kMaxGridYZ, kMaxGridYZ);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y), static_cast<unsigned>(grid.z));
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  return config;
}

// The limits count a kernel's static __shared__ variables too. Throws if the device has too little.
template <class... Parameters>
void allow_shared_memory(const Launch& spec, void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), spec.name);
  const size_t fixed = attributes.sharedSizeBytes;
  if (spec.shared_bytes <= kSharedBytesWithoutOptIn - fixed) {
    return;
  }
  const size_t most = device_limits().shared_bytes_per_block;
  if (spec.shared_bytes > most - fixed) {
    fail("%s needs %zu bytes of shared memory; this GPU has %zu, of which the kernel's static variables take %zu",
         spec.name, spec.shared_bytes, most, fixed);
  }
  // All that is left: asking for less could undercut another host thread's launch of the same kernel.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(most - fixed)),
        spec.name);
}

// An empty grid launches nothing.
template <class... Parameters, class... Arguments>
void launch(const Launch& spec, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (spec.grid.x == 0 || spec.grid.y == 0 || spec.grid.z == 0) {
    return;
  }
  const cudaLaunchConfig_t config = configure(spec);
  if (spec.shared_bytes > 0) {
    allow_shared_memory(spec, kernel);
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments...), spec.name);
}

}  // namespace fusedops::cuda
