#include "cuda/common/launch.cuh"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <stdexcept>

namespace fusedops::cuda {
namespace {

template <class... Values>
[[noreturn]] void raise(const char* format, Values... values) {
  char text[768];
  snprintf(text, sizeof(text), format, values...);
  throw std::runtime_error(text);
}

constexpr int kPieceSize = 480;  // whole warps, within the 4 KiB of a kernel's arguments

struct Piece {
  int64_t count;
  int64_t values[kPieceSize];
};

__global__ void __launch_bounds__(kPieceSize) upload_kernel(int64_t* destination, const __grid_constant__ Piece piece) {
  if (threadIdx.x < piece.count) {
    destination[threadIdx.x] = piece.values[threadIdx.x];
  }
}

}  // namespace

void check(cudaError_t error, const char* what) {
  if (error != cudaSuccess) {
    cudaGetLastError();  // Clears it, or torch would blame its own next launch.
    raise("CUDA error in %s: %s", what, cudaGetErrorString(error));
  }
}

DeviceLimits device_limits() {
  int device = 0;
  int multiprocessors = 0;
  int shared_bytes = 0;
  check(cudaGetDevice(&device), "device_limits");
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device), "device_limits");
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "device_limits");
  return {multiprocessors, static_cast<size_t>(shared_bytes)};
}

int compiled_capability() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, upload_kernel), "compiled_capability");
  return attributes.ptxVersion;
}

void upload(int64_t* destination, const int64_t* source, int64_t count, void* stream) {
  for (int64_t first = 0; first < count; first += kPieceSize) {
    Piece piece = {};
    piece.count = std::min<int64_t>(count - first, kPieceSize);
    std::copy_n(source + first, piece.count, piece.values);
    launch({"upload", {1}, kPieceSize, 0, stream}, upload_kernel, destination + first, piece);
  }
}

cudaLaunchConfig_t configure(const Launch& launch) {
  const Grid grid = launch.grid;
  if (grid.x > kMaxGridX || grid.y > kMaxGridYZ || grid.z > kMaxGridYZ) {
    raise("%s needs a grid of (%" PRId64 ", %" PRId64 ", %" PRId64 ") blocks; CUDA allows (%" PRId64 ", %" PRId64
          ", %" PRId64 ")",
          launch.name, grid.x, grid.y, grid.z, kMaxGridX, kMaxGridYZ, kMaxGridYZ);
  }
  if (launch.shared_bytes > kSharedBytesWithoutOptIn) {
    const size_t most = device_limits().shared_bytes_per_block;
    if (launch.shared_bytes > most) {
      raise("%s needs %zu bytes of shared memory; this GPU has %zu", launch.name, launch.shared_bytes, most);
    }
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y), static_cast<unsigned>(grid.z));
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  return config;
}

}  // namespace fusedops::cuda
