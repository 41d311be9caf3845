// Small kernels, right and deliberately wrong, with which the tests examine the emulator and the wrappers.
#include <stdexcept>
#include <string>
#include <vector>

#include <fusedops/detail/cuda/sum_rows.h>
#include <fusedops/detail/cuda/access.cuh>
#include <fusedops/detail/cuda/launch.cuh>
#include <fusedops/detail/cuda/mma.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

using namespace fusedops;
using namespace fusedops::cuda;

namespace {

constexpr int kThreads = 128;

// Each thread passes a value to thread `rank ^ distance`, twice. A barrier whose bit is set in `removed` is skipped.
__global__ void exchange(float* data, int distance, int removed) {
  float* slots = shared_memory<float>();
  const auto barrier = [&](int bit) {
    if ((removed & bit) == 0) {
      distance < kWarpSize ? __syncwarp() : __syncthreads();
    }
  };
  float value = data[threadIdx.x];
  for (int round = 0; round < 2; ++round) {
    slots[threadIdx.x] = value;
    barrier(1);
    value += 2 * slots[threadIdx.x ^ distance];
    barrier(2);
  }
  data[threadIdx.x] = value;
}

__global__ void diverge(float* data, int how, int) {
  if (threadIdx.x < 40) {
    how == 0 ? __syncthreads() : void(data[threadIdx.x] = warp_sum(1.0f));
  } else if (how == 0) {
    __syncthreads();
  }
}

__global__ void count_blocks(float* data, int atomically, int) {
  if (threadIdx.x == 0) {
    atomically ? void(atomicAdd(data, 1.0f)) : void(*data += 1.0f);
  }
}

__global__ void read_shared(float* data, int offset, int) {
  data[blockIdx.x * kThreads + threadIdx.x] = shared_memory<float>()[offset + static_cast<int>(threadIdx.x)];
  shared_memory<float>()[threadIdx.x] = 1.0f;
}

// Copies data[from..] to data[kThreads..], with the tolerant functions if `count` is not negative.
__global__ void copy_vector(float* data, int from, int count) {
  float values[4];
  if (threadIdx.x == 0) {
    count < 0 ? load(values, data + from) : load(values, data + from, count);
    store(data + kThreads, values);
  }
}

// Stages two groups, and copies them out when `pending` (0 or 1) of them may still be in flight.
__global__ void stage(float* data, int pending, int) {
  float* slots = shared_memory<float>();
  if (threadIdx.x == 0) {
    for (int group = 0; group < 2; ++group) {
      ptx::cp_async(slots + 4 * group, data + 4 * group, kVectorBytes);
      ptx::cp_async_commit();
    }
    pending == 0 ? ptx::cp_async_wait<0>() : ptx::cp_async_wait<1>();
    store_packet(data + kThreads, load_packet<8>(slots));
    ptx::cp_async_wait<0>();
  }
}

__global__ void reduce(float* data, int, int) {
  const float value = data[threadIdx.x];
  float sums[] = {value, value * value};
  block_sum(sums, shared_memory<float>());
  data[threadIdx.x] = sums[0];
  data[blockDim.x + threadIdx.x] = sums[1];
  data[2 * blockDim.x + threadIdx.x] = warp_max<4>(value);
}

template <class T>
__global__ void round_trip(float* data, int count, int) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    data[i] = widen(narrow<T>(data[i]));
  }
}

// data is [32 lanes, 8 values of a + 4 of b + 4 of c].
template <class T>
__global__ void mma_registers(float* data, int, int) {
  float* own = data + 16 * threadIdx.x;
  uint32_t a[4];
  uint32_t b[2];
  float c[4];
  for (int i = 0; i < 6; ++i) {
    (i < 4 ? a[i] : b[i - 4]) = pack_pair<T>(own[2 * i], own[2 * i + 1]);
  }
  load(c, own + 12);
  mma<T>(c, a, b);
  store(own + 12, c);
}

// Lane i's row holds the numbers 8i to 8i + 7. data receives [32 lanes, 2 * Count values].
template <bool Transposed, int Count>
__global__ void ldmatrix_registers(float* data, int, int) {
  uint16_t* row = shared_memory<uint16_t>() + 8 * (31 - threadIdx.x);
  for (int i = 0; i < 8; ++i) {
    row[i] = 8 * threadIdx.x + i;
  }
  __syncwarp();
  uint32_t registers[Count];
  ptx::ldmatrix<Transposed>(registers, row);
  for (int i = 0; i < 2 * Count; ++i) {
    data[2 * Count * threadIdx.x + i] = registers[i / 2] >> (i % 2 * 16) & 0xffff;
  }
}

