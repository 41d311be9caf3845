#include <fusedops/detail/cpu/dropout_mask.h>
#include <fusedops/detail/cpu/threads.h>

#include "ops/dropout/kernels.h"

namespace fusedops::dropout {
namespace {

using namespace cpu;

// Short, so that the core is drawing the next bits while the last stretch's memory is still on its way.
constexpr int64_t kStretch = 256;
// Elements worth waking a thread for: a few microseconds.
constexpr int64_t kGrain = 1 << 13;

template <typename S>
void apply_to(const Dropout& dropout, const S* x, S* out, Range range) {
  const DropoutMask<Acc<S>> mask(dropout, kStretch);
  for (int64_t first = range.begin; first < range.end; first += kStretch) {
    const int64_t size = std::min(kStretch, range.end - first);
    const auto factors = mask.draw(0, first, size);
    for_each_vector<Acc<S>>(size, [&](int64_t index, auto count) {
      store(out + first + index, load(x + first + index, count) * factors[index], count);
    });
  }
}

}  // namespace

void apply(const Dropout& dropout, DType dtype, const void* x, void* out, int64_t size) {
  const int workers = worker_count(size, kGrain);
  parallel_workers(workers, [&](int worker) {
    dispatch_dtype(dtype, [&](auto element) {
      using S = decltype(element);
      apply_to(dropout, static_cast<const S*>(x), static_cast<S*>(out), share(size, worker, workers, kStretch));
    });
  });
}

}  // namespace fusedops::dropout
