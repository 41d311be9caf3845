// The cell's arithmetic on vectors of units.
#include "cpu/gru/stage.h"

#include <fusedops/detail/cpu/vec_math.h>
#include <fusedops/detail/cpu/vec_memory.h>

#include "ops/gru/cell.h"

namespace fusedops::gru {
namespace {

// Units for which a stage takes about as long as waking a thread does.
constexpr int64_t kUnitsPerWorker = 4096;

template <typename T, typename Count>
struct VectorLanes {
  using Value = cpu::Vec<T>;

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

  static FUSEDOPS_INLINE Value sigmoid(Value x) { return cpu::sigmoid(x); }
  static FUSEDOPS_INLINE Value tanh(Value x) { return cpu::tanh(x); }
};

template <typename S, typename W>
__attribute__((flatten)) void stage_typed(const Recurrence& recurrence, const Walk& walk, Stage stage, int64_t step,
                                          const Workspace& workspace, const Portion portion) {
  using T = Acc<S>;
  for (int64_t slot = portion.slots.begin; slot < portion.slots.end; ++slot) {
    const int64_t sequence = portion.first + slot * portion.stride;
    stage_sequence<S, W>(recurrence, walk, stage, step, sequence, workspace, slot, [&](auto body) {
      cpu::for_each_vector<T>(portion.units.size(), [&](int64_t index, auto count) {
        body(VectorLanes<T, decltype(count)>{portion.units.begin + index, count});
      });
    });
  }
}

}  // namespace

void stage_portion(const Recurrence& recurrence, const Walk& walk, Stage stage, int64_t step,
                   const Workspace& workspace, const Portion& portion) {
  dispatch_dtype(recurrence.dtype, [&](auto element) {
    using S = decltype(element);
    const auto run = workspace.product.dtype == recurrence.dtype ? stage_typed<S, S> : stage_typed<S, Acc<S>>;
    run(recurrence, walk, stage, step, workspace, portion);
  });
}

void run_stage(const Recurrence& recurrence, const Walk& walk, Stage stage, int64_t step, const Workspace& workspace) {
  cpu::parallel_for(workspace.state.rows, ceil_div(kUnitsPerWorker, recurrence.width), [&](int64_t begin, int64_t end) {
    stage_portion(recurrence, walk, stage, step, workspace, {0, 1, {begin, end}, {0, recurrence.width}});
  });
}

}  // namespace fusedops::gru
