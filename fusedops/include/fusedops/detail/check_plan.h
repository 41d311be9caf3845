// An operator's declaration as Python parsed it (fusedops/runtime/loading/check_plan.py writes what is read here).
// The encoding is part of the plugin format: built libraries keep reading it as they were compiled.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

// For code that runs at load or on an error: optimising it would only add to every plugin's build time.
#define FUSEDOPS_COLD __attribute__((cold, noinline))

// Between these, code is optimised for size. The wrapper runs once a call, not once an element, and at -O3 it would
// take longer to compile than the rest of a small plugin. kernel.h and support.h stay outside: an author's code
// could be inlined into them.
#if defined(__GNUC__) && defined(__OPTIMIZE__) && !defined(__clang__) && !defined(__CUDACC__)
#define FUSEDOPS_BEGIN_WRAPPER _Pragma("GCC push_options") _Pragma("GCC optimize(\"Os\")")
#define FUSEDOPS_END_WRAPPER _Pragma("GCC pop_options")
#else
#define FUSEDOPS_BEGIN_WRAPPER
#define FUSEDOPS_END_WRAPPER
#endif

FUSEDOPS_BEGIN_WRAPPER
namespace fusedops::detail {

// How a dispatcher argument is boxed.
enum class Kind : int64_t { Tensor, OptionalTensor, TensorList, Scalar, ScalarList, String, StringList };
constexpr int64_t kOrNone = 8;  // added to an optional attribute's kind

// A dimension is a postfix program of (Step, operand) pairs.
enum class Step : int64_t { Constant, Symbol, Add, Subtract, Multiply, FloorDivide };

// A slot's dtype is a ScalarType, or one of these.
constexpr int64_t kAnyDtype = -1;
constexpr int64_t kSharedDtype = -2;
constexpr int64_t kAccumulatorDtype = -3;
constexpr int64_t kDtypeOfArgument = -4;  // less the position of the attribute that gives it

constexpr int64_t kNone = -1;
constexpr int64_t kLikeLayout = -2;  // the tensor that an output mirrors is described by the `layouts` argument

struct SlotPlan {
  const char* name;
  const char* shape_text;
  bool optional;
  bool is_list;
  bool host;
  bool strided;  // of an output: it is channels_last where the first input is
  bool in_place;
  int64_t given_at;  // the argument that says whether an optional list was given
  int64_t like;      // the input that an output mirrors
  int64_t dtype;
  int64_t rank;  // without the ellipsis; kNone when there is no shape
  int64_t ellipsis_at;
  std::vector<int64_t> programs;  // for each dimension: its number of steps, then the steps
};

struct ArgumentPlan {
  const char* name;
  Kind kind;
  bool narrow;     // holds C++ ints
  int64_t symbol;  // the dimension that this attribute names
};

// The dispatcher's arguments are the inputs, the attributes, then the runtime's own.
struct CheckPlan {
  const char* name;
  std::vector<const char*> symbols;
  std::vector<ArgumentPlan> arguments;
  std::vector<SlotPlan> inputs;
  std::vector<SlotPlan> outputs;
  int64_t needs_at;
  int64_t version_at;  // forward ops: a string that is not empty in compiled code
  int64_t layouts_at;  // grad ops: for each kLikeLayout output a count, then (dtype, rank, sizes...) for each tensor
  std::vector<int64_t> nest;  // a Map's or a Scan's: src/elementwise/arrange.cpp reads it
};

// The strings are borrowed: Python keeps them alive.
struct CheckPlanReader {
  const int64_t* numbers;
  const char* const* strings;

  int64_t number() { return *numbers++; }
  const char* string() { return *strings++; }

  FUSEDOPS_COLD std::vector<SlotPlan> slots() {
    std::vector<SlotPlan> slots(number());
    for (SlotPlan& slot : slots) {
      slot.name = string();
      slot.shape_text = string();
      for (bool* flag : {&slot.optional, &slot.is_list, &slot.host, &slot.strided, &slot.in_place}) {
        *flag = number() != 0;
      }
      for (int64_t* field : {&slot.given_at, &slot.like, &slot.dtype, &slot.rank, &slot.ellipsis_at}) {
        *field = number();
      }
      slot.programs = std::vector<int64_t>(number());
      for (int64_t& word : slot.programs) {
        word = number();
      }
    }
    return slots;
  }

  FUSEDOPS_COLD CheckPlan plan() {
    CheckPlan plan;
    plan.name = string();
    plan.symbols = std::vector<const char*>(number());
    for (const char*& symbol : plan.symbols) {
      symbol = string();
    }
    plan.arguments = std::vector<ArgumentPlan>(number());
    for (ArgumentPlan& argument : plan.arguments) {
      argument = {string(), static_cast<Kind>(number()), number() != 0, number()};
    }
    plan.inputs = slots();
    plan.outputs = slots();
    plan.needs_at = number();
    plan.version_at = number();
    plan.layouts_at = number();
    plan.nest = std::vector<int64_t>(number());
    for (int64_t& word : plan.nest) {
      word = number();
    }
    return plan;
  }
};

}  // namespace fusedops::detail
FUSEDOPS_END_WRAPPER
