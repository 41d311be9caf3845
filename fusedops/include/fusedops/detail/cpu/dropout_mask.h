// The mask of shared/dropout.h, drawn a stretch of one row at a time.
#pragma once

#include <fusedops/detail/cpu/random.h>
#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/vec_memory.h>

namespace fusedops::cpu {

template <typename T>
class DropoutMask {
 public:
  // The slack covers a start inside a group, the last vector of groups, and a whole-vector read at the end.
  DropoutMask(const Dropout& dropout, int64_t max_cols)
      : dropout_(dropout), buffer_(dropout.drops() ? max_cols + kDrawsPerGroup * (detail::kGroupsPerVector + 2) : 0) {}

  // What a stretch is multiplied by. It is small, so that a loop can keep it in registers.
  struct Factors {
    const uint16_t* draws;
    int32_t threshold;
    T scale;

    FUSEDOPS_INLINE Vec<T> operator[](int64_t index) const {
      if (draws == nullptr) {
        return broadcast(scale);
      }
      typename VectorOf<uint16_t, 2 * kLanes<T>>::type narrow;
      std::memcpy(&narrow, draws + index, sizeof(narrow));
      IntVec<T> wide;
      if constexpr (std::is_same_v<T, float>) {
        wide = bit_cast<IntVec<T>>(detail::extend(narrow));
      } else {
        wide = __builtin_convertvector(narrow, IntVec<T>);
      }
      return wide >= threshold ? broadcast(scale) : Vec<T>{};
    }
  };

  // The factors of columns col .. col + cols, indexed from 0 and valid until the next call.
  Factors draw(int64_t row, int64_t col, int64_t cols) const {
    if (!dropout_.drops()) {
      return {nullptr, 0, T(dropout_.scale)};
    }
    const int64_t place = dropout_.first_row + row;
    const int64_t mask_row = dropout_.row_indices ? dropout_.row_indices[place] : place;
    if (dropout_.bits) {
      const uint64_t first = mask_row * dropout_.cols + col;
      detail::spread_bits(dropout_.bits + first / 8, ceil_div(first % 8 + cols, 8), buffer_.data());
      return {buffer_.data() + first % 8, 1, T(dropout_.scale)};
    }
    const int64_t skipped = col % kDrawsPerGroup;
    detail::draw_groups(*dropout_.seed, mask_row, col / kDrawsPerGroup, ceil_div(skipped + cols, kDrawsPerGroup),
                        buffer_.data());
    return {buffer_.data() + skipped, int32_t(dropout_.threshold), T(dropout_.scale)};
  }

 private:
  Dropout dropout_;
  Scratch<uint16_t> buffer_;
};

}  // namespace fusedops::cpu
