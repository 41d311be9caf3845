#include <fusedops/detail/cpu/pairs.h>

#include <algorithm>

#include <fusedops/detail/cpu/micro_kernel.h>

#ifdef FUSEDOPS_BACKEND_AVX512
namespace fusedops::cpu {
namespace {

constexpr int kPairLanes = kLanes<Pair>;

struct Panels {
  Pair* data;
  int64_t depth_stride;
  int64_t panel_stride;

  Pair* at(int64_t step, uint64_t col) const {
    return data + col / kPanelCols<float> * panel_stride + col % kPanelCols<float> + step * depth_stride;
  }
};

// Up to two vectors' worth of a row, from `col` on.
template <typename S>
FUSEDOPS_INLINE PairVec load_from_row(const Matrix& source, int64_t row, int64_t col, int count) {
  const S* const first = source.at<S>(row, col);
  if constexpr (std::is_same_v<S, float>) {
    const Vec<float> low = load(first, std::min(count, kPairLanes));
    const Vec<float> high = load(first + kPairLanes, std::max(count - kPairLanes, 0));
    return {bit_cast<Vec<uint32_t>>(_mm512_cvtne2ps_pbh(high, low))};
  } else if (source.col_stride == 1) {
    return load_along(first, count);
  } else {
    BFloat16 gathered[2 * kPairLanes];
    for (int index = 0; index < count; ++index) {
      gathered[index] = first[index * source.col_stride];
    }
    return load_along(gathered, count);
  }
}

template <typename S>
void pair_columns_of(const Matrix source, Pair* target, int64_t stride) {
  for (int64_t row = 0; row < source.rows; ++row) {
    for_each_vector<BFloat16>(source.cols, [&](int64_t col, auto count) {
      store(target + row * stride + col / 2, load_from_row<S>(source, row, col, count));
    });
  }
}

// Reads contiguous rows from end to end, for the sake of the hardware prefetcher.
template <typename S>
void interleave_rows(const Matrix source, const Panels target) {
  for (int64_t step = 0; 2 * step < source.rows; ++step) {
    for_each_vector<float>(source.cols, [&](int64_t col, auto count) {
      store(target.at(step, col), load_across<S>(source, step, col, count));
    });
  }
}

// `columns` is the operand's transpose.
void transpose_columns(const Matrix columns, const Panels target) {
  for (int64_t col = 0; col < columns.rows; col += kPairLanes) {
    for (int64_t k = 0; k < columns.cols; k += 2 * kPairLanes) {
      const int depth = int(std::min<int64_t>(2 * kPairLanes, columns.cols - k));
      Vec<uint32_t> square[kPairLanes] = {};
      if (columns.col_stride == 1 && col + kPairLanes <= columns.rows) {
        FUSEDOPS_UNROLL
        for (int lane = 0; lane < kPairLanes; ++lane) {
          square[lane] = load_along(columns.at<BFloat16>(col + lane) + k, depth).bits;
        }
      } else {
        for (int lane = 0; lane < std::min<int64_t>(kPairLanes, columns.rows - col); ++lane) {
          square[lane] = load_from_row<BFloat16>(columns, col + lane, k, depth).bits;
        }
      }
      transpose(square);
      FUSEDOPS_UNROLL
      for (int step = 0; step < kPairLanes; ++step) {
        if (2 * step < depth) {
          store(target.at(k / 2 + step, col), PairVec{square[step]});
        }
      }
    }
  }
}

}  // namespace

void pair_columns(const Matrix& source, Pair* target, int64_t stride) {
  (source.dtype == DType::kFloat32 ? pair_columns_of<float> : pair_columns_of<BFloat16>)(source, target, stride);
}

void round_rows(const Matrix& source, BFloat16* target, int64_t stride) {
  const Matrix rows = source;
  for (int64_t row = 0; row < rows.rows; ++row, target += stride) {
    for_each_vector<BFloat16>(rows.cols, [&](int64_t col, auto count) {
      const PairVec rounded = load_from_row<float>(rows, row, col, count);
      _mm512_mask_storeu_epi16(target + col, (uint64_t(1) << count) - 1, bit_cast<__m512i>(rounded.bits));
    });
  }
}

void pair_rows(const Matrix& source, Pair* target, int64_t depth_stride, int64_t panel_stride) {
  const Panels panels = {target, depth_stride, panel_stride};
  if (source.col_stride == 1) {
    (source.dtype == DType::kFloat32 ? interleave_rows<float> : interleave_rows<BFloat16>)(source, panels);
  } else {
    transpose_columns(source.transposed(), panels);
  }
}

}  // namespace fusedops::cpu
#endif
