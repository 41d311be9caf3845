#include "ops/gru/recurrence.h"

#include <fusedops/detail/host/tensors.h>

#include <utility>

#include <fusedops/detail/host/matmul.h>

namespace fusedops::gru {
namespace {

// One direction, a step at a time.
class Stepper {
 public:
  Stepper(const Tensor& like, const Recurrence& recurrence, const Walk& walk, const StepSchedule& schedule,
          const Workspace& workspace)
      : like_(like), recurrence_(recurrence), walk_(walk), schedule_(schedule), workspace_(workspace) {
    // In torch's layout the bias belongs to the product, which a half type should round only once it has been added.
    if (recurrence.cell.reset_first && size_of(recurrence.dtype) == 2) {
      std::swap(product_bias_, walk_.bias);
    }
  }

  void run() const {
    run_stage(recurrence_, walk_, Stage::kStart, 0, workspace_);
    for (int64_t position = 0; position < schedule_.steps; ++position) {
      const int64_t step = walk_.step(position, schedule_.steps);
      const int64_t rows = schedule_.active(step);
      const Workspace active = {workspace_.state.row_range(0, rows), workspace_.update.row_range(0, rows),
                                workspace_.operand.row_range(0, rows), workspace_.product.row_range(0, rows)};
      if (recurrence_.backward) {
        step_backward(step, active, position + 1 < schedule_.steps || walk_.end);
      } else {
        step_forward(step, active);
      }
    }
    if (walk_.end) {
      run_stage(recurrence_, walk_, Stage::kFinish, 0, workspace_);
    }
  }

 private:
  Matrix gate_part(const Matrix& blocks) const { return blocks.col_range(0, 2 * recurrence_.width); }
  Matrix candidate_part(const Matrix& blocks) const {
    return blocks.col_range(2 * recurrence_.width, recurrence_.width);
  }

  // Only torch's layout has a reset_after cell, and there the candidate's columns follow the gates'.
  Matrix whole_weight() const { return walk_.gate_weight.col_range(0, 3 * recurrence_.width); }

  void step_forward(int64_t step, const Workspace& active) const {
    if (recurrence_.cell.reset_after) {
      matmul(like_, active.operand, whole_weight(), active.product, {false, product_bias_});
    } else {
      matmul(like_, active.operand, walk_.gate_weight, gate_part(active.product), {false, gate_part(product_bias_)});
      run_stage(recurrence_, walk_, Stage::kReset, step, active);
      matmul(like_, active.operand, walk_.candidate_weight, candidate_part(active.product),
             {false, candidate_part(product_bias_)});
    }
    run_stage(recurrence_, walk_, Stage::kBlend, step, active);
  }

  void step_backward(int64_t step, const Workspace& active, bool carries_on) const {
    const bool reset_after = recurrence_.cell.reset_after;
    run_stage(recurrence_, walk_, Stage::kBlend, step, active);
    if (!reset_after) {
      matmul(like_, candidate_part(active.operand), walk_.candidate_weight.transposed(), active.product);
      run_stage(recurrence_, walk_, Stage::kReset, step, active);
    }
    if (carries_on) {
      const Matrix weight = reset_after ? whole_weight() : walk_.gate_weight;
      matmul(like_, active.operand.col_range(0, weight.cols), weight.transposed(), active.product);
    }
  }

  const Tensor& like_;
  const Recurrence& recurrence_;
  Walk walk_;
  Matrix product_bias_;
  const StepSchedule& schedule_;  // on the host
  const Workspace& workspace_;
};

void run_steps(const Tensor& like, const Recurrence& recurrence, const StepSchedule& schedule) {
  const int64_t width = recurrence.width;
  constexpr int64_t kAlignment = 256;
  const int64_t operand_blocks = recurrence.backward ? 3 : 1;
  const DType wide = acc_dtype(recurrence.dtype);
  // Each matrix is contiguous and aligned, or torch's mm would take a slower path.
  const int64_t block_bytes = round_up(schedule.sequences * width * size_of(wide), kAlignment);
  const Buffer buffer(like, 6 * block_bytes);
  char* next = buffer.data();
  const auto take = [&](DType dtype, int64_t blocks) {
    return Matrix{std::exchange(next, next + blocks * block_bytes), dtype, schedule.sequences, blocks * width,
                  blocks * width};
  };
  const Workspace workspace = {take(wide, 1), take(wide, 1), take(recurrence.dtype, operand_blocks),
                               take(recurrence.dtype, 4 - operand_blocks)};
  for (int direction = 0; direction < recurrence.directions; ++direction) {
    Stepper(like, recurrence, recurrence.walks[direction], schedule, workspace).run();
  }
}

}  // namespace

Recurrence make_recurrence(const Tensor& like, const Cell& cell, const Timetable& timetable, int64_t width,
                           bool backward) {
  return {backward, cell, timetable.on_device(), dtype_of(like), width, 1, {}, current_stream()};
}

void run(const Tensor& like, const Recurrence& recurrence, const Timetable& timetable) {
  if (recurrence.schedule.sequences == 0 || recurrence.width == 0) {
    return;
  }
  if (!prefers_loop(recurrence)) {
    return run_steps(like, recurrence, timetable.on_host());
  }
  const Buffer buffer(like, loop_buffer_bytes(recurrence));
  run_loop(recurrence, buffer.data());
}

void weight_grads(const Tensor& like, const Cell& cell, const Walk& walk, const Matrix& gate_weight,
                  const Matrix& candidate_weight) {
  const int64_t width = candidate_weight.cols;
  const auto product = [&](const Matrix& operand, const Matrix& grad, const Matrix& target) {
    if (target.col_stride == 1) {
      matmul(like, operand.transposed(), grad, target);
    } else {
      matmul(like, grad.transposed(), operand, target.transposed());
    }
  };
  const Matrix previous = walk.saved.col_range(kPreviousBlock * width, width);
  product(previous, walk.projected.col_range(0, 2 * width), gate_weight);
  if (cell.reset_after) {
    product(previous, walk.grad_inner, candidate_weight);
  } else {
    product(walk.saved.col_range(kInnerBlock * width, width), walk.projected.col_range(2 * width, width),
            candidate_weight);
  }
}

}  // namespace fusedops::gru
