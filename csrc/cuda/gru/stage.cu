// The fused gate kernels that run between the products of a step, where the persistent kernel would be slower.
// ops/gru/kernels.h says what each stage does. A thread takes one unit of one sequence.
#include <fusedops/detail/cuda/launch.cuh>

#include "cuda/gru/lanes.cuh"

namespace fusedops::gru {
namespace {

constexpr int kThreads = 128;

template <class S>
__global__ void __launch_bounds__(kThreads)
    stage_kernel(const Recurrence recurrence, const Walk walk, Stage stage, int64_t step, const Workspace workspace) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t sequence = index / recurrence.width;
  if (sequence < workspace.state.rows) {
    const UnitLane<Acc<S>> lane = {index - sequence * recurrence.width};
    stage_sequence<S, S>(recurrence, walk, stage, step, sequence, workspace, sequence, [&](auto body) { body(lane); });
  }
}

}  // namespace

void run_stage(const Recurrence& recurrence, const Walk& walk, Stage stage, int64_t step, const Workspace& workspace) {
  const int64_t blocks = ceil_div(workspace.state.rows * recurrence.width, kThreads);
  dispatch_dtype(recurrence.dtype, [&](auto element) {
    cuda::launch({"gru stage", {blocks}, kThreads, 0, recurrence.stream}, stage_kernel<decltype(element)>, recurrence,
                 walk, stage, step, workspace);
  });
}

}  // namespace fusedops::gru
