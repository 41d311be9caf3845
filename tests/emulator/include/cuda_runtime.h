// Stands in for NVIDIA's header of the same name, so that the host compiler accepts a .cu file.
//
// It has only what the emulator models faithfully. What it lacks is a compile error on purpose: static __shared__
// arrays (they could not be poisoned), float4 and its kin (their alignment could not be checked), __threadfence
// (blocks never communicate within a launch), and everything that makes the host wait for the device.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

namespace emulator {

// `const` is true of these within a fiber, which is all that one call of a kernel ever sees.
[[gnu::const]] dim3 thread_index();
[[gnu::const]] dim3 block_index();

void sync_block(const char* file, int line);
void sync_warp(unsigned mask);
uint64_t shuffle_bits(unsigned mask, uint64_t bits, int source_lane);
unsigned ballot(unsigned mask, bool vote);
[[gnu::const]] int lane();
void note_atomic(const void* address, size_t bytes);

template <class To, class From>
To reinterpret(From from) {
  static_assert(sizeof(From) <= 8 && sizeof(To) <= 8);
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T>
T shuffle(unsigned mask, T value, int source_lane) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4, "shuffles move 32-bit or 64-bit numbers");
  return reinterpret<T>(shuffle_bits(mask, reinterpret<uint64_t>(value), source_lane));
}

template <class T>
[[gnu::noinline]] __attribute__((no_sanitize("thread"))) T atomic_add(T* address, T value) {
  note_atomic(address, sizeof(T));
  const T old = *address;
  *address = old + value;
  return old;
}

}  // namespace emulator

// Device side.

#define threadIdx (::emulator::thread_index())
#define blockIdx (::emulator::block_index())
extern dim3 blockDim;
extern dim3 gridDim;

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulator::sync_block(file, line);
}
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote != 0); }
inline int __any_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote != 0) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote == 0) == 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return emulator::shuffle(mask, value, emulator::lane() ^ lane_mask);
}

inline int atomicAdd(int* address, int value) { return emulator::atomic_add(address, value); }
inline unsigned atomicAdd(unsigned* address, unsigned value) { return emulator::atomic_add(address, value); }
inline float atomicAdd(float* address, float value) { return emulator::atomic_add(address, value); }
inline double atomicAdd(double* address, double value) { return emulator::atomic_add(address, value); }

inline float __uint_as_float(unsigned bits) { return emulator::reinterpret<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::reinterpret<unsigned>(value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned>((uint64_t{a} * b) >> 32); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
// The hardware's special function units may be wrong in the last place, though not where the result is a power of 2.
inline float approximate(float exact) { return __uint_as_float(__float_as_uint(exact) & ~1u); }
inline float rsqrtf(float x) { return approximate(1.0f / sqrtf(x)); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1.0 / sqrt(x); }

template <class T>
constexpr T min(T a, T b) {
  static_assert(std::is_integral_v<T>, "use fmin for floating point");
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  static_assert(std::is_integral_v<T>, "use fmax for floating point");
  return a < b ? b : a;
}

// Host side.

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

struct cudaFuncAttributes {
  int ptxVersion;
  size_t sharedSizeBytes;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

namespace emulator {

int capability();
size_t static_shared_bytes();
cudaError_t allow_shared_memory(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, void (*call)(const void*), const void* bound);

template <class... Parameters>
struct BoundKernel {
  void (*kernel)(Parameters...);
  std::tuple<Parameters...> arguments;

  static void call(const void* self) {
    const auto* bound = static_cast<const BoundKernel*>(self);
    std::apply(bound->kernel, bound->arguments);
  }
};

}  // namespace emulator

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute, int bytes) {
  return emulator::allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Parameters...)) {
  attributes->ptxVersion = emulator::capability();
  attributes->sharedSizeBytes = emulator::static_shared_bytes();
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters take at most 4 KiB");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "a kernel's parameters are copied as bytes");
  using Bound = emulator::BoundKernel<std::remove_const_t<Parameters>...>;
  const Bound bound{kernel, {std::forward<Arguments>(arguments)...}};
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), &Bound::call, &bound);
}
