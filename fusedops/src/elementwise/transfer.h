// Moves the elements of one tile between a tensor, of any dtype and strides, and a dense buffer of T.
#pragma once

#include <fusedops/detail/cpu/vec_memory.h>
#include <fusedops/detail/elementwise/nest.h>

#include <algorithm>
#include <cstdlib>

namespace fusedops::detail::elementwise {

// One dimension of a tile. The strides count elements.
struct Run {
  int64_t size;
  int64_t tensor_stride;
  int64_t buffer_stride;
};

// Moves rows x columns. The columns are adjacent in the buffer.
template <typename T>
using Mover = void (*)(char* tensor, T* buffer, Run columns, Run rows);

template <typename T, typename S>
constexpr bool kHasVectors = std::is_same_v<T, S> || (std::is_same_v<T, float> && kIsHalf<S>);

template <typename T, typename S>
FUSEDOPS_INLINE T read_one(const S* source) {
  if constexpr (kIsHalf<S>) {
    return cpu::load_scalar(source);
  } else {
    return static_cast<T>(*source);
  }
}

// Rounds as Tensor.to does.
template <typename T, typename S>
FUSEDOPS_INLINE void write_one(S* target, T value) {
  if constexpr (kIsHalf<S>) {
    cpu::store_scalar(target, static_cast<float>(value));
  } else if constexpr (std::is_integral_v<S> && !std::is_same_v<S, bool>) {
    *target = static_cast<S>(static_cast<int64_t>(value));
  } else {
    *target = static_cast<S>(value);
  }
}

// visit(offset in the tensor, offset in the buffer), with the tensor's denser dimension innermost.
template <typename Visit>
FUSEDOPS_INLINE void each_element(Run inner, Run outer, Visit visit) {
  if (outer.size > 1 && outer.tensor_stride != 0 && std::abs(outer.tensor_stride) < std::abs(inner.tensor_stride)) {
    std::swap(inner, outer);
  }
  for (int64_t i = 0; i < outer.size; ++i) {
    for (int64_t j = 0; j < inner.size; ++j) {
      visit(i * outer.tensor_stride + j * inner.tensor_stride, i * outer.buffer_stride + j * inner.buffer_stride);
    }
  }
}

// The same, with loops that the compiler vectorises for dense rows. `Broadcasts` adds one for rows of one element.
template <bool Broadcasts, typename Visit>
FUSEDOPS_INLINE void each_in_rows(Run columns, Run rows, Visit visit) {
  const auto with_stride = [&](auto stride) {
    for (int64_t row = 0; row < rows.size; ++row) {
      for (int64_t column = 0; column < columns.size; ++column) {
        visit(row * rows.tensor_stride + column * stride, row * rows.buffer_stride + column);
      }
    }
  };
  if (columns.tensor_stride == 1) {
    with_stride(std::integral_constant<int, 1>());
  } else if (Broadcasts && columns.tensor_stride == 0) {
    with_stride(std::integral_constant<int, 0>());
  } else {
    each_element(columns, rows, visit);
  }
}

// Calls body(vectors), with a constant for rows of one or two vectors: a loop over so few would cost more than they do.
template <typename T, typename Body>
FUSEDOPS_INLINE void with_vectors_in(int64_t size, Body body) {
  const int64_t vectors = ceil_div(size, cpu::kLanes<T>);
  vectors == 1   ? body(std::integral_constant<int, 1>())
  : vectors == 2 ? body(std::integral_constant<int, 2>())
                 : body(vectors);
}

// May write up to a vector past the end of a row of the buffer: the rows that follow then overwrite it.
template <typename T, typename S>
void gather(char* tensor, T* buffer, Run columns, Run rows) {
  constexpr int kLanes = cpu::kLanes<T>;
  const S* source = reinterpret_cast<const S*>(tensor);
  if constexpr (kHasVectors<T, S>) {
    if (columns.tensor_stride == 0) {
      return with_vectors_in<T>(columns.size, [=](auto vectors) {
        for (int64_t row = 0; row < rows.size; ++row) {
          const cpu::Vec<T> value = cpu::broadcast(read_one<T>(source + row * rows.tensor_stride));
          for (int64_t index = 0; index < vectors; ++index) {
            cpu::store(buffer + row * rows.buffer_stride + index * kLanes, value);
          }
        }
      });
    }
    if (columns.tensor_stride == 1) {
      return with_vectors_in<T>(columns.size, [=](auto vectors) {
        const int64_t whole = (vectors - 1) * kLanes;
        const int rest = int(columns.size - whole);
        for (int64_t row = 0; row < rows.size; ++row) {
          const S* from = source + row * rows.tensor_stride;
          T* to = buffer + row * rows.buffer_stride;
          for (int64_t at = 0; at < whole; at += kLanes) {
            cpu::store(to + at, cpu::load(from + at));
          }
          cpu::store(to + whole, rest == kLanes ? cpu::load(from + whole) : cpu::load(from + whole, rest));
        }
      });
    }
  }
  const auto read = [=](int64_t from, int64_t to) { buffer[to] = read_one<T>(source + from); };
  if constexpr (kHasVectors<T, S>) {
    each_element(columns, rows, read);
  } else {
    each_in_rows<true>(columns, rows, read);
  }
}

// The ends of rows go one element at a time, since a masked store takes some 40 cycles on AMD's cores.
template <typename T, typename S>
void scatter(char* tensor, T* buffer, Run columns, Run rows) {
  S* target = reinterpret_cast<S*>(tensor);
  if constexpr (kHasVectors<T, S>) {
    const int64_t whole = columns.tensor_stride == 1 ? columns.size / cpu::kLanes<T> * cpu::kLanes<T> : 0;
    for (int64_t row = 0; whole > 0 && row < rows.size; ++row) {
      for (int64_t at = 0; at < whole; at += cpu::kLanes<T>) {
        cpu::store(target + row * rows.tensor_stride + at, cpu::load(buffer + row * rows.buffer_stride + at));
      }
    }
    target += whole;
    buffer += whole;
    columns.size -= whole;
  }
  const auto write = [=](int64_t to, int64_t from) { write_one(target + to, buffer[from]); };
  if constexpr (!kHasVectors<T, S>) {
    each_in_rows<false>(columns, rows, write);
  } else if (columns.size > 0) {
    each_element(columns, rows, write);
  }
}

// The sum of `count` vectors that lie `stride` apart, in four chains.
template <typename T>
FUSEDOPS_INLINE cpu::Vec<T> sum_vectors(const T* first, int64_t count, int64_t stride) {
  cpu::Vec<T> sums[4] = {};
  int64_t index = 0;
  for (; index + 4 <= count; index += 4) {
    FUSEDOPS_UNROLL
    for (int chain = 0; chain < 4; ++chain) {
      sums[chain] += cpu::load(first + (index + chain) * stride);
    }
  }
  for (; index < count; ++index) {
    sums[0] += cpu::load(first + index * stride);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Lane r of the result is the sum of the lanes of row(r). A tree of shuffles serves all rows at once.
template <int Count, typename Row>
FUSEDOPS_INLINE auto sum_each(Row row, int first = 0) {
  if constexpr (Count == 1) {
    return row(first);
  } else {
    const auto low = sum_each<Count / 2>(row, first);
    const auto high = sum_each<Count / 2>(row, first + Count / 2);
    return cpu::interleave<Count / 2, 0>(low, high) + cpu::interleave<Count / 2, 1>(low, high);
  }
}

// Adds the first `count` lanes to elements that lie `stride` apart.
template <typename T>
FUSEDOPS_INLINE void add_lanes(T* target, int64_t stride, cpu::Vec<T> values, int64_t count) {
  if (stride == 1 && count >= cpu::kLanes<T>) {
    return cpu::store(target, cpu::load(target) + values);
  }
  for (int lane = 0; lane < cpu::kLanes<T> && lane < count; ++lane) {
    target[lane * stride] += values[lane];
  }
}

// Each row to one element.
template <typename T>
void add_row_sums(T* target, const T* buffer, Run columns, Run rows) {
  constexpr int kLanes = cpu::kLanes<T>;
  const int64_t whole = (columns.size - 1) / kLanes;
  const cpu::IntVec<T> used = cpu::lane_indices<T>() < int(columns.size - whole * kLanes);
  const auto last_of = [=](const T* row) { return used ? cpu::load(row + whole * kLanes) : cpu::Vec<T>{}; };
  for (int64_t first = 0; first < rows.size; first += kLanes) {
    const int count = int(std::min<int64_t>(rows.size - first, kLanes));
    const T* block = buffer + first * rows.buffer_stride;
    cpu::Vec<T> sums;
    if (whole == 0 && count == kLanes) {
      sums = sum_each<kLanes>([=](int row) { return last_of(block + row * rows.buffer_stride); });
    } else {
      cpu::Vec<T> partial[kLanes];
      for (int row = 0; row < count; ++row, block += rows.buffer_stride) {
        partial[row] = (whole == 1 ? cpu::load(block) : sum_vectors(block, whole, kLanes)) + last_of(block);
      }
      sums = sum_each<kLanes>([&](int row) { return row < count ? partial[row] : cpu::Vec<T>{}; });
    }
    add_lanes(target + first * rows.tensor_stride, rows.tensor_stride, sums, count);
  }
}

// Adds to a tensor of T. It may read a vector past the end of a row of the buffer, and those lanes reach no sum.
template <typename T>
void accumulate(char* tensor, T* buffer, Run columns, Run rows) {
  constexpr int kLanes = cpu::kLanes<T>;
  T* target = reinterpret_cast<T*>(tensor);
  if (columns.tensor_stride == 0) {
    add_row_sums(target, buffer, columns, rows);
  } else if (rows.tensor_stride == 0 && rows.size > 1) {
    for (int64_t at = 0; at < columns.size; at += kLanes) {
      const cpu::Vec<T> sums = sum_vectors(buffer + at, rows.size, rows.buffer_stride);
      add_lanes(target + at * columns.tensor_stride, columns.tensor_stride, sums, columns.size - at);
    }
  } else if (columns.tensor_stride == 1) {
    for (int64_t row = 0; row < rows.size; ++row, target += rows.tensor_stride, buffer += rows.buffer_stride) {
      int64_t at = 0;
#pragma GCC unroll 4
      for (; at + kLanes <= columns.size; at += kLanes) {
        cpu::store(target + at, cpu::load(target + at) + cpu::load(buffer + at));
      }
      for (; at < columns.size; ++at) {
        target[at] += buffer[at];
      }
    }
  } else {
    each_element(columns, rows, [&](int64_t to, int64_t from) { target[to] += buffer[from]; });
  }
}

// The same three, for words that hold the bits of an int64.
template <typename S>
void gather_integers(char* tensor, double* buffer, Run columns, Run rows) {
  const S* source = reinterpret_cast<const S*>(tensor);
  each_in_rows<true>(columns, rows,
                     [=](int64_t from, int64_t to) { buffer[to] = cpu::bit_cast<double>(int64_t{source[from]}); });
}

template <typename S>
void scatter_integers(char* tensor, double* buffer, Run columns, Run rows) {
  S* target = reinterpret_cast<S*>(tensor);
  each_in_rows<false>(columns, rows, [=](int64_t to, int64_t from) {
    target[to] = static_cast<S>(cpu::bit_cast<int64_t>(buffer[from]));
  });
}

inline void accumulate_integers(char* tensor, double* buffer, Run columns, Run rows) {
  uint64_t* target = reinterpret_cast<uint64_t*>(tensor);
  each_in_rows<true>(columns, rows,
                     [=](int64_t to, int64_t from) { target[to] += cpu::bit_cast<uint64_t>(buffer[from]); });
}

template <typename T>
struct Movers {
  Mover<T> gather;
  Mover<T> scatter;
  Mover<T> accumulate;

  template <typename S>
  static Movers of([[maybe_unused]] bool integer) {
    if constexpr (sizeof(T) == 8 && std::is_integral_v<S>) {
      if (integer) {
        return {gather_integers<S>, scatter_integers<S>, accumulate_integers};
      }
    }
    return {elementwise::gather<T, S>, elementwise::scatter<T, S>, elementwise::accumulate<T>};
  }

  // Only a tensor of integers or bools is moved as integers.
  static Movers of(Type type, bool integer) {
    switch (type) {
      case Type::UInt8:
        return of<uint8_t>(integer);
      case Type::Int8:
        return of<int8_t>(integer);
      case Type::Int16:
        return of<int16_t>(integer);
      case Type::Int32:
        return of<int32_t>(integer);
      case Type::Int64:
        return of<int64_t>(integer);
      case Type::Float16:
        return of<Float16>(integer);
      case Type::Float32:
        return of<float>(integer);
      case Type::Bool:
        return of<bool>(integer);
      case Type::BFloat16:
        return of<BFloat16>(integer);
      default:
        return of<T>(integer);  // a float64 operand makes T double
    }
  }
};

// How a tile of one shape lies in a tensor: its dimensions, innermost first, merged where they can be.
struct Pattern {
  int rank;
  Run runs[kMaxAxes + 1];

  void clear() {
    rank = 1;
    runs[0] = {1, 1, 1};
    runs[1] = {1, 0, 0};
  }

  void add(Run run) {
    Run& last = runs[rank - 1];
    if (run.size == 1) {
      return;
    }
    if (last.size == 1 && run.buffer_stride == 1) {
      last = run;
    } else if (run.tensor_stride == last.tensor_stride * last.size &&
               run.buffer_stride == last.buffer_stride * last.size) {
      last.size *= run.size;
    } else {
      runs[rank++] = run;
    }
  }

  template <typename T>
  void move(Mover<T> mover, char* tensor, int width, T* buffer) const {
    rank <= 2 ? mover(tensor, buffer, runs[0], runs[1]) : move_planes(mover, tensor, width, buffer, rank - 1);
  }

  template <typename T>
  [[gnu::noinline]] void move_planes(Mover<T> mover, char* tensor, int width, T* buffer, int dim) const {
    if (dim == 1) {
      return mover(tensor, buffer, runs[0], runs[1]);
    }
    for (int64_t index = 0; index < runs[dim].size; ++index) {
      move_planes(mover, tensor + index * runs[dim].tensor_stride * width, width,
                  buffer + index * runs[dim].buffer_stride, dim - 1);
    }
  }
};

}  // namespace fusedops::detail::elementwise
