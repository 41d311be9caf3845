// The loops that every format shares. A block of the weight stays in the L2 cache while the input's rows pass over it.
//
// A format's `Tile` is the arithmetic of one word:
//   Left, Sum                  the types of an element of a prepared input, and of a vector of running sums
//   kWordBytes, kWordInputs    a word's size, and how many inputs it covers
//   kHeadWords                 the words at the start of a row that hold no weights
//   kParts                     the multiply-adds that a word takes, each with a Left of its own
//   kBlockWords, kMostTerms    the deepest block, and the most terms that a row of the input becomes
//   prepare(row, room, terms)  makes a row's terms, and returns their count
//   weights(words, part), multiply_add(left, weights, sum), start(term), finish(sum, term, head, base)
#pragma once

#include <array>

#include <fusedops/detail/cpu/pack.h>

#include "format.h"

namespace fusedops::cpu {

// A stretch of one row of the input, as a tile reads it. The row's result is the sum of its terms' products.
struct Term {
  const void* data;
  float scale = 1;
  uint32_t start = 0;  // what integer sums begin with
  int32_t row = 0;     // in its block
  bool adds = false;   // to an earlier term's sums, and not to the bias
};

struct TileArgs {
  const Term* terms;
  int64_t words;
  const char* heads[kTileVectors];  // of each vector's rows
  int64_t offset;                   // from there to the first word
  const char* ahead;                // a stretch of a panel that is needed next
  const float* bias;
  float* sums;
  int64_t sum_stride;
};

template <typename Tile, int Rows>
void multiply_terms(const TileArgs& args) {
  constexpr int64_t kStride = Tile::kWordBytes * kPanelOutputs;
  const typename Tile::Left* left[Rows];
  typename Tile::Sum tile[Rows][kTileVectors];
  for_each_in_tile(tile, [&](int row, int, auto& sum) __attribute__((always_inline)) {
    left[row] = static_cast<const typename Tile::Left*>(args.terms[row].data);
    sum = Tile::start(args.terms[row]);
  });
  int64_t word = 0;
  do {
    if constexpr (Rows > 2) {  // fewer wait for memory anyway
      __builtin_prefetch(args.ahead + word * kStride, 0, 2);
    }
    FUSEDOPS_UNROLL
    for (int part = 0; part < Tile::kParts; ++part) {
      decltype(Tile::weights(nullptr, 0)) weights[kTileVectors];
      FUSEDOPS_UNROLL
      for (int vector = 0; vector < kTileVectors; ++vector) {
        weights[vector] = Tile::weights(args.heads[vector] + args.offset + word * kStride, part);
      }
      for_each_in_tile(tile, [&](int row, int vector, auto& sum) __attribute__((always_inline)) {
        sum = Tile::multiply_add(left[row][word * Tile::kParts + part], weights[vector], sum);
      });
    }
  } while (++word < args.words);
  const TileArgs own = args;  // which the stores below cannot alias
  FUSEDOPS_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Term term = own.terms[row];
    float* const sums = own.sums + term.row * own.sum_stride;
    const float* const base = term.adds ? sums : own.bias;
    FUSEDOPS_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const int lane = vector * kLanes<float>;
      store(sums + lane, Tile::finish(tile[row][vector], term, own.heads[vector], load(base + lane)));
    }
  }
}

template <typename Tile, int... Index>
constexpr auto term_kernels(std::integer_sequence<int, Index...>) {
  return std::array{&multiply_terms<Tile, Index + 1>...};
}

// Some rows of the input, prepared, and their product with a worker's outputs.
template <typename Tile>
class RowBlock {
 public:
  using Left = typename Tile::Left;

  // The prepared rows take a third of an L2 cache, unless so few would not hide the reading of the weight.
  static int64_t most_rows(int64_t inputs) {
    constexpr int64_t kBytes = kVectorBytes == 64 ? 384 << 10 : 192 << 10;
    const int64_t row_bytes = ceil_div(inputs, Tile::kWordInputs) * Tile::kParts * sizeof(Left);
    return std::clamp<int64_t>(kBytes / row_bytes, 8 * kRows, 32 * kRows);
  }

  RowBlock(const PackedProduct& product, Range rows)
      : product_(product),
        rows_(rows),
        words_(ceil_div(product.a.cols, Tile::kWordInputs)),
        stretches_(ceil_div(words_, Tile::kBlockWords)),
        stretch_words_(round_up(ceil_div(words_, stretches_), kLanes<float>)),
        panel_bytes_(product.weight.format.panel_bytes(product.a.cols)),
        room_(stretches_ * rows.size() * Tile::kMostTerms * stretch_words_ * Tile::kParts),
        terms_(stretches_ * rows.size() * Tile::kMostTerms),
        ends_(stretches_ + 1) {
    prepare();
  }

  void multiply() const {
    const GemmOptions& options = product_.options;
    const Scratch<float> spare(rows_.size() * kBlockOutputs);
    for (int64_t first = product_.outputs.begin; first < product_.outputs.end; first += kBlockOutputs) {
      const int64_t count = std::min(kBlockOutputs, product_.outputs.end - first);
      const Matrix c = product_.c.block(rows_.begin, first, rows_.size(), count);
      const bool in_place = c.dtype == DType::kFloat32 && c.col_stride == 1 && count == kBlockOutputs;
      const Matrix sums = in_place ? c : Matrix::of(spare.data(), c.rows, count, kBlockOutputs);
      float bias[kBlockOutputs] = {};
      if (product_.bias) {
        std::memcpy(bias, product_.bias + first, count * sizeof(float));
      }
      if (options.accumulate && !in_place) {
        copy_matrix(c, sums);
      }
      for (int64_t row = 0; options.accumulate && product_.bias && row < c.rows; ++row) {
        add_row(bias, sums.at<float>(row), count);
      }
      for (int64_t stretch = 0; stretch < stretches_; ++stretch) {
        multiply_stretch(stretch, first, bias, sums);
      }
      if (options.epilogue) {
        options.epilogue({sums, rows_.begin, first, product_.worker});
      }
      if (!in_place) {
        copy_matrix(sums, c);
      }
    }
  }

