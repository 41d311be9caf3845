// The blocked product. A packed block of b stays in the L2 cache, and strips of kTileRows rows of a pass over it from
// L1. A strip of the result is thus finished across the whole block at once, which is what an epilogue wants.
#include <algorithm>

#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/threads.h>

#include "products.h"

namespace fusedops::cpu::detail {
namespace {

// A strip of a is kTileRows * kDepthBytes = 18 KiB, well inside L1.
constexpr int64_t kDepthBytes = 3072;
// Any other a than one with usable rows takes shallower blocks, so that they too stay in L2.
constexpr int64_t kPackedDepthBytes = 1024;
// Half of an L2 cache: 1 MiB or more beside AVX-512, and 512 KiB beside AVX2.
constexpr int64_t kBlockBytes = kVectorBytes == 64 ? 512 << 10 : 256 << 10;
// The next block of an operand is fetched beside the present one only if the L2 cache has room for both.
constexpr int64_t kMostFetchedBytes = kBlockBytes * 3 / 8;
// Where rows are short, a strip takes several tiles' worth of them, up to this much of a and the result together.
constexpr int64_t kStripBytes = 16 << 10;
constexpr int64_t kMostStripTiles = 8;
// Bounds the packed a (2 MiB) and the running sums (4 MiB). Each operand is packed once per this many rows or columns
// of the other, which makes packing about 2% of the work.
constexpr int64_t kOuterSize = 1024 + 128;
// A column-major a is read where it lies if it meets at most this many columns, unless its stride is a multiple of
// kAliasingBytes.
constexpr int64_t kMostUnpackedUses = 8 * kPanelCols<float>;
// A product is transposed to spare that packing only if b is this narrow, and if it is deep enough to repay transposing
// c.
constexpr int64_t kMostTransposedPanels = 2;
constexpr int64_t kLeastTransposedDepth = 1024;
// Rows of a column-major a that are read side by side while packing: no more than an L1 set holds.
constexpr int64_t kPackStreams = 8;

// The size of the fewest equal blocks, of at most about `limit`, that cover `size`.
int64_t even_block(int64_t size, int64_t limit, int64_t unit) {
  return std::max(unit, round_up(ceil_div(size, std::max<int64_t>(1, ceil_div(size, limit))), unit));
}

// Gathers a column-major a into strips whose element (row, k) is at k * kTileRows + row. Stores are whole vectors that
// overlap, so `strip_size` must leave a vector to spare. P, here and below, is the packed element: T, or Pair.
template <typename P, typename S>
void pack_columns(const Matrix a, P* buffer, int64_t strip_size) {
  using T = Acc<P>;
  constexpr int kVectors = ceil_div(kTileRows, kLanes<T>);
  const auto load_step = [a](int64_t k, int64_t row, auto count) {
    if constexpr (std::is_same_v<P, Pair>) {
      return load_across<S>(a.transposed(), k, row, count);
    } else {
      return load(a.at<S>(0, k) + row, count);
    }
  };
  const int64_t depth = ceil_div(a.cols, kSteps<P>);
  for (int64_t first = 0; first < depth; first += kPackStreams / kSteps<P>) {
    const int64_t last = std::min(first + kPackStreams / kSteps<P>, depth);
    P* strip = buffer;
    for (int64_t row = 0; row < a.rows; row += kTileRows, strip += strip_size) {
      const auto copy = [&](auto count_of) {
        for (int64_t k = first; k < last; ++k) {
          for (int lane = 0; lane < kVectors * kLanes<T>; lane += kLanes<T>) {
            store(strip + k * kTileRows + lane, load_step(k, row + lane, count_of(lane)));
          }
        }
      };
      if (row + kVectors * kLanes<T> <= a.rows) {
        copy([](int) { return Whole<T>{}; });
      } else {
        copy([&](int lane) { return int(std::clamp<int64_t>(a.rows - row - lane, 0, kLanes<T>)); });
      }
    }
  }
}

// A block of a, as the micro-kernel reads it. Rows of the right type are used where they lie, and so may columns be.
template <typename P>
class LeftBlock {
 public:
  using T = Acc<P>;
  static constexpr bool kPaired = std::is_same_v<P, Pair>;

  static bool has_usable_rows(const Matrix& a) {
    return a.col_stride == 1 && (kPaired ? a.cols % 2 == 0 && a.row_stride % 2 == 0 : a.dtype == kDTypeOf<T>);
  }

