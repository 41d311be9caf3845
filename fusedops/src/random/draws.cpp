#include <fusedops/detail/cpu/random.h>

#include <algorithm>

namespace fusedops::cpu {
namespace detail {

#if defined(FUSEDOPS_BACKEND_AVX512) || defined(FUSEDOPS_BACKEND_AVX2)

namespace {

using Words = Vec<uint64_t>;

// The low half of each lane, times a 32-bit number.
FUSEDOPS_INLINE Words multiply_low(Words words, uint32_t multiplier) {
#ifdef FUSEDOPS_BACKEND_AVX512
  return bit_cast<Words>(_mm512_maskz_mul_epu32(0xFF, bit_cast<__m512i>(words), _mm512_set1_epi64(multiplier)));
#else
  return bit_cast<Words>(_mm256_mul_epu32(bit_cast<__m256i>(words), _mm256_set1_epi64x(multiplier)));
#endif
}

FUSEDOPS_INLINE Words join(Words low, Words high) { return (low & 0xFFFFFFFF) | (high << 32); }

}  // namespace

// Each 32-bit word of Philox's state lies in the low half of a lane. The high halves hold junk that nothing reads, so
// a round is two multiplications, two shifts and two three-way XORs.
void draw_groups(uint64_t seed, uint64_t row, uint64_t first, int64_t count, uint16_t* draws) {
  // Even lanes take the first half of the groups, so that one interleave puts the results in order.
  const Words lanes = bit_cast<Words>(lane_indices<uint64_t>());
  Words groups = first + (lanes >> 1) + (lanes & 1) * (kGroupsPerVector / 2);
  for (int64_t done = 0; done < count; done += kGroupsPerVector, groups += kGroupsPerVector) {
    Words state[4] = {groups, groups >> 32, broadcast(row), broadcast(row >> 32)};
    FUSEDOPS_UNROLL
    for (uint64_t round = 0; round < kPhiloxRounds; ++round) {
      const Words product0 = multiply_low(state[0], kPhiloxMultiplier0);
      const Words product1 = multiply_low(state[2], kPhiloxMultiplier1);
      state[0] = (product1 >> 32) ^ state[1] ^ (seed + round * kPhiloxKeyStep0);
      state[1] = product1;
      state[2] = (product0 >> 32) ^ state[3] ^ ((seed >> 32) + round * kPhiloxKeyStep1);
      state[3] = product0;
    }
    const Words low = join(state[0], state[1]);
    const Words high = join(state[2], state[3]);
    const Words ordered[2] = {interleave<1, 0>(low, high), interleave<1, 1>(low, high)};
    std::memcpy(draws + done * kDrawsPerGroup, ordered, sizeof(ordered));
  }
}

#else

void draw_groups(uint64_t seed, uint64_t row, uint64_t first, int64_t count, uint16_t* draws) {
  for (int64_t index = 0; index < count; ++index) {
    const DrawGroup group = dropout_draws(seed, row, first + index);
    for (int draw = 0; draw < kDrawsPerGroup; ++draw) {
      draws[index * kDrawsPerGroup + draw] = uint16_t(group[draw]);
    }
  }
}

#endif

void spread_bits(const uint8_t* bytes, int64_t count, uint16_t* draws) {
  using Pair = VectorOf<uint16_t, 2 * kDrawsPerGroup * sizeof(uint16_t)>::type;
  constexpr Pair kBits = {1 << 0, 1 << 1, 1 << 2,  1 << 3,  1 << 4,  1 << 5,  1 << 6,  1 << 7,
                          1 << 8, 1 << 9, 1 << 10, 1 << 11, 1 << 12, 1 << 13, 1 << 14, 1 << 15};
  const auto spread = [&](int64_t index, uint16_t two_bytes) {
    const Pair pair = kBits & two_bytes;
    std::memcpy(draws + index * kDrawsPerGroup, &pair, sizeof(pair));
  };
  int64_t index = 0;
  for (; index + 1 < count; index += 2) {
    uint16_t two_bytes;
    std::memcpy(&two_bytes, bytes + index, sizeof(two_bytes));
    spread(index, two_bytes);
  }
  if (index < count) {
    spread(index, bytes[index]);
  }
}

}  // namespace detail

void random_bits(uint64_t seed, uint64_t row, uint64_t col, int64_t count, uint16_t* draws) {
  constexpr int64_t kPiece = 512;  // whole vectors of groups on every back end
  uint16_t piece[kPiece];
  for (int64_t done = 0; done < count;) {
    const int64_t skipped = (col + done) % kDrawsPerGroup;
    const int64_t taken = std::min(kPiece - skipped, count - done);
    detail::draw_groups(seed, row, (col + done) / kDrawsPerGroup, ceil_div(skipped + taken, kDrawsPerGroup), piece);
    std::copy_n(piece + skipped, taken, draws + done);
    done += taken;
  }
}

}  // namespace fusedops::cpu
