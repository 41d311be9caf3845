#include "ops/recurrent/recurrence.h"

#include <fusedops/detail/host/matmul.h>

#include <utility>

namespace fusedops::recurrent {
namespace {

// One direction, a step at a time.
class Stepper {
 public:
  // `schedule` is on the host.
  Stepper(const Tensor& like, const Kernels& kernels, const Recurrence& recurrence, int direction,
          const StepSchedule& schedule, const Workspace& workspace)
      : like_(like),
        kernels_(kernels),
        recurrence_(recurrence),
        direction_(direction),
        walk_(recurrence_.walks[direction]),
        schedule_(schedule),
        workspace_(workspace) {
    // A half type should round a product only once its bias has been added.
    for (int stage = 0; stage <= recurrence.last_stage && size_of(recurrence.dtype) == 2; ++stage) {
      std::swap(product_biases_[stage], walk_.stages[stage].bias);
    }
  }

  void run() const {
    run_for_each_stage(Task::kStart);
    for (int64_t position = 0; position < schedule_.steps; ++position) {
      const int64_t step = walk_.step(position, schedule_.steps);
      const int64_t rows = schedule_.active(step);
      const Workspace active = {workspace_.state.row_range(0, rows), workspace_.memory.row_range(0, rows),
                                workspace_.operand.row_range(0, rows), workspace_.product.row_range(0, rows)};
      if (recurrence_.backward) {
        step_backward(step, active, position + 1 < schedule_.steps || walk_.end.state);
      } else {
        step_forward(step, active);
      }
    }
    if (walk_.end.state || walk_.end.memory) {
      run_for_each_stage(Task::kFinish);
    }
  }

 private:
  void run_for_each_stage(Task::Kind kind) const {
    for (int stage = 0; stage <= recurrence_.last_stage; ++stage) {
      kernels_.run_task(recurrence_, {kind, direction_, stage}, workspace_);
    }
  }

  void multiply(const Workspace& active, const Matrix& weight, const Matrix& bias) const {
    matmul(like_, active.operand.col_range(0, weight.rows), weight, active.product.col_range(0, weight.cols),
           {false, bias});
  }

  void step_forward(int64_t step, const Workspace& active) const {
    for (int stage = 0; stage <= recurrence_.last_stage; ++stage) {
      multiply(active, walk_.stages[stage].weight, product_biases_[stage]);
      kernels_.run_task(recurrence_, {Task::kStep, direction_, stage, step}, active);
    }
  }

  void step_backward(int64_t step, const Workspace& active, bool carries_on) const {
    for (int stage = recurrence_.last_stage; stage >= 0; --stage) {
      kernels_.run_task(recurrence_, {Task::kStep, direction_, stage, step}, active);
      if (stage > 0 || carries_on) {
        multiply(active, walk_.stages[stage].weight.transposed(), {});
      }
    }
  }

  const Tensor& like_;
  const Kernels& kernels_;
  Recurrence recurrence_;
  int direction_;
  Walk& walk_;
  Matrix product_biases_[kMostStages];
  const StepSchedule& schedule_;
  const Workspace& workspace_;
};

void run_steps(const Tensor& like, const Kernels& kernels, const Recurrence& recurrence, const StepSchedule& schedule) {
  const int64_t width = recurrence.width();
  const int blocks = recurrence.stages[0].blocks;
  const DType wide = acc_dtype(recurrence.dtype);
  // Each matrix is aligned, or torch's mm would take a slower path.
  constexpr int64_t kAlignment = 256;
  const int64_t block_bytes = round_up(checked_product({schedule.sequences, width, size_of(wide)}), kAlignment);
  const Buffer buffer(like, checked_product({3 + blocks, block_bytes}));
  char* next = buffer.data();
  const auto take = [&](DType dtype, int64_t count) {
    return Matrix{std::exchange(next, next + count * block_bytes), dtype, schedule.sequences, count * width,
                  count * width};
  };
  const Workspace workspace = {take(wide, 1), take(wide, 1), take(recurrence.dtype, recurrence.backward ? blocks : 1),
                               take(recurrence.dtype, recurrence.backward ? 1 : blocks)};
  for (int direction = 0; direction < recurrence.directions; ++direction) {
    Stepper(like, kernels, recurrence, direction, schedule, workspace).run();
  }
}

}  // namespace

Recurrence make_recurrence(const Tensor& like, const Anatomy& anatomy, const Timetable& timetable, int64_t width,
                           std::optional<int64_t> projection, bool backward) {
  const Stage second = projection ? Stage{1, *projection} : Stage{anatomy.input_blocks - anatomy.first_blocks, width};
  const int last_stage = second.blocks > 0 ? 1 : 0;
  const Stage first = {anatomy.first_blocks, width};
  return {backward, timetable.on_device(), dtype_of(like), current_stream(), last_stage, {first, second}, 1, {}};
}

void run(const Tensor& like, const Kernels& kernels, const Recurrence& recurrence, const Timetable& timetable) {
  if (recurrence.schedule.sequences == 0 || recurrence.width() == 0) {
    return;
  }
  if (!kernels.prefers_loop(recurrence)) {
    return run_steps(like, kernels, recurrence, timetable.on_host());
  }
  const Buffer buffer(like, kernels.loop_buffer_bytes(recurrence));
  kernels.run_loop(recurrence, buffer.data());
}

Matrix previous_states(const Recurrence& recurrence, const Walk& walk) {
  return walk.saved.col_range(walk.saved.cols - recurrence.state_width(), recurrence.state_width());
}

void weight_grad(const Tensor& like, const Matrix& operand, const Matrix& grad_product, const Matrix& grad) {
  if (grad.col_stride == 1) {
    matmul(like, operand.transposed(), grad_product, grad);
  } else {
    matmul(like, grad_product.transposed(), operand, grad.transposed());
  }
}

}  // namespace fusedops::recurrent
