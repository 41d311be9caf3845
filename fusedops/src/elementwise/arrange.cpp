// From a call's tensors to its loop nest. The wrapper has checked them against their declared shapes.
#include <fusedops/detail/elementwise/nest.h>

#include <cstdio>
#include <cstring>
#include <stdexcept>

#include <fusedops/detail/shared/sizes.h>

FUSEDOPS_BEGIN_WRAPPER
namespace fusedops::detail::elementwise {
namespace {

// torch allows a tensor 64 dimensions.
constexpr int kMaxLoops = 64;

// What the runtime's check_plan.py appends to the plan of a Map or a Scan.
struct Wiring {
  int64_t pass;
  int64_t values;
  int64_t results;
  int64_t states;
  int64_t time;  // a symbol, or kNone
  int64_t reversed;
  int64_t batch;  // under vmap: the symbol of every tensor's first dimension
  int64_t read_count;
  int64_t write_count;
  int64_t attribute_count;
  // Then each read's input and each write's output, or kNone, and whether each attribute is a real number.
};

// What follows those. It comes from the author's declaration, so that every pass computes as the forward does.
struct Precision {
  int64_t has_float64;
  int64_t has_long_integers;  // int32 or int64, which a float cannot hold
  int64_t integer_states;     // a bit for each state that may be an integer
  int64_t open_states;        // a bit for each whose initial value has the shared dtype, or that of its final value
};

[[noreturn]] FUSEDOPS_COLD void refuse(const char* before, const char* name, const char* after) {
  throw std::runtime_error(std::string(before).append(name).append(after));
}

// The loops are the plan's symbols, then the dimensions of `...` or of the broadcast shape, from the last to the first.
class Loops {
 public:
  Loops(const CheckPlan& plan, int64_t batch) : named_(plan.symbols.size()), batch_(batch), count_(named_) {
    for (int64_t& size : sizes_) {
      size = 1;
    }
  }

  int count() const { return count_; }
  int64_t size(int loop) const { return sizes_[loop]; }

  // kNone for a dimension that is declared as 1.
  int of(const SlotPlan& slot, int64_t rank, int64_t dim) const {
    if (slot.rank == kNone) {
      return dim == 0 && batch_ != kNone ? batch_ : named_ + rank - 1 - dim;
    }
    const int64_t extra = rank - slot.rank;
    if (slot.ellipsis_at != kNone && dim >= slot.ellipsis_at) {
      if (dim < slot.ellipsis_at + extra) {
        return named_ + slot.ellipsis_at + extra - 1 - dim;
      }
      dim -= extra;
    }
    // Each dimension is a program of one step: (1, step, operand).
    return static_cast<Step>(slot.programs[3 * dim + 1]) == Step::Symbol ? slot.programs[3 * dim + 2] : kNone;
  }

  void add(const SlotPlan& slot, const View& view) {
    for (int64_t dim = 0; dim < view.rank; ++dim) {
      const int loop = of(slot, view.rank, dim);
      if (loop >= kMaxLoops || named_ > kMaxLoops) {
        refuse("`", slot.name, "` brings the dimensions to more than 64");
      }
      if (loop != kNone && view.sizes[dim] != 1) {
        if (sizes_[loop] != 1 && sizes_[loop] != view.sizes[dim]) {
          mismatch(slot, view.sizes[dim], sizes_[loop], dim - view.rank);
        }
        sizes_[loop] = view.sizes[dim];
      }
      count_ = loop < count_ ? count_ : loop + 1;
    }
  }

  // Returns the rank.
  int64_t shape_of(const SlotPlan& slot, int64_t* sizes) const {
    const int64_t unnamed = count_ - named_;
    const int64_t rank =
        slot.rank == kNone ? unnamed + (batch_ != kNone) : slot.rank + (slot.ellipsis_at == kNone ? 0 : unnamed);
    if (rank > kMaxLoops) {
      refuse("`", slot.name, "` brings the dimensions to more than 64");
    }
    for (int64_t dim = 0; dim < rank; ++dim) {
      const int loop = of(slot, rank, dim);
      sizes[dim] = loop == kNone ? 1 : sizes_[loop];
    }
    return rank;
  }

