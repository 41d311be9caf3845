// The GRU's whole time loop in one persistent kernel, forward or backward. ops/gru/kernels.h has the formulas.
//
// A thread block takes up to 4 neighbouring sequences of one direction through all their steps, so blocks never wait
// for each other. Each unit of each sequence has a thread, which keeps its state in a register in the accumulation
// type; between those threads' stages, all threads form the recurrent products (products.cuh).
#include <algorithm>

#include <fusedops/detail/cuda/launch.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

#include "cuda/gru/lanes.cuh"
#include "cuda/gru/products.cuh"

namespace fusedops::gru {
namespace {

// Leaves each thread 128 registers.
constexpr int kMostThreads = 512;
constexpr int kMostSequences = 4;
constexpr int kLeastDepthsPerSplit = 8;
constexpr int kPackThreads = 256;

// An estimate of one step, in clock cycles.
constexpr int64_t kSharedBytesPerCycle = 128;
constexpr int64_t kL2BytesPerCycle = 48;
constexpr int64_t kStageCycles = 800;
constexpr int64_t kLaunchedStepCycles = 20000;  // a product and a stage kernel, bound by their launches

// Reads elements as they lie. Widening at once would stall the thread until they arrive.
template <class S>
struct EarlyLane {
  using Value = S;

  int unit;

  __device__ __forceinline__ S load(const S* row) const { return row[unit]; }
};

template <class S>
__device__ __forceinline__ Blocks<Acc<S>> widen(const Blocks<S>& blocks) {
  return {cuda::widen(blocks.reset), cuda::widen(blocks.update), cuda::widen(blocks.candidate)};
}

template <class S>
__device__ __forceinline__ Record<Acc<S>> widen(const Record<S>& saved) {
  return {widen(saved.gates), cuda::widen(saved.inner), cuda::widen(saved.previous), cuda::widen(saved.grad_out)};
}

// The unit of a sequence that this thread looks after, if any.
template <class S>
class Unit {
 public:
  using T = Acc<S>;

  __device__ __forceinline__ Unit(const Recurrence& recurrence, const Walk& walk, const BlockLayout& layout,
                                  const S* packed)
      : recurrence_(recurrence),
        walk_(walk),
        products_(layout, packed),
        width_(layout.width),
        slot_(threadIdx.x / width_),
        unit_(threadIdx.x % width_),
        sequence_(int64_t{blockIdx.x} * layout.sequences + slot_),
        exists_(slot_ < layout.sequences && sequence_ < recurrence.schedule.sequences),
        steps_(recurrence.schedule.length(sequence_ - slot_)),
        length_(exists_ ? recurrence.schedule.length(sequence_) : 0),
        state_(exists_ && walk.start ? lane().load(row_of(walk.start)) : 0) {}

  __device__ __forceinline__ void walk_forward() {
    const bool reset_after = recurrence_.cell.reset_after;
    if (exists_) {
      lane().store(products_.operand(slot_), state_);
    }
    for (int64_t position = 0; position < steps_; ++position) {
      const bool live = is_live(position);
      const Row<S> row = row_at(position, live);
      const Inputs<S> early = live ? row.read_inputs(EarlyLane<S>{unit_}) : Inputs<S>{};
      Gates<T> gates = {};
#pragma unroll 1
      for (int stage = reset_after; stage < 2; ++stage) {
        const BlockRange blocks = multiply(stage == 0 ? Stage::kReset : Stage::kBlend, 0);
        if (!live) {
          continue;
        }
        const Inputs<T> inputs = {widen(early.projected), widen(early.bias)};
        const T candidate = stage == 1 ? products_.result(blocks, kCandidateBlock, slot_, unit_) : 0;
        if (blocks.begin == 0) {
          const int reset_block = recurrence_.cell.reset_first ? 0 : 1;
          const Blocks<T> product = {products_.result(blocks, reset_block, slot_, unit_),
                                     products_.result(blocks, 1 - reset_block, slot_, unit_), candidate};
          gates = row.open_gates(lane(), inputs, product, state_);
        }
        if (stage == 1) {
          const T recurrent = reset_after ? gates.scaled : candidate + inputs.bias.candidate;
          state_ = row.blend(lane(), inputs, gates.update, recurrent, state_);
        }
        lane().store(products_.operand(slot_), stage == 1 ? state_ : gates.inner);
      }
    }
  }

