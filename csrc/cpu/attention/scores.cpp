#include "cpu/attention/scores.h"

namespace fusedops::attention {

// Hidden keys are left out in runs of this many: a whole number of vectors on every back end.
constexpr int64_t kSkippedKeys = 16;

template <typename T>
Scores<T>::Scores(const Attention& attention, int64_t keys)
    : attention_(attention),
      narrow_(is_narrow<T>(attention)),
      scale_(T(attention.scale)),
      q_(kQueryBlock, width_stride<T>(attention, attention.width())),
      k_transposed_(narrow_ ? 0 : attention.width(), key_stride<T>(keys), uses_pairs<T>(attention)),
      q_pairs_(paired() ? kQueryBlock : 0, q_.stride),
      narrow_k_(narrow_ ? keys : 0),
      key_bias_(1, key_stride<T>(keys)),
      no_bias_(1, kKeyBlock) {}

template <typename T>
void Scores<T>::start_task(const Task& task) {
  if (!holds_keys_of(task)) {
    const Matrix k = key_side(attention_, attention_.k, task);
    narrow_ ? narrow_k_.fill_from(k) : k_transposed_.fill_from(k.transposed());
  }
  key_bias_.clear();
  last_ = task;
  pair_count_ = 0;
  for (int index = 0; index < attention_.bias_count; ++index) {
    const BiasSlice slice = BiasSlice::of(attention_, index, task.row, task.head, task.keys.begin);
    if (slice.bias->strides.query == 0) {
      slice.gather<T>({0, 1}, {0, task.keys.size()}, {key_bias_[0], 0}, true);
    } else {
      pairs_[pair_count_++] = slice;
    }
  }
  std::fill(key_bias_[0] + task.keys.size(), key_bias_[1], kHidden<T>);
}

template <typename T>
void Scores<T>::start_queries(const Task& task, Range queries) {
  first_query_ = queries.begin;
  const Matrix q = query_side(attention_.q, task, queries);
  if (paired()) {
    fill_with_pairs(q_pairs_, q);
  }
  q_.fill_from(q);
  scale_rows(q_, queries.size(), [scale = scale_](int64_t) { return scale; });
}

template <typename T>
bool Scores<T>::hides(Range queries, Range keys) const {
  return std::all_of(key_bias_[0] + keys.begin, key_bias_[0] + keys.end, [](T bias) { return bias == kHidden<T>; }) ||
         std::any_of(pairs_, pairs_ + pair_count_, [&](const BiasSlice& slice) { return slice.hides(queries, keys); });
}

template <typename T>
Range Scores<T>::visible(Range queries, Range keys) const {
  if (!attention_.skips_hidden) {
    return keys;
  }
  if (attention_.causal) {
    keys.end = std::min(
        keys.end,
        keys.begin + round_up(std::max<int64_t>(queries.end - last_.keys.begin - keys.begin, 0), kSkippedKeys));
  }
  while (keys.size() > 0 && hides(queries, {keys.begin, std::min(keys.begin + kSkippedKeys, keys.end)})) {
    keys.begin = std::min(keys.begin + kSkippedKeys, keys.end);
  }
  while (keys.size() > kSkippedKeys) {
    const int64_t last = keys.begin + round_up(keys.size(), kSkippedKeys) - kSkippedKeys;
    if (!hides(queries, {last, keys.end})) {
      break;
    }
    keys.end = last;
  }
  return keys;
}

template <typename T>
Rows<const T> Scores<T>::pair_biases(Range queries, Range keys, Rows<T> block) const {
  if (pair_count_ == 0) {
    return {no_bias_[0], 0};
  }
  const bool whole_tiles = (narrow_ || queries.size() % kScoreRows == 0) && keys.size() % kLanes<T> == 0;
  if (pair_count_ == 1 && whole_tiles) {
    const Bias& only = *pairs_[0].bias;
    if (!only.is_boolean && only.dtype == kDTypeOf<T> && only.strides.key == 1) {
      const T* slice = static_cast<const T*>(only.data) + pairs_[0].offset;
      return {slice + queries.begin * only.strides.query + keys.begin, only.strides.query};
    }
  }
  for (int index = 0; index < pair_count_; ++index) {
    pairs_[index].gather(queries, keys, block, index > 0);
  }
  return {block.data, block.stride};
}

template class Scores<float>;
template class Scores<double>;

}  // namespace fusedops::attention
