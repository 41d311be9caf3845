// The persistent kernel's recurrent products: a few sequences' operands times weights that stay in shared memory.
//
// Shared memory holds the first `resident_depths` of a weight, and the rest come from L2 at every step. A thread takes
// 16 bytes of columns and every `splits`th depth, for all of the block's sequences; the splits' partial sums meet in
// shared memory in a fixed order. With so few rows the time goes into reading the weights, so tensor cores would gain
// nothing.
#pragma once

#include "cuda/recurrent/layout.cuh"

namespace fusedops::recurrent {

// Backward, each block of a weight has a block of the operand to itself.
template <class S, bool Backward>
class BlockProducts {
 public:
  using T = Acc<S>;

  // Loads the weights. They are there after the next barrier.
  __device__ __forceinline__ BlockProducts(const BlockLayout& layout, const S* packed)
      : layout_(layout),
        packed_(packed),
        resident_(cuda::shared_memory<S>()),
        partials_(reinterpret_cast<T*>(resident_ + layout.resident_size)),
        operands_(partials_ + layout.partial_size) {
#pragma unroll
    for (int stage = 0; stage < kMostStages; ++stage) {
      const ProductLayout& product = layout.products[stage];
      const int size = product.resident_depths * product.depth_size();
      for (int index = threadIdx.x * kCols; index < size; index += layout.threads * kCols) {
        cuda::ptx::cp_async(resident_ + product.resident_offset + index, packed + product.packed_offset + index,
                            cuda::kVectorBytes);
      }
    }
    cuda::ptx::cp_async_commit();
    cuda::ptx::cp_async_wait<0>();
  }

  __device__ __forceinline__ T* operand(int slot) const { return operands_ + slot * layout_.operand_size; }

  // Forms the product that `stage` reads, between two barriers.
  __device__ __forceinline__ void multiply(int stage) const {
    __syncthreads();
    if (layout_.sequences == 1) {
      multiply_rows<1>(layout_.products[stage]);
    } else if (layout_.sequences == 2) {
      multiply_rows<2>(layout_.products[stage]);
    } else {
      multiply_rows<4>(layout_.products[stage]);
    }
    __syncthreads();
  }

  // One element of the product last formed.
  __device__ __forceinline__ T result(int stage, int block, int slot, int unit) const {
    const ProductLayout& product = layout_.products[stage];
    const int block_size = layout_.sequences * product.padded_width;
    const T* partial = partials_ + block * block_size + slot * product.padded_width + unit;
    T sum = 0;
#pragma unroll
    for (int split = 0; split < kMostSplits; ++split) {
      sum += split < product.splits ? partial[split * product.blocks * block_size] : T{0};
    }
    return sum;
  }

 private:
  static constexpr int kCols = cuda::kVectorWidth<S>;

  template <int Rows>
  __device__ __forceinline__ void multiply_rows(const ProductLayout& product) const {
    const int packets = product.padded_width / kCols;
    const int part = threadIdx.x / packets;  // split * blocks + block
    const int split = part / product.blocks;
    if (split >= product.splits) {
      return;
    }
    const int block = part % product.blocks;
    const int col = threadIdx.x % packets * kCols;
    const int offset = block * product.padded_width + col;
    const T* const operands = operands_ + (Backward ? block * product.depths : 0);

    T sums[Rows][kCols] = {};
    int depth = split;
    const auto accumulate = [&](const S* weights, int end) {
#pragma unroll 4
      for (; depth < end; depth += product.splits) {
        T weight[kCols];
        cuda::load(weight, weights + depth * product.depth_size() + offset);
#pragma unroll
        for (int row = 0; row < Rows; ++row) {
          const T factor = operands[row * layout_.operand_size + depth];
#pragma unroll
          for (int i = 0; i < kCols; ++i) {
            sums[row][i] += factor * weight[i];
          }
        }
      }
    };
    accumulate(resident_ + product.resident_offset, product.resident_depths);
    accumulate(packed_ + product.packed_offset, product.depths);
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      cuda::store(partials_ + (part * Rows + row) * product.padded_width + col, sums[row]);
    }
  }

  const BlockLayout& layout_;
  const S* const packed_;
  S* const resident_;
  T* const partials_;
  T* const operands_;
};

constexpr int kPackThreads = 256;

// Lays one stage's weights out as ProductLayout says. The grid is [elements, directions, stages].
template <class S>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const Recurrence recurrence, const __grid_constant__ BlockLayout layout, S* packed) {
  const ProductLayout& product = layout.products[blockIdx.z];
  const int index = blockIdx.x * kPackThreads + threadIdx.x;
  if (index < product.depths * product.depth_size()) {
    const int col = index % product.padded_width;
    const Matrix weight = recurrence.weight_into(blockIdx.y, blockIdx.z, index / product.padded_width % product.blocks);
    packed[blockIdx.y * layout.packed_size + product.packed_offset + index] =
        col < product.width ? *weight.at<S>(index / product.depth_size(), col) : S{};
  }
}

}  // namespace fusedops::recurrent