  // `uses` is the number of columns that it will be multiplied by.
  static bool in_place(const Matrix& a, int64_t uses) {
    const bool usable_columns =
        a.dtype == kDTypeOf<T> && a.row_stride == 1 && a.col_stride * sizeof(T) % kAliasingBytes != 0;
    return has_usable_rows(a) || (usable_columns && uses <= kMostUnpackedUses);
  }

  LeftBlock(const Matrix& a, int64_t uses)
      : depth_(ceil_div(a.cols, kSteps<P>)),
        stride_(round_up(depth_, kLanes<T>) + kLanes<T>),
        buffer_(in_place(a, uses) ? 0 : round_up(a.rows, kTileRows) * stride_) {
    if (in_place(a, uses)) {
      stride_ = a.row_stride / kSteps<P>;
      first_ = {a.at<P>(0), stride_, a.col_stride};
    } else if (a.row_stride == 1 && a.col_stride != 1) {
      dispatch_storage<T>(a.dtype, [&](auto stored) {
        pack_columns<P, std::conditional_t<kPaired, BFloat16, decltype(stored)>>(a, buffer_.data(),
                                                                                 kTileRows * stride_);
      });
      first_ = {buffer_.data(), 1, kTileRows};
    } else {
      if constexpr (kPaired) {
        pair_columns(a, buffer_.data(), stride_);
      } else {
        copy_matrix(a, Matrix::of(buffer_.data(), a.rows, a.cols, stride_));
      }
      first_ = {buffer_.data(), stride_, 1};
    }
  }

  // `row` is a multiple of kTileRows.
  LeftOperand<P> strip(int64_t row) const {
    return {first_.data + row * stride_, first_.row_stride, first_.depth_stride};
  }

  // The memory that some strips have to themselves.
  Matrix memory_of(int64_t row, int64_t rows) const {
    const T* data = reinterpret_cast<const T*>(strip(row).data);
    if (stride_ == 1) {
      return {};
    }
    return first_.depth_stride == 1
               ? Matrix::of(data, rows, depth_, stride_)
               : Matrix::of(data, ceil_div(rows, kTileRows), depth_ * kTileRows, stride_ * kTileRows);
  }

