#include "cpu/attention/few_queries.h"

#include <numeric>

#include "cpu/attention/bias_slice.h"

namespace fusedops::attention {
namespace {

// With more, the faster tiles of packed keys repay the packing.
constexpr int64_t kMostQueries = 8;
// Their keys and values, at a width of 64, fill the L1 cache.
constexpr int64_t kStretchKeys = 64;
// Multiply-adds worth waking a thread for, where each also brings its operand from memory.
constexpr int64_t kStreamingGrain = 1 << 16;

// The sums of a group's queries over a span of the keys. A row holds V weighted values, padded to whole vectors, and
// then the largest score and the sum of the weights, which are relative to it.
template <typename T>
struct SpanSums {
  static int64_t stride_for(const Attention& attention) {
    return round_up(attention.value_width(), kLanes<T>) + kLanes<T>;
  }

  int64_t values() const { return rows.stride - kLanes<T>; }
  T& max(int64_t row) const { return rows[row][values()]; }
  T& sum(int64_t row) const { return rows[row][values() + 1]; }

  void scale(int64_t row, T factor) const {
    for (int64_t col = 0; col < values(); col += kLanes<T>) {
      store(rows[row] + col, load(rows[row] + col) * factor);
    }
    sum(row) *= factor;
  }

  void raise_max(int64_t row, T maximum) const {
    if (maximum > max(row)) {
      scale(row, softmax_exp(broadcast(max(row) - maximum))[0]);
      max(row) = maximum;
    }
  }

  Rows<T> rows;
};

template <typename T>
class SpanWorker {
 public:
  explicit SpanWorker(const Attention& attention)
      : attention_(attention),
        count_(attention.group * attention.queries),
        q_(count_, round_up(attention.width(), kLanes<T>)),
        scores_(count_, kStretchKeys),
        k_(is_readable(attention.k) ? 0 : kStretchKeys, q_.stride),
        v_(is_readable(attention.v) ? 0 : kStretchKeys, round_up(attention.value_width(), kLanes<T>)) {
    clear_all(q_, k_, v_);
  }

  void run(int64_t row, int64_t key_head, Range span, SpanSums<T> sums) {
    start(row, key_head, sums);
    const Matrix all_k = attention_.k(row, key_head);
    const Matrix all_v = attention_.v(row, key_head);
    for (int64_t key = span.begin; key < span.end; key += kStretchKeys) {
      const Range keys = {key, std::min(key + kStretchKeys, span.end)};
      if (!gather_biases(row, key_head, keys)) {
        continue;
      }
      lookahead_.clear();
      lookahead_.add(all_v.row_range(key, keys.size()));
      lookahead_.add(all_k.row_range(keys.end, std::min(kStretchKeys, span.end - keys.end)));
      read(attention_.k, all_k.row_range(key, keys.size()), k_, [&](auto k) { add_products(k, keys.size()); });
      exponentiate(keys.size(), sums);
      read(attention_.v, all_v.row_range(key, keys.size()), v_, [&](auto v) {
        using S = std::remove_const_t<std::remove_pointer_t<decltype(v.data)>>;
        multiply_block<S>(count_, sums.values(), keys.size(), {scores_[0], scores_.stride, 1}, {v.data, v.stride},
                          sums.rows.data, sums.rows.stride, true, &lookahead_);
      });
    }
  }

 private:
  static bool is_readable(const Heads& array) {
    return array.first.col_stride == 1 && array.first.cols % kLanes<T> == 0;
  }

  // Calls body(rows) with a stretch of keys or values in whole vectors: in place if it can be, otherwise in `copy`.
  template <typename Body>
  static void read(const Heads& array, Matrix stretch, const Buffer<T>& copy, Body body) {
    if (!is_readable(array)) {
      copy.fill_from(stretch);
      stretch = copy.matrix(stretch.rows, copy.stride);
    }
    dispatch_dtype(stretch.dtype, [&](auto element) {
      using S = decltype(element);
      if constexpr (std::is_same_v<Acc<S>, T>) {
        body(Rows<const S>{stretch.at<S>(0), stretch.row_stride});
      }
    });
  }

  void start(int64_t row, int64_t key_head, SpanSums<T> sums) const {
    const int64_t queries = attention_.queries;
    for (int64_t member = 0; member < attention_.group; ++member) {
      copy_matrix(attention_.q(row, key_head * attention_.group + member),
                  q_.matrix(count_, attention_.width()).row_range(member * queries, queries));
    }
    scale_rows(q_, count_, [scale = T(attention_.scale)](int64_t) { return scale; });
    std::fill_n(sums.rows.data, count_ * sums.rows.stride, T(0));
    for (int64_t query = 0; query < count_; ++query) {
      sums.max(query) = std::numeric_limits<T>::lowest();
    }
  }

  // Starts scores_ from the biases, with -inf past the last key. Returns whether any key is seen.
  bool gather_biases(int64_t row, int64_t key_head, Range keys) const {
    const Range queries = {0, attention_.queries};
    scores_.clear();
    for (int index = 0; index < attention_.bias_count; ++index) {
      for (int64_t member = 0; member < attention_.group; ++member) {
        BiasSlice::of(attention_, index, row, key_head * attention_.group + member)
            .gather<T>(queries, keys, {scores_[member * queries.end], scores_.stride}, true);
      }
    }
    for (int64_t query = 0; query < count_; ++query) {
      std::fill(scores_[query] + keys.size(), scores_[query + 1], kHidden<T>);
    }
    return std::any_of(scores_[0], scores_[count_], [](T bias) { return bias != kHidden<T>; });
  }