// data is three [16, 16] matrices: A, B, and then (A @ B) @ B, with either factor read as transposed.
__global__ void chain_products(float* data, int transpose_a, int transpose_b) {
  constexpr int kStride = 24;
  BFloat16* tiles = shared_memory<BFloat16>();
  for (int i = threadIdx.x; i < 512; i += kWarpSize) {
    tiles[i / 16 * kStride + i % 16] = narrow<BFloat16>(data[i]);
  }
  __syncwarp();
  uint32_t a[4];
  uint32_t b[2][2];
  transpose_a ? load_a_km(a, tiles, kStride) : load_a_mk(a, tiles, kStride);
  (transpose_b ? load_b_nk<BFloat16> : load_b_kn<BFloat16>)(b[0], b[1], tiles + 16 * kStride, kStride);
  float c[2][2][4] = {};
  for (auto& product : c) {
    mma<BFloat16>(product[0], a, b[0]);
    mma<BFloat16>(product[1], a, b[1]);
    accumulators_to_a<BFloat16>(a, product[0], product[1]);
  }
  for (int i = 0; i < 8; ++i) {
    data[512 + accumulator_row(i % 4) * 16 + i / 4 * 8 + accumulator_column(i % 4)] = c[1][i / 4][i % 4];
  }
}

// Each lane reads a number `global_stride` from its neighbour's, and leaves it `shared_stride` from its neighbour's.
__global__ void scatter(float* data, int global_stride, int shared_stride) {
  shared_memory<float>()[threadIdx.x * shared_stride] = data[threadIdx.x * global_stride];
}

using Probe = void (*)(float*, int, int);

Probe find(const std::string& name) {
#define PROBE(...)            \
  if (name == #__VA_ARGS__) { \
    return __VA_ARGS__;       \
  }
  PROBE(exchange)
  PROBE(diverge)
  PROBE(count_blocks)
  PROBE(read_shared)
  PROBE(copy_vector)
  PROBE(stage)
  PROBE(scatter)
  PROBE(reduce)
  PROBE(round_trip<BFloat16>)
  PROBE(round_trip<Float16>)
  PROBE(mma_registers<BFloat16>)
  PROBE(mma_registers<Float16>)
  PROBE(ldmatrix_registers<false, 2>)
  PROBE(ldmatrix_registers<false, 4>)
  PROBE(ldmatrix_registers<true, 2>)
  PROBE(ldmatrix_registers<true, 4>)
  PROBE(chain_products)
  throw std::invalid_argument("no probe is called " + name);
}

}  // namespace

// Returns the error's text, or null. Without `wrapped`, the launch goes straight to the runtime.
extern "C" __attribute__((visibility("default"))) const char* run_probe(const char* name, float* data, int first,
                                                                        int second, const int64_t* grid, int threads,
                                                                        int shared_bytes, bool wrapped) {
  static std::string error;
  try {
    const Launch spec{name, {grid[0], grid[1], grid[2]}, threads, static_cast<size_t>(shared_bytes), nullptr};
    if (wrapped) {
      launch(spec, find(name), data, first, second);
    } else {
      cudaLaunchConfig_t config{};
      config.gridDim = dim3(grid[0], grid[1], grid[2]);
      config.blockDim = dim3(threads);
      config.dynamicSmemBytes = shared_bytes;
      check(cudaLaunchKernelEx(&config, find(name), data, first, second), name);
    }
    return nullptr;
  } catch (const std::exception& exception) {
    error = exception.what();
    return error.c_str();
  }
}

// `layout` is x's two sizes and two strides.
extern "C" __attribute__((visibility("default"))) void run_sum_rows(void* x, DType dtype, const int64_t* layout,
                                                                    void* out, DType out_dtype, bool accumulate) {
  const Matrix matrix{x, dtype, layout[0], layout[1], layout[2], layout[3]};
  std::vector<char> workspace(sum_rows_workspace_bytes(matrix), -1);
  sum_rows({matrix, {out, out_dtype, 1, layout[1]}, accumulate}, workspace.data(), nullptr);
}
