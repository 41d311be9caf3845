#include "cpu/attention/bias_slice.h"

namespace fusedops::attention {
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

bool is_hidden(const Boolean* source) { return !source->keep; }

template <typename S>
bool is_hidden(const S* source) {
  return load_scalar(source) == kHidden<Acc<S>>;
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

// Calls body(rows) with the slice from column `key` on, in its own element type.
template <typename Body>
void with_elements(const BiasSlice& slice, int64_t key, Body body) {
  const auto call = [&](auto element) {
    using S = decltype(element);
    const Strides& strides = slice.bias->strides;
    body(Rows<const S>{static_cast<const S*>(slice.bias->data) + slice.offset + key * strides.key, strides.query});
  };
  slice.bias->is_boolean ? call(Boolean{}) : dispatch_dtype(slice.bias->dtype, call);
}

}  // namespace

template <typename T>
void BiasSlice::gather(Range queries, Range keys, Rows<T> target, bool add) const {
  const bool varies = bias->strides.key != 0;
  with_elements(*this, keys.begin, [&](auto rows) {
    for (int64_t row = 0; row < queries.size(); ++row) {
      if (add) {
        gather_row<true>(rows[queries.begin + row], varies, keys.size(), target[row]);
      } else {
        gather_row<false>(rows[queries.begin + row], varies, keys.size(), target[row]);
      }
    }
  });
}

template void BiasSlice::gather(Range, Range, Rows<float>, bool) const;
template void BiasSlice::gather(Range, Range, Rows<double>, bool) const;

bool BiasSlice::hides(Range queries, Range keys) const {
  const int64_t cols = bias->strides.key ? keys.size() : 1;
  bool hidden = true;
  with_elements(*this, keys.begin, [&](auto rows) {
    for (int64_t query = queries.begin; hidden && query < queries.end; ++query) {
      int seen = 0;
      for (int64_t col = 0; col < cols; ++col) {
        seen |= !is_hidden(rows[query] + col);
      }
      hidden = !seen;
    }
  });
  return hidden;
}

}  // namespace fusedops::attention
