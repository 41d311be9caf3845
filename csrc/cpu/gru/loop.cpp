// The GRU's whole time loop, forward or backward. ops/gru/kernels.h has the formulas.
//
// The recurrent weights are packed once per call. Sequences are dealt out to groups, which never wait for each other.
// Where that would leave too few rows to pay for reading the weights, a team of threads shares one group and splits
// its units. A step goes strip by strip: the micro-kernel forms a strip of each product, and the gates follow as its
// epilogue while the strip is in L1. Sums are in the accumulation type, in an order that no split changes.
#include <vector>

#include <fusedops/detail/cpu/pack.h>
#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/team.h>

#include "cpu/gru/stage.h"

namespace fusedops::gru {
namespace {

using cpu::Range;

// Rows x units of a strip. Its three float products take 12 KiB of L1.
constexpr int64_t kStripElements = 1024;
// A group's state stays in L2 beside the weights: 96 rows of 256 floats take 0.7 MiB with their products.
constexpr int64_t kMostGroupRows = 96;
// With this many rows the arithmetic hides the reading of weights from L3.
constexpr int64_t kComputeBoundRows = 2 * cpu::kTileRows;
// Weights up to this size stay in any recent core's L2.
constexpr int64_t kCachedWeightBytes = 512 << 10;
// Past this much for each thread, most come from L3 or memory at every step. A few rows then gain little from packing.
constexpr int64_t kStreamedWeightBytes = 2 << 20;
// Reading this much of the weights takes longer than a team needs to synchronise.
constexpr int64_t kLeastSliceBytes = 96 << 10;
// Multiply-adds that take about as long as waking a thread.
constexpr int64_t kWorkPerThread = 1 << 18;
// Tiles of fewer rows fetch nothing.
constexpr int64_t kLeastFetchedRows = 2;
// Packing costs about as much as this many steps gain from it, with cached weights and with streamed ones.
constexpr int64_t kLeastSteps = 3;
constexpr int64_t kLeastStreamedSteps = 12;

struct Plan {
  int64_t groups;  // in each direction
  int members;     // in each group's team
  int workers;
  DType packed_dtype;
};

Plan make_plan(const Recurrence& recurrence, int64_t panel_cols) {
  const int64_t sequences = recurrence.schedule.sequences;
  const int64_t weights = 3 * recurrence.width * recurrence.width;
  const int64_t weight_bytes = weights * size_of(acc_dtype(recurrence.dtype));
  const int directions = recurrence.directions;
  const int threads = cpu::worker_count(recurrence.walks[0].out.rows * directions * weights, kWorkPerThread);
  const int64_t per_direction = std::max(threads / directions, 1);

  const int64_t most_members =
      std::clamp<int64_t>(weight_bytes / kLeastSliceBytes, 1, ceil_div(recurrence.width, panel_cols));
  const int64_t least_rows = weight_bytes <= kCachedWeightBytes ? 1 : kComputeBoundRows;
  int64_t groups = std::clamp<int64_t>(sequences / least_rows, 1, per_direction);
  const int members = int(std::min(per_direction / groups, most_members));
  groups = std::min(per_direction / members, sequences);
  if (members == 1) {
    groups *= ceil_div(sequences, groups * kMostGroupRows);
  }

  // Half weights are widened once, unless the steps would then wait for twice as many bytes.
  const bool memory_bound = weight_bytes > kCachedWeightBytes * members && sequences < groups * kComputeBoundRows;
  const int workers = int(std::min<int64_t>(directions * groups * members, threads));
  return {groups, members, workers, memory_bound ? recurrence.dtype : acc_dtype(recurrence.dtype)};
}

// The three [D, D] weights of each direction in the micro-kernel's layout, transposed for the backward pass.
template <typename P>
class PackedWeights {
 public:
  PackedWeights(const Recurrence& recurrence, int workers)
      : width_(recurrence.width),
        block_size_(cpu::packed_size<P>(width_, width_)),
        buffer_(recurrence.directions * 3 * block_size_) {
    const int64_t panels = ceil_div(width_, kCols);
    cpu::parallel_workers(workers, [&](int worker) {
      const Range range = cpu::share(recurrence.directions * panels * 3, worker, workers);
      for (int64_t index = range.begin; index < range.end; ++index) {
        const int direction = int(index / (panels * 3));
        const int block = int(index % 3);
        const int64_t col = index / 3 % panels * kCols;
        const Matrix weight = recurrence.walks[direction].weight(block);
        const Matrix right = recurrence.backward ? weight.transposed() : weight;
        cpu::pack_right(right.col_range(col, std::min(kCols, width_ - col)), panel(direction, block, col));
      }
    });
  }

