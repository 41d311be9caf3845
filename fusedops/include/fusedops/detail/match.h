// Checks tensors against their declared dtypes and shapes. fusedops/runtime/calling/infer.py does the same
// symbolically.
#pragma once

#include <fusedops/detail/value.h>

#include <cstdarg>
#include <cstdio>

FUSEDOPS_BEGIN_WRAPPER
namespace fusedops::detail {

// printf, since a chain of std::string additions for each message costs every plugin build time.
[[noreturn]] FUSEDOPS_COLD __attribute__((format(printf, 1, 2))) inline void fail(const char* format, ...) {
  char message[2048];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  throw std::runtime_error(message);
}

struct Sizes {
  const int64_t* data = nullptr;
  int64_t rank = 0;

  static Sizes of(const Tensor& tensor) {
    const auto sizes = tensor.sizes();
    return {sizes.data(), static_cast<int64_t>(sizes.size())};
  }

  bool operator!=(const Sizes& other) const {
    return rank != other.rank || (rank > 0 && std::memcmp(data, other.data, rank * sizeof(int64_t)) != 0);
  }

  FUSEDOPS_COLD std::string text() const {
    std::string text = "[";
    for (int64_t axis = 0; axis < rank; ++axis) {
      text.append(axis > 0 ? ", " : "").append(std::to_string(data[axis]));
    }
    return text.append("]");
  }
};

// Binds the names in shapes to sizes as tensors are shown to it, and throws on the first contradiction.
class Matcher {
 public:
  Matcher(const CheckPlan& plan, const Value* arguments)
      : plan_(plan), arguments_(arguments), symbols_(plan.symbols.size(), kUnbound) {}

  // An attribute that is None leaves the dtype as if the slot named none.
  int64_t dtype_of(const SlotPlan& slot) const {
    if (slot.dtype > kDtypeOfArgument) {
      return slot.dtype;
    }
    const Value& attribute = arguments_[kDtypeOfArgument - slot.dtype];
    if (attribute.present) {
      return static_cast<int64_t>(Codec<ScalarType>::load(attribute));
    }
    return slot.rank == kNone ? kAnyDtype : kSharedDtype;
  }

  void bind(int64_t symbol, int64_t size) { symbols_[symbol] = size; }

  // Plain names go first, so that an expression such as 3*D is judged against them and not the reverse.
  void match(const std::vector<SlotPlan>& slots, const Value* values, const char* role) {
    role_ = role;
    for (const int pass : {0, 1, 2}) {
      bool deferred = false;
      for (size_t index = 0; index < slots.size(); ++index) {
        for (const Tensor& tensor : values[index].tensors) {
          if (pass == 0) {
            match_dtype(slots[index], tensor, false);
          }
          deferred |= !match_shape(slots[index], Sizes::of(tensor), pass > 0);
        }
      }
      if (!deferred) {
        break;
      }
    }
    for (size_t index = 0; index < slots.size(); ++index) {
      for (const Tensor& tensor : values[index].tensors) {
        match_dtype(slots[index], tensor, true);
      }
    }
  }

 private:
  static constexpr int64_t kUnbound = INT64_MIN;

  // offset + slope * (the symbol `unknown`); not `solvable` once it stops being linear in one unbound symbol.
  struct Linear {
    int64_t offset = 0;
    int64_t slope = 0;
    int64_t unknown = kNone;
    bool solvable = true;
  };

  // The accumulator dtype follows from the shared one, so it is checked in a later round.
  void match_dtype(const SlotPlan& slot, const Tensor& tensor, bool accumulators) {
    const int64_t declared = dtype_of(slot);
    if (declared == kAnyDtype || (declared == kAccumulatorDtype) != accumulators) {
      return;
    }
    const ScalarType actual = tensor.scalar_type();
    if (declared == kSharedDtype && shared_from_ == nullptr) {
      shared_ = actual;
      shared_from_ = slot.name;
    }
    ScalarType expected = declared >= 0 ? static_cast<ScalarType>(declared) : shared_;
    if (accumulators) {
      const bool wide =
          shared_ == ScalarType::Double || shared_ == ScalarType::ComplexFloat || shared_ == ScalarType::ComplexDouble;
      const bool unconstrained = shared_from_ == nullptr && actual == ScalarType::Double;
      expected = wide ? shared_ : unconstrained ? actual : ScalarType::Float;
    }
    if (actual != expected) {
      const bool shared = declared == kSharedDtype;
      fail("%s`%s` must have dtype %s%s%s%s, got %s", role_, slot.name, dtype_name(expected).c_str(),
           shared ? " like `" : "", shared ? shared_from_ : "", shared ? "`" : "", dtype_name(actual).c_str());
    }
  }

