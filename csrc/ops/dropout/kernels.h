// Dropout, and the drawing of the mask that torch's own would use.
#pragma once

#include <fusedops/detail/shared/dropout.h>
#include <fusedops/detail/shared/dtype.h>

namespace fusedops::dropout {

// out[i] = dropout(x[i]), with the mask of one row that holds all the elements.
void apply(const Dropout& dropout, DType dtype, const void* x, void* out, int64_t size);

inline constexpr int kTwisterWords = 624;

// The state of an mt19937.
struct Twister {
  uint32_t words[kTwisterWords];
  int used;  // 0 .. kTwisterWords
};

// Writes a bit for each element, set if it is kept, and returns the state after them. An element takes two words, the
// first as the high half. It is kept if the low 53 bits, as a fraction, are under 1 - rate. Spare bits are 0.
Twister draw_mask(const Twister& start, double rate, int64_t count, uint8_t* mask);

}  // namespace fusedops::dropout
