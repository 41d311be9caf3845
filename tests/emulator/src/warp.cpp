// Warp-wide instructions. Each lane leaves its operands on its own stack and waits for the others.
#include <emulated_ptx.h>

#include "counts.h"
#include "memory.h"
#include "scheduler.h"

namespace emulator {
namespace {

template <class Operands>
Operands& operands_of(Thread& lane) {
  return *static_cast<Operands*>(lane.operands);
}

void expect_all_lanes(unsigned mask) {
  if (mask != ~0u) {
    fail("only warp-wide instructions over all 32 lanes are emulated, not over %#x", mask);
  }
}

struct Shuffle {
  uint64_t given;
  int source_lane;
  uint64_t received;
};

void run_shuffle(Thread* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    Shuffle& shuffle = operands_of<Shuffle>(lanes[lane]);
    shuffle.received = operands_of<Shuffle>(lanes[shuffle.source_lane % kWarpSize]).given;
  }
}

void run_ballot(Thread* lanes) {
  unsigned votes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    votes |= operands_of<unsigned>(lanes[lane]) << lane;
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    operands_of<unsigned>(lanes[lane]) = votes;
  }
}

struct MatrixLoad {
  uint16_t row[8];
  uint32_t* registers;
  int count;
};

template <bool Transposed>
void run_ldmatrix(Thread* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const MatrixLoad& load = operands_of<MatrixLoad>(lanes[lane]);
    for (int matrix = 0; matrix < load.count; ++matrix) {
      const auto element = [&](int row, int column) -> uint32_t {
        return operands_of<MatrixLoad>(lanes[8 * matrix + (Transposed ? column : row)]).row[Transposed ? row : column];
      };
      load.registers[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

struct Mma {
  float* c;
  const uint32_t* a;
  const uint32_t* b;
};

float widen_bfloat16(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }

template <float (*Widen)(uint16_t)>
void run_mma(Thread* lanes) {
  count_mma();
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Mma& mma = operands_of<Mma>(lanes[lane]);
    for (int half = 0; half < 2; ++half) {
      const int k = lane % 4 * 2 + half;
      for (int i = 0; i < 4; ++i) {
        a[lane / 4 + i % 2 * 8][k + i / 2 * 8] = Widen(mma.a[i] >> (16 * half));
      }
      for (int i = 0; i < 2; ++i) {
        b[k + i * 8][lane / 4] = Widen(mma.b[i] >> (16 * half));
      }
    }
  }
  float product[16][8] = {};
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) {
        product[m][n] += a[m][k] * b[k][n];
      }
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 4; ++i) {
      operands_of<Mma>(lanes[lane]).c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  }
}

}  // namespace

void sync_warp(unsigned mask) {
  expect_all_lanes(mask);
  join_warp([](Thread*) { pass_warp_barrier(); }, nullptr);
}

uint64_t shuffle_bits(unsigned mask, uint64_t bits, int source_lane) {
  expect_all_lanes(mask);
  Shuffle shuffle{bits, source_lane, 0};
  join_warp(run_shuffle, &shuffle);
  return shuffle.received;
}

unsigned ballot(unsigned mask, bool vote) {
  expect_all_lanes(mask);
  unsigned votes = vote;
  join_warp(run_ballot, &votes);
  return votes;
}

void load_matrices(uint32_t* registers, const void* row, int count, bool transposed) {
  MatrixLoad load{{}, registers, count};
  if (lane() < 8 * count) {
    note_vector(__builtin_return_address(0), row, sizeof(load.row));
    if (!is_shared(row)) {
      fail("ldmatrix reads shared memory only");
    }
    note_access(row, sizeof(load.row), Access::kRead);
    std::memcpy(load.row, row, sizeof(load.row));
  }
  join_warp(transposed ? run_ldmatrix<true> : run_ldmatrix<false>, &load);
}

}  // namespace emulator

namespace fusedops::cuda::ptx {

void mma_bfloat16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::Mma mma{c, a, b};
  emulator::join_warp(emulator::run_mma<emulator::widen_bfloat16>, &mma);
}

void mma_float16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::Mma mma{c, a, b};
  emulator::join_warp(emulator::run_mma<widen_float16>, &mma);
}

}  // namespace fusedops::cuda::ptx
