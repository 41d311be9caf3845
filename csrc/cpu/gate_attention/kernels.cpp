// ops/gate_attention/kernels.h, on the CPU's shared attention.
#include "ops/gate_attention/kernels.h"

#include <fusedops/detail/cpu/threads.h>

#include <cmath>

#include "ops/attention/kernels.h"

namespace fusedops::gate_attention {
namespace {

// One thread's share of a chunk's projections. In inference they are written, read and dropped while still in the
// last-level cache. Training stores them anyway, and gains more from the threads meeting less often.
constexpr int64_t kInferenceChunkBytes = 2 << 20;
constexpr int64_t kTrainingChunkBytes = 8 << 20;
// A chunk outgrows two threads' shares only where it is still this small a fraction of all the rows.
constexpr int64_t kFewestLargeChunks = 8;

// From a contiguous [rows, length, H, C].
attention::Heads heads_of(const Attention& gated, const void* array, int64_t length) {
  const int64_t channels = gated.heads * gated.width;
  return {{const_cast<void*>(array), gated.dtype, length, gated.width, channels}, length * channels, gated.width};
}

attention::Attention general(const Attention& gated) {
  attention::Attention result = {gated};
  result.scale = 1 / std::sqrt(double(gated.width));
  result.q = heads_of(gated, gated.q, gated.queries);
  result.k = heads_of(gated, gated.k, gated.keys);
  result.v = heads_of(gated, gated.v, gated.keys);
  result.gate = heads_of(gated, gated.gate, gated.queries);
  result.out = heads_of(gated, gated.out, gated.queries);
  result.softmax = gated.softmax;
  return result;
}

}  // namespace

int64_t chunk_rows(int64_t rows, int64_t row_bytes, bool training) {
  const int64_t share = training ? kTrainingChunkBytes : kInferenceChunkBytes;
  const int64_t most = std::max(2 * share, rows * row_bytes / kFewestLargeChunks);
  return even_chunk(rows, row_bytes, std::min(share * cpu::thread_count(), most));
}

bool keeps_ungated() { return false; }

int64_t forward_workspace_bytes(const Attention&) { return 0; }

int64_t backward_workspace_bytes(const Attention&) { return 0; }

void forward(const Attention& gated, void*, void*) { attention::forward(general(gated)); }

void backward(const Attention& gated, const Gradients& grads, void*) {
  attention::backward(general(gated),
                      {heads_of(gated, grads.out, gated.queries), heads_of(gated, grads.q, gated.queries),
                       heads_of(gated, grads.k, gated.keys), heads_of(gated, grads.v, gated.keys),
                       heads_of(gated, grads.gate, gated.queries)});
}

}  // namespace fusedops::gate_attention
