// The persistent kernel's recurrent products: a few sequences' operands times weights that stay in shared memory.
//
// The weights are packed as [D depths][3 blocks][D rounded up to 16 bytes]. Shared memory holds the first
// `resident_depths` of them, and the rest come from L2 at every step. A thread takes 16 bytes of columns and every
// `splits`th depth, for all of the block's sequences; the splits' partial sums meet in shared memory in a fixed order.
// With so few rows the time goes into reading the weights, so tensor cores would gain nothing.
#pragma once

#include <fusedops/detail/cuda/access.cuh>

#include "ops/gru/kernels.h"

namespace fusedops::gru {

// More would only lengthen the sum that each unit's thread has to take alone.
constexpr int kMostSplits = 8;

// How one thread block is laid out. Shared memory holds the weights, then the partial sums, then the operands.
struct BlockLayout {
  int threads;
  int sequences;  // 1, 2 or 4
  int width;
  int padded_width;
  int resident_depths;
  int splits[3];     // when 1, 2 or 3 blocks are multiplied at once
  int partial_size;  // elements, [splits][blocks][sequences][padded_width]

  FUSEDOPS_HOST_DEVICE int depth_size() const { return 3 * padded_width; }
  FUSEDOPS_HOST_DEVICE int splits_for(int blocks) const {
    return blocks == 1 ? splits[0] : blocks == 2 ? splits[1] : splits[2];
  }
};

template <class S>
class BlockProducts {
 public:
  using T = Acc<S>;

  // Loads the weights. They are there after the next barrier.
  __device__ __forceinline__ BlockProducts(const BlockLayout& layout, const S* packed)
      : layout_(layout),
        packed_(packed),
        resident_(cuda::shared_memory<S>()),
        partials_(reinterpret_cast<T*>(resident_ + layout.resident_depths * layout.depth_size())),
        operands_(partials_ + layout.partial_size) {
    const int size = layout.resident_depths * layout.depth_size();
    for (int index = threadIdx.x * kCols; index < size; index += layout.threads * kCols) {
      cuda::ptx::cp_async(resident_ + index, packed + index, cuda::kVectorBytes);
    }
    cuda::ptx::cp_async_commit();
    cuda::ptx::cp_async_wait<0>();
  }

  // [3D] for each of the block's sequences.
  __device__ __forceinline__ T* operand(int slot) const { return operands_ + slot * 3 * layout_.width; }

  // Weight block b multiplies the D elements at b * operand_step of each operand. Needs a barrier before and after.
  __device__ __forceinline__ void multiply(BlockRange blocks, int operand_step) const {
    if (layout_.sequences == 1) {
      multiply_rows<1>(blocks, operand_step);
    } else if (layout_.sequences == 2) {
      multiply_rows<2>(blocks, operand_step);
    } else {
      multiply_rows<4>(blocks, operand_step);
    }
  }

  // One element of the product with `block`, which is among those last multiplied.
  __device__ __forceinline__ T result(BlockRange blocks, int block, int slot, int unit) const {
    const int count = blocks.end - blocks.begin;
    const int block_size = layout_.sequences * layout_.padded_width;
    const T* partial = partials_ + (block - blocks.begin) * block_size + slot * layout_.padded_width + unit;
    const int splits = layout_.splits_for(count);
    T sum = 0;
#pragma unroll
    for (int split = 0; split < kMostSplits; ++split) {
      sum += split < splits ? partial[split * count * block_size] : T{0};
    }
    return sum;
  }

 private:
  static constexpr int kCols = cuda::kVectorWidth<S>;

  template <int Rows>
  __device__ __forceinline__ void multiply_rows(BlockRange blocks, int operand_step) const {
    const int count = blocks.end - blocks.begin;
    const int splits = layout_.splits_for(count);
    const int packets = layout_.padded_width / kCols;
    const int part = threadIdx.x / packets;  // split * count + the block's place in the range
    const int split = part / count;
    if (split >= splits) {
      return;
    }
    const int block = blocks.begin + part % count;
    const int col = threadIdx.x % packets * kCols;
    const int offset = block * layout_.padded_width + col;
    const T* const operands = operands_ + block * operand_step;

    T sums[Rows][kCols] = {};
    int depth = split;
    const auto accumulate = [&](const S* weights, int end) {
#pragma unroll 4
      for (; depth < end; depth += splits) {
        T weight[kCols];
        cuda::load(weight, weights + depth * layout_.depth_size() + offset);
#pragma unroll
        for (int row = 0; row < Rows; ++row) {
          const T factor = operands[row * 3 * layout_.width + depth];
#pragma unroll
          for (int i = 0; i < kCols; ++i) {
            sums[row][i] += factor * weight[i];
          }
        }
      }
    };
    accumulate(resident_, layout_.resident_depths);
    accumulate(packed_, layout_.width);
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      cuda::store(partials_ + (part * Rows + row) * layout_.padded_width + col, sums[row]);
    }
  }

  const BlockLayout layout_;
  const S* const packed_;
  S* const resident_;
  T* const partials_;
  T* const operands_;
};

}  // namespace fusedops::gru
