// Stands in for torch's thread pool: it claims any number of threads, runs their shares in turn, and times each.
#include <algorithm>
#include <cstdint>
#include <ctime>

namespace {

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

}  // namespace

extern "C" {

// many_cores.py's `Pool` has the same layout.
struct {
  int64_t threads = 1;
  int64_t fork_joins = 0;
  double shares = 0;
  double longest_shares = 0;
} modelled_pool;

int32_t torch_get_num_threads(uint32_t* count) {
  *count = modelled_pool.threads;
  return 0;
}

int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
  const int64_t step = std::max<int64_t>(1, (end - begin + modelled_pool.threads - 1) / modelled_pool.threads);
  double longest = 0;
  for (int64_t first = begin; first < end; first += step) {
    const double start = thread_seconds();
    body(first, std::min(end, first + step), context);
    const double share = thread_seconds() - start;
    modelled_pool.shares += share;
    longest = std::max(longest, share);
  }
  modelled_pool.longest_shares += longest;
  modelled_pool.fork_joins += 1;
  return 0;
}
}