 private:
  // With 16 registers, splitting a word into parts takes those of two rows.
  static constexpr int kRows = Tile::kParts > 1 && kVectorRegisters == 16 ? kTileRows - 2 : kTileRows;
  static constexpr int64_t kWordStride = Tile::kWordBytes * kPanelOutputs;

  void prepare() {
    const int64_t stretch_inputs = stretch_words_ * Tile::kWordInputs;
    int64_t count = ends_[0] = 0;
    for (int64_t stretch = 0; stretch < stretches_; ++stretch) {
      const int64_t first = stretch * stretch_inputs;
      const int64_t inputs = std::min(stretch_inputs, product_.a.cols - first);
      for (int64_t row = 0; row < rows_.size(); ++row) {
        Term* const terms = &terms_[count];
        const Matrix source = product_.a.block(rows_.begin + row, first, 1, inputs);
        const int made = Tile::prepare(source, &room_[count * stretch_words_ * Tile::kParts], terms);
        for (int index = 0; index < made; ++index) {
          terms[index].row = int32_t(row);
          terms[index].adds = index > 0 || stretch > 0 || product_.options.accumulate;
        }
        count += made;
      }
      ends_[stretch + 1] = count;
    }
  }

  // Past the last panel it gives that one again, for a tile whose further sums nobody reads.
  const char* head_of(int64_t output) const {
    const int64_t panel = std::min(output, product_.weight.outputs - 1) / kPanelOutputs;
    const int64_t offset = panel * panel_bytes_ + output % kPanelOutputs * Tile::kWordBytes;
    return static_cast<const char*>(product_.weight.data) + offset;
  }

  int64_t offset_of(int64_t stretch) const { return (Tile::kHeadWords + stretch * stretch_words_) * kWordStride; }

  // The first tiles each fetch a panel of the next block.
  void multiply_stretch(int64_t stretch, int64_t first, const float* bias, const Matrix& sums) const {
    static constexpr auto kKernels = term_kernels<Tile>(std::make_integer_sequence<int, kRows>{});
    const bool is_last = stretch + 1 == stretches_;
    const int64_t next_first = is_last ? first + kBlockOutputs : first;
    const int64_t next_offset = offset_of(is_last ? 0 : stretch + 1);
    int64_t fetched = 0;
    TileArgs args;
    args.words = std::min(stretch_words_, words_ - stretch * stretch_words_);
    args.offset = offset_of(stretch);
    args.sum_stride = sums.row_stride;
    for (int64_t col = 0; col < sums.cols; col += kPanelCols<float>) {
      for (int vector = 0; vector < kTileVectors; ++vector) {
        args.heads[vector] = head_of(first + col + vector * kLanes<float>);
      }
      args.bias = bias + col;
      args.sums = sums.at<float>(0, col);
      for (int64_t term = ends_[stretch]; term < ends_[stretch + 1];) {
        // The last two tiles share their rows evenly.
        const int64_t left = ends_[stretch + 1] - term;
        const int64_t rows = left <= kRows ? left : left < 2 * kRows ? (left + 1) / 2 : kRows;
        args.terms = &terms_[term];
        args.ahead =
            fetched < kBlockOutputs ? head_of(next_first + fetched) + next_offset : args.heads[0] + args.offset;
        kKernels[rows - 1](args);
        fetched += kPanelOutputs;
        term += rows;
      }
    }
  }

  const PackedProduct& product_;
  Range rows_;
  int64_t words_;
  int64_t stretches_;
  int64_t stretch_words_;  // whole vectors, so that `prepare` may store such
  int64_t panel_bytes_;
  Scratch<Left> room_;
  Scratch<Term> terms_;
  Scratch<int64_t> ends_;  // of each stretch's terms
};

template <typename Tile>
void multiply_in_tiles(const PackedProduct& product) {
  const Range rows = product.rows;
  const int64_t blocks = ceil_div(rows.size(), RowBlock<Tile>::most_rows(product.a.cols));
  for (int64_t block = 0; block < blocks; ++block) {
    const Range part = share(rows.size(), block, blocks, kTileRows);
    RowBlock<Tile>(product, {rows.begin + part.begin, rows.begin + part.end}).multiply();
  }
}

// What the tiles of the floating-point formats have in common.
struct FloatTile {
  using Left = float;
  using Sum = Vec<float>;
  static constexpr int kHeadWords = 0;
  static constexpr int kMostTerms = 1;
  static constexpr int kBlockWords = 768;  // a block of 192 KiB, which leaves room in L2 for the next

  static FUSEDOPS_INLINE Sum start(const Term&) { return Sum{}; }
  static FUSEDOPS_INLINE Sum multiply_add(float left, Sum weights, Sum sum) {
    return fma(broadcast(left), weights, sum);
  }
  static FUSEDOPS_INLINE Sum finish(Sum sum, const Term&, const char*, Sum base) { return base + sum; }
};

}  // namespace fusedops::cpu
