// The cvt instructions: round to nearest even, overflow to infinity, one canonical NaN.
#include <emulated_ptx.h>

namespace fusedops::cuda::ptx {
namespace {

constexpr uint32_t kNaN = 0x7fff;
constexpr uint32_t kExponentBiasGap = (127 - 15) << 23;

uint32_t drop_bits(uint32_t bits, int count) { return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count; }

uint32_t to_bfloat16(float value) { return isnan(value) ? kNaN : drop_bits(__float_as_uint(value), 16); }

uint32_t to_float16(float value) {
  if (isnan(value)) {
    return kNaN;
  }
  const uint32_t sign = signbit(value) ? 0x8000 : 0;
  const float size = fabsf(value);
  if (size < 0x1p-14f) {
    return sign | lrintf(size * 0x1p24f);
  }
  return sign | min(drop_bits(__float_as_uint(size) - kExponentBiasGap, 13), 0x7c00u);
}

}  // namespace

uint32_t pack_bfloat16(float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }

uint32_t pack_float16(float low, float high) { return to_float16(low) | to_float16(high) << 16; }

float widen_float16(uint16_t bits) {
  const uint32_t size = bits & 0x7fff;
  const float value = size < 0x400    ? size * 0x1p-24f
                      : size < 0x7c00 ? __uint_as_float((size << 13) + kExponentBiasGap)
                                      : __uint_as_float(size << 13 | 0x7f800000);
  return bits & 0x8000 ? -value : value;
}

}  // namespace fusedops::cuda::ptx
