// torch's recurrent layers, forward only. With x and h the products of the input and of the state, and c the memory:
//   LSTM  i, f, g, o = x + h;  c = sigmoid(f) * c + sigmoid(i) * tanh(g);  state = projection(sigmoid(o) * tanh(c))
//   GRU   r, u = sigmoid(x + h);  n = tanh(x_n + r * h_n);  state = n + u * (state - n)
//   RNN   state = tanh(x + h), or relu
#include <fusedops/detail/cpu/pack.h>
#include <fusedops/detail/cpu/team.h>
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/elementwise/activations.h>

#include <vector>

#include "cpu/packed/block.h"
#include "ops/packed/kernels.h"

namespace fusedops::packed {
namespace {

using namespace cpu;

// A group's state and products stay in L2 up to so many sequences.
constexpr int64_t kMostGroupRows = 96;
// The input is projected about so many rows at a time, just before the steps that read them.
constexpr int64_t kChunkRows = 192;
// With fewer sequences for each thread, the threads share each product instead, unless the weight stays in L2.
constexpr int64_t kLeastGroupRows = 6;
constexpr int64_t kCachedBytes = 512 << 10;
// Reading this much of a weight takes longer than a team needs to meet.
constexpr int64_t kLeastSliceBytes = 96 << 10;
// A weight is read in pieces of about this size, cut at whole tiles.
constexpr int64_t kPieceBytes = 256 << 10;
constexpr int64_t kCutOutputs = 4 * kPanelOutputs;
// Multiply-adds that take about as long as waking a thread.
constexpr int64_t kWorkPerThread = 1 << 18;

template <Activation Kind, typename V>
FUSEDOPS_INLINE V apply(const V& v) {
  return evaluate<Kind>(v).value;
}

// One sequence's step. `state` holds the GRU's old state, and gets what the cell gives.
template <Cell Kind>
__attribute__((flatten)) void step_row(int64_t units, const float* x, const float* h, float* memory, float* state) {
  constexpr Activation kSigmoid = Activation::kSigmoid;
  constexpr Activation kTanh = Activation::kTanh;
  for_each_bundle<float>(units, [=](int64_t unit, auto count) __attribute__((always_inline)) {
    const auto gate = [=](const float* gates, int index) { return load(gates + index * units + unit, count); };
    const auto sum = [=](int index) { return gate(x, index) + gate(h, index); };
    if constexpr (Kind == Cell::kLstm) {
      const auto kept = apply<kSigmoid>(sum(1)) * load(memory + unit, count);
      const auto fresh = fma(apply<kSigmoid>(sum(0)), apply<kTanh>(sum(2)), kept);
      store(memory + unit, fresh, count);
      store(state + unit, apply<kSigmoid>(sum(3)) * apply<kTanh>(fresh), count);
    } else if constexpr (Kind == Cell::kGru) {
      const auto candidate = apply<kTanh>(fma(apply<kSigmoid>(sum(0)), gate(h, 2), gate(x, 2)));
      store(state + unit, fma(apply<kSigmoid>(sum(1)), load(state + unit, count) - candidate, candidate), count);
    } else {
      constexpr Activation kActivation = Kind == Cell::kTanh ? kTanh : Activation::kRelu;
      store(state + unit, apply<kActivation>(sum(0)), count);
    }
  });
}

// In the order of Cell.
constexpr decltype(&step_row<Cell::kLstm>) kCellSteps[] = {step_row<Cell::kLstm>, step_row<Cell::kGru>,
                                                           step_row<Cell::kTanh>, step_row<Cell::kRelu>};

// Every `groups`th sequence from `first` on, which gives ragged groups nearly equal work.
//
// A team of threads may share it. Each then forms a slice of a step's product, and after they have met, runs the whole
// cell on a state of its own, which is quicker than meeting again.
class Group {
 public:
  Group(const Recurrence& args, int64_t first, int64_t groups, int slices)
      : args_(args),
        first_(first),
        groups_(groups),
        slices_(slices),
        size_(slots_below(args.schedule.sequences)),
        steps_(args.schedule.length(first)),
        chunk_steps_(std::clamp<int64_t>(steps_, 1, ceil_div(kChunkRows, size_))),
        units_(args.projection ? args.projection->weight.inputs : args.out.cols),
        state_(DType::kFloat32, slices * size_, args.out.cols),
        memory_(DType::kFloat32, slices * size_, args.first_memory.cols),
        unprojected_(DType::kFloat32, slices * size_, args.projection ? units_ : 0),
        products_(DType::kFloat32, 2 * size_, args.from_state.weight.outputs),
        inputs_(args.input.dtype, chunk_steps_ * size_, args.input.cols),
        projected_(DType::kFloat32, chunk_steps_ * size_, args.from_input.weight.outputs) {}

  void run() const {
    for (int slice = 0; slice < slices_; ++slice) {
      copy_matrix(own_rows(args_.first_state, 0, size_), part(state_, slice, size_));
      copy_matrix(own_rows(args_.first_memory, 0, size_), part(memory_, slice, size_));
    }
    for (int64_t begin = 0; begin < steps_; begin += chunk_steps_) {
      run_chunk(begin, std::min(chunk_steps_, steps_ - begin));
    }
    copy_matrix(part(state_, 0, size_), own_rows(args_.last_state, 0, size_));
    copy_matrix(part(memory_, 0, size_), own_rows(args_.last_memory, 0, size_));
  }