  // c (+)= a @ weight, for the columns in `units`.
  void multiply(int direction, int block, const Matrix& a, int64_t rows, Range units, const Matrix& c, bool accumulate,
                cpu::Lookahead& lookahead) const {
    using T = Acc<P>;
    const cpu::RightOperand<P> b = {panel(direction, block, units.begin), kCols, width_ * kCols};
    cpu::multiply_block<P>(rows, units.size(), width_, {a.at<T>(0), a.row_stride, 1}, b, c.at<T>(0, units.begin),
                           c.row_stride, accumulate, &lookahead);
  }

 private:
  static constexpr int64_t kCols = cpu::kPanelCols<Acc<P>>;

  P* panel(int direction, int block, int64_t col) const {
    return buffer_.data() + (direction * 3 + block) * block_size_ + col * width_;
  }

  int64_t width_;
  int64_t block_size_;
  cpu::Scratch<P> buffer_;
};

// Every `groups`th sequence of one direction. Dealing them out so gives ragged groups nearly equal work.
template <typename P>
class Group {
 public:
  using T = Acc<P>;
  static constexpr int64_t kPanelCols = cpu::kPanelCols<T>;

  static int64_t buffer_size(const Recurrence& recurrence, const Plan& plan) {
    return ceil_div(recurrence.schedule.sequences, plan.groups) * row_stride(recurrence);
  }

  Group(const Recurrence& recurrence, const Plan& plan, const PackedWeights<P>& weights, int64_t index, T* buffer)
      : recurrence_(recurrence),
        plan_(plan),
        weights_(weights),
        direction_(int(index / plan.groups)),
        walk_(recurrence.walks[direction_]),
        first_(index % plan.groups),
        steps_(recurrence.schedule.length(first_)),
        stages_(recurrence.cell.reset_after ? 1 : 2) {
    const int64_t rows = slots_below(recurrence.schedule.sequences);
    const auto take = [&](int64_t blocks) {
      const Matrix matrix = Matrix::of(buffer, rows, blocks * recurrence.width, row_stride(recurrence));
      buffer += round_up(matrix.cols, cpu::kLanes<T>);
      return matrix;
    };
    const int64_t operand_blocks = recurrence.backward ? 3 : 1;
    workspaces_[0] = workspaces_[1] = {take(1), take(1), take(operand_blocks), take(4 - operand_blocks)};
    workspaces_[1].operand = take(operand_blocks);
  }

  // Forward, a first phase loads the state. Backward, a last one multiplies what the last step left.
  int64_t phases() const { return steps_ * stages_ + 1; }

  void run_phase(int64_t phase, int slice) const {
    const Range units = cpu::share(recurrence_.width, slice, plan_.members, kPanelCols);
    const Range slots = {0, workspaces_[0].state.rows};
    if (phase == 0) {
      // A sequence that a descending walk meets late must find its first state in either operand.
      stage(Stage::kStart, 0, workspaces_[0], slots, units);
      stage(Stage::kStart, 0, workspaces_[1], slots, units);
    }
    if (recurrence_.backward) {
      step_backward(phase, units);
    } else if (phase > 0) {
      step_forward(phase - 1, units);
    }
    if (phase == phases() - 1 && walk_.end) {
      stage(Stage::kFinish, 0, workspaces_[0], slots, units);
    }
  }

