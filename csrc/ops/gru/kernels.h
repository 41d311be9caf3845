// What each device provides for the GRU's recurrence.
//
// T rows hold N sequences, and the state has D units. For each row, with h the state before it and x = projected:
//   r = gate_activation(x_r + h @ W_r + b_r)
//   u = gate_activation(x_u + h @ W_u + b_u)
//   c = activation(x_c + r * (h @ W_c + b_c))  if reset_after, else  activation(x_c + (r * h) @ W_c + b_c)
//   h = u * h + (1 - u) * c                    if update_keeps, else (1 - u) * h + u * c
// All matrices share one dtype, and all but the weights have contiguous rows. The state and its gradient are carried
// from step to step in the accumulation type.
#pragma once

#include <fusedops/detail/shared/activation.h>
#include <fusedops/detail/shared/matrix.h>
#include <fusedops/detail/shared/schedule.h>

namespace fusedops::gru {

struct Cell {
  Activation gate_activation;
  Activation activation;
  bool reset_after;
  bool update_keeps;
  bool reset_first;  // the order of the blocks: r, u, c (torch) or u, r, c (Paddle)
};

// A row of `saved` has blocks of D: the two gates in the cell's order and in the form of Row::to_saved, then these.
inline constexpr int kCandidateBlock = 2;
inline constexpr int kInnerBlock = 3;  // h @ W_c + b_c if reset_after, else r * h
inline constexpr int kPreviousBlock = 4;
inline constexpr int kSavedBlocks = 5;

// One direction. The backward pass is a walk too: it starts from the gradient of the last state, takes the steps in
// the opposite order, reads the gradient of `out` and writes that of `projected`.
struct Walk {
  bool descending = false;
  Matrix gate_weight;       // [D, 2D]
  Matrix candidate_weight;  // [D, D]
  Matrix bias;              // [1, 3D], optional
  Matrix start;             // [N, D] in the caller's order; zeros if absent
  Matrix end;               // likewise; written unless absent
  Matrix projected;         // [T, 3D]; in the forward pass it may be the front of `saved`
  Matrix out;               // [T, D]
  Matrix saved;             // [T, 5D]; optional in the forward pass
  Matrix grad_inner;        // [T, D]; optional, and written only by the backward pass of a reset_after cell

  // The weight that block 0, 1 or 2 of a row is multiplied by.
  FUSEDOPS_HOST_DEVICE Matrix weight(int block) const {
    const int64_t width = candidate_weight.cols;
    return block == kCandidateBlock ? candidate_weight : gate_weight.col_range(block * width, width);
  }

  // The step that comes `position`th of `steps`.
  FUSEDOPS_HOST_DEVICE int64_t step(int64_t position, int64_t steps) const {
    return descending ? steps - 1 - position : position;
  }
};

struct Recurrence {
  bool backward = false;
  Cell cell;
  StepSchedule schedule;  // its tables are on the device
  DType dtype;
  int64_t width = 0;
  int directions = 1;
  Walk walks[2];
  void* stream = nullptr;
};

// Whether run_loop can take this recurrence, and is faster than a product and a stage for each step.
bool prefers_loop(const Recurrence& recurrence);

// The device memory that run_loop needs.
int64_t loop_buffer_bytes(const Recurrence& recurrence);

// Runs every step of every direction.
void run_loop(const Recurrence& recurrence, void* buffer);

// The elementwise work between a step's products. A reset_after cell has no kReset stage.
//             forward                                      backward
//   kStart    state, operand = start                       state = start, product = 0
//   kReset    the gates; operand = r * h                   product is the gradient of r * h; operand's r block
//   kBlend    the new state; operand = state               product adds to the state; operand's other blocks
//   kFinish   end = state                                  end = state + product
enum class Stage { kStart, kReset, kBlend, kFinish };

struct BlockRange {
  int begin;
  int end;
};

// The weights whose products a kReset or kBlend stage reads.
FUSEDOPS_HOST_DEVICE BlockRange blocks_before(const Recurrence& recurrence, Stage stage) {
  if (recurrence.cell.reset_after) {
    return {0, 3};
  }
  const bool candidate = (stage == Stage::kReset) == recurrence.backward;
  return candidate ? BlockRange{kCandidateBlock, 3} : BlockRange{0, kCandidateBlock};
}

// One row for each sequence, longest first.
struct Workspace {
  Matrix state;    // [N, D] in the accumulation type
  Matrix update;   // likewise: u, between the stages of a forward step
  Matrix operand;  // what the stage leaves for the next product: [N, D] forward, [N, 3D] backward
  Matrix product;  // [N, 3D] forward, [N, D] backward
};

// Runs a stage of `step` for the first workspace.state.rows sequences.
void run_stage(const Recurrence& recurrence, const Walk& walk, Stage stage, int64_t step, const Workspace& workspace);

}  // namespace fusedops::gru
