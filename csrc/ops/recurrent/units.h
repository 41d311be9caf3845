// What a cell sees of a step, on both devices.
//
// A cell is a struct of options with kInputBlocks, kSavedBlocks, anatomy() and, for U = some units of one row:
//   Value forward(stage, U&)       reads input, product, state and memory; calls save and set_memory
//   void backward(stage, U&, grad) takes the gradient of forward's result; reads saved, previous, state and memory;
//                                  calls set_input_grad, set_product_grad, set_state, set_memory and keep
// Backward, the state and the memory hold their gradients. Block numbers must be constants, so that a GPU can keep the
// blocks in registers.
//
// A Lanes object stands for the units that are handled at once: a few vectors on CPU, one unit on CUDA. It has the
// type Value, load(row) and store(row, value), which take a pointer to unit 0, and a static activate<Kind>(value). A
// Value has only arithmetic: comparisons go inside the static each(function, values...), which applies it to every
// part.
#pragma once

#include <fusedops/detail/shared/activation.h>

#include "ops/recurrent/kernels.h"

#ifdef __CUDACC__
#define FUSEDOPS_CELL_INLINE __device__ __forceinline__
#else
#define FUSEDOPS_CELL_INLINE FUSEDOPS_HOST_DEVICE
#endif

namespace fusedops::recurrent {

// One of the T rows as one stage sees it, with elements of type S.
template <typename S>
struct Row {
  int64_t width;
  int64_t stage_width;
  bool is_last_stage;
  const S* bias;
  S* projected;
  S* out;
  S* saved;
  S* previous;
  S* kept;

  FUSEDOPS_CELL_INLINE Row(const Recurrence& recurrence, const Walk& walk, int stage, int64_t row)
      : width(recurrence.width()),
        stage_width(recurrence.stages[stage].width),
        is_last_stage(stage == recurrence.last_stage),
        bias(static_cast<const S*>(walk.stages[stage].bias.data)),
        projected(row_of(walk.projected, row)),
        out(row_of(walk.out, row)),
        saved(walk.saved ? row_of(walk.saved, row) : nullptr),
        previous(walk.saved ? saved + walk.saved.cols - recurrence.state_width() : nullptr),
        kept(walk.stages[stage].kept ? row_of(walk.stages[stage].kept, row) : nullptr) {}

  static FUSEDOPS_CELL_INLINE S* row_of(const Matrix& matrix, int64_t row) { return matrix.at<S>(row); }
};

// A sigmoid's value as the backward pass needs it.
template <typename V>
struct Gate {
  V value;
  V complement;  // 1 - value

  FUSEDOPS_CELL_INLINE V slope() const { return value * complement; }
};

// What a cell writes to the row and to the next product's operand, which has elements of type W. The devices add the
// reading, and the state and the memory.
template <typename S, typename W, typename Lanes>
class Units {
 public:
  using Value = typename Lanes::Value;

  FUSEDOPS_CELL_INLINE Units(const Row<S>& row, W* operand, Lanes lanes)
      : row_(row), operand_(operand), lanes_(lanes) {}

  static FUSEDOPS_CELL_INLINE Value sigmoid(Value x) { return Lanes::template activate<Activation::kSigmoid>(x); }
  static FUSEDOPS_CELL_INLINE Value tanh(Value x) { return Lanes::template activate<Activation::kTanh>(x); }
  static FUSEDOPS_CELL_INLINE Value relu(Value x) { return Lanes::template activate<Activation::kRelu>(x); }

  // `grad`, where relu's result is above zero or NaN.
  static FUSEDOPS_CELL_INLINE Value relu_grad(Value result, Value grad) {
    return Lanes::each([](auto y, auto g) { return y <= 0 ? decltype(g){} : g; }, result, grad);
  }

  // A half type would round a gate of 0.999 to 1, and the backward pass would find shut what the forward pass left
  // ajar. So a sigmoid between 1/2 and 1 is saved as gate - 1, which keeps its digits and is known by its sign.
  static FUSEDOPS_CELL_INLINE Value fold(Value gate) {
    return sizeof(S) == 2 ? Lanes::each([](auto g) { return g + g > 1 ? (g < 1 ? g - 1 : g) : g; }, gate) : gate;
  }

  static FUSEDOPS_CELL_INLINE Gate<Value> unfold(Value saved) {
    if constexpr (sizeof(S) == 2) {
      return {Lanes::each([](auto s) { return s < 0 ? 1 + s : s; }, saved),
              Lanes::each([](auto s) { return s < 0 ? -s : 1 - s; }, saved)};
    } else {
      return {saved, 1 - saved};
    }
  }

  // It may overwrite the input of the same block.
  FUSEDOPS_CELL_INLINE void save(int block, Value value) const {
    if (row_.saved) {
      lanes_.store(row_.saved + block * row_.width, value);
    }
  }

  FUSEDOPS_CELL_INLINE void set_input_grad(int block, Value grad) const {
    lanes_.store(row_.projected + block * row_.width, grad);
  }

  FUSEDOPS_CELL_INLINE void set_product_grad(int block, Value grad) const {
    lanes_.store(operand_ + block * row_.stage_width, grad);
  }

