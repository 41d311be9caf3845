// Several vectors that go through each operation side by side.
//
// An exponential is a chain of a dozen dependent instructions, and a core looks too few instructions ahead to overlap
// many such chains. On a Bundle the same source code issues them interleaved.
#pragma once

#include <algorithm>

#include <fusedops/detail/cpu/vec_memory.h>

namespace fusedops::cpu {

// Leaves registers for the constants and temporaries of an elementary function.
inline constexpr int kBundleVectors = kVectorRegisters / 8;

template <typename V, int Count>
struct Bundle {
  V parts[Count];

  Element<V> operator[](int lane) const;  // never called: it gives Element<Bundle> its meaning
};

namespace detail {

template <typename A>
inline constexpr int kPartCount = 0;
template <typename V, int Count>
inline constexpr int kPartCount<Bundle<V, Count>> = Count;

template <typename... Args>
inline constexpr int kMostParts = std::max({kPartCount<Args>...});

template <typename... Args>
using IfBundle = std::enable_if_t<(kMostParts<Args...> > 0), int>;

template <typename A>
FUSEDOPS_INLINE auto part_of(const A& argument, [[maybe_unused]] int index) {
  if constexpr (kPartCount<A> > 0) {
    return argument.parts[index];
  } else {
    return argument;
  }
}

// The compiler will not narrow an int to float lanes unless it is a constant.
template <typename B, typename A>
FUSEDOPS_INLINE auto operand_beside(const A& operand) {
  if constexpr (std::is_same_v<A, int>) {
    return Element<B>(operand);
  } else {
    return operand;
  }
}

}  // namespace detail

// function(args...) for each part of the bundles among `args`, or just once if there is none.
template <typename Function, typename... Args>
FUSEDOPS_INLINE auto zip(Function function, const Args&... args) {
  if constexpr (constexpr int kCount = detail::kMostParts<Args...>; kCount == 0) {
    return function(args...);
  } else {
    Bundle<decltype(function(detail::part_of(args, 0)...)), kCount> result;
    FUSEDOPS_UNROLL
    for (int index = 0; index < kCount; ++index) {
      result.parts[index] = function(detail::part_of(args, index)...);
    }
    return result;
  }
}

#define FUSEDOPS_BUNDLE_OPERATOR(op)                                                                               \
  template <typename A, typename B, detail::IfBundle<A, B> = 0>                                                    \
  FUSEDOPS_INLINE auto operator op(const A& a, const B& b) {                                                       \
    return zip([](auto x, auto y) { return x op y; }, detail::operand_beside<B>(a), detail::operand_beside<A>(b)); \
  }
FUSEDOPS_BUNDLE_OPERATOR(+)
FUSEDOPS_BUNDLE_OPERATOR(-)
FUSEDOPS_BUNDLE_OPERATOR(*)
FUSEDOPS_BUNDLE_OPERATOR(/)
#undef FUSEDOPS_BUNDLE_OPERATOR

template <typename A, typename B, typename C, detail::IfBundle<A, B, C> = 0>
FUSEDOPS_INLINE auto fma(const A& a, const B& b, const C& c) {
  return zip([](auto x, auto y, auto z) { return fma(x, y, z); }, a, b, c);
}

// The count of several whole vectors.
template <int Count>
struct Several {};

template <typename S, int Count>
FUSEDOPS_INLINE Bundle<Vec<Acc<S>>, Count> load(const S* source, Several<Count>) {
  Bundle<Vec<Acc<S>>, Count> bundle;
  FUSEDOPS_UNROLL
  for (int index = 0; index < Count; ++index) {
    bundle.parts[index] = load(source + index * kLanes<Acc<S>>);
  }
  return bundle;
}

template <typename S, int Count>
FUSEDOPS_INLINE void store(S* target, const Bundle<Vec<Acc<S>>, Count>& bundle, Several<Count> = {}) {
  FUSEDOPS_UNROLL
  for (int index = 0; index < Count; ++index) {
    store(target + index * kLanes<Acc<S>>, bundle.parts[index]);
  }
}

// The count of the first `size` elements of a bundle. The rest is zero on load, and not stored.
template <int Count>
struct Partly {
  int size;
};

// The bundle of make(offset), for the offset of each vector.
template <typename T, int Count, typename Make>
FUSEDOPS_INLINE auto generate(Several<Count>, Make make) {
  Bundle<decltype(make(0)), Count> bundle;
  FUSEDOPS_UNROLL
  for (int index = 0; index < Count; ++index) {
    bundle.parts[index] = make(index * kLanes<T>);
  }
  return bundle;
}

template <typename T, int Count, typename Make>
FUSEDOPS_INLINE auto generate(Partly<Count> count, Make make) {
  return generate<T>(Several<Count>{}, [&](int offset) { return offset < count.size ? make(offset) : Vec<T>{}; });
}

template <typename S, int Count>
FUSEDOPS_INLINE auto load(const S* source, Partly<Count> count) {
  using T = Acc<S>;
  return generate<T>(count,
                     [&](int offset) { return load(source + offset, std::min(count.size - offset, kLanes<T>)); });
}

template <typename S, int Count>
FUSEDOPS_INLINE void store(S* target, const Bundle<Vec<Acc<S>>, Count>& bundle, Partly<Count> count) {
  FUSEDOPS_UNROLL
  for (int index = 0; index < Count; ++index) {
    if (const int rest = count.size - index * kLanes<Acc<S>>; rest > 0) {
      store(target + index * kLanes<Acc<S>>, bundle.parts[index], std::min(rest, kLanes<Acc<S>>));
    }
  }
}

// Combines the parts into one vector.
template <typename V, int Count, typename Combine>
FUSEDOPS_INLINE V fold_parts(const Bundle<V, Count>& bundle, Combine combine) {
  V result = bundle.parts[0];
  FUSEDOPS_UNROLL
  for (int index = 1; index < Count; ++index) {
    result = combine(result, bundle.parts[index]);
  }
  return result;
}

// for_each_vector, with Several<kBundleVectors> as the count, and Partly bundles of TailVectors for what is left.
template <typename T, int TailVectors = kBundleVectors, typename Body>
FUSEDOPS_INLINE void for_each_bundle(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + kBundleVectors * kLanes<T> <= size; index += kBundleVectors * kLanes<T>) {
    body(index, Several<kBundleVectors>{});
  }
  for (; index < size; index += TailVectors * kLanes<T>) {
    body(index, Partly<TailVectors>{int(std::min<int64_t>(size - index, TailVectors * kLanes<T>))});
  }
}

// The same over arrays that are padded to a whole vector, so that every count is a Several.
template <typename T, typename Body>
FUSEDOPS_INLINE void for_each_padded_bundle(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + (kBundleVectors - 1) * kLanes<T> < size; index += kBundleVectors * kLanes<T>) {
    body(index, Several<kBundleVectors>{});
  }
  for (; index < size; index += kLanes<T>) {
    body(index, Several<1>{});
  }
}

}  // namespace fusedops::cpu
