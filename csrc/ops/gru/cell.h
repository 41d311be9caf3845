// The GRU's elementwise arithmetic, forward and backward, for both devices.
//
// A Lanes object stands for the units that are handled at once: a vector of them on CPU, one on CUDA. It has the type
// Value, load(row) and store(row, value), which take a pointer to unit 0, and static sigmoid and tanh.
#pragma once

#include "ops/gru/kernels.h"

#ifdef __CUDACC__
#define FUSEDOPS_GRU_INLINE __device__ __forceinline__
#else
#define FUSEDOPS_GRU_INLINE FUSEDOPS_HOST_DEVICE
#endif

namespace fusedops::gru {

template <typename Lanes, typename V>
FUSEDOPS_GRU_INLINE V activate(Activation activation, V x) {
  if (activation == Activation::kSigmoid) {
    return Lanes::sigmoid(x);
  }
  if (activation == Activation::kTanh) {
    return Lanes::tanh(x);
  }
  return activation == Activation::kRelu ? (x < V{} ? V{} : x) : x;
}

// The gradient of an activation's argument, given its result y and the gradient of y.
template <typename V>
FUSEDOPS_GRU_INLINE V activation_grad(Activation activation, V y, V grad) {
  if (activation == Activation::kSigmoid) {
    return grad * (y * (1 - y));
  }
  if (activation == Activation::kTanh) {
    return grad * (1 - y * y);
  }
  return activation == Activation::kRelu ? (y <= V{} ? V{} : grad) : grad;
}

// A gate as the backward pass needs it.
template <typename V>
struct SavedGate {
  V value;
  V complement;  // 1 - value
};

template <typename V>
struct Blocks {
  V reset;
  V update;
  V candidate;
};

template <typename V>
struct Inputs {
  Blocks<V> projected;
  Blocks<V> bias;
};

template <typename V>
struct Gates {
  V update;
  V inner;   // see kInnerBlock
  V scaled;  // r * inner, if reset_after
};

template <typename V>
struct Record {
  Blocks<V> gates;
  V inner;
  V previous;
  V grad_out;
};

// The column at which each block starts.
FUSEDOPS_HOST_DEVICE Blocks<int64_t> block_starts(const Cell& cell, int64_t width) {
  return {cell.reset_first ? 0 : width, cell.reset_first ? width : 0, kCandidateBlock * width};
}

// One of the T rows, with elements of type S. Reading is apart from computing so that it can be started early.
template <typename S>
class Row {
 public:
  FUSEDOPS_GRU_INLINE Row(const Cell& cell, const Walk& walk, int64_t row)
      : cell_(cell),
        width_(walk.out.cols),
        starts_(block_starts(cell, width_)),
        bias_(static_cast<const S*>(walk.bias.data)),
        projected_(walk.projected.at<S>(row)),
        out_(walk.out.at<S>(row)),
        saved_(walk.saved ? walk.saved.at<S>(row) : nullptr),
        grad_inner_(walk.grad_inner ? walk.grad_inner.at<S>(row) : nullptr) {}

  template <typename Lanes, typename V = typename Lanes::Value>
  FUSEDOPS_GRU_INLINE Inputs<V> read_inputs(Lanes lanes) const {
    return {read_blocks(lanes, projected_), bias_ ? read_blocks(lanes, bias_) : Blocks<V>{}};
  }

  template <typename Lanes, typename P, typename V = typename Lanes::Value>
  FUSEDOPS_GRU_INLINE Blocks<V> read_blocks(Lanes lanes, const P* row) const {
    return {lanes.load(row + starts_.reset), lanes.load(row + starts_.update), lanes.load(row + starts_.candidate)};
  }

  // product.candidate counts only if reset_after.
  template <typename Lanes, typename V>
  FUSEDOPS_GRU_INLINE Gates<V> open_gates(Lanes lanes, const Inputs<V>& x, const Blocks<V>& product, V state) const {
    const V reset = activate<Lanes>(cell_.gate_activation, x.projected.reset + x.bias.reset + product.reset);
    const V update = activate<Lanes>(cell_.gate_activation, x.projected.update + x.bias.update + product.update);
    const V inner = cell_.reset_after ? product.candidate + x.bias.candidate : reset * state;
    if (saved_) {
      lanes.store(saved_ + starts_.reset, to_saved(reset));
      lanes.store(saved_ + starts_.update, to_saved(update));
      lanes.store(saved_ + kInnerBlock * width_, inner);
    }
    return {update, inner, reset * inner};
  }

