// The whole time loop, forward or backward. ops/recurrent/kernels.h says what a step is.
//
// A stage goes strip by strip: the micro-kernel forms a strip of each block of the product, and the cell follows while
// the strip is in L1. Sums are in the accumulation type, in an order that no split changes.
#include "cpu/recurrent/loop.h"

#include <fusedops/detail/cpu/team.h>

#include <vector>

#include "cpu/recurrent/packed_weights.h"

namespace fusedops::recurrent {
namespace {

using cpu::Range;

// Rows x units of a strip. Four blocks of float products take 16 KiB of L1.
constexpr int64_t kStripElements = 1024;
// Tiles of fewer rows fetch nothing.
constexpr int64_t kLeastFetchedRows = 2;
constexpr int64_t kLineBytes = 64;

// What all groups of one call share.
struct Loop {
  const Recurrence& recurrence;
  const WorkSplit& split;
  const PackedWeights& weights;
  TaskRunner run_task;
};

// Every `groups`th sequence of one direction. Dealing them out so gives ragged groups nearly equal work.
class Group {
 public:
  static int64_t buffer_bytes(const Recurrence& recurrence, const WorkSplit& split) {
    return ceil_div(recurrence.schedule.sequences, split.groups) * row_bytes(recurrence);
  }

  Group(const Loop& loop, int64_t index, char* buffer)
      : loop_(loop),
        recurrence_(loop.recurrence),
        split_(loop.split),
        direction_(int(index / split_.groups)),
        walk_(recurrence_.walks[direction_]),
        first_(index % split_.groups),
        steps_(recurrence_.schedule.length(first_)),
        stages_(recurrence_.last_stage + 1) {
    const DType wide = acc_dtype(recurrence_.dtype);
    const auto take = [&](int64_t blocks) {
      const Matrix matrix = {buffer, wide, slots_below(recurrence_.schedule.sequences), blocks * recurrence_.width(),
                             row_bytes(recurrence_) / size_of(wide)};
      buffer += round_up(matrix.cols * size_of(wide), kLineBytes);
      return matrix;
    };
    const int blocks = recurrence_.stages[0].blocks;
    const int operand_blocks = recurrence_.backward ? blocks : 1;
    workspaces_[0] = workspaces_[1] = {take(1), take(1), take(operand_blocks), take(blocks + 1 - operand_blocks)};
    workspaces_[1].operand = take(operand_blocks);
  }

  // Forward, a first phase loads the state. Backward, a last one multiplies what the last step left.
  int64_t phases() const { return steps_ * stages_ + 1; }

  // The two operands take turns, as later strips and other members still read the one that a stage would overwrite.
  void run_phase(int64_t phase, int slice) const {
    if (phase == 0) {
      // A sequence that a descending walk meets late must find its first state in either operand.
      run_for_each_stage(Task::kStart, workspaces_[0], slice);
      run_for_each_stage(Task::kStart, workspaces_[1], slice);
    }
    const Matrix& operand = workspaces_[(phase + 1) % 2].operand;
    if (recurrence_.backward) {
      stage_backward(phase, slice, operand, workspaces_[phase % 2]);
    } else if (phase > 0) {
      stage_forward(phase - 1, slice, operand, workspaces_[phase % 2]);
    }
    if (phase == phases() - 1) {
      run_for_each_stage(Task::kFinish, workspaces_[0], slice);
    }
  }

 private:
  // Room for state, memory, product and two operands. An odd number of lines spreads the rows over the cache's sets.
  static int64_t row_bytes(const Recurrence& recurrence) {
    const int blocks = recurrence.stages[0].blocks;
    const int64_t lines = ceil_div(recurrence.width() * size_of(acc_dtype(recurrence.dtype)), kLineBytes);
    return ((recurrence.backward ? 3 + 2 * blocks : 4 + blocks) * lines | 1) * kLineBytes;
  }

  int64_t slots_below(int64_t sequences) const { return ceil_div(sequences - first_, split_.groups); }

  int64_t rows_at(int64_t position) const {
    const bool exists = position >= 0 && position < steps_;
    return exists ? slots_below(recurrence_.schedule.active(walk_.step(position, steps_))) : 0;
  }

  int64_t width_of(int stage) const { return recurrence_.stages[stage].width; }

  Range units_of(int stage, int slice) const {
    return cpu::share(width_of(stage), slice, split_.members, split_.panel_cols);
  }

  void run(Task::Kind kind, int stage, int64_t step, const Workspace& workspace, int64_t rows, Range units) const {
    loop_.run_task({kind, direction_, stage, step}, workspace, {first_, split_.groups, {0, rows}, units});
  }

  void run_for_each_stage(Task::Kind kind, const Workspace& workspace, int slice) const {
    for (int stage = 0; stage < stages_; ++stage) {
      run(kind, stage, 0, workspace, workspace.state.rows, units_of(stage, slice));
    }
  }

