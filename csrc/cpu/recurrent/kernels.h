// A cell's arithmetic on vectors of units.
#pragma once

#include <fusedops/detail/cpu/vec_memory.h>
#include <fusedops/detail/elementwise/activations.h>

#include "cpu/recurrent/loop.h"
#include "ops/recurrent/units.h"

namespace fusedops::recurrent {

// Units for which a task takes about as long as waking a thread does.
inline constexpr int64_t kUnitsPerWorker = 4096;

// A cell is a long chain of dependent instructions, so several vectors of units go through it side by side.
template <typename T, typename Count>
struct VectorLanes {
  using Value = decltype(cpu::load(static_cast<const T*>(nullptr), Count{}));

  int64_t unit;
  Count count;

  template <typename S>
  FUSEDOPS_INLINE Value load(const S* row) const {
    return cpu::load(row + unit, count);
  }

  template <typename S>
  FUSEDOPS_INLINE void store(S* row, Value value) const {
    cpu::store(row + unit, value, count);
  }

  template <Activation Kind>
  static FUSEDOPS_INLINE Value activate(Value x) {
    return evaluate<Kind>(x).value;
  }

  template <typename Function, typename... Values>
  static FUSEDOPS_INLINE Value each(Function function, const Values&... values) {
    return cpu::zip(function, values...);
  }
};

// The workspace's operand and product have elements of type W. The options are copies, which no store can change.
template <typename S, typename W, typename Cell>
__attribute__((flatten, noinline)) void run_portion(const Cell cell, const Recurrence& recurrence, const Task task,
                                                    const Workspace& workspace, const Portion portion) {
  using T = Acc<S>;
  const auto for_each_lanes = [&](auto body) {
    cpu::for_each_bundle<T, 1>(portion.units.size(), [&](int64_t index, auto count) {
      body(VectorLanes<T, decltype(count)>{portion.units.begin + index, count});
    });
  };
  for (int64_t index = portion.slots.begin; index < portion.slots.end; ++index) {
    const int64_t sequence = portion.first + index * portion.stride;
    const Slot<S, W> slot(workspace, index);
    if (task.kind != Task::kStep) {
      for_each_lanes([&](auto lanes) { start_or_finish(recurrence, task, sequence, slot, lanes); });
      continue;
    }
    const Row<S> row(recurrence, recurrence.walks[task.direction], task.stage,
                     recurrence.schedule.row(task.step, sequence));
    if (recurrence.backward) {
      for_each_lanes([&](auto lanes) { WorkspaceUnits(row, slot, lanes).backward(cell, task.stage); });
    } else {
      for_each_lanes([&](auto lanes) { WorkspaceUnits(row, slot, lanes).forward(cell, task.stage); });
    }
  }
}

template <typename Cell>
bool KernelsOf<Cell>::prefers_loop(const Recurrence& recurrence) const {
  return loop_pays(recurrence);
}

template <typename Cell>
int64_t KernelsOf<Cell>::loop_buffer_bytes(const Recurrence&) const {
  return 0;
}

template <typename Cell>
void KernelsOf<Cell>::run_loop(const Recurrence& recurrence, void*) const {
  const auto run = dispatch_dtype(
      recurrence.dtype, [](auto element) { return &run_portion<decltype(element), Acc<decltype(element)>, Cell>; });
  run_all_steps(recurrence, [&](const Task& task, const Workspace& workspace, const Portion& portion) {
    run(cell_, recurrence, task, workspace, portion);
  });
}

template <typename Cell>
void KernelsOf<Cell>::run_task(const Recurrence& recurrence, Task task, const Workspace& workspace) const {
  const auto run = dispatch_dtype(
      recurrence.dtype, [](auto element) { return &run_portion<decltype(element), decltype(element), Cell>; });
  const int64_t width = recurrence.stages[task.stage].width;
  cpu::parallel_for(workspace.state.rows, ceil_div(kUnitsPerWorker, width), [&](int64_t begin, int64_t end) {
    run(cell_, recurrence, task, workspace, {0, 1, {begin, end}, {0, width}});
  });
}

}  // namespace fusedops::recurrent
