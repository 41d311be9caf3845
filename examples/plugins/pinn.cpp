// A forward kernel alone. Its derivatives, of every order, come from a rule in Python.
#include <fusedops/cpu.h>
#include <fusedops/extension.h>

namespace cpu = fusedops::cpu;
using fusedops::Tensor;

// out = tanh(x + bias)
Tensor bias_tanh(const Tensor& x, const Tensor& bias) {
  Tensor out = fusedops::allocate(x);
  FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "bias_tanh", [&] {
    const scalar_t* xs = x.const_data_ptr<scalar_t>();
    const scalar_t* biases = bias.const_data_ptr<scalar_t>();
    scalar_t* outs = out.mutable_data_ptr<scalar_t>();
    const int64_t width = bias.numel(), rows = width > 0 ? x.numel() / width : 0;
    const int workers = cpu::worker_count(x.numel(), 16384);
    cpu::parallel_workers(workers, [&](int worker) {
      const cpu::Range mine = cpu::share(rows, worker, workers);
      for (int64_t row = mine.begin * width; row < mine.end * width; row += width) {
        cpu::for_each_vector<fusedops::Acc<scalar_t>>(width, [=](int64_t i, auto count) {
          cpu::store(outs + row + i, cpu::tanh(cpu::load(xs + row + i, count) + cpu::load(biases + i, count)), count);
        });
      }
    });
  });
  return out;
}

FUSEDOPS_OP(bias_tanh).Inputs({"x: [..., D]", "bias: [D]"}).Outputs({"out: [..., D]"}).Batched().Cpu<bias_tanh>();
