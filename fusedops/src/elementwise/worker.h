// One thread's share of a nest: for each column of tiles, every step of time.
#pragma once

#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/threads.h>

#include <utility>

#include "stream.h"

namespace fusedops::detail::elementwise {

// A scan's backward keeps a column's states for as many steps as fit in half of L2, or for sqrt(T) steps if that is
// more. The state before each such segment is kept too, and the segment is run again from there.
constexpr int64_t kHistoryBytes = 512 << 10;

template <typename T>
class Worker {
 public:
  // sums[i] is null, or the first of the copies to which write i is added.
  Worker(const Nest& nest, const Schedule& schedule, const RowKernel<T>* kernels, T* const* sums)
      : nest_(nest),
        schedule_(schedule),
        kernels_(kernels),
        sums_(sums),
        pitch_(widest_pitch()),
        segment_(segment_steps()),
        buffer_size_(pitch_ * schedule.tile[0] + kCut),
        buffers_(buffer_size_ * (1 + nest.read_count + 2 * nest.write_count)),
        history_(segment_ > 0 ? nest.states * (segment_ + segment_count() + 1) * (pitch_ + kCut) : 0) {
    using Role = typename Stream<T>::Role;
    // Zeroed, so that no stray bits in the padding send a lane down a slow path.
    T* next = buffers_.data();
    const auto take = [&] {
      return static_cast<T*>(std::memset((next += buffer_size_) - buffer_size_, 0, buffer_size_ * sizeof(T)));
    };
    zeros_ = take();
    for (int index = 0; index < nest.read_count; ++index) {
      if (nest.reads[index].data != nullptr) {
        reads_[index].open(nest.reads[index], Role::Read, take(), nullptr);
        open_[open_count_++] = &reads_[index];
      }
    }
    for (int index = 0; index < nest.write_count; ++index) {
      if (nest.writes[index].data != nullptr || nest.writes[index].carried) {
        T* buffer = take();
        writes_[index].open(nest.writes[index], sums[index] ? Role::Sum : Role::Write, buffer,
                            sums[index] ? take() : nullptr);
      }
      if (nest.writes[index].data != nullptr) {
        open_[open_count_++] = &writes_[index];
      }
    }
  }

  void run(int64_t task) {
    cpu::Range box[kMaxAxes];
    int64_t part[kMaxAxes];
    for (int axis = nest_.rank - 1; axis > 0; task /= schedule_.parts[axis--]) {
      part[axis] = task % schedule_.parts[axis];
      box[axis] = cpu::share(nest_.sizes[axis], part[axis], schedule_.parts[axis], axis == nest_.rank - 1 ? kCut : 1);
      tile_.begin[axis] = box[axis].begin;
    }
    for (int index = 0; index < nest_.write_count; ++index) {
      int64_t copy = 0;
      for (int axis = 1; sums_[index] != nullptr && axis < nest_.rank; ++axis) {
        copy = nest_.sums_along(nest_.writes[index], axis) ? copy * schedule_.parts[axis] + part[axis] : copy;
      }
      if (sums_[index] != nullptr) {
        writes_[index].redirect(sums_[index] + copy * nest_.writes[index].count);
      }
    }

    for (int moved = 1; moved > 0;) {
      enter_column(box);
      run_column();
      for (moved = nest_.rank - 1; moved > 0 && (tile_.begin[moved] += tile_.size[moved]) == box[moved].end; --moved) {
        tile_.begin[moved] = box[moved].begin;
      }
    }
    for (int index = 0; index < open_count_; ++index) {
      open_[index]->flush();
    }
  }

 private:
  int64_t widest_pitch() const {
    int64_t width = 1;
    for (int axis = 1; axis < nest_.rank; ++axis) {
      width *= schedule_.tile[axis];
    }
    return round_up(width, kCut);
  }

  int64_t segment_steps() const {
    if (nest_.pass != Pass::Backward || nest_.states == 0) {
      return 0;
    }
    const int64_t fitting = kHistoryBytes / (nest_.states * pitch_ * sizeof(T));
    const int64_t steps = std::min(std::max<int64_t>(fitting, __builtin_sqrt(nest_.sizes[0])), nest_.sizes[0]);
    return round_up(std::max<int64_t>(steps, 1), schedule_.tile[0]);
  }

  int64_t segment_count() const { return std::max<int64_t>(ceil_div(nest_.sizes[0], segment_), 1); }

  [[gnu::noinline]] void reshape() {
    tile_.width = 1;
    for (int axis = 1; axis < nest_.rank; ++axis) {
      tile_.width *= tile_.size[axis];
    }
    tile_.pitch = round_up(tile_.width, cpu::kLanes<T>);
    for (int index = 0; index < open_count_; ++index) {
      open_[index]->reshape(tile_, nest_.rank);
    }
  }

  void enter_column(const cpu::Range* box) {
    bool changed = false;
    for (int axis = 1; axis < nest_.rank; ++axis) {
      const int64_t size = std::min(schedule_.tile[axis], box[axis].end - tile_.begin[axis]);
      changed |= std::exchange(tile_.size[axis], size) != size;
    }
    if (changed) {
      tile_.size[0] = schedule_.tile[0];
      reshape();
    }
    for (int index = 0; index < open_count_; ++index) {
      open_[index]->seek(tile_, nest_.rank);
    }
  }

  void take_steps(int64_t first, int64_t end) {
    const int64_t steps = std::min(schedule_.tile[0], end - first);
    if (std::exchange(tile_.size[0], steps) != steps) {
      reshape();
    }
  }

