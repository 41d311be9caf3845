// The CUDA kernel of one pass of a function, on the grid that grid.h describes.
//
// A thread keeps a scan's states, and the sums along its walk, in registers. A scan's backward first walks forwards
// and keeps the states before each segment of sqrt(T) steps. It then takes the segments from the last to the first:
// it runs each again to fill the history, and walks back through that.
#pragma once

#include <fusedops/detail/elementwise/passes.h>

#include <fusedops/detail/cuda/launch.cuh>
#include <fusedops/detail/elementwise/transfer.cuh>

namespace fusedops::detail::elementwise {

template <typename T, int Reads, int Writes>
struct GridCall {
  int rank;
  int states;
  unsigned integer_values;
  unsigned integer_results;
  int64_t columns;
  int64_t segment;
  T* history;  // [segment + segments, states, threads]: the rows of one segment, then the states before each
  GridAxis axes[kMaxAxes];
  Attribute attributes[kMaxAttributes];
  GridOperand reads[Reads];
  GridOperand writes[Writes];
};

template <typename Passes, Pass P, bool IsScan, typename T>
class Walker {
  using Number = NumberOf<T>;
  static constexpr int kValues = Passes::kValues;
  static constexpr int kResults = Passes::kResults;
  static constexpr int kReads = Passes::template kReads<P>;
  static constexpr int kWrites = Passes::template kWrites<P>;
  // The declaration says how many of these are states.
  static constexpr int kMostStates = kValues < kResults ? kValues : kResults;

 public:
  using Call = GridCall<T, kReads, kWrites>;
  static constexpr bool kWalksBack = IsScan && P == Pass::Backward;
  // Steps that are loaded together, as far as some 48 registers hold them. The other passes are there to be exact.
  static constexpr bool kIsCommon = sizeof(T) == 4 && (P == Pass::Forward || P == Pass::Backward);
  static constexpr int kSteps = !kIsCommon || kReads + kWrites > 24 ? 1 : kReads + kWrites > 12 ? 2 : 4;

  __device__ __forceinline__ Walker(const Call& call, int64_t column) : call_(call) {
    unsigned block = blockIdx.x;
    for (int axis = call.rank - 1; axis >= 0; block /= call.axes[axis--].parts) {
      const GridAxis& each = call.axes[axis];
      const int64_t part = block % each.parts;
      int64_t tile = part * each.span;
      if (axis > 0 && each.span > 1) {
        tile += column % each.span;
        column /= each.span;
      }
      const int64_t index = (tile << each.bits) + (threadIdx.x >> each.shift & ((1u << each.bits) - 1));
      if (axis > 0) {
        inside_ &= index < each.size;
      } else if (inside_ && index < each.size) {
        steps_ = min(((each.size - index - 1) >> each.bits) + 1, each.span);
      }
#pragma unroll
      for (int read = 0; read < kReads; ++read) {
        read_at_[read] += index * call.reads[read].strides[axis];
      }
#pragma unroll
      for (int write = 0; write < kWrites; ++write) {
        write_at_[write] +=
            (call.writes[write].summed_axes >> axis & 1 ? part : index) * call.writes[write].strides[axis];
      }
    }
  }

  __device__ __forceinline__ void run() {
#pragma unroll
    for (int write = 0; write < kWrites; ++write) {
      held_[write] = steps_ > 0 && !writes_integer(write) ? T(-0.0) : T(0);  // a sum of one term is that term, even -0
    }
#pragma unroll
    for (int read = 0; read < kReads; ++read) {
      if (is_carried(read)) {
        held_[carrier(read)] = initial(read);
      }
    }
    if constexpr (kWalksBack) {
      walk_back();
    } else {
      for (int64_t first = 0; first < call_.axes[0].span; first += kSteps) {
        advance(first, 0);
      }
    }
#pragma unroll
    for (int write = 0; write < kWrites; ++write) {
      if (call_.writes[write].data != nullptr && call_.writes[write].step == 0) {
        T value[] = {inside_ ? held_[write] : T(0)};
        emit(call_.writes[write], write_at_[write], inside_, value);
      }
    }
  }

 private:
  __device__ __forceinline__ bool is_state(int index) const {
    return IsScan && index >= 0 && index < kMostStates && index < call_.states;
  }

  __device__ __forceinline__ Number number(int read, T word) const {
    return Number::of_word(word, Passes::reads_integer(call_.integer_values, read));
  }

  template <Pass Of = P>
  __device__ __forceinline__ bool writes_integer(int write) const {
    return sizeof(T) == 8 && Passes::template writes_integer<Of>(call_.integer_results, write);
  }

