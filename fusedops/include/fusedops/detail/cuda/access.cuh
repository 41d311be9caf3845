// Shared memory, and loads and stores of up to 16 bytes at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <fusedops/detail/cuda/numeric.cuh>
#include <fusedops/detail/cuda/ptx.cuh>

namespace fusedops::cuda {

constexpr int kVectorBytes = 16;

template <class T>
constexpr int kVectorWidth = kVectorBytes / sizeof(T);

// The block's dynamic shared memory, which starts at a multiple of 16 bytes.
template <class T>
__device__ __forceinline__ T* shared_memory(size_t byte_offset = 0) {
  return reinterpret_cast<T*>(ptx::shared_memory() + byte_offset);
}

__host__ __device__ __forceinline__ bool is_aligned(const void* address, size_t bytes = kVectorBytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// N elements as they lie in memory, moved as 32-bit words so that the compiler keeps 16-bit pairs in one register.
// Its address is a multiple of its size, or of 16 bytes if it is larger.
template <class T, int N>
struct alignas(N * sizeof(T) < kVectorBytes ? N * sizeof(T) : kVectorBytes) Packet {
  static_assert(N * sizeof(T) >= 4 && (N & (N - 1)) == 0);
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;
  Word words[N * sizeof(T) / sizeof(Word)];

  __device__ __forceinline__ Acc<T> operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return widen(T{static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))});
    } else {
      return words[i];
    }
  }
};

template <int N, class T>
__device__ __forceinline__ Packet<T, N> load_packet(const T* source) {
  ptx::expect_aligned(source, alignof(Packet<T, N>));
  return *reinterpret_cast<const Packet<T, N>*>(source);
}

template <class T, int N>
__device__ __forceinline__ void store_packet(T* destination, const Packet<T, N>& packet) {
  ptx::expect_aligned(destination, alignof(Packet<T, N>));
  if constexpr (sizeof(packet) < kVectorBytes) {
    *reinterpret_cast<Packet<T, N>*>(destination) = packet;
  } else {
#pragma unroll
    for (int i = 0; i < N; i += kVectorWidth<T>) {
      uint32_t words[4];
      memcpy(words, reinterpret_cast<const char*>(&packet) + i * sizeof(T), kVectorBytes);
      ptx::store_vector(destination + i, words);
    }
  }
}

template <class T, int N>
__device__ __forceinline__ Packet<T, N> to_packet(const Acc<T> (&values)[N]) {
  Packet<T, N> packet;
#pragma unroll
  for (int i = 0; i < N; i += sizeof(T) == 2 ? 2 : 1) {
    if constexpr (sizeof(T) == 2) {
      packet.words[i / 2] = pack_pair<T>(values[i], values[i + 1]);
    } else {
      packet.words[i] = values[i];
    }
  }
  return packet;
}

// The first `count` of N elements at any address, then zeros. `count` may be negative or above N.
template <int N, class T>
__device__ __forceinline__ Packet<T, N> load_packet(const T* source, int64_t count) {
  if (count >= N && is_aligned(source, alignof(Packet<T, N>))) {
    return load_packet<N>(source);
  }
  Packet<T, N> packet{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) {
      if constexpr (sizeof(T) == 2) {
        packet.words[i / 2] |= uint32_t{source[i].bits} << (i % 2 * 16);
      } else {
        packet.words[i] = source[i];
      }
    }
  }
  return packet;
}

template <class T, int N>
__device__ __forceinline__ void store_packet(T* destination, const Packet<T, N>& packet, int64_t count) {
  if (count >= N && is_aligned(destination, alignof(Packet<T, N>))) {
    store_packet(destination, packet);
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) {
      if constexpr (sizeof(T) == 2) {
        destination[i] = T{static_cast<uint16_t>(packet.words[i / 2] >> (i % 2 * 16))};
      } else {
        destination[i] = packet.words[i];
      }
    }
  }
}

// As the packet functions, with or without a `count`, but converting to and from the type that arithmetic runs in.
template <class T, int N, class... Count>
__device__ __forceinline__ void load(Acc<T> (&values)[N], const T* source, Count... count) {
  const auto packet = load_packet<N>(reinterpret_cast<const StorageOf<T>*>(source), count...);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = packet[i];
  }
}

template <class T, int N, class... Count>
__device__ __forceinline__ void store(T* destination, const Acc<T> (&values)[N], Count... count) {
  store_packet(reinterpret_cast<StorageOf<T>*>(destination), to_packet<StorageOf<T>>(values), count...);
}

}  // namespace fusedops::cuda