  // A blend follows the products of the step before it, so one more round comes after the last step.
  __device__ __forceinline__ void walk_backward() {
    const int stages = recurrence_.cell.reset_after ? 1 : 2;
    bool was_live = false;
    for (int64_t position = 0; position <= steps_; ++position) {
      const bool live = position < steps_ && is_live(position);
      const Row<S> row = row_at(position, live);
      const Record<S> early = live ? row.read_saved(EarlyLane<S>{unit_}) : Record<S>{};
#pragma unroll 1
      for (int stage = 0; stage < (position < steps_ ? stages : 1); ++stage) {
        T product = 0;
        if (position > 0 || stage > 0) {
          const BlockRange blocks = multiply(stage == 0 ? Stage::kBlend : Stage::kReset, width_);
          for (int block = blocks.begin; block < blocks.end && (stage == 0 ? was_live : live); ++block) {
            product += products_.result(blocks, block, slot_, unit_);
          }
        }
        if (!live) {
          state_ += product;
        } else if (stage == 0) {
          state_ = row.blend_grad(lane(), widen(early), state_ + product, products_.operand(slot_));
        } else {
          state_ += row.reset_grad(lane(), widen(early), product, products_.operand(slot_));
        }
      }
      was_live = live;
    }
  }

  __device__ __forceinline__ void finish() const {
    if (exists_ && walk_.end) {
      lane().store(row_of(walk_.end), state_);
    }
  }

 private:
  __device__ __forceinline__ UnitLane<T> lane() const { return {unit_}; }

  __device__ __forceinline__ S* row_of(const Matrix& states) const {
    return states.at<S>(recurrence_.schedule.origin(sequence_));
  }

  __device__ __forceinline__ bool is_live(int64_t position) const { return walk_.step(position, steps_) < length_; }

  __device__ __forceinline__ Row<S> row_at(int64_t position, bool live) const {
    return {recurrence_.cell, walk_, live ? recurrence_.schedule.row(walk_.step(position, steps_), sequence_) : 0};
  }

  __device__ __forceinline__ BlockRange multiply(Stage next, int operand_step) const {
    const BlockRange blocks = blocks_before(recurrence_, next);
    __syncthreads();
    products_.multiply(blocks, operand_step);
    __syncthreads();
    return blocks;
  }