  // Lists the rows that a step will read and write, for the products before it to fetch. They are too short and too far
  // apart for the hardware prefetcher.
  void list_rows(int64_t position, int slice) const {
    lookahead_.clear();
    const int64_t rows = rows_at(position);
    if (rows < kLeastFetchedRows) {
      return;
    }
    const auto list = [&](const Matrix& matrix, int stage) {
      if (!matrix) {
        return;
      }
      const Range units = units_of(stage, slice);
      const int64_t count = matrix.cols / width_of(stage);
      for (int64_t slot = 0; slot < rows; ++slot) {
        const int64_t row = recurrence_.schedule.row(walk_.step(position, steps_), first_ + slot * split_.groups);
        Matrix blocks = matrix.block(row, units.begin, count, units.size());
        blocks.row_stride = width_of(stage);
        lookahead_.add(blocks);
      }
    };
    list(walk_.projected.data == walk_.saved.data ? Matrix{} : walk_.projected, 0);
    list(walk_.saved, 0);
    list(walk_.out, recurrence_.last_stage);
    for (int stage = 0; stage < stages_; ++stage) {
      list(walk_.stages[stage].kept, stage);
    }
  }

  // Odd steps go through the weights from the end, and so begin with what the step before left in the cache.
  static int64_t in_turn(int64_t step, int64_t index, int64_t count) { return step % 2 ? count - 1 - index : index; }

  template <typename Body>
  void for_each_strip(int64_t step, int64_t rows, Range units, Body body) const {
    const int64_t panels = kStripElements / split_.panel_cols / std::max<int64_t>(rows, 1);
    const int64_t cols = std::max<int64_t>(panels, 1) * split_.panel_cols;
    const int64_t strips = ceil_div(units.size(), cols);
    for (int64_t index = 0; index < strips; ++index) {
      const int64_t unit = units.begin + in_turn(step, index, strips) * cols;
      body(Range{unit, std::min(unit + cols, units.end)});
    }
  }

  void stage_forward(int64_t phase, int slice, const Matrix& operand, const Workspace& workspace) const {
    const int64_t position = phase / stages_;
    const int stage = int(phase % stages_);
    const int64_t step = walk_.step(position, steps_);
    const int64_t rows = rows_at(position);
    const int blocks = recurrence_.stages[stage].blocks;
    const Matrix left = operand.block(0, 0, rows, width_of(recurrence_.neighbour(stage)));
    if (stage == 0) {
      list_rows(position + 1, slice);
    }
    for_each_strip(step, rows, units_of(stage, slice), [&](Range strip) {
      for (int index = 0; index < blocks; ++index) {
        const int block = int(in_turn(step, index, blocks));
        const Matrix product = workspace.product.col_range(block * width_of(stage), width_of(stage));
        loop_.weights.multiply(direction_, stage, block, left, strip, product, false, lookahead_);
      }
      run(Task::kStep, stage, step, workspace, rows, strip);
    });
  }

  // The last stage follows a product of the step before it. A sequence that has ended keeps that until kFinish.
  void stage_backward(int64_t phase, int slice, const Matrix& operand, const Workspace& workspace) const {
    const int64_t position = phase / stages_;
    const int stage = recurrence_.last_stage - int(phase % stages_);
    const Stage& source = recurrence_.stages[recurrence_.source(stage)];
    const bool opens_step = stage == recurrence_.last_stage;
    const int64_t source_position = opens_step ? position - 1 : position;
    const int64_t source_step = walk_.step(source_position, steps_);
    const int64_t rows = rows_at(source_position);
    if (opens_step) {
      list_rows(position + 1, slice);
    }
    for_each_strip(source_step, rows, units_of(stage, slice), [&](Range strip) {
      for (int index = 0; index < source.blocks && rows > 0; ++index) {
        const int block = int(in_turn(source_step, index, source.blocks));
        const Matrix left = operand.block(0, block * source.width, rows, source.width);
        loop_.weights.multiply(direction_, stage, block, left, strip, workspace.product, index > 0, lookahead_);
      }
      run(Task::kStep, stage, walk_.step(position, steps_), workspace, rows_at(position), strip);
    });
  }

  const Loop& loop_;
  const Recurrence& recurrence_;
  const WorkSplit& split_;
  int direction_;
  const Walk& walk_;
  int64_t first_;
  int64_t steps_;
  int stages_;  // in each step
  Workspace workspaces_[2];
  mutable cpu::Lookahead lookahead_;
};

}  // namespace

void run_all_steps(const Recurrence& recurrence, TaskRunner run_task) {
  const WorkSplit split = split_work(recurrence);
  const PackedWeights weights(recurrence, split);
  const Loop loop = {recurrence, split, weights, run_task};
  const int64_t groups = recurrence.directions * split.groups;
  const int64_t buffer_bytes = Group::buffer_bytes(recurrence, split);
  if (split.members == 1) {
    cpu::parallel_workers(split.workers, [&](int worker) {
      const cpu::Scratch<char> buffer(buffer_bytes);
      for (int64_t index = worker; index < groups; index += split.workers) {
        const Group group(loop, index, buffer.data());
        for (int64_t phase = 0; phase < group.phases(); ++phase) {
          group.run_phase(phase, 0);
        }
      }
    });
    return;
  }
  const cpu::Scratch<char> buffers(checked_product({groups, buffer_bytes}));
  std::vector<cpu::SliceProgress> progress(split.workers);
  cpu::parallel_workers(split.workers, [&](int worker) {
    const int index = worker / split.members;
    const Group group(loop, index, buffers.data() + index * buffer_bytes);
    cpu::run_in_team(&progress[index * split.members], split.members, worker % split.members, group.phases(),
                     [&](int64_t phase, int slice) { group.run_phase(phase, slice); });
  });
}

}  // namespace fusedops::recurrent
