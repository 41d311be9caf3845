// The record of a weight format. A new format is one file that defines a record, and a line in packed.cpp's list.
//
// A format turns each row of a weight into words. Word w of row r of a panel is at w * kPanelOutputs + r.
// Users store packed weights, so a released format's words never change: another layout takes another name.
#pragma once

#include <fusedops/detail/cpu/packed.h>
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/cpu/vec_memory.h>

namespace fusedops::cpu {

// The threads' shares of the outputs are cut at multiples of this, and an epilogue gets strips as wide.
inline constexpr int64_t kBlockOutputs = 4 * kPanelOutputs;

// One worker's part of a product.
struct PackedProduct {
  const Matrix& a;
  const PackedWeight& weight;
  const Matrix& c;
  const GemmOptions& options;
  const float* bias;  // or null
  Range rows;
  Range outputs;
  int worker;
};

struct WeightFormat {
  const char* name;
  DType word;  // a type of a word's size
  int64_t (*words)(int64_t inputs);
  void (*pack)(const float* row, int64_t inputs, void* words);
  void (*unpack)(const void* words, int64_t inputs, float* row);
  void (*multiply)(const PackedProduct& product);  // multiply_in_tiles, with the format's tile for this CPU

  int64_t panel_bytes(int64_t inputs) const { return words(inputs) * kPanelOutputs * size_of(word); }
};

// Unlike copy_matrix, which may round with an instruction that flushes subnormal numbers.
template <typename S>
void store_row(const float* row, int64_t size, S* target) {
  for_each_vector<float>(size, [=](int64_t col, auto count) { store(target + col, load(row + col, count), count); });
}

extern const WeightFormat kFloat32Weights;
extern const WeightFormat kFloat16Weights;
extern const WeightFormat kBFloat16Weights;
extern const WeightFormat kInt8Weights;

}  // namespace fusedops::cpu
