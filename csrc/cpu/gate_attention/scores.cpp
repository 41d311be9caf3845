#include "cpu/gate_attention/scores.h"

namespace fusedops::gate_attention {
namespace {

struct Boolean {
  uint8_t keep;
};

template <typename T, typename S>
T bias_value(const S* source) {
  if constexpr (std::is_same_v<S, Boolean>) {
    return source->keep ? T(0) : kHidden<T>;
  } else {
    return T(load_scalar(source));
  }
}

// Writes, or adds, `cols` elements of a row of a bias. A write pads them with zeros to a whole vector.
template <bool Add, typename T, typename S>
FUSEDOPS_INLINE void gather_row(const S* source, bool varies, int64_t cols, T* __restrict target) {
  const auto put = [target](int64_t col, Vec<T> value) {
    store(target + col, Add ? load(target + col) + value : value);
  };
  if (!varies) {
    const Vec<T> value = broadcast(bias_value<T>(source));
    for_each_vector<T>(cols, [&](int64_t col, auto count) { put(col, first_lanes(value, count)); });
  } else if constexpr (std::is_same_v<Acc<S>, T> && !std::is_same_v<S, Boolean>) {
    for_each_vector<T>(cols, [&](int64_t col, auto count) { put(col, load(source + col, count)); });
  } else {
    put((cols - 1) / kLanes<T> * kLanes<T>, Vec<T>{});
    for (int64_t col = 0; col < cols; ++col) {
      target[col] = (Add ? target[col] : T(0)) + bias_value<T>(source + col);
    }
  }
}

// target = or += a block of the [R, K] slice of a bias that starts at `offset`.
template <typename T>
void gather(const Bias& bias, int64_t offset, Range queries, Range keys, Rows<T> target, bool add) {
  const auto gather_as = [&](auto element) {
    using S = decltype(element);
    const bool varies = bias.strides.key != 0;
    const Rows<const S> slice = {static_cast<const S*>(bias.data) + offset + (varies ? keys.begin : 0),
                                 bias.strides.query};
    for (int64_t row = 0; row < queries.size(); ++row) {
      if (add) {
        gather_row<true>(slice[queries.begin + row], varies, keys.size(), target[row]);
      } else {
        gather_row<false>(slice[queries.begin + row], varies, keys.size(), target[row]);
      }
    }
  };
  if (bias.is_boolean) {
    gather_as(Boolean{});
  } else {
    dispatch_dtype(bias.dtype, gather_as);
  }
}

}  // namespace

template <typename T>
Scores<T>::Scores(const Attention& attention, int64_t keys)
    : attention_(attention),
      narrow_(is_narrow<T>(attention.width)),
      scale_(T(1 / std::sqrt(double(attention.width)))),
      q_(kQueryBlock, width_stride<T>(attention.width)),
      k_transposed_(narrow_ ? 0 : attention.width, key_stride<T>(keys), uses_pairs<T>(attention)),
      q_pairs_(paired() ? kQueryBlock : 0, q_.stride),
      narrow_k_(narrow_ ? keys : 0),
      key_bias_(1, key_stride<T>(keys)),
      no_bias_(1, kKeyBlock) {}

template <typename T>
void Scores<T>::start_task(const Task& task) {
  const Matrix k = key_side(attention_, attention_.k, task);
  narrow_ ? narrow_k_.fill_from(k) : k_transposed_.fill_from(k.transposed());
  key_bias_.clear();
  pair_count_ = 0;
  for (int index = 0; index < attention_.bias_count; ++index) {
    const Bias& bias = attention_.biases[index];
    const int64_t offset = attention_.offset(bias.strides, task.row, task.head) + task.keys.begin * bias.strides.key;
    if (bias.strides.query == 0) {
      gather<T>(bias, offset, {0, 1}, {0, task.keys.size()}, {key_bias_[0], 0}, true);
    } else {
      pairs_[pair_count_] = &bias;
      pair_offsets_[pair_count_++] = offset;
    }
  }
  std::fill(key_bias_[0] + task.keys.size(), key_bias_[1], kHidden<T>);
}

template <typename T>
void Scores<T>::start_queries(const Task& task, Range queries) {
  const Matrix q = query_side(attention_, attention_.q, task, queries);
  if (paired()) {
    fill_with_pairs(q_pairs_, q);
  }
  q_.fill_from(q);
  scale_rows(q_, queries.size(), [scale = scale_](int64_t) { return scale; });
}

template <typename T>
Rows<const T> Scores<T>::pair_biases(Range queries, Range keys, Rows<T> block) const {
  if (pair_count_ == 0) {
    return {no_bias_[0], 0};
  }
  const Bias& first = *pairs_[0];
  const bool whole_tiles = (narrow_ || queries.size() % kScoreRows == 0) && keys.size() % kLanes<T> == 0;
  if (pair_count_ == 1 && whole_tiles && !first.is_boolean && first.dtype == kDTypeOf<T> && first.strides.key == 1) {
    const T* slice = static_cast<const T*>(first.data) + pair_offsets_[0];
    return {slice + queries.begin * first.strides.query + keys.begin, first.strides.query};
  }
  for (int index = 0; index < pair_count_; ++index) {
    gather(*pairs_[index], pair_offsets_[index], queries, keys, block, index > 0);
  }
  return {block.data, block.stride};
}

template class Scores<float>;
template class Scores<double>;

}  // namespace fusedops::gate_attention
