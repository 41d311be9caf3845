// The forward of ops/gate_attention/kernels.h: for each block of queries, an online softmax over blocks of keys.
// Everything between the loads and the last store is in float, or double for float64.
#include "cpu/gate_attention/scores.h"

namespace fusedops::gate_attention {
namespace {

template <typename T>
class ForwardWorker {
 public:
  explicit ForwardWorker(const Attention& attention)
      : attention_(attention),
        scores_(attention),
        values_(attention.keys, attention.width),
        block_(kQueryBlock, key_stride<T>(std::min(attention.keys, kKeyBlock))),
        out_(kQueryBlock, width_stride<T>(attention.width)),
        gate_(kQueryBlock, out_.stride) {}

  void run(const Task& task) {
    scores_.start_task(task);
    values_.fill_from(key_side(attention_, attention_.v, task));
    for (int64_t query = task.queries.begin; query < task.queries.end; query += kQueryBlock) {
      const Range queries = {query, std::min(query + kQueryBlock, task.queries.end)};
      scores_.start_queries(task, queries);
      out_.clear();
      std::fill_n(max_, kQueryBlock, std::numeric_limits<T>::lowest());
      std::fill_n(sum_, kQueryBlock, T(0));
      for (int64_t key = 0; key < attention_.keys; key += kKeyBlock) {
        const Range keys = {key, std::min(key + kKeyBlock, attention_.keys)};
        score(queries, keys);
        exponentiate(queries.size(), keys);
        values_.add(queries.size(), keys, {block_[0], block_.stride}, out_);
      }
      finish(task, queries);
    }
  }

 private:
  // Leaves the scores in block_, and the maxima of their lanes in lanes_.
  __attribute__((noinline)) void score(Range queries, Range keys) {
    const Rows<T> block = {block_[0], block_.stride};
    Vec<T>* const maxima = lanes_;
    for (int64_t row = 0; row < round_up(queries.size(), kScoreRows); ++row) {
      maxima[row] = broadcast(max_[row]);
    }
    const auto keep = [=](int64_t row, int64_t col, auto& tile) __attribute__((always_inline)) {
      Vec<T> tile_maxima[kScoreRows];
      for_each_in_tile(tile, [&](int tile_row, int vector, Vec<T> score) __attribute__((always_inline)) {
        store(block[row + tile_row] + col + vector * kLanes<T>, score);
        tile_maxima[tile_row] = max(score, vector == 0 ? maxima[row + tile_row] : tile_maxima[tile_row]);
      });
      std::memcpy(maxima + row, tile_maxima, sizeof(tile_maxima));
    };
    scores_.for_each_tile(queries, keys, block, keep);
  }

  // Turns block_ into exp(score - max), and brings the running sums to the new maxima. A maximum starts at the lowest
  // finite number, so that hidden keys give exp(-inf) and never exp(-inf + inf).
  __attribute__((noinline)) void exponentiate(int64_t rows, Range keys) {
    alignas(kVectorBytes) T decay[kQueryBlock];
    for (int64_t row = 0; row < kQueryBlock; row += kLanes<T>) {
      const Vec<T> maxima = reduce_each(lanes_ + row, [](Vec<T> a, Vec<T> b) { return max(a, b); });
      store(decay + row, softmax_exp(load(max_ + row) - maxima));
      store(max_ + row, maxima);
    }
    const int64_t cols = keys.size();
    for (int64_t row = 0; row < rows; ++row) {
      T* const scores = block_[row];
      const T maximum = max_[row];
      Vec<T> sum = {};
#pragma GCC unroll 4
      for (int64_t col = 0; col < cols; col += kLanes<T>) {
        const Vec<T> weight = softmax_exp(load(scores + col) - maximum);
        store(scores + col, weight);
        sum += weight;
      }
      lanes_[row] = sum;
    }
    for (int64_t row = 0; row < kQueryBlock; row += kLanes<T>) {
      store(sum_ + row, fma(load(sum_ + row), load(decay + row), sum_each(lanes_ + row)));
    }
    if (keys.begin > 0) {
      scale_rows(out_, rows, [&](int64_t row) { return decay[row]; });
    }
  }

  void finish(const Task& task, Range queries) {
    const int64_t rows = queries.size();
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      const Vec<T> sum = load(sum_ + row);
      store(sum_ + row, sum == T(0) ? sum : T(1) / sum);
    }
    scale_rows(out_, rows, [&](int64_t row) { return sum_[row]; });
    if (attention_.gate) {
      gate_.fill_from(query_side(attention_, attention_.gate, task, queries));
      T* const out = out_[0];
      const T* const gate = gate_[0];
      for (int64_t index = 0; index < rows * out_.stride; index += kLanes<T>) {
        store(out + index, load(out + index) * sigmoid(load(gate + index)));
      }
    }
    out_.copy_to(query_side(attention_, attention_.out, task, queries));
    if (attention_.softmax) {
      T* const softmax = softmax_of<T>(attention_, task, queries.begin);
      for (int64_t row = 0; row < rows; ++row) {
        softmax[2 * row] = max_[row];
        softmax[2 * row + 1] = sum_[row];
      }
    }
  }

  const Attention& attention_;
  Scores<T> scores_;
  const WeightedSum<T> values_;
  const Buffer<T> block_;
  const Buffer<T> out_;
  const Buffer<T> gate_;
  Vec<T> lanes_[kQueryBlock] = {};  // for each query, a maximum or sum that is still spread over lanes
  T max_[kQueryBlock];
  T sum_[kQueryBlock];
};

}  // namespace

void forward(const Attention& attention, void*) {
  const Schedule schedule(attention);
  parallel_workers(schedule.workers, [&](int worker) {
    dispatch_acc(attention.dtype, [&](auto acc) {
      ForwardWorker<decltype(acc)> state(attention);
      const Range tasks = schedule.tasks_of(worker);
      for (int64_t index = tasks.begin; index < tasks.end; ++index) {
        state.run(schedule.tasks[index]);
      }
    });
  });
}

}  // namespace fusedops::gate_attention