 private:
  // Room for state, update, product and two operands. An odd number of lines spreads the rows over the cache's sets.
  static int64_t row_stride(const Recurrence& recurrence) {
    constexpr int64_t kLine = 64 / sizeof(T);
    return ((recurrence.backward ? 9 : 7) * ceil_div(recurrence.width, kLine) | 1) * kLine;
  }

  int64_t slots_below(int64_t sequences) const { return ceil_div(sequences - first_, plan_.groups); }

  int64_t rows_at(int64_t position) const {
    return slots_below(recurrence_.schedule.active(walk_.step(position, steps_)));
  }

  Matrix block_of(const Matrix& blocks, int block) const {
    return Matrix::of(blocks.at<T>(0, block * recurrence_.width), blocks.rows, recurrence_.width, blocks.row_stride);
  }

  void stage(Stage stage, int64_t step, const Workspace& workspace, Range slots, Range units) const {
    stage_portion(recurrence_, walk_, stage, step, workspace, {first_, plan_.groups, slots, units});
  }

  // Lists the rows that a step will read and write, for the products before it to fetch. They are too short and too far
  // apart for the hardware prefetcher.
  void list_rows(int64_t position, Range units) const {
    lookahead_.clear();
    const int64_t rows = position < steps_ ? rows_at(position) : 0;
    if (rows < kLeastFetchedRows) {
      return;
    }
    const Matrix projected = walk_.projected.data == walk_.saved.data ? Matrix{} : walk_.projected;
    for (int64_t slot = 0; slot < rows; ++slot) {
      const int64_t row = recurrence_.schedule.row(walk_.step(position, steps_), first_ + slot * plan_.groups);
      for (const Matrix& matrix : {walk_.saved, projected, walk_.out, walk_.grad_inner}) {
        if (matrix) {
          Matrix blocks = matrix.block(row, units.begin, matrix.cols / recurrence_.width, units.size());
          blocks.row_stride = recurrence_.width;
          lookahead_.add(blocks);
        }
      }
    }
  }

  // Odd steps go through the weights from the end, and so begin with what the step before left in the cache.
  static int64_t in_turn(int64_t step, int64_t index, int64_t count) { return step % 2 ? count - 1 - index : index; }

  template <typename Body>
  static void for_each_strip(int64_t step, int64_t rows, Range units, Body body) {
    const int64_t cols = std::max<int64_t>(kStripElements / kPanelCols / std::max<int64_t>(rows, 1), 1) * kPanelCols;
    const int64_t strips = ceil_div(units.size(), cols);
    for (int64_t index = 0; index < strips; ++index) {
      const int64_t unit = units.begin + in_turn(step, index, strips) * cols;
      body(Range{unit, std::min(unit + cols, units.end)});
    }
  }

  // Calls body(block, whether it is the first).
  template <typename Body>
  static void for_each_block(int64_t step, BlockRange blocks, Body body) {
    const int count = blocks.end - blocks.begin;
    for (int index = 0; index < count; ++index) {
      body(blocks.begin + int(in_turn(step, index, count)), index == 0);
    }
  }

  // The two operands take turns, as later strips and other members still read the one that a stage would overwrite.
  void step_forward(int64_t phase, Range units) const {
    const int64_t position = phase / stages_;
    const int64_t rows = rows_at(position);
    const Stage next = phase % stages_ == stages_ - 1 ? Stage::kBlend : Stage::kReset;
    const BlockRange blocks = blocks_before(recurrence_, next);
    const Matrix& operand = workspaces_[phase % 2].operand;
    if (phase % stages_ == 0) {
      list_rows(position + 1, units);
    }
    const Workspace& workspace = workspaces_[(phase + 1) % 2];
    const int64_t step = walk_.step(position, steps_);
    for_each_strip(step, rows, units, [&](Range strip) {
      for_each_block(step, blocks, [&](int block, bool) {
        weights_.multiply(direction_, block, operand, rows, strip, block_of(workspace.product, block), false,
                          lookahead_);
      });
      stage(next, step, workspace, {0, rows}, strip);
    });
  }