 private:
  int64_t slots_below(int64_t sequences) const { return ceil_div(sequences - first_, groups_); }

  Matrix part(const Block& block, int64_t index, int64_t rows) const {
    return block.matrix.row_range(index * size_, rows);
  }

  Matrix own_rows(const Matrix& matrix, int64_t start, int64_t count) const {
    Matrix rows = matrix.row_range(start + first_, count);
    rows.row_stride *= groups_;
    return rows;
  }

  Matrix rows_at(const Matrix& matrix, int64_t position) const {
    const int64_t step = args_.reverse ? steps_ - 1 - position : position;
    return own_rows(matrix, args_.schedule.row(step, 0), slots_below(args_.schedule.active(step)));
  }

  void run_chunk(int64_t begin, int64_t steps) const {
    int64_t starts[kChunkRows + 1] = {};  // of each step's rows in the chunk
    for (int64_t index = 0; index < steps; ++index) {
      const Matrix input = rows_at(args_.input, begin + index);
      copy_matrix(input, inputs_.matrix.row_range(starts[index], input.rows));
      starts[index + 1] = starts[index] + input.rows;
    }
    gemm(inputs_.matrix.row_range(0, starts[steps]), args_.from_input.weight,
         projected_.matrix.row_range(0, starts[steps]), {false, args_.from_input.bias});
    const auto run_phase = [&](int64_t phase, int slice) {
      if (phase > 0) {
        run_cell(begin + phase - 1, slice, starts[phase - 1]);
      }
      if (phase < steps) {
        multiply(begin + phase, slice, starts[phase + 1] - starts[phase]);
      }
    };
    std::vector<SliceProgress> progress(slices_);
    parallel_workers(slices_, [&](int member) { run_in_team(progress.data(), slices_, member, steps + 1, run_phase); });
  }

  // Odd steps go through the weight from its end, and so begin with what the step before left in the cache.
  void multiply(int64_t position, int slice, int64_t rows) const {
    const auto& [weight, bias] = args_.from_state;
    const Range mine = share(weight.outputs, slice, slices_, kCutOutputs);
    const int64_t panel_bytes = packed_bytes(weight.format, kPanelOutputs, weight.inputs);
    const int64_t pieces = ceil_div(ceil_div(mine.size(), kPanelOutputs) * panel_bytes, kPieceBytes);
    for (int64_t index = 0; index < pieces; ++index) {
      const Range piece = share(mine.size(), position % 2 ? pieces - 1 - index : index, pieces, kCutOutputs);
      const int64_t first = mine.begin + piece.begin;
      const char* const data = static_cast<const char*>(weight.data) + first / kPanelOutputs * panel_bytes;
      gemm(part(state_, slice, rows), PackedWeight{weight.format, data, piece.size(), weight.inputs},
           part(products_, position % 2, rows).col_range(first, piece.size()),
           {false, bias.col_range(first, piece.size())});
    }
  }

  void run_cell(int64_t position, int slice, int64_t first_projected) const {
    const Matrix out = rows_at(args_.out, position);
    const Matrix state = part(state_, slice, out.rows);
    const Matrix memory = part(memory_, slice, out.rows);
    const Matrix product = part(products_, position % 2, out.rows);
    const Matrix result = args_.projection ? part(unprojected_, slice, out.rows) : state;
    for (int64_t row = 0; row < out.rows; ++row) {
      kCellSteps[int(args_.cell)](units_, projected_.matrix.at<float>(first_projected + row), product.at<float>(row),
                                  memory.at<float>(row), result.at<float>(row));
    }
    if (args_.projection) {
      gemm(result, args_.projection->weight, state);
    }
    if (slice == 0) {
      copy_matrix(state, out);
    }
  }

  const Recurrence& args_;
  int64_t first_;
  int64_t groups_;
  int slices_;
  int64_t size_;
  int64_t steps_;
  int64_t chunk_steps_;
  int64_t units_;
  Block state_;  // these three have a part for each slice
  Block memory_;
  Block unprojected_;
  Block products_;  // two, which take turns
  Block inputs_;
  Block projected_;
};

}  // namespace

void run(const Recurrence& args) {
  const int64_t sequences = args.schedule.sequences;
  if (sequences == 0) {
    return;
  }
  const PackedWeight& weight = args.from_state.weight;
  const int64_t bytes = packed_bytes(weight.format, weight.outputs, weight.inputs);
  const int64_t work = checked_product({args.out.rows + kLeastGroupRows, weight.outputs, weight.inputs});
  const int threads = worker_count(work, kWorkPerThread);
  const int64_t least_rows = bytes <= kCachedBytes ? 1 : kLeastGroupRows;
  const int workers = int(std::clamp<int64_t>(sequences / least_rows, 1, threads));
  const int slices = int(std::clamp<int64_t>(bytes / kLeastSliceBytes, 1, threads));
  if (slices > workers && sequences <= kMostGroupRows) {
    return Group(args, 0, 1, slices).run();
  }
  const int64_t groups = workers * ceil_div(sequences, workers * kMostGroupRows);
  parallel_workers(workers, [&](int worker) {
    for (int64_t first = worker; first < groups; first += workers) {
      Group(args, first, groups, 1).run();
    }
  });
}

}  // namespace fusedops::packed
