// int8 weights: weight = scale * q, with q from -127 to 127 and one scale for each row.
//
// A row's first word is its float32 scale. Each other word holds q + 128 for four inputs, since VNNI multiplies
// unsigned bytes by signed ones. A term's sums start at -128 times the sum of its integers, which takes that out again.
// Each stretch of each row of the input gets its own scale. No instruction here saturates: sums wrap around in 32 bits,
// and the true sum of a stretch fits in those.
#include <cmath>
#include <limits>
#include <stdexcept>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "tiles.h"

namespace fusedops::cpu {
namespace {

using Words = Vec<uint32_t>;
using Ints = Vec<int32_t>;
using Bytes = VectorOf<uint8_t, kLanes<float>>::type;

constexpr int kBias = 128;
constexpr float kLargestByte = 127;
// Below this, a scale's inverse would overflow, and a row counts as zero.
constexpr float kLeastMagnitude = 1e-33f;

// To the nearest integer, for magnitudes below 2^22: the addition leaves it in the low bits.
FUSEDOPS_INLINE Ints nearest(Vec<float> v) {
  constexpr float kShift = 0x1.8p23f;
  return bit_cast<Ints>(bit_cast<Words>(v + kShift) - bit_cast<uint32_t>(kShift));
}

struct Magnitudes {
  float largest;
  float sum;

  Magnitudes(const float* row, int64_t size) {
    Vec<float> tops = {};
    Vec<float> sums = {};
    for_each_vector<float>(size, [&](int64_t index, auto count) {
      const Vec<float> v = abs(load(row + index, count));
      tops = max(tops, v);
      sums += v;
    });
    largest = reduce_max(tops);
    sum = reduce_sum(sums);
  }

  bool are_finite() const { return !std::isnan(sum) && !std::isinf(largest); }
  // NaN for a row that is not finite, which makes all of its results NaN.
  float scale(float limit) const { return are_finite() ? largest / limit : std::numeric_limits<float>::quiet_NaN(); }
  float inverse_scale(float limit) const { return largest < kLeastMagnitude ? 0 : limit / largest; }
};

struct IntegerTile {
  using Left = uint32_t;
  using Sum = Words;
  static constexpr int kWordBytes = 4;
  static constexpr int kWordInputs = 4;
  static constexpr int kHeadWords = 1;
  static constexpr int kBlockWords = 256;

  static Term term_of(const Left* data, float scale, Ints totals) {
    return {data, scale, uint32_t(-kBias) * reduce_sum(bit_cast<Words>(totals))};
  }

  static FUSEDOPS_INLINE Words load_words(const char* words) {
    return bit_cast<Words>(load(reinterpret_cast<const float*>(words)));
  }

  static FUSEDOPS_INLINE Sum start(const Term& term) { return broadcast(term.start); }

  static FUSEDOPS_INLINE Vec<float> finish(Sum sum, const Term& term, const char* head, Vec<float> base) {
    const Vec<float> scales = load(reinterpret_cast<const float*>(head));
    return fma(__builtin_convertvector(bit_cast<Ints>(sum), Vec<float>) * scales, broadcast(term.scale), base);
  }
};

// Without VNNI. AVX2's product of bytes saturates, and avoiding that takes as many instructions as multiplying 16-bit
// integers does. So the input keeps 15 bits. Part 0 is a word's bytes 0 and 2, and part 1 its bytes 1 and 3.
struct ShortTile : IntegerTile {
  static constexpr int kParts = 2;
  static constexpr int kMostTerms = 1;
  static constexpr float kLargest = 16383;
  static_assert(int64_t(kLargest) * kBias * kWordInputs * kBlockWords <= std::numeric_limits<int32_t>::max());

  template <int... Lane>
  static FUSEDOPS_INLINE Ints in_parts(Ints v, std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(v, v, ((Lane & ~3) | (Lane & 1) << 1 | (Lane & 2) >> 1)...);
  }

  static int prepare(const Matrix& source, Left* room, Term* terms) {
    const WideRow<float> row(source);
    const Magnitudes magnitudes(row.data(), source.cols);
    const float inverse = magnitudes.inverse_scale(kLargest);
    Ints totals = {};
    for_each_vector<float>(source.cols, [&, data = row.data()](int64_t index, auto count) {
      const Ints q = nearest(load(data + index, count) * inverse);
      const Ints ordered = in_parts(q, std::make_integer_sequence<int, kLanes<float>>{});
      const detail::HalfBits shorts = detail::shorten(bit_cast<Words>(ordered) & 0xFFFF);
      std::memcpy(room + index / 2, &shorts, sizeof(shorts));
      totals += q;
    });
    terms[0] = term_of(room, magnitudes.scale(kLargest), totals);
    return 1;
  }

  static FUSEDOPS_INLINE Words weights(const char* words, int part) {
    const auto shorts = bit_cast<Vec<uint16_t>>(load_words(words));
    return bit_cast<Words>(part == 0 ? shorts & 0xFF : shorts >> 8);
  }

