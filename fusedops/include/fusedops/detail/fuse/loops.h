// What a generated loop is made of: the walk over its vectors, and its reductions.
#pragma once

#include <fusedops/detail/fuse/lanes.h>

#define FUSEDOPS_LAMBDA __attribute__((always_inline))

namespace fusedops::fuse {

// How far ahead a loop fetches: what memory delivers in about its latency.
template <typename T>
inline constexpr int64_t kAhead = 2048 / sizeof(T);

// Covers 0 .. size with body(first, vectors, count): Group whole vectors at a time, and then one masked vector at a
// time.
template <typename T, int Group, typename Body>
FUSEDOPS_INLINE void for_each_group(int64_t size, Body body) {
  int64_t first = 0;
  for (; first + Group * kLanes<T> <= size; first += Group * kLanes<T>) {
    body(first, std::integral_constant<int, Group>{}, cpu::Whole<T>{});
  }
  for (; first < size; first += kLanes<T>) {
    body(first, std::integral_constant<int, 1>{}, int(std::min<int64_t>(size - first, kLanes<T>)));
  }
}

// The reductions. `combine` takes vectors or single numbers.
struct Sum {
  template <typename E>
  static constexpr E kIdentity = 0;
  static FUSEDOPS_INLINE auto combine(auto a, auto b) { return a + b; }
  static FUSEDOPS_INLINE int64_t combine(int64_t a, int64_t b) { return int64_t(uint64_t(a) + uint64_t(b)); }
};

struct Max {
  template <typename E>
  static constexpr E kIdentity =
      std::is_integral_v<E> ? std::numeric_limits<E>::lowest() : -std::numeric_limits<E>::infinity();
  static FUSEDOPS_INLINE auto combine(auto a, auto b) { return maximum(a, b); }
};

struct Min {
  template <typename E>
  static constexpr E kIdentity =
      std::is_integral_v<E> ? std::numeric_limits<E>::max() : std::numeric_limits<E>::infinity();
  static FUSEDOPS_INLINE auto combine(auto a, auto b) { return minimum(a, b); }
};

// The maximum that a softmax subtracts. It may skip a NaN, which shows in the sum anyway.
struct Shift : Max {
  static FUSEDOPS_INLINE auto combine(auto a, auto b) { return b > a ? b : a; }
};

// A reduction in registers, with one running value for each vector of a group.
//
// With `Long`, the running values are added to a second total every kRun steps, so that a sum's rounding error stays
// small.
template <typename Op, typename T, typename V, int Group, bool Long>
class Total {
 public:
  FUSEDOPS_INLINE Total() {
    FUSEDOPS_UNROLL
    for (int vector = 0; vector < Group; ++vector) {
      running_[vector] = settled_[vector] = identity();
    }
  }

  FUSEDOPS_INLINE void add(int vector, V value) { running_[vector] = Op::combine(running_[vector], value); }

  FUSEDOPS_INLINE void add(int vector, V a, V b) { running_[vector] = cpu::fma(a, b, running_[vector]); }

  // Only the first `count` lanes.
  template <typename Count, typename... Factors>
  FUSEDOPS_INLINE void add_lanes(int vector, Count count, Factors... factors) {
    const V before = running_[vector];
    add(vector, factors...);
    if constexpr (std::is_same_v<Count, int>) {
      running_[vector] = where(cpu::lane_indices<T>() < count, running_[vector], before);
    }
  }

  FUSEDOPS_INLINE void end_step() {
    if (Long && __builtin_expect(++steps_ % kRun == 0, false)) {
      FUSEDOPS_UNROLL
      for (int vector = 0; vector < Group; ++vector) {
        settled_[vector] = (*this)[vector];
        running_[vector] = identity();
      }
    }
  }

  FUSEDOPS_INLINE V operator[](int vector) const {
    return Long ? Op::combine(settled_[vector], running_[vector]) : running_[vector];
  }

  // Over every lane of every vector.
  FUSEDOPS_INLINE auto whole() const {
    V total = (*this)[0];
    FUSEDOPS_UNROLL
    for (int vector = 1; vector < Group; ++vector) {
      total = Op::combine(total, (*this)[vector]);
    }
    if constexpr (std::is_same_v<V, Reals<T>>) {
      return cpu::fold_lanes<1>(total, [](V a, V b) { return Op::combine(a, b); })[0];
    } else {
      int64_t result = total[0];
      for (int lane = 1; lane < kLanes<T>; ++lane) {
        result = Op::combine(result, total[lane]);
      }
      return result;
    }
  }

 private:
  static constexpr unsigned kRun = 128;

  static FUSEDOPS_INLINE V identity() {
    if constexpr (std::is_same_v<V, Reals<T>>) {
      return cpu::broadcast(Op::template kIdentity<T>);
    } else {
      return ints<T>(Op::template kIdentity<int64_t>);
    }
  }

  V running_[Group];
  V settled_[Group];
  unsigned steps_ = 0;
};

// Combines one block's result with those of the blocks before it. A sum of floats is kept in doubles.
template <typename Op, typename T, typename E, typename V, typename Count>
FUSEDOPS_INLINE void accumulate(E* target, V values, Count count) {
  if constexpr (std::is_same_v<E, double> && std::is_same_v<T, float>) {
    const auto wide = __builtin_bit_cast(Ints<T>, __builtin_convertvector(values, Widened<double, T>));
    FUSEDOPS_UNROLL
    for (int part = 0; part < 2; ++part, target += kLanes<double>) {
      const Reals<double> half = cpu::bit_cast<Reals<double>>(wide.parts[part]);
      if constexpr (std::is_same_v<Count, int>) {
        const int lanes = std::clamp(count - part * kLanes<double>, 0, kLanes<double>);
        cpu::store(target, cpu::load(target, lanes) + half, lanes);
      } else {
        cpu::store(target, cpu::load(target) + half);
      }
    }
  } else {
    store<T>(target, Op::combine(load<T>(target, count), values), count);
  }
}

template <typename Op, typename E>
FUSEDOPS_INLINE void accumulate(E* target, std::type_identity_t<E> value) {
  *target = Op::combine(*target, value);
}

}  // namespace fusedops::fuse
