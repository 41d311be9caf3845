// A thread's loads, stores and sums, several steps at a time: one branch on the dtype then has them all in flight.
#pragma once

#include <fusedops/detail/elementwise/grid.h>

#include <fusedops/detail/cuda/access.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

namespace fusedops::detail::elementwise {

// Calls body(S*) with the type S of the elements. A float64 operand makes T double.
template <typename T, typename Body>
__device__ __forceinline__ void with_elements(char* data, Type type, Body body) {
  switch (type) {
    case Type::BFloat16:
      return body(reinterpret_cast<BFloat16*>(data));
    case Type::Float16:
      return body(reinterpret_cast<Float16*>(data));
    case Type::Float32:
      return body(reinterpret_cast<float*>(data));
    case Type::Bool:
      return body(reinterpret_cast<bool*>(data));
    case Type::UInt8:
      return body(reinterpret_cast<uint8_t*>(data));
    case Type::Int8:
      return body(reinterpret_cast<int8_t*>(data));
    case Type::Int16:
      return body(reinterpret_cast<int16_t*>(data));
    case Type::Int32:
      return body(reinterpret_cast<int32_t*>(data));
    case Type::Int64:
      return body(reinterpret_cast<int64_t*>(data));
    default:
      return body(reinterpret_cast<T*>(data));
  }
}

template <typename T, typename S>
__device__ __forceinline__ T word_of(S element, bool integer) {
  if constexpr (kIsHalf<S>) {
    return cuda::widen(element);
  } else if constexpr (sizeof(T) == 8 && std::is_integral_v<S>) {
    return integer ? __builtin_bit_cast(T, int64_t{element}) : static_cast<T>(element);
  } else {
    return static_cast<T>(element);
  }
}

// Rounds as Tensor.to does.
template <typename S, typename T>
__device__ __forceinline__ void write_one(S* target, T value, bool integer) {
  if constexpr (sizeof(T) == 8 && std::is_integral_v<S>) {
    if (integer) {
      *target = static_cast<S>(__builtin_bit_cast(int64_t, value));
      return;
    }
  }
  if constexpr (kIsHalf<S>) {
    *target = cuda::narrow<S>(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<S> && !std::is_same_v<S, bool>) {
    *target = static_cast<S>(static_cast<int64_t>(value));
  } else {
    *target = static_cast<S>(value);
  }
}

// The first `count` steps from element `at` on, then zeros.
template <typename T, int Steps>
__device__ __forceinline__ void fetch(const GridOperand& read, int64_t at, int count, T (&values)[Steps]) {
  count = read.data != nullptr ? count : 0;
  with_elements<T>(read.data, read.type, [&](auto* elements) {
    using S = std::remove_pointer_t<decltype(elements)>;
    S stored[Steps] = {};
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      if (step < count) {
        stored[step] = elements[at + step * read.step];
      }
    }
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      values[step] = word_of<T>(stored[step], read.integer);
    }
  });
}

// Over the threads whose indices differ only in the bits of `threads`. The one without those bits gets the sums.
template <typename T, int Steps>
__device__ __forceinline__ void sum_over(unsigned threads, bool integer, T (&values)[Steps]) {
#pragma unroll 1
  for (unsigned lanes = threads % cuda::kWarpSize; lanes != 0; lanes &= lanes - 1) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const T other = __shfl_xor_sync(cuda::kAllLanes, values[step], lanes & (0 - lanes));
      values[step] = add_words(integer, values[step], other);
    }
  }
  const unsigned warps = threads / cuda::kWarpSize * cuda::kWarpSize;
  if (warps == 0) {
    return;
  }
  T* shared = cuda::shared_memory<T>() + threadIdx.x;  // [Steps, kBlockThreads]
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    shared[step * kBlockThreads] = values[step];
  }
  __syncthreads();
#pragma unroll 1
  for (unsigned other = threadIdx.x & threads ? 0 : warps; other != 0; other = (other - 1) & warps) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      values[step] = add_words(integer, values[step], shared[step * kBlockThreads + other]);
    }
  }
  __syncthreads();
}

// The whole block calls it, with zeros past each thread's `count`. An element of a copy only ever has one thread.
template <typename T, int Steps>
__device__ __forceinline__ void emit(const GridOperand& write, int64_t at, int count, T (&values)[Steps]) {
  sum_over(write.summed_threads, write.integer, values);
  count = threadIdx.x & write.summed_threads ? 0 : count;
  if (write.adds) {
    T earlier[Steps];
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      earlier[step] = step < count ? reinterpret_cast<const T*>(write.data)[at + step * write.step] : T(0);
      values[step] = add_words(write.integer, values[step], earlier[step]);
    }
  }
  with_elements<T>(write.data, write.type, [&](auto* elements) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      if (step < count) {
        write_one(elements + at + step * write.step, values[step], write.integer);
      }
    }
  });
}

// target[i] = the sum of copies[:, i], by 2^bits neighbouring threads.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads) add_copies_kernel(const T* copies, int64_t copy_count, int64_t count,
                                                                   int bits, char* target, Type type, bool integer) {
  const int64_t element = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) >> bits;
  const unsigned threads = (1u << bits) - 1;
  T sum[1] = {};
  for (int64_t copy = threadIdx.x & threads; element < count && copy < copy_count; copy += threads + 1) {
    sum[0] = add_words(integer, sum[0], copies[copy * count + element]);
  }
  sum_over(threads, integer, sum);
  if (element < count && (threadIdx.x & threads) == 0) {
    with_elements<T>(target, type, [&](auto* elements) { write_one(elements + element, sum[0], integer); });
  }
}

}  // namespace fusedops::detail::elementwise
