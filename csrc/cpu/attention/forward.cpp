// The forward of ops/attention/kernels.h: for each block of queries, an online softmax over blocks of keys.
// The softmax and every sum are in float, or double for float64.
#include <fusedops/detail/cpu/dropout_mask.h>

#include <array>
#include <optional>

#include "cpu/attention/few_queries.h"
#include "cpu/attention/scores.h"

namespace fusedops::attention {
namespace {

// Where the keys come in spans, this many queries go through each before the next, which repays packing it again.
constexpr int64_t kSpanQueries = 16 * kQueryBlock;

template <typename T>
class ForwardWorker {
 public:
  // It holds `span` keys at a time.
  ForwardWorker(const Attention& attention, int64_t span)
      : attention_(attention),
        span_(span),
        group_(span < attention.keys ? kSpanQueries : attention.queries),
        scores_(attention, span),
        v_(scores_.narrow() ? 0 : span, width_stride<T>(attention, attention.value_width()), scores_.paired()),
        narrow_v_(scores_.narrow() ? span : 0),
        block_(kQueryBlock, key_stride<T>(std::min(span, kKeyBlock))),
        out_(kQueryBlock, width_stride<T>(attention, attention.value_width())),
        gate_(kQueryBlock, out_.stride),
        parked_(span < attention.keys ? kSpanQueries * (out_.stride + 2) : 0),
        mask_(attention.dropout, kKeyBlock) {
    clear_all(scores_, v_, narrow_v_, block_, gate_);
  }

  // `next` is the worker's next task, or null.
  void run(const Task& task, const Task* next) {
    for (std::optional<Task> piece = piece_of(task, task.queries.begin, 0); piece;) {
      std::optional<Task> following;
      if (piece->keys.end < attention_.keys) {
        following = piece_of(task, piece->queries.begin, piece->keys.end);
      } else if (piece->queries.end < task.queries.end) {
        following = piece_of(task, piece->queries.end, 0);
      }
      run_piece(*piece, following ? following
                        : next    ? std::optional(piece_of(*next, next->queries.begin, 0))
                                  : std::nullopt);
      piece = following;
    }
  }

 private:
  Task piece_of(const Task& task, int64_t query, int64_t key) const {
    return {task.row,
            task.head,
            {query, std::min(query + group_, task.queries.end)},
            {key, std::min(key + span_, attention_.keys)}};
  }

  void run_piece(const Task& task, const std::optional<Task>& next) {
    if (!scores_.holds_keys_of(task)) {
      if (task.keys.size() < span_) {
        clear_all(scores_, v_, narrow_v_);
      }
      const Matrix v = key_side(attention_, attention_.v, task);
      scores_.narrow() ? narrow_v_.fill_from(v) : v_.fill_from(v);
    }
    scores_.start_task(task);
    for (int64_t query = task.queries.begin; query < task.queries.end; query += kQueryBlock) {
      const Range queries = {query, std::min(query + kQueryBlock, task.queries.end)};
      scores_.start_queries(task, queries);
      const Upcoming upcoming(attention_, task, next ? &*next : nullptr, queries, lookahead_);
      for (const Heads* array : {&attention_.q, &attention_.gate, &attention_.out}) {
        upcoming.queries_of(*array);
      }
      upcoming.next_keys_of(attention_.k);
      upcoming.next_keys_of(attention_.v);
      task.keys.begin == 0 ? start_sums() : resume_sums(query - task.queries.begin);
      for (int64_t key = 0; key < task.keys.size(); key += kKeyBlock) {
        const Range keys = scores_.visible(queries, {key, std::min(key + kKeyBlock, task.keys.size())});
        if (keys.size() == 0) {
          continue;
        }
        const bool begun = task.keys.begin + key > 0;
        if (scores_.narrow()) {
          score_narrow(queries, keys);
          raise_maxima(queries.size(), begun);
          attend_narrow(queries.size(), keys);
        } else {
          score(queries, keys);
          raise_maxima(queries.size(), begun);
          exponentiate(queries.size(), keys);
          if (attention_.dropout.drops()) {
            drop(task, queries, keys);
          }
          add_weighted<T>(queries.size(), keys, {block_[0], block_.stride}, v_, out_, lookahead_);
        }
        for (int64_t row = 0; row < kQueryBlock; row += kLanes<T>) {
          store(sum_ + row, load(sum_ + row) + sum_each(lanes_ + row));
        }
      }
      task.keys.end == attention_.keys ? finish(task, queries) : park_sums(query - task.queries.begin);
    }
  }

