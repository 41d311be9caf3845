// One call of a Map or a Scan as a loop nest: the sizes of its axes, and each tensor's stride along each.
#pragma once

#include <fusedops/detail/check_plan.h>
#include <fusedops/detail/cpu/function_ref.h>
#include <fusedops/detail/shared/dtype.h>

#include <cstdint>
#include <type_traits>

namespace fusedops::detail::elementwise {

// passes.h defines them. In the order of fusedops/meta/nest.py.
enum class Pass : int64_t { Forward, Backward, Tangent, Second };

constexpr int kMaxValues = 16;
constexpr int kMaxResults = 8;
constexpr int kMaxAttributes = 12;
constexpr int kMaxReads = 3 * kMaxValues + kMaxResults;
constexpr int kMaxWrites = 2 * (kMaxValues + kMaxResults);
constexpr int kMaxAxes = 9;  // time, and eight that could not be merged

// torch's ScalarType, for those that a function can read and write.
enum class Type : int { UInt8, Int8, Int16, Int32, Int64, Float16, Float32, Float64, Bool = 11, BFloat16 = 15 };

FUSEDOPS_HOST_DEVICE constexpr int width_of(Type type) {
  return type == Type::Float64 || type == Type::Int64                             ? 8
         : type == Type::Float32 || type == Type::Int32                           ? 4
         : type == Type::Float16 || type == Type::BFloat16 || type == Type::Int16 ? 2
                                                                                  : 1;
}

constexpr bool is_floating(Type type) {
  return type == Type::Float16 || type == Type::Float32 || type == Type::Float64 || type == Type::BFloat16;
}

template <typename T>
constexpr Type kTypeOf = sizeof(T) == 8 ? Type::Float64 : Type::Float32;

template <typename S>
constexpr bool kIsHalf = std::is_same_v<S, BFloat16> || std::is_same_v<S, Float16>;

// Becomes whichever plain type the parameter has.
struct Attribute {
  double real;
  int64_t integer;

  template <typename P, typename = std::enable_if_t<std::is_arithmetic_v<P>>>
  FUSEDOPS_HOST_DEVICE operator P() const {
    if constexpr (std::is_floating_point_v<P>) {
      return static_cast<P>(real);
    } else {
      return static_cast<P>(integer);
    }
  }
};

// Along an axis of stride 0 a read is broadcast, and a write is summed.
struct Operand {
  char* data;  // null: a read is zero, and a write is not wanted
  Type type;
  bool carried;    // a state or its derivative, which is read before the first step or written after the last
  bool integer;    // its words hold the bits of an int64: see wide.h
  int64_t count;   // its distinct elements; a write has no gaps between them
  int64_t origin;  // the element at index 0 of every axis, which is not the first where time runs backwards
  int64_t strides[kMaxAxes];
};

// What an operand's words are, as a tensor's elements.
template <typename T>
Type type_of_words(const Operand& operand) {
  return operand.integer ? Type::Int64 : kTypeOf<T>;
}

template <typename T>
FUSEDOPS_HOST_DEVICE T add_words(bool integer, T a, T b) {
  if constexpr (sizeof(T) == 8) {
    if (integer) {
      return __builtin_bit_cast(T, __builtin_bit_cast(uint64_t, a) + __builtin_bit_cast(uint64_t, b));
    }
  }
  return a + b;
}

// Axis 0 is time, of size 1 in a Map. The others run from the outermost in memory to the innermost: there is at least
// one, and none is empty.
struct Nest {
  const char* name;
  Pass pass;
  bool is_double;
  // A bit for each of the function's values and results whose words are integers.
  unsigned integer_values;
  unsigned integer_results;
  int values;
  int results;
  int states;
  int rank;
  int read_count;
  int write_count;
  int64_t sizes[kMaxAxes];
  Attribute attributes[kMaxAttributes];
  Operand reads[kMaxReads];
  Operand writes[kMaxWrites];

  // The write whose result the next step reads as `read`, or -1.
  int carried_from(int read) const {
    const int state = read % values;
    if (pass == Pass::Backward) {
      return read >= values && read - values < states ? read - values : -1;
    }
    return state < states ? read / values * results + state : -1;
  }

  bool sums_along(const Operand& write, int axis) const {
    return write.strides[axis] == 0 && sizes[axis] != 1 && !(axis == 0 && write.carried);
  }
};

// A tensor, without torch.
struct View {
  char* data = nullptr;
  Type type = Type::Float32;
  int64_t rank = -1;  // of an absent one
  const int64_t* sizes = nullptr;
  const int64_t* strides = nullptr;
};

// Makes the op's output number `index`, with the type and sizes of `view`, which then becomes its own.
using Allocate = cpu::FunctionRef<void(int64_t index, View& view, bool zeroed)>;

// Allocates the outputs that `needs` names, and fills in `nest`. Returns false if that leaves nothing to compute.
// `scalars` holds each attribute as the dispatcher boxed it.
FUSEDOPS_PART(elementwise)
bool arrange(const CheckPlan& plan, const View* inputs, const uint64_t* scalars, int64_t needs, Allocate allocate,
             Nest& nest);

// Given which of a function's values are integers, which of its results are.
using IntegerResults = unsigned (*)(unsigned integer_values, const Attribute* attributes);

// Decides which words of a nest of doubles hold integers.
FUSEDOPS_PART(elementwise) void settle_integers(Nest& nest, IntegerResults integer_results);

// Lends memory of the call's device, until the kernel returns.
using Lend = cpu::FunctionRef<char*(int64_t bytes, bool zeroed)>;
using CudaRunner = void (*)(Nest& nest, Lend lend, void* stream);

// Where nvcc's pass over a file leaves the runner of the op `name`, for the host compiler's pass to find.
FUSEDOPS_PART(elementwise) CudaRunner& cuda_runner(const char* name);

// Row r starts at data + r * pitch. Rows are run in order, so a scan's states are merely rows that an earlier one
// wrote.
template <typename T>
struct Rows {
  T* data;
  int64_t pitch;
};

// Runs a pass on `count` rows of `width` elements, a multiple of the vector's.
template <typename T>
using RowKernel = void (*)(const Rows<T>* reads, const Rows<T>* writes, int64_t count, int64_t width, const Nest& nest);

// `kernels` has one for each Pass.
FUSEDOPS_PART(elementwise) void run_on_cpu(const Nest& nest, const RowKernel<float>* kernels);
FUSEDOPS_PART(elementwise) void run_on_cpu(const Nest& nest, const RowKernel<double>* kernels);

}  // namespace fusedops::detail::elementwise