  // Returns the new state. `recurrent` is the state's whole part in the candidate, with its bias.
  template <typename Lanes, typename V>
  FUSEDOPS_GRU_INLINE V blend(Lanes lanes, const Inputs<V>& x, V update, V recurrent, V state) const {
    const V candidate = activate<Lanes>(cell_.activation, x.projected.candidate + recurrent);
    const V next =
        update * (cell_.update_keeps ? state : candidate) + (1 - update) * (cell_.update_keeps ? candidate : state);
    if (saved_) {
      lanes.store(saved_ + starts_.candidate, candidate);
      lanes.store(saved_ + kPreviousBlock * width_, state);
    }
    lanes.store(out_, next);
    return next;
  }

  template <typename Lanes, typename V = typename Lanes::Value>
  FUSEDOPS_GRU_INLINE Record<V> read_saved(Lanes lanes) const {
    return {read_blocks(lanes, saved_), lanes.load(saved_ + kInnerBlock * width_),
            lanes.load(saved_ + kPreviousBlock * width_), lanes.load(out_)};
  }

  // Takes the gradient that later steps give the new state, and returns the part of the old state's gradient that
  // passes through no product. The gradients of the products go to `operand`: all three if reset_after, else u and c.
  template <typename Lanes, typename V, typename W>
  FUSEDOPS_GRU_INLINE V blend_grad(Lanes lanes, const Record<V>& saved, V carried, W* operand) const {
    const SavedGate<V> reset = from_saved(saved.gates.reset);
    const SavedGate<V> update = from_saved(saved.gates.update);
    const V candidate = saved.gates.candidate;
    const V grad = carried + saved.grad_out;
    const V through_update = grad * update.value;
    const V through_complement = grad * update.complement;
    const V gap = cell_.update_keeps ? saved.previous - candidate : candidate - saved.previous;
    const V grad_candidate =
        activation_grad(cell_.activation, candidate, cell_.update_keeps ? through_complement : through_update);
    write_gate_grad(lanes, starts_.update, update, grad * gap, operand);
    lanes.store(projected_ + starts_.candidate, grad_candidate);
    if (cell_.reset_after) {
      write_gate_grad(lanes, starts_.reset, reset, grad_candidate * saved.inner, operand);
      lanes.store(operand + starts_.candidate, grad_candidate * reset.value);
      if (grad_inner_) {
        lanes.store(grad_inner_, grad_candidate * reset.value);
      }
    } else {
      lanes.store(operand + starts_.candidate, grad_candidate);
    }
    return cell_.update_keeps ? through_update : through_complement;
  }

  // Takes the gradient of r * h, and returns h's share of it. The gradient of r's product goes to `operand`.
  template <typename Lanes, typename V, typename W>
  FUSEDOPS_GRU_INLINE V reset_grad(Lanes lanes, const Record<V>& saved, V grad_inner, W* operand) const {
    const SavedGate<V> reset = from_saved(saved.gates.reset);
    write_gate_grad(lanes, starts_.reset, reset, grad_inner * saved.previous, operand);
    return grad_inner * reset.value;
  }

 private:
  // A half type would round a gate of 0.999 to 1, and the backward pass would find shut what the forward pass left
  // ajar. So a sigmoid between 1/2 and 1 is saved as gate - 1, which keeps its digits and is known by its sign.
  FUSEDOPS_GRU_INLINE bool folds_gates() const {
    return sizeof(S) == 2 && cell_.gate_activation == Activation::kSigmoid;
  }

  template <typename V>
  FUSEDOPS_GRU_INLINE V to_saved(V gate) const {
    return folds_gates() ? (gate + gate > 1 ? (gate < 1 ? gate - 1 : gate) : gate) : gate;
  }

