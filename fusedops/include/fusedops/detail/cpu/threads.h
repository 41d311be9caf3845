// Work on torch's thread pool, for kernels that see no torch header.
//
// Bodies run with subnormal numbers flushed to zero, since each one would stall the core for some 150 cycles. They may
// run one after another (inside another parallel region, say), so they must never wait for each other. An exception
// from a body is rethrown in the caller.
#pragma once

#include <algorithm>
#include <cstdint>

#include <fusedops/detail/cpu/function_ref.h>
#include <fusedops/detail/shared/portable.h>

namespace fusedops::cpu {

// torch.get_num_threads(), or 1 inside a body that already shares the pool with others.
FUSEDOPS_PART(threads) int thread_count();

// Calls body(worker) once for each worker in 0 .. workers.
FUSEDOPS_PART(threads) void parallel_workers(int workers, FunctionRef<void(int)> body);

// How many workers to give `work` units, so that each has at least `grain`.
inline int worker_count(int64_t work, int64_t grain) {
  return int(std::clamp<int64_t>(work / grain, 1, thread_count()));
}

// How many times larger a chunk of rows should be than on two threads, so that each thread's share of it stays long
// beside the fork, the join and the packing of the weights. Past twice, memory grows and speed hardly does.
inline int chunk_growth() { return std::clamp(thread_count() / 2, 1, 2); }

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// One of `parts` near-equal shares of 0 .. size, cut at multiples of `unit`. It may be empty.
inline Range share(int64_t size, int64_t part, int64_t parts, int64_t unit = 1) {
  const int64_t units = ceil_div(size, unit);
  return {std::min(size, units * part / parts * unit), std::min(size, units * (part + 1) / parts * unit)};
}

// Calls body(begin, end) on one share of 0 .. size per worker. The split depends only on the arguments and the thread
// count.
inline void parallel_for(int64_t size, int64_t grain, FunctionRef<void(int64_t, int64_t)> body) {
  const int workers = worker_count(size, std::max<int64_t>(grain, 1));
  parallel_workers(workers, [&](int worker) {
    const Range range = share(size, worker, workers);
    body(range.begin, range.end);
  });
}

}  // namespace fusedops::cpu