  // Whether a read takes what the step before left in a write, and which write that is. See Nest::carried_from.
  __device__ __forceinline__ bool is_carried(int read) const {
    return is_state(kWalksBack ? read - kValues : read % kValues);
  }

  static __device__ __forceinline__ int carrier(int read) {
    return (kWalksBack ? read % kValues : read / kValues * kResults + read % kValues) % kWrites;
  }

  __device__ __forceinline__ T initial(int read) const {
    T value[1];
    fetch(call_.reads[read], read_at_[read], inside_, value);
    return value[0];
  }

  __device__ __forceinline__ int count_from(int64_t first) const {
    return static_cast<int>(max(min(steps_ - first, int64_t{kSteps}), int64_t{0}));
  }

  __device__ __forceinline__ void fetch_steps(int read, int64_t first, T (&values)[kSteps]) const {
    fetch(call_.reads[read], read_at_[read] + first * call_.reads[read].step, count_from(first), values);
  }

  __device__ __forceinline__ T& history(int64_t row, int state) const {
    return call_.history[((row * call_.states + state) * gridDim.x + blockIdx.x) * kBlockThreads + threadIdx.x];
  }

  // kSteps steps from `first` on, which is the history's `row`.
  __device__ __forceinline__ void advance(int64_t first, int64_t row) {
    const int count = count_from(first);
    T in[kReads][kSteps] = {};
    T out[kWrites][kSteps] = {};
#pragma unroll
    for (int read = 0; read < kReads; ++read) {
      if (kWalksBack && is_state(read)) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          in[read][step] = step < count ? history(row + step, read) : T(0);
        }
      } else if (!is_carried(read)) {
        fetch_steps(read, first, in[read]);
      }
    }
#pragma unroll
    for (int turn = 0; turn < kSteps; ++turn) {
      const int step = kWalksBack ? kSteps - 1 - turn : turn;
      if (step < count) {
        Number x[kReads];
        Number y[kWrites];
#pragma unroll
        for (int read = 0; read < kReads; ++read) {
          x[read] = number(read, is_carried(read) ? held_[carrier(read)] : in[read][step]);
        }
        Passes::template run<P>(x, y, call_.attributes);
#pragma unroll
        for (int write = 0; write < kWrites; ++write) {
          const T word = out[write][step] = y[write].word(writes_integer(write));
          const bool replaces = is_state(kWalksBack ? write : write % kResults);
          held_[write] = replaces ? word : add_words(writes_integer(write), held_[write], word);
        }
      }
    }
#pragma unroll
    for (int write = 0; write < kWrites; ++write) {
      if (const GridOperand& target = call_.writes[write]; target.data != nullptr && target.step != 0) {
        emit(target, write_at_[write] + first * target.step, count, out[write]);
      }
    }
  }

  // The same steps, for the states alone. With `row` at or above 0 they are kept from there on.
  __device__ __forceinline__ void replay(int64_t first, int64_t row, T (&states)[kMostStates]) const {
    T in[kValues][kSteps] = {};
#pragma unroll
    for (int read = 0; read < kValues; ++read) {
      if (!is_state(read)) {
        fetch_steps(read, first, in[read]);
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step < count_from(first)) {
        Number x[kValues];
        Number y[kResults];
#pragma unroll
        for (int read = 0; read < kValues; ++read) {
          const T word = is_state(read) ? states[read % kMostStates] : in[read][step];
          x[read] = number(read, word);
          if (is_state(read) && row >= 0) {
            history(row + step, read) = word;
          }
        }
        Passes::template run<Pass::Forward>(x, y, call_.attributes);
#pragma unroll
        for (int state = 0; state < kMostStates; ++state) {
          states[state] = y[state].word(writes_integer<Pass::Forward>(state));
        }
      }
    }
  }

  // Out through the segments and back again, in one loop so that `replay` is compiled once.
  __device__ __forceinline__ void walk_back() {
    const int64_t segment = call_.segment;
    const int64_t last = ceil_div(call_.axes[0].span, segment) - 1;
    T states[kMostStates];
#pragma unroll
    for (int state = 0; state < kMostStates; ++state) {
      states[state] = is_state(state) ? initial(state) : T(0);
    }
    for (int64_t turn = 0; turn <= 2 * last; ++turn) {
      const bool returning = turn >= last;
      const int64_t index = returning ? 2 * last - turn : turn;
#pragma unroll
      for (int state = 0; state < kMostStates; ++state) {
        if (is_state(state) && turn > last) {
          states[state] = history(segment + index, state);
        } else if (is_state(state)) {
          history(segment + index, state) = states[state];
        }
      }
      const int64_t rows = min(segment, call_.axes[0].span - index * segment);
      for (int64_t row = 0; row < rows; row += kSteps) {
        replay(index * segment + row, returning ? row : -1, states);
      }
      for (int64_t row = (rows - 1) / kSteps * kSteps; returning && row >= 0; row -= kSteps) {
        advance(index * segment + row, row);
      }
    }
  }

  const Call& call_;
  bool inside_ = true;  // whether this thread's column is in the nest
  int64_t steps_ = 0;   // how many of the block's steps are
  int64_t read_at_[kReads] = {};
  int64_t write_at_[kWrites] = {};
  T held_[kWrites];  // a state, or the sum along the walk
};