  void start_sums() {
    out_.clear();
    std::fill_n(max_, kQueryBlock, std::numeric_limits<T>::lowest());
    std::fill_n(sum_, kQueryBlock, T(0));
  }

  // `row` is the block's place in its group of queries.
  void park_sums(int64_t row) const {
    T* const parked = &parked_[row * (out_.stride + 2)];
    std::copy_n(max_, kQueryBlock, parked);
    std::copy_n(sum_, kQueryBlock, parked + kQueryBlock);
    std::copy_n(out_[0], kQueryBlock * out_.stride, parked + 2 * kQueryBlock);
  }

  void resume_sums(int64_t row) {
    const T* const parked = &parked_[row * (out_.stride + 2)];
    std::copy_n(parked, kQueryBlock, max_);
    std::copy_n(parked + kQueryBlock, kQueryBlock, sum_);
    std::copy_n(parked + 2 * kQueryBlock, kQueryBlock * out_.stride, out_[0]);
  }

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

  __attribute__((noinline)) void score_narrow(Range queries, Range keys) {
    const Rows<const T> pair_bias = scores_.pair_biases(queries, keys, {block_[0], block_.stride});
    // Two queries share each load of the keys. An odd one out is paired with itself.
    for (int64_t row = 0; row < queries.size(); row += 2) {
      const int64_t other = std::min(row + 1, queries.size() - 1);
      const NarrowScores<T> first = scores_.of_row(row, keys, pair_bias[row]);
      const NarrowScores<T> second = scores_.of_row(other, keys, pair_bias[other]);
      T* const scores[] = {block_[row], block_[other]};
      Vec<T> maxima[] = {broadcast(max_[row]), broadcast(max_[other])};
      for_each_padded_bundle<T>(keys.size(), [&](int64_t key, auto count) __attribute__((always_inline)) {
        const auto products = first.q.dot_beside(first.k, second.q, first.k, key, count);
        const std::array pair = {first.biased(products.first, key, count), second.biased(products.second, key, count)};
        FUSEDOPS_UNROLL
        for (int index = 0; index < 2; ++index) {
          store(scores[index] + key, pair[index]);
          maxima[index] = max(fold_parts(pair[index], max<Vec<T>>), maxima[index]);
        }
      });
      lanes_[row] = maxima[0];
      lanes_[other] = maxima[1];
      lookahead_.fetch_next(2 * kNarrowFetches);
    }
  }

  // Brings the running sums to the maxima in lanes_. A maximum starts at the lowest finite number, so that hidden keys
  // give exp(-inf) and never exp(-inf + inf).
  void raise_maxima(int64_t rows, bool begun) {
    alignas(kVectorBytes) T decay[kQueryBlock];
    for (int64_t row = 0; row < kQueryBlock; row += kLanes<T>) {
      const Vec<T> maxima = reduce_each(lanes_ + row, [](Vec<T> a, Vec<T> b) { return max(a, b); });
      store(decay + row, softmax_exp(load(max_ + row) - maxima));
      store(max_ + row, maxima);
      store(sum_ + row, load(sum_ + row) * load(decay + row));
    }
    if (begun) {
      scale_rows(out_, rows, [&](int64_t row) { return decay[row]; });
    }
  }

