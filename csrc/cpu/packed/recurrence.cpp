// torch's recurrent layers, forward only. With x and h the products of the input and of the state, and c the memory:
//   LSTM  i, f, g, o = x + h;  c = sigmoid(f) * c + sigmoid(i) * tanh(g);  state = projection(sigmoid(o) * tanh(c))
//   GRU   r, u = sigmoid(x + h);  n = tanh(x_n + r * h_n);  state = n + u * (state - n)
//   RNN   state = tanh(x + h), or relu
#include <fusedops/detail/cpu/pack.h>
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/elementwise/activations.h>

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
constexpr int64_t kCachedWeights = 1 << 17;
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
class Group {
 public:
  Group(const Recurrence& args, int64_t first, int64_t groups)
      : args_(args),
        first_(first),
        groups_(groups),
        size_(slots_below(args.schedule.sequences)),
        steps_(args.schedule.length(first)),
        chunk_steps_(std::clamp<int64_t>(steps_, 1, ceil_div(kChunkRows, size_))),
        units_(args.projection ? args.projection->weight.inputs : args.out.cols),
        state_(DType::kFloat32, size_, args.out.cols),
        memory_(DType::kFloat32, size_, args.first_memory.cols),
        unprojected_(DType::kFloat32, size_, args.projection ? units_ : 0),
        product_(DType::kFloat32, size_, args.from_state.weight.outputs),
        inputs_(args.input.dtype, chunk_steps_ * size_, args.input.cols),
        projected_(DType::kFloat32, chunk_steps_ * size_, args.from_input.weight.outputs) {}

  void run() const {
    copy_matrix(own_rows(args_.first_state, 0, size_), state_.matrix);
    copy_matrix(own_rows(args_.first_memory, 0, size_), memory_.matrix);
    for (int64_t begin = 0; begin < steps_; begin += chunk_steps_) {
      const int64_t end = std::min(begin + chunk_steps_, steps_);
      int64_t rows = 0;
      for (int64_t position = begin; position < end; ++position) {
        const Matrix input = rows_at(args_.input, position);
        copy_matrix(input, inputs_.matrix.row_range(rows, input.rows));
        rows += input.rows;
      }
      multiply(inputs_.matrix, args_.from_input, projected_.matrix, rows);
      rows = 0;
      for (int64_t position = begin; position < end; ++position) {
        const Matrix out = rows_at(args_.out, position);
        step(projected_.matrix.row_range(rows, out.rows), out);
        rows += out.rows;
      }
    }
    copy_matrix(state_.matrix, own_rows(args_.last_state, 0, size_));
    copy_matrix(memory_.matrix, own_rows(args_.last_memory, 0, size_));
  }

 private:
  int64_t slots_below(int64_t sequences) const { return ceil_div(sequences - first_, groups_); }

  Matrix own_rows(const Matrix& matrix, int64_t start, int64_t count) const {
    Matrix rows = matrix.row_range(start + first_, count);
    rows.row_stride *= groups_;
    return rows;
  }

  Matrix rows_at(const Matrix& matrix, int64_t position) const {
    const int64_t step = args_.reverse ? steps_ - 1 - position : position;
    return own_rows(matrix, args_.schedule.row(step, 0), slots_below(args_.schedule.active(step)));
  }

  static void multiply(const Matrix& input, const Layer& layer, const Matrix& out, int64_t rows) {
    gemm(input.row_range(0, rows), layer.weight, out.row_range(0, rows), {false, layer.bias});
  }

  void step(const Matrix& projected, const Matrix& out) const {
    multiply(state_.matrix, args_.from_state, product_.matrix, out.rows);
    const Matrix& result = args_.projection ? unprojected_.matrix : state_.matrix;
    for (int64_t row = 0; row < out.rows; ++row) {
      kCellSteps[int(args_.cell)](units_, projected.at<float>(row), product_.matrix.at<float>(row),
                                  memory_.matrix.at<float>(row), result.at<float>(row));
    }
    if (args_.projection) {
      multiply(result, *args_.projection, state_.matrix, out.rows);
    }
    copy_matrix(state_.matrix.row_range(0, out.rows), out);
  }

  const Recurrence& args_;
  int64_t first_;
  int64_t groups_;
  int64_t size_;
  int64_t steps_;
  int64_t chunk_steps_;
  int64_t units_;
  Block state_;
  Block memory_;
  Block unprojected_;
  Block product_;
  Block inputs_;
  Block projected_;
};

}  // namespace

void run(const Recurrence& args) {
  const int64_t sequences = args.schedule.sequences;
  if (sequences == 0) {
    return;
  }
  const int64_t weights = args.from_state.weight.outputs * args.from_state.weight.inputs;
  const int threads = worker_count(checked_product({args.out.rows, weights}), kWorkPerThread);
  const int64_t least_rows = weights <= kCachedWeights ? 1 : kLeastGroupRows;
  const int workers = int(std::clamp<int64_t>(sequences / least_rows, 1, threads));
  const int64_t groups = workers * ceil_div(sequences, workers * kMostGroupRows);
  parallel_workers(workers, [&](int worker) {
    for (int64_t first = worker; first < groups; first += workers) {
      Group(args, first, groups).run();
    }
  });
}

}  // namespace fusedops::packed
