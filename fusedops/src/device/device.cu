#include <fusedops/detail/cuda/device.h>
#include <fusedops/detail/cuda/launch.cuh>

#include <algorithm>

namespace fusedops::cuda {
namespace {

constexpr int kPieceSize = 480;  // whole warps, within the 4 KiB of a kernel's arguments

struct Piece {
  int64_t count;
  int64_t values[kPieceSize];
};

__global__ void __launch_bounds__(kPieceSize) upload_kernel(int64_t* destination, const __grid_constant__ Piece piece) {
  if (threadIdx.x < piece.count) {
    destination[threadIdx.x] = piece.values[threadIdx.x];
  }
}

}  // namespace

int compiled_capability() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, upload_kernel), "compiled_capability");
  return attributes.ptxVersion;
}

void upload(int64_t* destination, const int64_t* source, int64_t count, void* stream) {
  for (int64_t first = 0; first < count; first += kPieceSize) {
    Piece piece = {};
    piece.count = std::min<int64_t>(count - first, kPieceSize);
    std::copy_n(source + first, piece.count, piece.values);
    launch({"upload", {1}, kPieceSize, 0, stream}, upload_kernel, destination + first, piece);
  }
}

}  // namespace fusedops::cuda
