// The kernels' thread interface, on torch's pool. torch's C++ headers would take seconds to parse.
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>
#include <stdexcept>

#include <fusedops/detail/cpu/threads.h>

namespace fusedops::cpu {
namespace {

thread_local bool sharing_pool = false;

#if defined(__x86_64__)
constexpr uint64_t kFlushSubnormals = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero
uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(uint32_t(mode)); }
#else
constexpr uint64_t kFlushSubnormals = 0;  // Arm cores take subnormal numbers at full speed
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

class WorkerScope {
 public:
  explicit WorkerScope(bool shared) {
    sharing_pool = was_sharing_ || shared;
    set_float_mode(mode_ | kFlushSubnormals);
  }

  ~WorkerScope() {
    set_float_mode(mode_);
    sharing_pool = was_sharing_;
  }

 private:
  const bool was_sharing_ = sharing_pool;
  const uint64_t mode_ = float_mode();
};

void check(AOTITorchError error) {
  if (error != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch's thread pool failed");
  }
}

}  // namespace

int thread_count() {
  uint32_t count = 1;
  if (!sharing_pool) {
    check(torch_get_num_threads(&count));
  }
  return int(count);
}

void parallel_workers(int workers, FunctionRef<void(int)> body) {
  if (workers == 1) {
    const WorkerScope scope(false);
    body(0);
    return;
  }
  // An exception that crossed torch's C interface would lose its type and text.
  std::exception_ptr error;
  std::atomic_flag failed = ATOMIC_FLAG_INIT;
  auto run = [&](int64_t begin, int64_t end) {
    const WorkerScope scope(true);
    try {
      for (int64_t worker = begin; worker < end; ++worker) {
        body(int(worker));
      }
    } catch (...) {
      if (!failed.test_and_set()) {
        error = std::current_exception();
      }
    }
  };
  const auto call = [](int64_t begin, int64_t end, void* erased) {
    (*static_cast<decltype(run)*>(erased))(begin, end);
  };
  check(torch_parallel_for(0, workers, 1, call, &run));
  if (error) {
    std::rethrow_exception(error);
  }
}

}  // namespace fusedops::cpu