  // Lanes run along the channels, for a vector's worth of keys at a time. Past the last key, that one is read again.
  template <typename S>
  __attribute__((noinline)) void add_products(Rows<const S> k, int64_t keys) {
    const int64_t lines = ceil_div(2 * kLanes<T> * q_.stride * int64_t(sizeof(S)), 64 * (count_ + 1));
    for (int64_t key = 0; key < keys; key += kLanes<T>) {
      const S* rows[kLanes<T>];
      FUSEDOPS_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        rows[lane] = k[std::min(key + lane, keys - 1)];
      }
      for (int64_t query = 0; query < count_; ++query) {
        Vec<T> dots[kLanes<T>] = {};
        for (int64_t col = 0; col < q_.stride; col += kLanes<T>) {
          const Vec<T> q = load(q_[query] + col);
          FUSEDOPS_UNROLL
          for (int lane = 0; lane < kLanes<T>; ++lane) {
            dots[lane] = fma(q, load(rows[lane] + col), dots[lane]);
          }
        }
        T* const scores = scores_[query] + key;
        store(scores, first_lanes(load(scores) + sum_each(dots), int(keys - key), broadcast(kHidden<T>)));
        lookahead_.fetch_next(lines);
      }
    }
  }

  void exponentiate(int64_t keys, SpanSums<T> sums) const {
    for (int64_t query = 0; query < count_; ++query) {
      T* const scores = scores_[query];
      Vec<T> maxima = broadcast(sums.max(query));
      for (int64_t key = 0; key < keys; key += kLanes<T>) {
        maxima = max(load(scores + key), maxima);
      }
      sums.raise_max(query, reduce_max(maxima));
      const T maximum = sums.max(query);
      Vec<T> sum = {};
      for_each_padded_bundle<T>(keys, [&](int64_t key, auto count) __attribute__((always_inline)) {
        const auto weight = softmax_exp(load(scores + key, count) - maximum);
        store(scores + key, weight);
        sum += sum_parts(weight);
      });
      sums.sum(query) += reduce_sum(sum);
    }
  }

  const Attention& attention_;
  const int64_t count_;  // the queries of all the heads of a group
  const Buffer<T> q_;
  const Buffer<T> scores_;
  const Buffer<T> k_;
  const Buffer<T> v_;
  Lookahead lookahead_;
};

// Adds the sums of the spans that follow `total` in memory to it, and writes the results of a group.
template <typename T>
void finish_group(const Attention& attention, int64_t row, int64_t key_head, SpanSums<T> total, int64_t spans) {
  const int64_t count = attention.group * attention.queries;
  for (int64_t query = 0; query < count; ++query) {
    for (int64_t other = query + count; other < spans * count; other += count) {
      total.raise_max(query, total.max(other));
      total.raise_max(other, total.max(query));
      add_row(total.rows[other], total.rows[query], total.values());
      total.sum(query) += total.sum(other);
    }
    total.scale(query, total.sum(query) == 0 ? 0 : 1 / total.sum(query));
  }
  for (int64_t member = 0; member < attention.group; ++member) {
    copy_matrix(Matrix::of(total.rows[member * attention.queries], attention.queries, attention.value_width(),
                           total.rows.stride),
                attention.out(row, key_head * attention.group + member));
  }
}

template <typename T>
void forward_in_spans(const Attention& attention) {
  const int64_t key_heads = attention.key_heads();
  const int64_t groups = attention.rows * key_heads;
  const int64_t count = attention.group * attention.queries;
  const int64_t work = groups * count * attention.keys * (attention.width() + attention.value_width());
  const int64_t wanted = cpu::worker_count(work, kStreamingGrain);
  // Enough to give every worker as many, but no more than it takes to come within an eighth of that.
  const int64_t spans = std::min(
      {wanted / std::gcd(groups, wanted), ceil_div(8 * wanted, groups), ceil_div(attention.keys, kStretchKeys)});
  const int workers = int(std::min(wanted, groups * spans));
  const int64_t stride = SpanSums<T>::stride_for(attention);
  const Scratch<T> memory(groups * spans * count * stride);
  const auto sums_of = [&](int64_t unit) { return SpanSums<T>{{&memory[unit * count * stride], stride}}; };
  const auto finish = [&](int64_t group) {
    finish_group(attention, group / key_heads, group % key_heads, sums_of(group * spans), spans);
  };
  parallel_workers(workers, [&](int worker) {
    SpanWorker<T> state(attention);
    const Range units = share(groups * spans, worker, workers);
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const int64_t group = unit / spans;
      state.run(group / key_heads, group % key_heads, share(attention.keys, unit % spans, spans, kLanes<T>),
                sums_of(unit));
      if (spans == 1) {
        finish(group);
      }
    }
  });
  for (int64_t group = 0; spans > 1 && group < groups; ++group) {
    finish(group);
  }
}

}  // namespace

bool has_few_queries(const Attention& attention) {
  return attention.queries <= kMostQueries && attention.skips_hidden && !attention.softmax && !attention.gate &&
         !attention.causal && !attention.dropout.drops();
}

void forward_few_queries(const Attention& attention) {
  dispatch_acc(attention.dtype, [&](auto acc) { forward_in_spans<decltype(acc)>(attention); });
}

}  // namespace fusedops::attention
