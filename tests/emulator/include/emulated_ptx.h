// The emulator's side of <fusedops/detail/cuda/ptx.cuh>, which documents each function.
#pragma once

#include <cuda_runtime.h>

namespace emulator {

void load_matrices(uint32_t* registers, const void* row, int count, bool transposed);
void wait_for_copies(int groups_left);

}  // namespace emulator

namespace fusedops::cuda::ptx {

[[gnu::const]] unsigned char* shared_memory();

// Every vector access announces itself here.
void expect_aligned(const void* address, int alignment);

inline void store_vector(void* destination, const uint32_t (&words)[4]) {
  struct Vector {
    uint32_t words[4];
  };
  *static_cast<Vector*>(destination) = {{words[0], words[1], words[2], words[3]}};
}

[[gnu::const]] uint32_t pack_bfloat16(float low, float high);
[[gnu::const]] uint32_t pack_float16(float low, float high);
[[gnu::const]] float widen_float16(uint16_t bits);

// The hardware flushes denormals in these.
inline float flush_denormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }
inline float exp2(float x) { return flush_denormal(approximate(exp2f(x))); }
inline float reciprocal(float x) { return flush_denormal(approximate(1.0f / flush_denormal(x))); }

void mma_bfloat16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
void mma_float16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);

template <bool Transposed, int Count>
void ldmatrix(uint32_t (&registers)[Count], const void* row) {
  static_assert(Count == 2 || Count == 4);
  emulator::load_matrices(registers, row, Count, Transposed);
}

void cp_async(void* shared, const void* global, int bytes);
void cp_async_commit();

template <int GroupsLeft>
void cp_async_wait() {
  emulator::wait_for_copies(GroupsLeft);
}

}  // namespace fusedops::cuda::ptx
