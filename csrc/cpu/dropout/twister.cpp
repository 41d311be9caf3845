// torch's dropout mask, from the state of its generator. ops/dropout/kernels.h gives the rule.
//
// mt19937's words follow x[k + 624] = twist(x[k], x[k + 1], x[k + 397]), and are tempered on their way out. Only the
// twist is serial: a thread twists its way to the start of its share, and tempers and compares from there on.
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/cpu/vec.h>

#include <cmath>

#include "ops/dropout/kernels.h"

namespace fusedops::dropout {
namespace {

using namespace cpu;
using Words = Vec<uint32_t>;

constexpr int kWordLanes = kLanes<uint32_t>;
constexpr int kFarWord = 397;
// The elements of a chunk take whole blocks of words, and fill whole 32-bit words of the mask. It stays in L1.
constexpr int kChunk = 2 * kTwisterWords;
constexpr int kChunkWords = 2 * kChunk;
// Of the 53 bits that decide, those that the first word gives.
constexpr uint32_t kHighBits = (1 << 21) - 1;
// Chunks worth waking a thread for: some ten microseconds.
constexpr int64_t kGrainChunks = 64;
// What it costs to twist past a chunk, as a part of drawing it. Each share is that much shorter than the one before,
// so more than a few threads gain nothing.
constexpr double kSkippingCost = 0.5;
constexpr int kMostWorkers = 4;

FUSEDOPS_INLINE Words load_words(const uint32_t* source) {
  Words words;
  std::memcpy(&words, source, sizeof(words));
  return words;
}

template <int... Lane>
FUSEDOPS_INLINE Words even_words(const uint32_t* source, std::integer_sequence<int, Lane...>) {
  const Words low = load_words(source);
  const Words high = load_words(source + kWordLanes);
#ifdef FUSEDOPS_BACKEND_AVX2
  // gcc would take three slower shuffles.
  const __m256 by_halves = _mm256_shuffle_ps(bit_cast<__m256>(low), bit_cast<__m256>(high), 0b10'00'10'00);
  return bit_cast<Words>(_mm256_permute4x64_epi64(bit_cast<__m256i>(by_halves), 0b11'01'10'00));
#else
  return __builtin_shufflevector(low, high, (2 * Lane)...);
#endif
}

// `value` in the lanes whose word is odd, and 0 in the others. One shuffle looks that up by a word's last two bits.
FUSEDOPS_INLINE Words where_odd(Words words, uint32_t value) {
  [[maybe_unused]] const Vec<float> table = bit_cast<Vec<float>>(-(lane_indices<float>() & 1) & int32_t(value));
#if defined(FUSEDOPS_BACKEND_AVX512)
  return bit_cast<Words>(_mm512_maskz_permutevar_ps(0xFFFF, table, bit_cast<__m512i>(words)));
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return bit_cast<Words>(_mm256_permutevar_ps(table, bit_cast<__m256i>(words)));
#else
  return -(words & 1) & value;
#endif
}

template <typename W>
FUSEDOPS_INLINE W temper(W word) {
  word ^= word >> 11;
  word ^= word << 7 & 0x9D2C5680;
  word ^= word << 15 & 0xEFC60000;
  return word ^ word >> 18;
}

// Bit i says whether lane i is under `limit`. Both are under 2^31.
FUSEDOPS_INLINE uint32_t lanes_under(Words words, uint32_t limit) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  return _mm512_cmplt_epi32_mask(bit_cast<__m512i>(words), _mm512_set1_epi32(limit));
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return _mm256_movemask_ps(bit_cast<__m256>(words - limit));
#else
  const Words bits = bit_cast<Words>((bit_cast<IntVec<float>>(words) < int32_t(limit)) & 1 << lane_indices<float>());
  return reduce_sum(bits);
#endif
}

class Stream {
 public:
  explicit Stream(const Twister& start) : used_(start.used) { std::copy_n(start.words, kTwisterWords, words_); }

  // Makes the words of the next chunk.
  void twist() {
    for (int index = 0; index < kChunkWords; index += kWordLanes) {
      const Words second = load_words(words_ + index + 1);
      const Words joined = second ^ ((second ^ load_words(words_ + index)) & 0x80000000);
      const Words next = load_words(words_ + index + kFarWord) ^ joined >> 1 ^ where_odd(second, 0x9908B0DF);
      std::memcpy(words_ + index + kTwisterWords, &next, sizeof(next));
    }
  }

  // Sets the bit of each element whose 53 bits are under `limit`. The second word matters once in 2^21 elements.
  void compare(uint64_t limit, uint32_t (&bits)[kChunk / 32]) const {
    const uint32_t* const pairs = words_ + used_;
    const uint32_t high_limit = uint32_t(limit >> 32);
    Words nearest = ~Words{};
    for (int group = 0; group < kChunk / 32; ++group) {
      uint32_t kept = 0;
      FUSEDOPS_UNROLL
      for (int first = 0; first < 32; first += kWordLanes) {
        const Words even = even_words(pairs + 2 * (32 * group + first), std::make_integer_sequence<int, kWordLanes>{});
        const Words high = temper(even) & kHighBits;
        kept |= lanes_under(high, high_limit) << first;
        nearest = min(nearest, high - high_limit);
      }
      bits[group] = kept;
    }
    if (fold_lanes<1>(nearest, min<Words>)[0] == 0) {
      for (int index = 0; index < kChunk; ++index) {
        const uint64_t draw = uint64_t(temper(pairs[2 * index]) & kHighBits) << 32 | temper(pairs[2 * index + 1]);
        bits[index / 32] |= uint32_t(draw < limit) << index % 32;
      }
    }
  }

  // The generator after the first `count` elements of the chunk. Like torch's, it twists only once it needs a word.
  Twister after(int count) const {
    const int block = (used_ + 2 * count - 1) / kTwisterWords;
    Twister twister;
    std::copy_n(words_ + block * kTwisterWords, kTwisterWords, twister.words);
    twister.used = used_ + 2 * count - block * kTwisterWords;
    return twister;
  }

  void leave_chunk() { std::copy_n(words_ + kChunkWords, kTwisterWords, words_); }

 private:
  alignas(kVectorBytes) uint32_t words_[kTwisterWords + kChunkWords];
  const int used_;
};

// The first chunk of a worker's share. All then finish at about the same time.
int64_t first_chunk(int64_t chunks, int worker, int workers) {
  const auto before = [](int count) { return 1 - std::pow(1 - kSkippingCost, count); };
  return worker == workers ? chunks : int64_t(chunks * before(worker) / before(workers));
}

}  // namespace

Twister draw_mask(const Twister& start, double rate, int64_t count, uint8_t* mask) {
  const uint64_t limit = uint64_t(std::ceil(std::ldexp(1 - rate, 53)));
  const int64_t chunks = ceil_div(count, int64_t{kChunk});
  const int workers = std::min(worker_count(chunks, kGrainChunks), kMostWorkers);
  Twister end = start;
  parallel_workers(workers, [&](int worker) {
    const Range own = {first_chunk(chunks, worker, workers), first_chunk(chunks, worker + 1, workers)};
    Stream stream(start);
    for (int64_t chunk = 0; chunk < own.end; ++chunk) {
      stream.twist();
      if (chunk >= own.begin) {
        const int size = int(std::min<int64_t>(kChunk, count - chunk * kChunk));
        uint32_t bits[kChunk / 32];
        stream.compare(limit, bits);
        if (size % 32 != 0) {
          bits[size / 32] &= (uint32_t(1) << size % 32) - 1;
        }
        std::memcpy(mask + chunk * (kChunk / 8), bits, ceil_div(size, 8));
        if (chunk == chunks - 1) {
          end = stream.after(size);
        }
      }
      stream.leave_chunk();
    }
  });
  return end;
}

}  // namespace fusedops::dropout
