// The dropout mask, which is the same on every device, back end and thread count. It is either stored, a bit for each
// element, or a pure function of a seed and a position.
//
// Stored, element (row, col) is kept if bit row * cols + col is set, counting from the low bit of each byte.
//
// With a seed, element (row, col) has a 16-bit draw. The draws of columns 8g .. 8g+7 are the output of Philox4x32-10
// with the seed as its key and the counter (g, row), two 64-bit numbers, low words first. Each output word gives two
// draws, the low half first. An element is kept if its draw is at least round(rate * 65536).
#pragma once

#include <cstdint>

#include <fusedops/detail/shared/portable.h>

namespace fusedops {

inline constexpr int kPhiloxRounds = 10;
inline constexpr uint32_t kPhiloxMultiplier0 = 0xD2511F53;
inline constexpr uint32_t kPhiloxMultiplier1 = 0xCD9E8D57;
inline constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9;
inline constexpr uint32_t kPhiloxKeyStep1 = 0xBB67AE85;
inline constexpr int kDrawsPerGroup = 8;
inline constexpr uint32_t kDrawRange = 65536;

// Maps v to v * scale where the element is kept, and to v * 0 elsewhere (so a NaN survives, as in torch).
struct Dropout {
  // At most one of these is set, and is on the kernel's device. With neither, every element is kept and still scaled.
  const int64_t* seed = nullptr;
  const uint8_t* bits = nullptr;
  int64_t cols = 0;
  uint32_t threshold = 0;  // 0 .. kDrawRange
  double scale = 1.0;
  int64_t first_row = 0;  // the mask's row for row 0 of the matrix at hand
  // On the CPU, where rows were left out: the mask's row for each one that remains. `first_row` then counts those.
  const int64_t* row_indices = nullptr;

  FUSEDOPS_HOST_DEVICE bool drops() const { return seed || bits; }
};

struct DrawGroup {
  uint32_t words[4];

  // The draw of column 8g + index.
  FUSEDOPS_HOST_DEVICE uint32_t operator[](int index) const { return (words[index / 2] >> (index % 2 * 16)) & 0xFFFF; }
};

FUSEDOPS_HOST_DEVICE DrawGroup dropout_draws(uint64_t seed, uint64_t row, uint64_t group) {
  uint32_t key0 = uint32_t(seed);
  uint32_t key1 = uint32_t(seed >> 32);
  DrawGroup state = {{uint32_t(group), uint32_t(group >> 32), uint32_t(row), uint32_t(row >> 32)}};
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t product0 = uint64_t(kPhiloxMultiplier0) * state.words[0];
    const uint64_t product1 = uint64_t(kPhiloxMultiplier1) * state.words[2];
    state = {{uint32_t(product1 >> 32) ^ state.words[1] ^ key0, uint32_t(product1),
              uint32_t(product0 >> 32) ^ state.words[3] ^ key1, uint32_t(product0)}};
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
  return state;
}

}  // namespace fusedops
