// The recurrent weights in the micro-kernel's layout, packed once for each call.
#pragma once

#include <fusedops/detail/cpu/pack.h>
#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/threads.h>

#include "cpu/recurrent/work_split.h"

namespace fusedops::recurrent {

// Every block of Recurrence::weight_into, in panels of the split's dtype.
class PackedWeights {
 public:
  PackedWeights(const Recurrence& recurrence, const WorkSplit& split)
      : recurrence_(recurrence),
        split_(split),
        direction_bytes_(stage_bytes(0) + (recurrence.last_stage > 0 ? stage_bytes(1) : 0)),
        buffer_(recurrence.directions * direction_bytes_) {
    cpu::parallel_workers(split.workers, [&](int worker) {
      for (int stage = 0; stage <= recurrence.last_stage; ++stage) {
        pack_share(stage, worker);
      }
    });
  }

  // c (+)= a @ weight, for the columns in `units`. a and c are in the accumulation type.
  void multiply(int direction, int stage, int block, const Matrix& a, cpu::Range units, const Matrix& c,
                bool accumulate, cpu::Lookahead& lookahead) const {
    dispatch_dtype(split_.packed_dtype, [&](auto element) {
      using P = decltype(element);
      using T = Acc<P>;
      const cpu::RightOperand<P> b = {static_cast<const P*>(panel(direction, stage, block, units.begin)),
                                      cpu::kPanelCols<T>, a.cols * cpu::kPanelCols<T>};
      cpu::multiply_block<P>(a.rows, units.size(), a.cols, {a.at<T>(0), a.row_stride, 1}, b, c.at<T>(0, units.begin),
                             c.row_stride, accumulate, &lookahead);
    });
  }

 private:
  int blocks(int stage) const { return recurrence_.stages[recurrence_.source(stage)].blocks; }
  int64_t padded_width(int stage) const { return round_up(recurrence_.stages[stage].width, split_.panel_cols); }

  int64_t column_bytes(int stage) const {
    return recurrence_.stages[recurrence_.neighbour(stage)].width * size_of(split_.packed_dtype);
  }

  int64_t stage_bytes(int stage) const { return blocks(stage) * padded_width(stage) * column_bytes(stage); }

  void* panel(int direction, int stage, int block, int64_t col) const {
    char* const first = buffer_.data() + direction * direction_bytes_ + (stage > 0 ? stage_bytes(0) : 0);
    return first + (block * padded_width(stage) + col) * column_bytes(stage);
  }

  // Where a team splits the units, each member packs about what it will read.
  void pack_share(int stage, int worker) const {
    const int64_t panels = padded_width(stage) / split_.panel_cols;
    const cpu::Range range = cpu::share(recurrence_.directions * panels * blocks(stage), worker, split_.workers);
    for (int64_t index = range.begin; index < range.end; ++index) {
      const int direction = int(index / blocks(stage) / panels);
      const int block = int(index % blocks(stage));
      const int64_t col = index / blocks(stage) % panels * split_.panel_cols;
      const Matrix weight = recurrence_.weight_into(direction, stage, block);
      dispatch_dtype(split_.packed_dtype, [&](auto element) {
        cpu::pack_right(weight.col_range(col, std::min(split_.panel_cols, weight.cols - col)),
                        static_cast<decltype(element)*>(panel(direction, stage, block, col)));
      });
    }
  }

  const Recurrence& recurrence_;
  const WorkSplit& split_;
  int64_t direction_bytes_;
  cpu::Scratch<char> buffer_;
};

}  // namespace fusedops::recurrent