  static FUSEDOPS_INLINE Sum multiply_add(Left left, Words weights, Sum sum) {
#if defined(FUSEDOPS_BACKEND_AVX512)
    sum += bit_cast<Words>(_mm512_madd_epi16(bit_cast<__m512i>(weights), _mm512_set1_epi32(left)));
#elif defined(FUSEDOPS_BACKEND_AVX2)
    sum += bit_cast<Words>(_mm256_madd_epi16(bit_cast<__m256i>(weights), _mm256_set1_epi32(left)));
#elif defined(__SSE2__)
    sum += bit_cast<Words>(_mm_madd_epi16(bit_cast<__m128i>(weights), _mm_set1_epi32(left)));
#else
    sum += (weights & 0xFFFF) * uint32_t(int16_t(left)) + (weights >> 16) * uint32_t(int16_t(left >> 16));
#endif
#ifdef __SSE2__
    asm volatile("" : "+v"(sum));  // or gcc adds the two parts' products first, and runs out of registers
#endif
    return sum;
  }
};

#ifdef FUSEDOPS_BACKEND_AVX512
// With VNNI the input is bytes too. Transformers have rows in which a few outliers would leave the other elements only
// a few levels. Such a row gets a second term, which holds what rounding left of it.
struct ByteTile : IntegerTile {
  static constexpr int kParts = 1;
  static constexpr int kMostTerms = 2;
  // The largest magnitude over the mean one, up to which one term will do. It is about 4 for normal numbers.
  static constexpr float kMostPeak = 16;
  static constexpr float kFinerSteps = 2 * kLargestByte;

  static int prepare(const Matrix& source, Left* room, Term* terms) {
    const WideRow<float> row(source);
    const Magnitudes magnitudes(row.data(), source.cols);
    const float inverse = magnitudes.inverse_scale(kLargestByte);
    const auto make_term = [&, data = row.data()](Left* target, float scale, auto integers) {
      Ints totals = {};
      for_each_vector<float>(source.cols, [&](int64_t index, auto count) {
        const Ints q = integers(load(data + index, count) * inverse);
        _mm512_mask_cvtepi32_storeu_epi8(target + index / kWordInputs, 0xFFFF, bit_cast<__m512i>(q));
        totals += q;
      });
      return term_of(target, scale, totals);
    };
    terms[0] = make_term(room, magnitudes.scale(kLargestByte), [](Vec<float> v) { return nearest(v); });
    if (!(magnitudes.largest / kMostPeak > magnitudes.sum / source.cols)) {
      return 1;
    }
    Left* const second = room + round_up(ceil_div(source.cols, kWordInputs), kLanes<float>);
    terms[1] = make_term(second, terms[0].scale / kFinerSteps, [](Vec<float> v) {
      return nearest((v - __builtin_convertvector(nearest(v), Vec<float>)) * kFinerSteps);
    });
    return 2;
  }

  static FUSEDOPS_INLINE Words weights(const char* words, int) { return load_words(words); }

  // In assembly, since the back end's flags leave VNNI out: not every CPU with AVX-512 has it.
  static FUSEDOPS_INLINE Sum multiply_add(Left left, Words weights, Sum sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(broadcast(left)));
    return sum;
  }
};
#endif

int64_t int8_words(int64_t inputs) { return IntegerTile::kHeadWords + ceil_div(inputs, IntegerTile::kWordInputs); }

void pack_int8(const float* row, int64_t inputs, void* words) {
  const Magnitudes magnitudes(row, inputs);
  if (!magnitudes.are_finite()) {
    throw std::invalid_argument("an int8 weight cannot hold an infinity or a NaN");
  }
  const float scale = magnitudes.scale(kLargestByte);
  const float inverse = magnitudes.inverse_scale(kLargestByte);
  std::memcpy(words, &scale, sizeof(scale));
  uint8_t* const bytes = static_cast<uint8_t*>(words) + sizeof(scale);
  for_each_vector<float>(inputs, [&](int64_t index, auto count) {
    const Bytes q = __builtin_convertvector(nearest(load(row + index, count) * inverse) + kBias, Bytes);
    std::memcpy(bytes + index, &q, round_up(count, IntegerTile::kWordInputs));
  });
}

void unpack_int8(const void* words, int64_t inputs, float* row) {
  float scale;
  std::memcpy(&scale, words, sizeof(scale));
  const uint8_t* const bytes = static_cast<const uint8_t*>(words) + sizeof(scale);
  for_each_vector<float>(inputs, [&](int64_t index, auto count) {
    Bytes q = {};
    std::memcpy(&q, bytes + index, count);
    store(row + index, __builtin_convertvector(__builtin_convertvector(q, Ints) - kBias, Vec<float>) * scale, count);
  });
}

void multiply_int8(const PackedProduct& product) {
#ifdef FUSEDOPS_BACKEND_AVX512
  if (__builtin_cpu_supports("avx512vnni")) {
    return multiply_in_tiles<ByteTile>(product);
  }
#endif
  multiply_in_tiles<ShortTile>(product);
}

}  // namespace

const WeightFormat kInt8Weights = {"int8", DType::kFloat32, int8_words, pack_int8, unpack_int8, multiply_int8};

}  // namespace fusedops::cpu
