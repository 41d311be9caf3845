// The softmax of each row, in four steps from a scalar loop to the toolkit. docs/fast_kernels.md explains them.
#include <fusedops/cpu.h>
#include <fusedops/extension.h>

namespace cpu = fusedops::cpu;
using fusedops::Tensor;

// Elements for which waking another thread pays.
constexpr int64_t kGrain = 1 << 14;

void scalar_row(const float* x, float* out, int64_t cols) {
  float top = -INFINITY;
  for (int64_t col = 0; col < cols; ++col) {
    top = std::max(top, x[col]);
  }
  float sum = 0;
  for (int64_t col = 0; col < cols; ++col) {
    out[col] = std::exp(x[col] - top);
    sum += out[col];
  }
  for (int64_t col = 0; col < cols; ++col) {
    out[col] /= sum;
  }
}

// S may be a half type: loads widen it to T, and stores round. So the exponentials wait in scratch memory, unrounded.
template <typename S>
void vector_row(const S* x, S* out, int64_t cols) {
  using T = fusedops::Acc<S>;
  const cpu::Vec<T> lowest = cpu::broadcast(T(-INFINITY));
  cpu::Vec<T> tops = lowest;
  cpu::for_each_vector<T>(cols, [&](int64_t col, auto count) {
    tops = cpu::max(tops, cpu::first_lanes(cpu::load(x + col, count), count, lowest));
  });
  const T top = cpu::reduce_max(tops);
  const cpu::Scratch<T> powers(cols);
  cpu::Vec<T> sums = {};
  cpu::for_each_vector<T>(cols, [&, kept = powers.data()](int64_t col, auto count) {
    const cpu::Vec<T> power = cpu::exp(cpu::load(x + col, count) - top);
    cpu::store(kept + col, power, count);
    sums += cpu::first_lanes(power, count);
  });
  const T share = 1 / cpu::reduce_sum(sums);
  cpu::for_each_vector<T>(cols, [=, kept = powers.data()](int64_t col, auto count) {
    cpu::store(out + col, cpu::load(kept + col, count) * share, count);
  });
}

template <typename S>
Tensor on_threads(void (*do_row)(const S*, S*, int64_t), const Tensor& x, Tensor out) {
  const int64_t cols = x.size(1);
  const S* source = x.const_data_ptr<S>();
  S* target = out.mutable_data_ptr<S>();
  const int workers = cpu::worker_count(x.numel(), kGrain);
  cpu::parallel_workers(workers, [&, rows = x.size(0)](int worker) {
    const cpu::Range mine = cpu::share(rows, worker, workers);
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      do_row(source + row * cols, target + row * cols, cols);
    }
  });
  return out;
}

Tensor with_scalars(const Tensor& x) {
  Tensor out = torch::stable::empty_like(x);
  const int64_t cols = x.size(1);
  for (int64_t row = 0; row < x.size(0); ++row) {
    scalar_row(x.const_data_ptr<float>() + row * cols, out.mutable_data_ptr<float>() + row * cols, cols);
  }
  return out;
}

Tensor with_threads(const Tensor& x) { return on_threads(scalar_row, x, torch::stable::empty_like(x)); }

Tensor with_vectors(const Tensor& x) { return on_threads(vector_row<float>, x, torch::stable::empty_like(x)); }

Tensor softmax(const Tensor& x) {
  return FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "softmax",
                                    [&] { return on_threads(vector_row<scalar_t>, x, fusedops::allocate(x)); });
}

FUSEDOPS_OP(with_scalars).Inputs({"x: float32[R, C]"}).Outputs({"out: float32[R, C]"}).Cpu<with_scalars>();
FUSEDOPS_OP(with_threads).Inputs({"x: float32[R, C]"}).Outputs({"out: float32[R, C]"}).Cpu<with_threads>();
FUSEDOPS_OP(with_vectors).Inputs({"x: float32[R, C]"}).Outputs({"out: float32[R, C]"}).Cpu<with_vectors>();
FUSEDOPS_OP(softmax).Inputs({"x: [R, C]"}).Outputs({"out: [R, C]"}).Cpu<softmax>();