 private:
  [[noreturn]] FUSEDOPS_COLD static void mismatch(const SlotPlan& slot, long long size, long long other,
                                                  long long dim) {
    char text[160];
    std::snprintf(text, sizeof(text),
                  "` does not broadcast: its dimension %lld has size %lld, and an earlier input's %lld", dim, size,
                  other);
    refuse("`", slot.name, text);
  }

  const int named_;
  const int batch_;
  int count_;
  int64_t sizes_[kMaxLoops];
};

// The dtype that the slots without one share.
Type check_types(const CheckPlan& plan, const View* inputs) {
  Type shared = Type::Float32;
  for (size_t index = 0; index < plan.inputs.size(); ++index) {
    const SlotPlan& slot = plan.inputs[index];
    const Type type = inputs[index].type;
    if (inputs[index].rank == kNone) {
      continue;
    }
    if (slot.dtype == kSharedDtype && !is_floating(type)) {
      refuse("`", slot.name, "` must be float64, float32, bfloat16 or float16; another dtype has to be declared");
    }
    if (type > Type::Float64 && type != Type::Bool && type != Type::BFloat16) {
      refuse("`", slot.name, "` must be float64, float32, bfloat16, float16, bool, uint8 or a signed integer");
    }
    shared = slot.dtype == kSharedDtype ? type : shared;
  }
  return shared;
}

// `sources` has each read's input.
void choose_numbers(const CheckPlan& plan, const View* inputs, const int64_t* sources, const Precision& precision,
                    Type shared, Nest& nest) {
  const Type carried = shared == Type::Float64 || precision.has_float64 ? Type::Float64 : Type::Float32;
  bool has_long_integers = precision.has_long_integers;
  nest.is_double = carried == Type::Float64;
  nest.integer_values = nest.integer_results = 0;
  for (int value = 0; value < nest.values; ++value) {
    const int64_t source = sources[value];
    if (source == kNone || inputs[source].rank == kNone) {
      const int64_t declared = source == kNone ? kAnyDtype : plan.inputs[source].dtype;
      nest.integer_values |= (value < nest.states || (declared >= 0 && !is_floating(Type(declared)))) << value;
      continue;
    }
    const Type type = inputs[source].type;
    if ((precision.open_states >> value & 1) && type != shared && type != carried) {
      refuse("`", plan.inputs[source].name,
             carried == Type::Float64 ? "` must have the dtype of the other inputs, or float64 as a final state has"
                                      : "` must have the dtype of the other inputs, or float32 as a final state has");
    }
    nest.is_double |= type == Type::Float64;
    has_long_integers |= type == Type::Int32 || type == Type::Int64;
    nest.integer_values |= !is_floating(type) << value;
  }
  nest.is_double |= has_long_integers;
  const unsigned states = (1u << nest.states) - 1;
  nest.integer_values &= ~states | (has_long_integers ? precision.integer_states : 0);
}

// A tensor's stride along each loop.
struct Placed {
  Operand* operand;
  int64_t strides[kMaxLoops];