// Unless it is told that one block at a time will do, ptxas spills registers to make room for one more.
template <typename Walker>
__global__ void __launch_bounds__(kBlockThreads, 1) nest_kernel(const __grid_constant__ typename Walker::Call call) {
  for (int64_t column = 0; column < call.columns; ++column) {
    Walker(call, column).run();
  }
}

// With this many elements, one thread for each fills a GPU.
constexpr int64_t kManySums = 1 << 15;

template <typename Passes, Pass P, bool IsScan, typename T>
void launch_pass(const Nest& nest, Lend lend, void* stream) {
  using Kernel = Walker<Passes, P, IsScan, T>;
  const GridPlan plan(nest, cuda::device_limits().multiprocessors);
  typename Kernel::Call call = {};
  call.rank = nest.rank;
  call.states = nest.states;
  call.integer_values = nest.integer_values;
  call.integer_results = nest.integer_results;
  call.columns = plan.columns;
  std::copy_n(plan.axes, nest.rank, call.axes);
  std::copy_n(nest.attributes, Passes::kAttributes, call.attributes);
  if constexpr (Kernel::kWalksBack) {
    call.segment = round_up(int64_t(::sqrt(double(nest.sizes[0]))) + 1, Kernel::kSteps);
    const int64_t rows = call.segment + ceil_div(nest.sizes[0], call.segment);
    call.history = reinterpret_cast<T*>(lend(rows * nest.states * plan.blocks * kBlockThreads * sizeof(T), false));
  }
  for (int index = 0; index < nest.read_count; ++index) {
    call.reads[index] = plan.read(nest.reads[index]);
  }
  char* copies[kMaxWrites] = {};
  for (int index = 0; index < nest.write_count; ++index) {
    Operand write = nest.writes[index];
    const bool adds = plan.write(write).adds;
    if (write.data != nullptr && (adds || plan.copies_of(write) > 1)) {
      write.data = copies[index] = lend(plan.copies_of(write) * write.count * sizeof(T), adds);
      write.type = type_of_words<T>(write);
    }
    call.writes[index] = plan.write(write);
  }

  const size_t shared_bytes = Kernel::kSteps * kBlockThreads * sizeof(T);
  cuda::launch({nest.name, {plan.blocks}, kBlockThreads, shared_bytes, stream}, nest_kernel<Kernel>, call);
  for (int index = 0; index < nest.write_count; ++index) {
    if (const Operand& write = nest.writes[index]; copies[index] != nullptr) {
      const int bits = write.count < kManySums && plan.copies_of(write) >= cuda::kWarpSize ? kWarpBits : 0;
      cuda::launch({nest.name, {ceil_div(write.count << bits, kBlockThreads)}, kBlockThreads, 0, stream},
                   add_copies_kernel<T>, reinterpret_cast<const T*>(copies[index]), plan.copies_of(write), write.count,
                   bits, write.data, write.type, write.integer);
    }
  }
}

template <typename Passes, bool IsScan, typename T>
void run_on_cuda_in(const Nest& nest, Lend lend, void* stream) {
  if (nest.pass == Pass::Forward) {
    launch_pass<Passes, Pass::Forward, IsScan, T>(nest, lend, stream);
  } else if (nest.pass == Pass::Backward) {
    launch_pass<Passes, Pass::Backward, IsScan, T>(nest, lend, stream);
  } else if (nest.pass == Pass::Tangent) {
    launch_pass<Passes, Pass::Tangent, IsScan, T>(nest, lend, stream);
  } else if constexpr (!IsScan) {
    launch_pass<Passes, Pass::Second, IsScan, T>(nest, lend, stream);
  }
}

template <typename Passes, bool IsScan>
void run_on_cuda(Nest& nest, Lend lend, void* stream) {
  if (nest.is_double) {
    settle_integers(nest, Passes::template integer_results<double>);
    run_on_cuda_in<Passes, IsScan, double>(nest, lend, stream);
  } else {
    run_on_cuda_in<Passes, IsScan, float>(nest, lend, stream);
  }
}

}  // namespace fusedops::detail::elementwise
