// What each device provides for a recurrence, whatever its cell.
//
// T rows hold N sequences. A step is one or two stages, and a stage is a product followed by the cell's elementwise
// arithmetic, which gives the operand of the next product:
//   operand = cell.forward(stage, operand @ weight + bias)
// The last stage gives the new state, which is also the row's output. The first stage has D units and the last P <= D.
// Beside the state, each of the D units has a memory that passes through no product. units.h says what a cell sees.
//
// All matrices share one dtype, and all but the weights have contiguous rows. The state, the memory and their gradients
// are carried from step to step in the accumulation type.
#pragma once

#include <fusedops/detail/shared/matrix.h>
#include <fusedops/detail/shared/schedule.h>

namespace fusedops::recurrent {

inline constexpr int kMostStages = 2;

// Its product has `blocks` values for each of `width` units.
struct Stage {
  int blocks = 0;
  int64_t width = 0;
};

struct StageMatrices {
  Matrix weight;  // [the width of the stage before, blocks * width]
  Matrix bias;    // [1, blocks * width], optional
  Matrix kept;    // [T, width], optional: what the cell's backward pass leaves for the weights' gradients
};

// In the caller's order of sequences.
struct States {
  Matrix state;   // [N, P]
  Matrix memory;  // [N, D]
};

// One direction. The backward pass is a walk too: it starts from the gradients of the last states, takes the steps and
// the stages in the opposite order, reads the gradient of `out` and writes that of `projected`.
struct Walk {
  bool descending = false;
  StageMatrices stages[kMostStages];
  States start;      // zeros where absent
  States end;        // written unless absent
  Matrix projected;  // [T, input_blocks * D]; in the forward pass it may be the front of `saved`
  Matrix out;        // [T, P]
  Matrix saved;      // [T, saved_blocks * D + P], ending in the state before the row; optional in the forward pass

  // The step that comes `position`th of `steps`.
  FUSEDOPS_HOST_DEVICE int64_t step(int64_t position, int64_t steps) const {
    return descending ? steps - 1 - position : position;
  }
};

struct Recurrence {
  bool backward = false;
  StepSchedule schedule;  // its tables are on the device
  DType dtype;
  void* stream = nullptr;
  int last_stage = 0;
  Stage stages[kMostStages];
  int directions = 1;
  Walk walks[2];

  FUSEDOPS_HOST_DEVICE int64_t width() const { return stages[0].width; }
  FUSEDOPS_HOST_DEVICE int64_t state_width() const { return stages[last_stage].width; }

  // The stage that comes both before and after this one.
  FUSEDOPS_HOST_DEVICE int neighbour(int stage) const { return last_stage - stage; }

  // The stage whose weight makes the product that `stage` reads.
  FUSEDOPS_HOST_DEVICE int source(int stage) const { return backward ? neighbour(stage) : stage; }

  // One block of that weight, transposed for the backward pass: [the neighbour's width, the stage's own].
  FUSEDOPS_HOST_DEVICE Matrix weight_into(int direction, int stage, int block) const {
    const int64_t cols = stages[source(stage)].width;
    const Matrix weight = walks[direction].stages[source(stage)].weight.col_range(block * cols, cols);
    return backward ? weight.transposed() : weight;
  }

  // The elements of one direction's weights.
  int64_t weight_count() const {
    return (stages[0].blocks + (last_stage > 0 ? stages[1].blocks : 0)) * width() * state_width();
  }
};

// Elementwise work on the units of one stage. The memory goes with the first stage, and the state with the last.
//             forward                                  backward
//   kStart    memory; state, operand = start           memory, state = start; product = 0
//   kStep     operand = the cell, of product           operand = the gradient of the stage's own product
//   kFinish   end = memory, state                      end = memory, state + product
struct Task {
  enum Kind { kStart, kStep, kFinish };

  Kind kind;
  int direction;
  int stage;
  int64_t step = 0;
};

// One row for each sequence, longest first.
struct Workspace {
  Matrix state;    // [N, P] in the accumulation type
  Matrix memory;   // [N, D] likewise
  Matrix operand;  // what a stage leaves for the next product: one block forward, all of its blocks backward
  Matrix product;  // all of the stage's blocks forward, one backward
};

// The sizes of a cell, in blocks of D.
struct Anatomy {
  int input_blocks;
  int saved_blocks;
  int first_blocks;  // of the first stage's product. If inputs are left, they go with a second stage.
  bool keeps;        // whether it writes StageMatrices::kept
};

class Kernels {
 public:
  virtual Anatomy anatomy() const = 0;

  // Whether run_loop can take this recurrence, and is faster than a product and a task for each stage of each step.
  virtual bool prefers_loop(const Recurrence& recurrence) const = 0;

  // The device memory that run_loop needs.
  virtual int64_t loop_buffer_bytes(const Recurrence& recurrence) const = 0;

  // Runs every step of every direction.
  virtual void run_loop(const Recurrence& recurrence, void* buffer) const = 0;

  // Runs a task for the first workspace.state.rows sequences.
  virtual void run_task(const Recurrence& recurrence, Task task, const Workspace& workspace) const = 0;

 protected:
  ~Kernels() = default;
};

// {cpu,cuda}/recurrent define these, and each operator instantiates them for its cell.
template <typename Cell>
class KernelsOf final : public Kernels {
 public:
  explicit KernelsOf(const Cell& cell) : cell_(cell) {}

  Anatomy anatomy() const override { return cell_.anatomy(); }
  bool prefers_loop(const Recurrence& recurrence) const override;
  int64_t loop_buffer_bytes(const Recurrence& recurrence) const override;
  void run_loop(const Recurrence& recurrence, void* buffer) const override;
  void run_task(const Recurrence& recurrence, Task task, const Workspace& workspace) const override;

 private:
  Cell cell_;
};

}  // namespace fusedops::recurrent