  void place(const Loops& loops, const SlotPlan& slot, const View& view) {
    std::memset(strides, 0, loops.count() * sizeof(int64_t));
    operand->data = view.data;
    operand->type = view.type;
    operand->count = 1;
    for (int64_t dim = 0; dim < view.rank; ++dim) {
      if (view.sizes[dim] != 1 && view.strides[dim] != 0) {
        strides[loops.of(slot, view.rank, dim)] = view.strides[dim];
        operand->count *= view.sizes[dim];
      }
    }
  }
};

// Each tensor votes with its size for the loop along which it is denser. One that has only one of the two votes for
// that, since it would otherwise be spread over the lanes or summed across them.
bool belongs_inside(int loop, int other, const Placed* tensors, int count) {
  double votes = 0;
  for (const Placed* tensor = tensors; tensor < tensors + count; ++tensor) {
    const uint64_t mine = tensor->strides[loop] - 1;  // 0 becomes the largest
    const uint64_t theirs = tensor->strides[other] - 1;
    votes += double(tensor->operand->count) * ((mine < theirs) - (theirs < mine));
  }
  return votes > 0;
}

// Sorts the loops into axes, and merges neighbours that every tensor walks as one.
void make_axes(const Loops& loops, const Wiring& wiring, const Placed* tensors, int count, Nest& nest) {
  int order[kMaxLoops];
  int ordered = 0;
  for (int loop = loops.count() - 1; loop >= 0; --loop) {
    if (loop != wiring.time && loops.size(loop) != 1) {
      int place = ordered++;
      for (; place > 0 && belongs_inside(order[place - 1], loop, tensors, count); --place) {
        order[place] = order[place - 1];
      }
      order[place] = loop;
    }
  }

  nest.rank = 1;
  nest.sizes[0] = wiring.time == kNone ? 1 : loops.size(wiring.time);
  nest.sizes[1] = 1;
  for (const int* loop = order; loop < order + ordered; ++loop) {
    const int64_t size = loops.size(*loop);
    bool merges = nest.rank > 1;
    for (const Placed* tensor = tensors; merges && tensor < tensors + count; ++tensor) {
      merges = tensor->operand->strides[nest.rank - 1] == tensor->strides[*loop] * size;
    }
    if (!merges && nest.rank == kMaxAxes) {
      refuse("", "", "the tensors' layouts make more than 8 loops that cannot be merged; make them contiguous");
    }
    nest.rank += !merges;
    nest.sizes[nest.rank - 1] = merges ? nest.sizes[nest.rank - 1] * size : size;
    for (const Placed* tensor = tensors; tensor < tensors + count; ++tensor) {
      tensor->operand->strides[nest.rank - 1] = tensor->strides[*loop];
    }
  }
  nest.rank += nest.rank == 1;

  for (const Placed* tensor = tensors; wiring.time != kNone && tensor < tensors + count; ++tensor) {
    const int64_t stride = tensor->strides[wiring.time];
    tensor->operand->strides[0] = wiring.reversed ? -stride : stride;
    tensor->operand->origin = wiring.reversed && nest.sizes[0] > 0 ? (nest.sizes[0] - 1) * stride : 0;
  }
}

}  // namespace

CudaRunner& cuda_runner(const char* name) {
  struct Entry {
    const char* name;
    CudaRunner runner;
    Entry* next;
  };
  // Filled while the library loads, and kept for good.
  static Entry* entries = nullptr;
  Entry* entry = entries;
  while (entry != nullptr && std::strcmp(entry->name, name) != 0) {
    entry = entry->next;
  }
  return (entry != nullptr ? entry : entries = new Entry{name, nullptr, entries})->runner;
}

// A state stays an integer only if every step leaves it one. A real that goes to an integer tensor is summed first.
void settle_integers(Nest& nest, IntegerResults integer_results) {
  const unsigned states = (1u << nest.states) - 1;
  unsigned results = integer_results(nest.integer_values, nest.attributes);
  while (const unsigned lost = nest.integer_values & states & ~results) {
    nest.integer_values &= ~lost;
    results = integer_results(nest.integer_values, nest.attributes);
  }
  for (int value = 0; value < nest.values; ++value) {
    nest.reads[value].integer = nest.integer_values >> value & 1;
  }
  nest.integer_results = nest.integer_values & states;
  for (int result = 0; nest.pass == Pass::Forward && result < nest.results; ++result) {
    Operand& write = nest.writes[result];
    if (result >= nest.states && !is_floating(write.type)) {
      nest.integer_results |= results & 1u << result;
    }
    write.integer = nest.integer_results >> result & 1;
  }
}

bool arrange(const CheckPlan& plan, const View* inputs, const uint64_t* scalars, int64_t needs, Allocate allocate,
             Nest& nest) {
  Wiring wiring;
  std::memcpy(&wiring, plan.nest.data(), sizeof(wiring));
  const int64_t* sources = plan.nest.data() + sizeof(wiring) / sizeof(int64_t);
  const int64_t* targets = sources + wiring.read_count;
  const int64_t* is_real = targets + wiring.write_count;
  Precision precision;
  std::memcpy(&precision, is_real + wiring.attribute_count, sizeof(precision));
  nest.name = plan.name;
  nest.pass = static_cast<Pass>(wiring.pass);
  nest.values = wiring.values;
  nest.results = wiring.results;
  nest.states = wiring.states;
  nest.read_count = wiring.read_count;
  nest.write_count = wiring.write_count;
  for (int index = 0; index < wiring.attribute_count; ++index) {
    std::memcpy(&nest.attributes[index].real, &scalars[index], sizeof(double));
    nest.attributes[index].integer = is_real[index] ? 0 : static_cast<int64_t>(scalars[index]);
  }

  const Type shared = check_types(plan, inputs);
  choose_numbers(plan, inputs, sources, precision, shared, nest);
  Loops loops(plan, wiring.batch);
  for (size_t index = 0; index < plan.inputs.size(); ++index) {
    loops.add(plan.inputs[index], inputs[index]);
  }
  bool empty = false;
  for (int loop = 0; loop < loops.count(); ++loop) {
    empty |= loop != wiring.time && loops.size(loop) == 0;
  }

  Placed tensors[kMaxReads + kMaxWrites];
  int count = 0;
  const auto place = [&](Operand& operand, const SlotPlan& slot, const View& view) {
    nest.is_double |= view.type == Type::Float64;  // a derivative of an `any` input
    tensors[count].operand = &operand;
    tensors[count++].place(loops, slot, view);
  };
  for (int index = 0; index < nest.read_count; ++index) {
    nest.reads[index] = {};
    if (sources[index] != kNone && inputs[sources[index]].rank != kNone) {
      place(nest.reads[index], plan.inputs[sources[index]], inputs[sources[index]]);
    }
  }
  for (int index = 0; index < nest.write_count; ++index) {
    nest.writes[index] = {};
    if (targets[index] == kNone) {
      continue;
    }
    const SlotPlan& slot = plan.outputs[targets[index]];
    if (!(needs >> targets[index] & 1) || (slot.like >= 0 && inputs[slot.like].rank == kNone)) {
      continue;
    }
    int64_t sizes[kMaxLoops];
    const Type accumulator = shared == Type::Float64 ? shared : Type::Float32;
    const Type type = slot.dtype >= 0              ? static_cast<Type>(slot.dtype)
                      : slot.dtype == kSharedDtype ? shared
                                                   : accumulator;
    View view = slot.like >= 0 ? inputs[slot.like] : View{nullptr, type, loops.shape_of(slot, sizes), sizes};
    allocate(targets[index], view, empty);
    place(nest.writes[index], slot, view);
  }
  if (empty) {
    return false;
  }
  // Where every output is summed, no tensor bounds the number of points.
  for (int64_t loop = 0, points = 1; loop < loops.count(); ++loop) {
    points = checked_product({points, loops.size(loop)});
  }

  for (int index = 0; index < nest.read_count; ++index) {
    if (const int write = nest.carried_from(index); write >= 0) {
      nest.reads[index].carried = nest.writes[write].carried = true;
    }
  }
  make_axes(loops, wiring, tensors, count, nest);
  return true;
}

}  // namespace fusedops::detail::elementwise
FUSEDOPS_END_WRAPPER