  Rows<T> read(int index, int64_t step) {
    return nest_.reads[index].data != nullptr ? reads_[index].read(step) : Rows<T>{zeros_, 0};
  }

  void read_state(int index, T* state) {
    std::memset(state, 0, tile_.pitch * sizeof(T));
    if (nest_.reads[index].data != nullptr) {
      reads_[index].read_into(state);
    }
  }

  void run_column() {
    for (int index = 0; nest_.states > 0 && index < nest_.read_count; ++index) {
      if (nest_.reads[index].carried) {
        read_state(index, writes_[nest_.carried_from(index)].buffer());
      }
    }
    if (segment_ > 0) {
      run_backwards();
    } else {
      for (int64_t step = 0; step < nest_.sizes[0]; step += schedule_.tile[0]) {
        run_tile(step, 0);
      }
    }
    for (int index = 0; nest_.states > 0 && index < nest_.write_count; ++index) {
      if (nest_.writes[index].carried && nest_.writes[index].data != nullptr) {
        writes_[index].write(0);
      }
    }
  }

  // In a scan's backward the rows run from the last to the first, and `row` is the history's at `step`.
  [[gnu::noinline]] void run_tile(int64_t step, int64_t row) {
    take_steps(step, nest_.sizes[0]);
    Rows<T> reads[kMaxReads];
    Rows<T> writes[kMaxWrites];
    for (int index = 0; index < nest_.write_count; ++index) {
      const Operand& operand = nest_.writes[index];
      writes[index] = operand.carried           ? Rows<T>{writes_[index].buffer(), 0}
                      : operand.data != nullptr ? writes_[index].rows(step)
                                                : Rows<T>{};
    }
    for (int index = 0; index < nest_.read_count; ++index) {
      reads[index] = nest_.reads[index].carried             ? writes[nest_.carried_from(index)]
                     : segment_ > 0 && index < nest_.states ? history(index, row)
                                                            : read(index, step);
    }
    if (segment_ > 0 && tile_.size[0] > 1) {
      turn(reads, nest_.read_count);
      turn(writes, nest_.write_count);
    }
    kernels_[int(nest_.pass)](reads, writes, tile_.size[0], tile_.pitch, nest_);
    for (int index = 0; index < nest_.write_count; ++index) {
      if (!nest_.writes[index].carried && nest_.writes[index].data != nullptr) {
        writes_[index].write(step);
      }
    }
  }

  void turn(Rows<T>* all, int count) const {
    for (Rows<T>* rows = all; rows < all + count; ++rows) {
      *rows = {rows->data + (tile_.size[0] - 1) * rows->pitch, -rows->pitch};
    }
  }

  // For each state: segment_ + 1 rows of history, then the state before each segment.
  Rows<T> history(int state, int64_t row) const {
    const int64_t pitch = pitch_ + kCut;
    return {history_.data() + (state * (segment_ + segment_count() + 1) + row) * pitch, pitch};
  }

  // Runs a segment's steps for their states alone, from the state that was kept before it. They end up as the next
  // segment's, or fill the history.
  [[gnu::noinline]] void replay(int64_t segment, bool into_history) {
    const int64_t first = segment * segment_;
    const int64_t end = std::min(first + segment_, nest_.sizes[0]);
    Rows<T> reads[kMaxValues];
    Rows<T> writes[kMaxResults] = {};
    for (int state = 0; state < nest_.states; ++state) {
      reads[state] = into_history ? history(state, 0) : Rows<T>{history(state, segment_ + 2 + segment).data, 0};
      std::memcpy(reads[state].data, history(state, segment_ + 1 + segment).data, tile_.pitch * sizeof(T));
    }
    for (int64_t step = first; step < end; step += schedule_.tile[0]) {
      take_steps(step, end);
      for (int index = nest_.states; index < nest_.values; ++index) {
        reads[index] = read(index, step);
      }
      for (int state = 0; state < nest_.states; ++state) {
        writes[state] = {reads[state].data + reads[state].pitch, reads[state].pitch};
      }
      kernels_[int(Pass::Forward)](reads, writes, tile_.size[0], tile_.pitch, nest_);
      for (int state = 0; state < nest_.states; ++state) {
        reads[state].data += tile_.size[0] * reads[state].pitch;
      }
    }
  }

  void run_backwards() {
    const int64_t segments = ceil_div(nest_.sizes[0], segment_);
    for (int state = 0; state < nest_.states; ++state) {
      read_state(state, history(state, segment_ + 1).data);
    }
    for (int64_t segment = 0; segment + 1 < segments; ++segment) {
      replay(segment, false);
    }
    for (int64_t segment = segments - 1; segment >= 0; --segment) {
      replay(segment, true);
      const int64_t steps = std::min(segment_, nest_.sizes[0] - segment * segment_);
      for (int64_t row = (steps - 1) / schedule_.tile[0] * schedule_.tile[0]; row >= 0; row -= schedule_.tile[0]) {
        run_tile(segment * segment_ + row, row);
      }
    }
  }

  const Nest& nest_;
  const Schedule& schedule_;
  const RowKernel<T>* const kernels_;
  T* const* const sums_;
  const int64_t pitch_;
  const int64_t segment_;  // 0 but in a scan's backward
  const int64_t buffer_size_;
  const cpu::Scratch<T> buffers_;
  const cpu::Scratch<T> history_;
  T* zeros_;
  Tile tile_ = {};
  Stream<T> reads_[kMaxReads];
  Stream<T> writes_[kMaxWrites];
  Stream<T>* open_[kMaxReads + kMaxWrites];
  int open_count_ = 0;
};

}  // namespace fusedops::detail::elementwise
