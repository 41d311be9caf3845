// Random bits as a pure function of a seed and a position: the draws of shared/dropout.h.
#pragma once

#include <fusedops/detail/cpu/vec.h>
#include <fusedops/detail/shared/dropout.h>

namespace fusedops::cpu {

// Writes the 16-bit draws of columns col .. col + count of `row`.
FUSEDOPS_PART(random) void random_bits(uint64_t seed, uint64_t row, uint64_t col, int64_t count, uint16_t* draws);

namespace detail {

// Groups are drawn one to each 64-bit lane.
inline constexpr int kGroupsPerVector = kLanes<uint64_t>;

// Writes the draws of `count` groups from `first` on, and may go on up to a multiple of kGroupsPerVector.
FUSEDOPS_PART(random) void draw_groups(uint64_t seed, uint64_t row, uint64_t first, int64_t count, uint16_t* draws);

// Writes a draw for each bit of `count` bytes: 0 where the bit is 0, and more elsewhere. It may go on for one more
// group.
FUSEDOPS_PART(random) void spread_bits(const uint8_t* bytes, int64_t count, uint16_t* draws);

}  // namespace detail
}  // namespace fusedops::cpu