  // Of input(block) + product(block).
  FUSEDOPS_CELL_INLINE void set_sum_grad(int block, Value grad) const {
    set_input_grad(block, grad);
    set_product_grad(block, grad);
  }

  FUSEDOPS_CELL_INLINE void keep(Value value) const {
    if (row_.kept) {
      lanes_.store(row_.kept, value);
    }
  }

 protected:
  // `self` is this object, with what the device has added.
  template <typename Cell, typename Self>
  FUSEDOPS_CELL_INLINE void run_forward(const Cell& cell, int stage, Self& self) const {
    const Value result = cell.forward(stage, self);
    lanes_.store(operand_, result);
    if (row_.is_last_stage) {
      if (row_.previous) {
        lanes_.store(row_.previous, self.state());
      }
      lanes_.store(row_.out, result);
      self.set_state(result);
    }
  }

  // `grad` is what comes back through the next stage's product.
  template <typename Cell, typename Self>
  FUSEDOPS_CELL_INLINE void run_backward(const Cell& cell, int stage, Self& self, Value grad) const {
    if (row_.is_last_stage) {
      grad = self.state() + grad + self.grad_out();
      self.set_state(Value{});
    }
    cell.backward(stage, self, grad);
  }

  const Row<S>& row_;
  W* const operand_;
  const Lanes lanes_;
};

// A sequence's row of a Workspace.
template <typename S, typename W>
struct Slot {
  Acc<S>* state;
  Acc<S>* memory;
  W* operand;
  W* product;

  FUSEDOPS_CELL_INLINE Slot(const Workspace& workspace, int64_t slot)
      : state(workspace.state.at<Acc<S>>(slot)),
        memory(workspace.memory.at<Acc<S>>(slot)),
        operand(workspace.operand.at<W>(slot)),
        product(workspace.product.at<W>(slot)) {}
};

template <typename S, typename W, typename Lanes>
class WorkspaceUnits : public Units<S, W, Lanes> {
  using Base = Units<S, W, Lanes>;
  using Base::lanes_;
  using Base::row_;
  using V = typename Lanes::Value;

 public:
  FUSEDOPS_CELL_INLINE WorkspaceUnits(const Row<S>& row, const Slot<S, W>& slot, Lanes lanes)
      : Base(row, slot.operand, lanes), slot_(slot) {}

  template <typename Cell>
  FUSEDOPS_CELL_INLINE void forward(const Cell& cell, int stage) const {
    this->run_forward(cell, stage, *this);
  }

  template <typename Cell>
  FUSEDOPS_CELL_INLINE void backward(const Cell& cell, int stage) const {
    this->run_backward(cell, stage, *this, lanes_.load(slot_.product));
  }

  FUSEDOPS_CELL_INLINE V input(int block) const { return lanes_.load(row_.projected + block * row_.width); }

  // With its bias.
  FUSEDOPS_CELL_INLINE V product(int block) const {
    const V sum = lanes_.load(slot_.product + block * row_.stage_width);
    return row_.bias ? sum + lanes_.load(row_.bias + block * row_.stage_width) : sum;
  }

  FUSEDOPS_CELL_INLINE V saved(int block) const { return lanes_.load(row_.saved + block * row_.width); }
  FUSEDOPS_CELL_INLINE V previous() const { return lanes_.load(row_.previous); }
  FUSEDOPS_CELL_INLINE V grad_out() const { return lanes_.load(row_.out); }

  FUSEDOPS_CELL_INLINE V state() const { return lanes_.load(slot_.state); }
  FUSEDOPS_CELL_INLINE void set_state(V value) const { lanes_.store(slot_.state, value); }
  FUSEDOPS_CELL_INLINE V memory() const { return lanes_.load(slot_.memory); }
  FUSEDOPS_CELL_INLINE void set_memory(V value) const { lanes_.store(slot_.memory, value); }

 private:
  const Slot<S, W>& slot_;
};

// A kStart or kFinish task, for some units of a sequence.
template <typename S, typename W, typename Lanes>
FUSEDOPS_CELL_INLINE void start_or_finish(const Recurrence& recurrence, Task task, int64_t sequence,
                                          const Slot<S, W>& slot, Lanes lanes) {
  using V = typename Lanes::Value;
  const Walk& walk = recurrence.walks[task.direction];
  const int64_t origin = recurrence.schedule.origin(sequence);
  const bool has_memory = task.stage == 0;
  const bool has_state = task.stage == recurrence.last_stage;
  if (task.kind == Task::kStart) {
    if (has_memory) {
      lanes.store(slot.memory, walk.start.memory ? lanes.load(walk.start.memory.at<S>(origin)) : V{});
    }
    if (has_state) {
      const V state = walk.start.state ? lanes.load(walk.start.state.at<S>(origin)) : V{};
      lanes.store(slot.state, state);
      lanes.store(recurrence.backward ? slot.product : slot.operand, recurrence.backward ? V{} : state);
    }
    return;
  }
  if (has_memory && walk.end.memory) {
    lanes.store(walk.end.memory.at<S>(origin), lanes.load(slot.memory));
  }
  if (has_state && walk.end.state) {
    const V state = lanes.load(slot.state);
    lanes.store(walk.end.state.at<S>(origin), recurrence.backward ? state + lanes.load(slot.product) : state);
  }
}

}  // namespace fusedops::recurrent
