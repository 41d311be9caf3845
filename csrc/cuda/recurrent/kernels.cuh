// Launches a cell's kernels: the persistent loop, or where that would be slower, a task between each two products.
#pragma once

#include "cuda/recurrent/loop.cuh"

namespace fusedops::recurrent {

constexpr int kTaskThreads = 128;

// A thread takes one unit of one sequence.
template <class Cell, class S>
__global__ void __launch_bounds__(kTaskThreads)
    task_kernel(const Cell cell, const Recurrence recurrence, const Task task, const Workspace workspace) {
  const int64_t width = recurrence.stages[task.stage].width;
  const int64_t index = int64_t{blockIdx.x} * kTaskThreads + threadIdx.x;
  const int64_t sequence = index / width;
  if (sequence >= workspace.state.rows) {
    return;
  }
  const UnitLane<Acc<S>> lane = {index - sequence * width};
  const Slot<S, S> slot(workspace, sequence);
  if (task.kind != Task::kStep) {
    return start_or_finish(recurrence, task, sequence, slot, lane);
  }
  const Row<S> row(recurrence, recurrence.walks[task.direction], task.stage,
                   recurrence.schedule.row(task.step, sequence));
  const WorkspaceUnits<S, S, UnitLane<Acc<S>>> unit(row, slot, lane);
  if (recurrence.backward) {
    unit.backward(cell, task.stage);
  } else {
    unit.forward(cell, task.stage);
  }
}

template <class Cell>
bool KernelsOf<Cell>::prefers_loop(const Recurrence& recurrence) const {
  return loop_pays(recurrence);
}

template <class Cell>
int64_t KernelsOf<Cell>::loop_buffer_bytes(const Recurrence& recurrence) const {
  return recurrence.directions * make_loop_plan(recurrence).layout.packed_size * size_of(recurrence.dtype);
}

template <class Cell>
void KernelsOf<Cell>::run_loop(const Recurrence& recurrence, void* buffer) const {
  const LoopPlan plan = make_loop_plan(recurrence);
  const BlockLayout& layout = plan.layout;
  const cuda::Grid pack_grid = {ceil_div(layout.packed_size, kPackThreads), recurrence.directions,
                                recurrence.last_stage + 1};
  const cuda::Grid loop_grid = {plan.blocks, recurrence.directions};
  dispatch_dtype(recurrence.dtype, [&](auto element) {
    using S = decltype(element);
    S* const packed = static_cast<S*>(buffer);
    cuda::launch({"recurrent pack", pack_grid, kPackThreads, 0, recurrence.stream}, pack_kernel<S>, recurrence, layout,
                 packed);
    cuda::launch({"recurrent loop", loop_grid, layout.threads, plan.shared_bytes, recurrence.stream},
                 recurrence.backward ? loop_kernel<Cell, S, true> : loop_kernel<Cell, S, false>, cell_, recurrence,
                 layout, packed);
  });
}

template <class Cell>
void KernelsOf<Cell>::run_task(const Recurrence& recurrence, Task task, const Workspace& workspace) const {
  const int64_t blocks = ceil_div(workspace.state.rows * recurrence.stages[task.stage].width, kTaskThreads);
  dispatch_dtype(recurrence.dtype, [&](auto element) {
    cuda::launch({"recurrent task", {blocks}, kTaskThreads, 0, recurrence.stream}, task_kernel<Cell, decltype(element)>,
                 cell_, recurrence, task, workspace);
  });
}

}  // namespace fusedops::recurrent
