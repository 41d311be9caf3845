// The whole time loop in one persistent kernel, forward or backward. ops/recurrent/kernels.h says what a step is.
//
// A thread block takes up to 4 neighbouring sequences of one direction through all their steps, so blocks never wait
// for each other. Each unit of each sequence has a thread, which keeps its state and memory in registers in the
// accumulation type; between those threads' stages, all threads form the recurrent products (products.cuh).
#pragma once

#include "cuda/recurrent/lanes.cuh"
#include "cuda/recurrent/products.cuh"

namespace fusedops::recurrent {

template <class T>
struct Carried {
  T state;
  T memory;
};

// One unit of one row. What it reads of the row is asked for before the stage's product, which hides the wait, and is
// held as it lay: widening at once would stall the thread until it arrives.
template <class Cell, class S>
class RegisterUnit : public Units<S, Acc<S>, UnitLane<Acc<S>>> {
  using T = Acc<S>;
  using Base = Units<S, T, UnitLane<T>>;
  using Base::lanes_;
  using Base::row_;

 public:
  __device__ __forceinline__ RegisterUnit(const Row<S>& row, T* operand, int unit, Carried<T>& carried)
      : Base(row, operand, {unit}), carried_(carried) {}

  __device__ __forceinline__ void read_inputs(int product_blocks) {
#pragma unroll
    for (int block = 0; block < Cell::kInputBlocks; ++block) {
      inputs_[block] = row_.projected[block * row_.width + lanes_.unit];
      if (row_.bias && block < product_blocks) {
        biases_[block] = row_.bias[block * row_.stage_width + lanes_.unit];
      }
    }
  }

  __device__ __forceinline__ void read_saved(bool has_state) {
#pragma unroll
    for (int block = 0; block < Cell::kSavedBlocks; ++block) {
      saved_[block] = row_.saved[block * row_.width + lanes_.unit];
    }
    if (has_state) {
      previous_ = row_.previous[lanes_.unit];
      grad_out_ = row_.out[lanes_.unit];
    }
  }

  __device__ __forceinline__ void set_product(int block, T sum) { products_[block] = sum; }

  __device__ __forceinline__ void forward(const Cell& cell, int stage) { this->run_forward(cell, stage, *this); }

  __device__ __forceinline__ void backward(const Cell& cell, int stage, T grad) {
    this->run_backward(cell, stage, *this, grad);
  }

  __device__ __forceinline__ T input(int block) const { return cuda::widen(inputs_[block]); }
  __device__ __forceinline__ T product(int block) const { return products_[block] + cuda::widen(biases_[block]); }
  __device__ __forceinline__ T saved(int block) const { return cuda::widen(saved_[block]); }
  __device__ __forceinline__ T previous() const { return cuda::widen(previous_); }
  __device__ __forceinline__ T grad_out() const { return cuda::widen(grad_out_); }

  __device__ __forceinline__ T state() const { return carried_.state; }
  __device__ __forceinline__ void set_state(T value) const { carried_.state = value; }
  __device__ __forceinline__ T memory() const { return carried_.memory; }
  __device__ __forceinline__ void set_memory(T value) const { carried_.memory = value; }

 private:
  Carried<T>& carried_;
  S inputs_[Cell::kInputBlocks] = {};
  S biases_[Cell::kInputBlocks] = {};
  T products_[Cell::kInputBlocks] = {};
  S saved_[Cell::kSavedBlocks] = {};
  S previous_ = {};
  S grad_out_ = {};
};

// A thread, and the unit of a sequence that it looks after, if any.
template <class Cell, class S, bool Backward>
class Walker {
 public:
  using T = Acc<S>;

  __device__ __forceinline__ Walker(const Cell& cell, const Recurrence& recurrence, const BlockLayout& layout,
                                    const S* packed)
      : cell_(cell),
        recurrence_(recurrence),
        walk_(recurrence.walks[blockIdx.y]),
        layout_(layout),
        products_(layout, packed + blockIdx.y * layout.packed_size),
        slot_(threadIdx.x / layout.products[0].width),
        unit_(threadIdx.x % layout.products[0].width),
        sequence_(int64_t{blockIdx.x} * layout.sequences + slot_),
        exists_(slot_ < layout.sequences && sequence_ < recurrence.schedule.sequences),
        has_state_(exists_ && unit_ < recurrence.state_width()),
        steps_(recurrence.schedule.length(sequence_ - slot_)),
        length_(exists_ ? recurrence.schedule.length(sequence_) : 0) {}