  const Recurrence& recurrence_;
  const Walk& walk_;
  const BlockProducts<S> products_;
  const int width_;
  const int slot_;
  const int unit_;
  const int64_t sequence_;
  const bool exists_;
  const int64_t steps_;  // of the block's longest sequence
  const int64_t length_;
  T state_;
};

template <class S, bool Backward>
__global__ void __launch_bounds__(kMostThreads, 1)
    loop_kernel(const Recurrence recurrence, const BlockLayout layout, const S* packed) {
  const int direction = blockIdx.y;
  Unit<S> unit(recurrence, recurrence.walks[direction], layout,
               packed + direction * layout.width * layout.depth_size());
  if constexpr (Backward) {
    unit.walk_backward();
  } else {
    unit.walk_forward();
  }
  unit.finish();
}

// Lays the weights out as products.cuh describes, each block transposed for the backward pass.
template <class S>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const Recurrence recurrence, const BlockLayout layout, S* packed) {
  const int size = layout.width * layout.depth_size();
  const int index = blockIdx.x * kPackThreads + threadIdx.x;
  if (index < size) {
    const int depth = index / layout.depth_size();
    const int col = index % layout.padded_width;
    const Matrix weight = recurrence.walks[blockIdx.y].weight(index / layout.padded_width % 3);
    const S* const source = recurrence.backward ? weight.at<S>(col, depth) : weight.at<S>(depth, col);
    packed[blockIdx.y * size + index] = col < layout.width ? *source : S{};
  }
}

struct Plan {
  BlockLayout layout;
  int64_t blocks;  // in each direction
  size_t shared_bytes;
  int64_t step_cycles;
};

// The width must be at most kMostThreads.
Plan make_plan(const Recurrence& recurrence) {
  const cuda::DeviceLimits limits = cuda::device_limits();
  const int element_bytes = int(size_of(recurrence.dtype));
  const int packet_cols = cuda::kVectorBytes / element_bytes;
  const auto blocks_of = [&](int sequences) { return ceil_div(recurrence.schedule.sequences, sequences); };

  BlockLayout layout = {};
  layout.width = int(recurrence.width);
  layout.padded_width = int(round_up(layout.width, packet_cols));
  // Sequences share a block only once every multiprocessor has one.
  layout.sequences = 1;
  while (layout.sequences < kMostSequences && 2 * layout.sequences * layout.width <= kMostThreads &&
         blocks_of(layout.sequences) * recurrence.directions > limits.multiprocessors) {
    layout.sequences *= 2;
  }
  const int packets = layout.padded_width / packet_cols;
  const int most_splits = std::clamp(layout.width / kLeastDepthsPerSplit, 1, kMostSplits);
  int parts = 0;
  for (int blocks = 1; blocks <= 3; ++blocks) {
    layout.splits[blocks - 1] = std::clamp(kMostThreads / (blocks * packets), 1, most_splits);
    parts = std::max(parts, blocks * layout.splits[blocks - 1]);
  }
  layout.threads = int(round_up(std::max(parts * packets, layout.sequences * layout.width), cuda::kWarpSize));
  layout.partial_size = parts * layout.sequences * layout.padded_width;

  const int64_t other_bytes =
      (layout.partial_size + layout.sequences * 3 * layout.width) * size_of(acc_dtype(recurrence.dtype));
  const int64_t depth_bytes = layout.depth_size() * element_bytes;
  layout.resident_depths =
      int(std::min<int64_t>((int64_t(limits.shared_bytes_per_block) - other_bytes) / depth_bytes, layout.width));
  const int64_t resident_bytes = layout.resident_depths * depth_bytes;
  const int64_t streamed_bytes = (layout.width - layout.resident_depths) * depth_bytes;

  const int64_t blocks = blocks_of(layout.sequences);
  const int64_t waves = ceil_div(blocks * recurrence.directions, limits.multiprocessors);
  const int64_t cycles = kStageCycles + resident_bytes / kSharedBytesPerCycle + streamed_bytes / kL2BytesPerCycle;
  return {layout, blocks, size_t(resident_bytes + other_bytes), waves * cycles};
}

}  // namespace

bool prefers_loop(const Recurrence& recurrence) {
  if (recurrence.width > kMostThreads) {
    return false;
  }
  const Plan plan = make_plan(recurrence);
  const int64_t launched_steps = recurrence.directions * (recurrence.cell.reset_after ? 1 : 2);
  return plan.layout.threads <= kMostThreads && plan.step_cycles <= launched_steps * kLaunchedStepCycles;
}

int64_t loop_buffer_bytes(const Recurrence& recurrence) {
  const BlockLayout layout = make_plan(recurrence).layout;
  return recurrence.directions * layout.width * layout.depth_size() * size_of(recurrence.dtype);
}

void run_loop(const Recurrence& recurrence, void* buffer) {
  const Plan plan = make_plan(recurrence);
  const BlockLayout& layout = plan.layout;
  dispatch_dtype(recurrence.dtype, [&](auto element) {
    using S = decltype(element);
    S* const packed = static_cast<S*>(buffer);
    const cuda::Grid pack_grid = {ceil_div(layout.width * layout.depth_size(), kPackThreads), recurrence.directions};
    cuda::launch({"gru pack", pack_grid, kPackThreads, 0, recurrence.stream}, pack_kernel<S>, recurrence, layout,
                 packed);
    cuda::launch(
        {"gru loop", {plan.blocks, recurrence.directions}, layout.threads, plan.shared_bytes, recurrence.stream},
        recurrence.backward ? loop_kernel<S, true> : loop_kernel<S, false>, recurrence, layout, packed);
  });
}

}  // namespace fusedops::gru