  template <typename V>
  FUSEDOPS_GRU_INLINE SavedGate<V> from_saved(V saved) const {
    if (folds_gates()) {
      return {saved < V{} ? 1 + saved : saved, saved < V{} ? -saved : 1 - saved};
    }
    return {saved, 1 - saved};
  }

  template <typename Lanes, typename V, typename W>
  FUSEDOPS_GRU_INLINE void write_gate_grad(Lanes lanes, int64_t start, SavedGate<V> gate, V grad_gate,
                                           W* operand) const {
    const V grad = cell_.gate_activation == Activation::kSigmoid
                       ? grad_gate * (gate.value * gate.complement)
                       : activation_grad(cell_.gate_activation, gate.value, grad_gate);
    lanes.store(projected_ + start, grad);
    lanes.store(operand + start, grad);
  }

  Cell cell_;
  int64_t width_;
  Blocks<int64_t> starts_;
  const S* bias_;
  S* projected_;
  S* out_;
  S* saved_;
  S* grad_inner_;
};

// Runs a stage for the sequence that has row `slot` of the workspace, whose operand and product have elements of type
// W. for_each_lanes(body) must call body(lanes) for the units to be done.
template <typename S, typename W, typename ForEachLanes>
FUSEDOPS_GRU_INLINE void stage_sequence(const Recurrence& recurrence, const Walk& walk, Stage stage, int64_t step,
                                        int64_t sequence, const Workspace& workspace, int64_t slot,
                                        ForEachLanes for_each_lanes) {
  Acc<S>* const state = workspace.state.at<Acc<S>>(slot);
  Acc<S>* const update = workspace.update.at<Acc<S>>(slot);
  W* const operand = workspace.operand.at<W>(slot);
  W* const product = workspace.product.at<W>(slot);
  const bool backward = recurrence.backward;

  if (stage == Stage::kStart) {
    const S* const start = walk.start ? walk.start.at<S>(recurrence.schedule.origin(sequence)) : nullptr;
    return for_each_lanes([&](auto lanes) {
      using V = typename decltype(lanes)::Value;
      const V value = start ? lanes.load(start) : V{};
      lanes.store(state, value);
      lanes.store(backward ? product : operand, backward ? V{} : value);
    });
  }
  if (stage == Stage::kFinish) {
    S* const end = walk.end.at<S>(recurrence.schedule.origin(sequence));
    return for_each_lanes(
        [&](auto lanes) { lanes.store(end, backward ? lanes.load(state) + lanes.load(product) : lanes.load(state)); });
  }

  const Row<S> row(recurrence.cell, walk, recurrence.schedule.row(step, sequence));
  if (backward && stage == Stage::kBlend) {
    for_each_lanes([&](auto lanes) {
      const auto carried = lanes.load(state) + lanes.load(product);
      lanes.store(state, row.blend_grad(lanes, row.read_saved(lanes), carried, operand));
    });
  } else if (backward) {
    for_each_lanes([&](auto lanes) {
      const auto share = row.reset_grad(lanes, row.read_saved(lanes), lanes.load(product), operand);
      lanes.store(state, lanes.load(state) + share);
    });
  } else if (stage == Stage::kReset) {
    for_each_lanes([&](auto lanes) {
      const auto gates =
          row.open_gates(lanes, row.read_inputs(lanes), row.read_blocks(lanes, product), lanes.load(state));
      lanes.store(update, gates.update);
      lanes.store(operand, gates.inner);
    });
  } else {
    const bool reset_after = recurrence.cell.reset_after;
    for_each_lanes([&](auto lanes) {
      const auto inputs = row.read_inputs(lanes);
      const auto products = row.read_blocks(lanes, product);
      auto value = lanes.load(state);
      auto recurrent = products.candidate + inputs.bias.candidate;
      auto gate = value;
      if (reset_after) {
        const auto gates = row.open_gates(lanes, inputs, products, value);
        recurrent = gates.scaled;
        gate = gates.update;
      } else {
        gate = lanes.load(update);
      }
      value = row.blend(lanes, inputs, gate, recurrent, value);
      lanes.store(state, value);
      lanes.store(operand, value);
    });
  }
}

}  // namespace fusedops::gru