  __device__ __forceinline__ void run() {
    Carried<T> carried = {has_state_ && walk_.start.state ? lane().load(row_of(walk_.start.state)) : 0,
                          exists_ && walk_.start.memory ? lane().load(row_of(walk_.start.memory)) : 0};
    if constexpr (Backward) {
      walk_backward(carried);
    } else {
      walk_forward(carried);
    }
    if (has_state_ && walk_.end.state) {
      lane().store(row_of(walk_.end.state), carried.state);
    }
    if (exists_ && walk_.end.memory) {
      lane().store(row_of(walk_.end.memory), carried.memory);
    }
  }

 private:
  __device__ __forceinline__ void walk_forward(Carried<T>& carried) const {
    if (has_state_) {
      lane().store(products_.operand(slot_), carried.state);
    }
    for (int64_t position = 0; position < steps_; ++position) {
#pragma unroll 1
      for (int stage = 0; stage <= recurrence_.last_stage; ++stage) {
        const int blocks = layout_.products[stage].blocks;
        const bool live = is_live(position, stage);
        const Row<S> row = row_at(position, stage, live);
        RegisterUnit<Cell, S> unit(row, products_.operand(slot_), unit_, carried);
        if (live) {
          unit.read_inputs(blocks);
        }
        products_.multiply(stage);
        if (live) {
#pragma unroll
          for (int block = 0; block < Cell::kInputBlocks; ++block) {
            unit.set_product(block, block < blocks ? products_.result(stage, block, slot_, unit_) : 0);
          }
          unit.forward(cell_, stage);
        }
      }
    }
  }

  // The last stage follows a product of the step before it, so one more round comes after the last step.
  __device__ __forceinline__ void walk_backward(Carried<T>& carried) const {
    const int last_stage = recurrence_.last_stage;
    for (int64_t position = 0; position <= steps_; ++position) {
#pragma unroll 1
      for (int stage = last_stage; stage >= (position < steps_ ? 0 : last_stage); --stage) {
        const int64_t source_position = stage == last_stage ? position - 1 : position;
        const bool live = position < steps_ && is_live(position, stage);
        const Row<S> row = row_at(position, stage, live);
        RegisterUnit<Cell, S> unit(row, products_.operand(slot_), unit_, carried);
        if (live) {
          unit.read_saved(has_state_);
        }
        T product = 0;
        if (source_position >= 0) {
          products_.multiply(stage);
          const int blocks = is_live(source_position, stage) ? layout_.products[stage].blocks : 0;
          for (int block = 0; block < blocks; ++block) {
            product += products_.result(stage, block, slot_, unit_);
          }
        }
        if (live) {
          unit.backward(cell_, stage, product);
        } else {
          carried.state += product;
        }
      }
    }
  }

  __device__ __forceinline__ UnitLane<T> lane() const { return {unit_}; }

  __device__ __forceinline__ S* row_of(const Matrix& states) const {
    return states.at<S>(recurrence_.schedule.origin(sequence_));
  }

  __device__ __forceinline__ bool is_live(int64_t position, int stage) const {
    return walk_.step(position, steps_) < length_ && unit_ < layout_.products[stage].width;
  }

  __device__ __forceinline__ Row<S> row_at(int64_t position, int stage, bool live) const {
    return {recurrence_, walk_, stage, live ? recurrence_.schedule.row(walk_.step(position, steps_), sequence_) : 0};
  }

  const Cell& cell_;
  const Recurrence& recurrence_;
  const Walk& walk_;
  const BlockLayout& layout_;
  const BlockProducts<S, Backward> products_;
  const int slot_;
  const int unit_;
  const int64_t sequence_;
  const bool exists_;
  const bool has_state_;
  const int64_t steps_;  // of the block's longest sequence
  const int64_t length_;
};

// The grid is [blocks of sequences, directions]. Unless a grid constant, the layout would be copied to local memory to
// be indexed by stage.
template <class Cell, class S, bool Backward>
__global__ void __launch_bounds__(kMostThreads, 1)
    loop_kernel(const Cell cell, const Recurrence recurrence, const __grid_constant__ BlockLayout layout,
                const S* packed) {
  Walker<Cell, S, Backward>(cell, recurrence, layout, packed).run();
}

}  // namespace fusedops::recurrent