  // Returns false if a dimension could not be judged yet.
  bool match_shape(const SlotPlan& slot, Sizes sizes, bool expressions) {
    if (slot.rank == kNone) {
      return true;
    }
    const int64_t extra = sizes.rank - slot.rank;
    if (slot.ellipsis_at == kNone ? extra != 0 : extra < 0) {
      mismatch(slot, sizes);
    }
    if (slot.ellipsis_at != kNone) {
      const Sizes batch{sizes.data + slot.ellipsis_at, extra};
      if (ellipsis_.rank == kNone) {
        ellipsis_ = batch;
      } else if (ellipsis_ != batch) {
        mismatch(slot, sizes);
      }
    }
    bool complete = true;
    const int64_t* program = slot.programs.data();
    for (int64_t dim = 0; dim < slot.rank; ++dim) {
      const int64_t steps = *program++;
      const int64_t size = sizes.data[dim < slot.ellipsis_at ? dim : dim + extra];
      program += 2 * steps;
      const int64_t* last_step = program;
      Linear value;
      if (steps == 1 || expressions) {
        value = evaluate(last_step, slot);
      }
      if ((steps > 1 && !expressions) || !value.solvable) {
        complete = false;
      } else if (value.slope == 0) {
        if (value.offset != size) {
          mismatch(slot, sizes);
        }
      } else {
        const __int128 scaled = static_cast<__int128>(size) - value.offset;
        if (scaled % value.slope != 0 || scaled / value.slope < 0) {
          mismatch(slot, sizes);
        }
        symbols_[value.unknown] = static_cast<int64_t>(scaled / value.slope);
      }
    }
    return complete;
  }

  // Evaluates the postfix program that ends at `cursor`, reading it backwards.
  Linear evaluate(const int64_t*& cursor, const SlotPlan& slot) const {
    cursor -= 2;
    const Step step = static_cast<Step>(cursor[0]);
    const int64_t operand = cursor[1];
    if (step == Step::Constant) {
      return {operand};
    }
    if (step == Step::Symbol) {
      return symbols_[operand] == kUnbound ? Linear{0, 1, operand} : Linear{symbols_[operand]};
    }
    const Linear right = evaluate(cursor, slot);
    const Linear left = evaluate(cursor, slot);
    const bool left_open = left.unknown != kNone;
    const bool right_open = right.unknown != kNone;
    Linear result{0, 0, left_open ? left.unknown : right.unknown};
    if (!left.solvable || !right.solvable || (left_open && right_open) ||
        (step == Step::FloorDivide && result.unknown != kNone)) {
      result.solvable = false;
      return result;
    }
    const __int128 a = left.offset;
    const __int128 b = right.offset;
    __int128 offset = 0;
    __int128 slope = 0;
    if (step == Step::Multiply) {
      offset = a * b;
      slope = a * right.slope + b * left.slope;
    } else if (step == Step::FloorDivide) {
      if (b == 0) {
        fail("the shape %s of `%s` divides by zero", slot.shape_text, slot.name);
      }
      offset = a / b - (a % b != 0 && (a < 0) != (b < 0));
    } else {
      const __int128 sign = step == Step::Add ? 1 : -1;
      offset = a + sign * b;
      slope = left.slope + sign * right.slope;
    }
    result.offset = static_cast<int64_t>(offset);
    result.slope = static_cast<int64_t>(slope);
    if (result.offset != offset || result.slope != slope) {
      fail("the shape %s of `%s` overflows 64 bits", slot.shape_text, slot.name);
    }
    return result;
  }

  [[noreturn]] FUSEDOPS_COLD void mismatch(const SlotPlan& slot, Sizes sizes) const {
    std::string known;
    if (slot.ellipsis_at != kNone && ellipsis_.rank != kNone) {
      known.append(", ... = ").append(ellipsis_.text());
    }
    for (size_t symbol = 0; symbol < symbols_.size(); ++symbol) {
      if (symbols_[symbol] != kUnbound) {
        known.append(", ").append(plan_.symbols[symbol]).append(" = ").append(std::to_string(symbols_[symbol]));
      }
    }
    fail("%s`%s` must have shape %s%s%s, got %s", role_, slot.name, slot.shape_text, known.empty() ? "" : " with",
         known.c_str() + !known.empty(), sizes.text().c_str());
  }

  const CheckPlan& plan_;
  const Value* arguments_;
  const char* role_ = "";
  std::vector<int64_t> symbols_;
  Sizes ellipsis_{nullptr, kNone};
  ScalarType shared_ = ScalarType::Float;
  const char* shared_from_ = nullptr;
};

}  // namespace fusedops::detail
FUSEDOPS_END_WRAPPER
