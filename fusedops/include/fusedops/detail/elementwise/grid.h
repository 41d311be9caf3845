// How a GPU's threads cover a nest. Only sizes, strides and the number of multiprocessors decide, so results repeat.
//
// The bits of a thread's index are dealt among the axes, which makes a block a tile with one element for each thread.
// A block takes the tiles of its box column by column, and walks each column along axis 0: a scan's time, or whichever
// axis of a Map suits best. Blocks that sum into the same elements each have a copy of them.
#pragma once

#include <fusedops/detail/elementwise/nest.h>

#include <algorithm>

namespace fusedops::detail::elementwise {

constexpr int kBlockBits = 8;
constexpr int kBlockThreads = 1 << kBlockBits;
constexpr int kWarpBits = 5;

struct GridAxis {
  int64_t size;
  int64_t span;    // the tiles of a block's box
  unsigned parts;  // the boxes
  int bits;        // a tile is 2^bits long
  int shift;       // where those bits lie in a thread's index

  int64_t tiles() const { return ceil_div(size, int64_t{1} << bits); }
};

struct GridOperand {
  char* data;  // null: a read is zero, and a write is not wanted
  Type type;
  uint16_t summed_axes;    // a bit for each; along these the stride leads to the next box's copy
  uint8_t summed_threads;  // the bits of a thread's index that a write is summed over
  bool adds : 1;           // several columns reach the same element, which starts as zero
  bool integer : 1;        // as in an Operand
  int64_t step;            // from one tile to the next along axis 0
  int64_t strides[kMaxAxes];
};

class GridPlan {
 public:
  GridPlan(const Nest& nest, int multiprocessors) : nest_(nest) {
    for (int axis = 0; axis < nest.rank; ++axis) {
      axes[axis] = {nest.sizes[axis], 0, 1, 0, 0};
    }
    deal_thread_bits();
    if (nest.states == 0) {
      choose_walk();
    }
    cut_into_boxes(int64_t{multiprocessors} * kBlocksPerMultiprocessor);
  }

  GridOperand read(const Operand& operand) const {
    char* first = operand.data + operand.origin * width_of(operand.type);
    GridOperand placed = {first, operand.type, 0, 0, false, operand.integer, 0, {}};
    for (int axis = 0; axis < nest_.rank; ++axis) {
      placed.strides[axis] = stride(operand, axis);
    }
    placed.step = placed.strides[0] * (int64_t{1} << axes[0].bits);
    return placed;
  }

  GridOperand write(const Operand& operand) const {
    GridOperand placed = read(operand);
    int64_t next_copy = operand.count;
    for (int axis = 0; operand.data != nullptr && axis < nest_.rank; ++axis) {
      if (stride(operand, axis) == 0) {
        placed.summed_axes |= 1 << axis;
        placed.summed_threads |= ((1 << axes[axis].bits) - 1) << axes[axis].shift;
        placed.adds |= axis > 0 && axes[axis].span > 1;
        placed.strides[axis] = next_copy;
        next_copy *= axes[axis].parts;
      }
    }
    return placed;
  }

  int64_t copies_of(const Operand& write) const {
    int64_t copies = 1;
    for (int axis = 0; axis < nest_.rank; ++axis) {
      copies *= stride(write, axis) == 0 ? axes[axis].parts : 1;
    }
    return copies;
  }

  GridAxis axes[kMaxAxes];
  int64_t blocks = 1;
  int64_t columns = 1;  // of each block

 private:
  // What one can hold at a time, at most. More blocks would only need more copies.
  static constexpr int kBlocksPerMultiprocessor = 2048 / kBlockThreads;
  // A walk of this many steps has repaid the divisions that find its column.
  static constexpr int64_t kLongWalk = 64;

  int64_t stride(const Operand& operand, int axis) const {
    return operand.strides[axis == 0 ? walk_ : axis == walk_ ? 0 : axis];
  }

  // From the innermost axis outwards. Past a warp's width, a tile shrinks while it would leave an eighth idle.
  void deal_thread_bits() {
    for (int axis = nest_.rank - 1, used = 0; axis > 0; used += axes[axis--].bits) {
      GridAxis& each = axes[axis];
      each.shift = used;
      each.bits = kBlockBits - used;
      while (axis > 1 && each.bits > 0 &&
             (each.size <= 1 << (each.bits - 1) ||
              (each.bits > kWarpBits && (each.tiles() << each.bits) > each.size + each.size / 8))) {
        --each.bits;
      }
    }
  }

  // A sum along the walk stays in a register.
  void choose_walk() {
    int best = 0;
    int64_t highest = 0;
    for (int axis = 1; axis < nest_.rank; ++axis) {
      int sums = 0;
      for (int index = 0; index < nest_.write_count; ++index) {
        sums += nest_.writes[index].data != nullptr && nest_.writes[index].strides[axis] == 0;
      }
      if (const int64_t score = std::min(axes[axis].tiles(), kLongWalk) * (1 + sums); score > highest) {
        best = axis;
        highest = score;
      }
    }
    walk_ = best;
    std::swap(axes[0], axes[walk_]);
  }

  double copied_elements() const {
    double total = 0;
    for (int index = 0; index < nest_.write_count; ++index) {
      total += double(nest_.writes[index].count) * copies_of(nest_.writes[index]);
    }
    return total;
  }

  // Doubles the boxes along whichever axis needs the fewest copies, and along the walk last. Time is never cut.
  void cut_into_boxes(int64_t wanted) {
    for (int64_t count = 1; count < wanted;) {
      GridAxis* best = nullptr;
      double least = 0;
      for (GridAxis* axis = axes + (nest_.states > 0); axis < axes + nest_.rank; ++axis) {
        axis->parts *= 2;
        const double cost = copied_elements();
        axis->parts /= 2;
        if (axis->parts < axis->tiles() && (best == nullptr || cost <= least)) {
          best = axis;
          least = cost;
        }
      }
      if (best == nullptr) {
        break;
      }
      count /= best->parts;
      best->parts = std::min<int64_t>(2 * best->parts, best->tiles());
      count *= best->parts;
    }
    for (int axis = 0; axis < nest_.rank; ++axis) {
      GridAxis& each = axes[axis];
      each.span = ceil_div(each.tiles(), each.parts);
      each.parts = each.span == 0 ? 1 : ceil_div(each.tiles(), each.span);
      blocks *= each.parts;
      columns *= axis > 0 ? each.span : 1;
    }
  }

  const Nest& nest_;
  int walk_ = 0;  // the nest's axis that has changed places with axis 0
};

}  // namespace fusedops::detail::elementwise