  // Turns block_ into exp(score - max), and leaves the sums of its lanes in lanes_.
  __attribute__((noinline)) void exponentiate(int64_t rows, Range keys) {
    for (int64_t row = 0; row < rows; ++row) {
      T* const scores = block_[row];
      const T maximum = max_[row];
      Vec<T> sum = {};
      for_each_padded_bundle<T>(keys.size(), [&](int64_t key, auto count) __attribute__((always_inline)) {
        const auto weight = softmax_exp(load(scores + key, count) - maximum);
        store(scores + key, weight);
        sum += sum_parts(weight);
      });
      lanes_[row] = sum;
    }
  }

  __attribute__((noinline)) void drop(const Task& task, Range queries, Range keys) const {
    const int64_t first = score_row(attention_, task, queries.begin, attention_.first_row);
    for (int64_t row = 0; row < queries.size(); ++row) {
      const auto factors = mask_.draw(first + row, task.keys.begin + keys.begin, keys.size());
      T* const weights = block_[row];
      for (int64_t key = 0; key < keys.size(); key += kLanes<T>) {
        store(weights + key, load(weights + key) * factors[key]);
      }
    }
  }

  // exponentiate and the product with the values, in one sweep.
  __attribute__((noinline)) void attend_narrow(int64_t rows, Range keys) {
    const T* const v = narrow_v_.data() + keys.begin * kNarrowWidth<T>;
    for (int64_t row = 0; row < rows; ++row) {
      const T* const scores = block_[row];
      const T maximum = max_[row];
      Vec<T> sum = {};
      NarrowSum<T> out;
      for_each_padded_bundle<T>(keys.size(), [&](int64_t key, auto count) __attribute__((always_inline)) {
        const auto weight = softmax_exp(load(scores + key, count) - maximum);
        sum += sum_parts(weight);
        out.add(weight, v, key);
      });
      lanes_[row] = sum;
      out.add_to_row(out_[row]);
      lookahead_.fetch_next(kNarrowFetches);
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
      gate_.fill_from(query_side(attention_.gate, task, queries));
      T* const out = out_[0];
      const T* const gate = gate_[0];
      for_each_padded_bundle<T>(rows * out_.stride, [&](int64_t index, auto count) {
        store(out + index, load(out + index, count) * sigmoid(load(gate + index, count)));
      });
    }
    out_.copy_to(query_side(attention_.out, task, queries));
    if (attention_.softmax) {
      T* const softmax = softmax_of<T>(attention_, task, queries.begin);
      for (int64_t row = 0; row < rows; ++row) {
        softmax[2 * row] = max_[row];
        softmax[2 * row + 1] = sum_[row];
      }
    }
  }

  const Attention& attention_;
  const int64_t span_;
  const int64_t group_;
  Scores<T> scores_;
  const Factor<T> v_;
  const NarrowHead<T> narrow_v_;
  const Buffer<T> block_;
  const Buffer<T> out_;
  const Buffer<T> gate_;
  const Scratch<T> parked_;  // max_, sum_ and out_ of a group's blocks, between spans
  const DropoutMask<T> mask_;
  Vec<T> lanes_[kQueryBlock] = {};  // for each query, a maximum or sum that is still spread over lanes
  T max_[kQueryBlock];
  T sum_[kQueryBlock];
  Lookahead lookahead_;
};

}  // namespace

void forward(const Attention& attention) {
  if (has_few_queries(attention)) {
    return forward_few_queries(attention);
  }
  const Schedule schedule = Schedule::forward(attention);
  const int64_t span = forward_span(attention, schedule.teams);
  parallel_workers(schedule.teams, [&](int worker) {
    dispatch_acc(attention.dtype, [&](auto acc) {
      ForwardWorker<decltype(acc)> state(attention, span);
      const Range tasks = schedule.tasks_of(worker);
      for (int64_t index = tasks.begin; index < tasks.end; ++index) {
        state.run(schedule.tasks[index], schedule.after(index, tasks));
      }
    });
  });
}

}  // namespace fusedops::attention