 private:
  int64_t depth_;
  int64_t stride_;
  Scratch<P> buffer_;
  LeftOperand<P> first_;
};

// The sizes of the pieces of one outer block.
struct Blocking {
  int64_t depth;
  int64_t cols;
  int64_t strip_rows;
};

template <typename P>
Blocking choose_blocking(const Matrix& a, const Matrix& b) {
  using T = Acc<P>;
  constexpr int64_t kSize = sizeof(P) / kSteps<P>;
  const int64_t depth_bytes = LeftBlock<P>::has_usable_rows(a) ? kDepthBytes : kPackedDepthBytes;
  const int64_t depth = even_block(a.cols, depth_bytes / kSize, kVectorBytes / kSize);
  // With few rows, reading b takes a large share of the time, so its blocks are made small enough to fetch ahead.
  const int64_t block_bytes = a.rows * depth * kSize <= kMostFetchedBytes ? kMostFetchedBytes : kBlockBytes;
  const int64_t cols = even_block(b.cols, block_bytes / kSize / depth / kPanelCols<T> * kPanelCols<T>, kPanelCols<T>);
  const int64_t tiles = kStripBytes / (kTileRows * (depth * kSize + std::min(cols, b.cols) * int64_t(sizeof(T))));
  return {depth, cols, kTileRows * std::clamp<int64_t>(tiles, 1, kMostStripTiles)};
}

// An operand's next block, or nothing if it is too large to wait in the L2 cache.
Matrix if_fetchable(const Matrix& block) {
  return block.rows * block.cols * size_of(block.dtype) <= kMostFetchedBytes ? block : Matrix{};
}

template <typename P, typename T>
void multiply_outer_block(const Matrix& a, const Matrix& b, const Destination<T>& out) {
  const Blocking block = choose_blocking<P>(a, b);
  const Scratch<P> packed(packed_size<P>(block.depth, block.cols));

  // Sums that c cannot hold live here: all of them if they take several passes, and otherwise one strip at a time.
  const bool one_pass = a.cols <= block.depth;
  const int64_t sum_stride = round_up(b.cols, kLanes<T>) + kLanes<T>;
  const Scratch<T> spare(out.holds_sums() ? 0 : (one_pass ? block.strip_rows : a.rows) * sum_stride);

  Lookahead lookahead;
  for (int64_t k = 0; k == 0 || k < a.cols; k += block.depth) {
    const int64_t depth = std::min(block.depth, a.cols - k);
    const bool finishes = k + depth == a.cols;
    const LeftBlock<P> left(a.col_range(k, depth), b.cols);
    for (int64_t col = 0; col < b.cols; col += block.cols) {
      const int64_t cols = std::min(block.cols, b.cols - col);
      const RightOperand<P> right = pack_right(b.block(k, col, depth, cols), packed.data());

      const int64_t next_col = col + cols < b.cols ? col + cols : 0;
      const int64_t next_k = next_col > 0 ? k : k + depth;
      const int64_t next_depth = std::min(block.depth, a.cols - next_k);
      const Matrix next_b =
          if_fetchable(b.block(next_k, next_col, next_depth, std::min(block.cols, b.cols - next_col)));
      const Matrix next_a =
          next_k > k && !left.has_usable_rows(a) ? if_fetchable(a.col_range(next_k, next_depth)) : Matrix{};

      for (int64_t row = 0; row < a.rows; row += block.strip_rows) {
        const int64_t rows = std::min(block.strip_rows, a.rows - row);
        const Destination<T> strip = out.block(row, col, rows, cols);

        lookahead.clear();
        for (int index = 0; out.beside && finishes && index < 2; ++index) {
          lookahead.add(out.beside[index].block(strip.row, strip.col, rows, cols));
        }
        const int64_t next_rows = std::min(block.strip_rows, a.rows - row - rows);
        lookahead.add(left.memory_of(row + rows, next_rows));
        lookahead.add(out.c.block(row + rows, col, next_rows, cols));
        lookahead.add(next_b, row / block.strip_rows, ceil_div(a.rows, block.strip_rows));
        lookahead.add(next_a, row / block.strip_rows, ceil_div(a.rows, block.strip_rows));

        const Matrix sums = out.holds_sums()
                                ? strip.c
                                : Matrix::of(&spare[one_pass ? 0 : row * sum_stride + col], rows, cols, sum_stride);
        if (k == 0) {
          strip.begin(sums);
        }
        for (int64_t first = 0; first < rows; first += kTileRows) {
          multiply_block(std::min<int64_t>(kTileRows, rows - first), cols, ceil_div(depth, kSteps<P>),
                         left.strip(row + first), right, sums.at<T>(first), sums.row_stride, k > 0 || out.accumulate,
                         &lookahead);
        }
        if (finishes) {
          strip.finish(sums);
        }
      }
    }
  }
}

}  // namespace

template <typename T>
bool packs_better_transposed(const Matrix& a, const Matrix& b) {
  const bool is_narrow = b.cols <= kMostTransposedPanels * kPanelCols<T> && 2 * b.cols < a.rows;
  return is_narrow && a.cols >= kLeastTransposedDepth && a.row_stride == 1 && b.col_stride == 1 &&
         !LeftBlock<T>::in_place(a, b.cols);
}

template bool packs_better_transposed<float>(const Matrix&, const Matrix&);
template bool packs_better_transposed<double>(const Matrix&, const Matrix&);

template <typename T>
void multiply_packed(const Matrix& a, const Matrix& b, const Destination<T>& out) {
  auto multiply = multiply_outer_block<T, T>;
  if constexpr (kCompilesPairs<T>) {
    multiply = multiplies_pairs(a, b) ? multiply_outer_block<Pair, T> : multiply;
  }
  const int64_t outer_rows = even_block(a.rows, kOuterSize, kTileRows);
  const int64_t outer_cols = even_block(b.cols, kOuterSize, kPanelCols<T>);
  for (int64_t row = 0; row < a.rows; row += outer_rows) {
    const int64_t rows = std::min(outer_rows, a.rows - row);
    for (int64_t col = 0; col < b.cols; col += outer_cols) {
      const int64_t cols = std::min(outer_cols, b.cols - col);
      multiply(a.row_range(row, rows), b.col_range(col, cols), out.block(row, col, rows, cols));
    }
  }
}

template void multiply_packed(const Matrix&, const Matrix&, const Destination<float>&);
template void multiply_packed(const Matrix&, const Matrix&, const Destination<double>&);

}  // namespace fusedops::cpu::detail