  // A blend follows the products of the step before it. A sequence that has ended keeps its last product until kFinish.
  void step_backward(int64_t phase, Range units) const {
    const int64_t position = phase / stages_;
    const Stage next = phase % stages_ == 0 ? Stage::kBlend : Stage::kReset;
    const BlockRange blocks = blocks_before(recurrence_, next);
    const int64_t source = next == Stage::kBlend ? position - 1 : position;
    const int64_t rows = source < 0 ? 0 : rows_at(source);
    const Workspace& workspace = workspaces_[position % 2];
    if (phase % stages_ == 0) {
      list_rows(position + 1, units);
    }
    const int64_t source_step = walk_.step(source, steps_);
    for_each_strip(source_step, rows, units, [&](Range strip) {
      if (rows > 0) {
        for_each_block(source_step, blocks, [&](int block, bool first) {
          const Matrix operand = block_of(workspaces_[source % 2].operand, block);
          weights_.multiply(direction_, block, operand, rows, strip, workspace.product, !first, lookahead_);
        });
      }
      if (position < steps_) {
        stage(next, walk_.step(position, steps_), workspace, {0, rows_at(position)}, strip);
      }
    });
  }

  const Recurrence& recurrence_;
  const Plan& plan_;
  const PackedWeights<P>& weights_;
  int direction_;
  const Walk& walk_;
  int64_t first_;
  int64_t steps_;
  int64_t stages_;  // in each step
  Workspace workspaces_[2];
  mutable cpu::Lookahead lookahead_;
};

template <typename P>
void run_plan(const Recurrence& recurrence, const Plan& plan) {
  const PackedWeights<P> weights(recurrence, plan.workers);
  const int64_t groups = recurrence.directions * plan.groups;
  const int64_t buffer_size = Group<P>::buffer_size(recurrence, plan);
  if (plan.members == 1) {
    cpu::parallel_workers(plan.workers, [&](int worker) {
      const cpu::Scratch<Acc<P>> buffer(buffer_size);
      for (int64_t index = worker; index < groups; index += plan.workers) {
        const Group<P> group(recurrence, plan, weights, index, buffer.data());
        for (int64_t phase = 0; phase < group.phases(); ++phase) {
          group.run_phase(phase, 0);
        }
      }
    });
    return;
  }
  const cpu::Scratch<Acc<P>> buffers(groups * buffer_size);
  std::vector<cpu::SliceProgress> progress(plan.workers);
  cpu::parallel_workers(plan.workers, [&](int worker) {
    const int index = worker / plan.members;
    const Group<P> group(recurrence, plan, weights, index, buffers.data() + index * buffer_size);
    cpu::run_in_team(&progress[index * plan.members], plan.members, worker % plan.members, group.phases(),
                     [&](int64_t phase, int slice) { group.run_phase(phase, slice); });
  });
}

}  // namespace

bool prefers_loop(const Recurrence& recurrence) {
  const int64_t weight_bytes = 3 * recurrence.width * recurrence.width * size_of(recurrence.dtype);
  const bool streams =
      weight_bytes > kStreamedWeightBytes * cpu::thread_count() && recurrence.schedule.sequences < cpu::kTileRows;
  return recurrence.schedule.steps >= (streams ? kLeastStreamedSteps : kLeastSteps);
}

int64_t loop_buffer_bytes(const Recurrence&) { return 0; }

void run_loop(const Recurrence& recurrence, void*) {
  const int64_t panel_cols = dispatch_acc(recurrence.dtype, [](auto acc) { return cpu::kPanelCols<decltype(acc)>; });
  const Plan plan = make_plan(recurrence, panel_cols);
  dispatch_dtype(plan.packed_dtype, [&](auto packed) { run_plan<decltype(packed)>(recurrence, plan); });
}

}  // namespace fusedops::gru
