// Products with a weight that was packed once, in a floating-point type or in int8.
//
// A weight, [outputs, inputs], is a run of panels of kPanelOutputs rows each. The bytes are the same for every
// instruction set, so they may be stored. A row of a result depends on no other row, nor on the thread count.
#pragma once

#include <string_view>

#include <fusedops/detail/cpu/gemm.h>

namespace fusedops::cpu {

// One AVX-512 vector of sums. A cache line of a panel then holds four bytes of each row, as VNNI and AMX want them.
inline constexpr int64_t kPanelOutputs = 16;

struct WeightFormat;

// "float32", "bfloat16", "float16" or "int8". Any other name throws.
FUSEDOPS_PART(packed) const WeightFormat& weight_format(std::string_view name);

FUSEDOPS_PART(packed) int64_t packed_bytes(const WeightFormat& format, int64_t outputs, int64_t inputs);

// It owns nothing. `data` has packed_bytes of memory, aligned at least to a float.
struct PackedWeight {
  const WeightFormat& format;
  const void* data;
  int64_t outputs;
  int64_t inputs;
};

// Here and below, a Matrix has any strides and is float32, bfloat16 or float16. int8 throws at an infinity or a NaN.
FUSEDOPS_PART(packed) PackedWeight pack_weight(const WeightFormat& format, const Matrix& weight, void* data);

// target = the weight's rows from `first` on. Its own rows must be contiguous.
FUSEDOPS_PART(packed) void unpack_weight(const PackedWeight& weight, int64_t first, const Matrix& target);

// c = a @ weight.T, with the options of the other gemm. Inside a parallel body it runs on the calling thread.
FUSEDOPS_PART(packed)
void gemm(const Matrix& a, const PackedWeight& weight, const Matrix& c, const GemmOptions& options = {});

}  // namespace fusedops::cpu
