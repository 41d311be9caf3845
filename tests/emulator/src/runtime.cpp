// The calls of the CUDA runtime that launchers make, with the hardware's limits.
#include <cuda_runtime.h>

#include <cstdlib>
#include <mutex>
#include <string>
#include <unordered_map>

#include "scheduler.h"

namespace emulator {
namespace {

// Far fewer than any real GPU has, so that small tests already make grid-stride loops go round.
constexpr int kMultiprocessors = 3;
constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;

std::mutex device_mutex;
std::unordered_map<const void*, size_t> shared_bytes_allowed;
thread_local std::string error_text;

int shared_bytes_per_block() {
  const int gpu = capability();
  return (gpu == 75 ? 64 : gpu == 80 ? 163 : gpu == 86 ? 99 : 227) << 10;
}

cudaError_t refuse(cudaError_t error, const char* text) {
  error_text = text;
  return error;
}

bool within(dim3 size, dim3 limit) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

}  // namespace

// FUSEDOPS_EMULATED_GPU is sm_75, sm_80, sm_86 or, by default, sm_90.
int capability() {
  const char* variable = std::getenv("FUSEDOPS_EMULATED_GPU");
  const std::string gpu = variable == nullptr ? "" : variable;
  return gpu == "sm_75" ? 75 : gpu == "sm_80" ? 80 : gpu == "sm_86" ? 86 : 90;
}

// No kernel here has static shared memory. With FUSEDOPS_EMULATED_STATIC_BYTES, the limits count that much for each.
size_t static_shared_bytes() {
  const char* variable = std::getenv("FUSEDOPS_EMULATED_STATIC_BYTES");
  return variable == nullptr ? 0 : std::stoul(variable);
}

cudaError_t allow_shared_memory(const void* kernel, int bytes) {
  if (bytes + static_shared_bytes() > size_t(shared_bytes_per_block())) {
    return refuse(cudaErrorInvalidValue, "more shared memory than the device has");
  }
  const std::lock_guard<std::mutex> lock(device_mutex);
  shared_bytes_allowed[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, void (*call)(const void*), const void* bound) {
  const dim3 block = config.blockDim;
  if (!within(block, {1024, 1024, 64}) || block.x * block.y * block.z > kMaxThreads) {
    return refuse(cudaErrorInvalidConfiguration, "a block has 1 to 1024 threads");
  }
  if (!within(config.gridDim, {0x7fffffff, 65535, 65535})) {
    return refuse(cudaErrorInvalidConfiguration, "a grid has 1 to (2147483647, 65535, 65535) blocks");
  }
  const std::lock_guard<std::mutex> lock(device_mutex);
  const auto found = shared_bytes_allowed.find(kernel);
  const size_t fixed = static_shared_bytes();
  const size_t allowed = found == shared_bytes_allowed.end() ? kSharedBytesWithoutOptIn - fixed : found->second;
  if (config.dynamicSmemBytes > min<size_t>(allowed, shared_bytes_per_block() - fixed)) {
    return refuse(cudaErrorInvalidValue, "more shared memory than the kernel has opted in to");
  }
  const char* failure = run_grid(config, call, bound);
  return failure == nullptr ? cudaSuccess : refuse(cudaErrorLaunchFailure, failure);
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) { return emulator::error_text.c_str(); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value =
      attribute == cudaDevAttrMultiProcessorCount ? emulator::kMultiprocessors : emulator::shared_bytes_per_block();
  return cudaSuccess;
}
