// An in-place op over lists: one step of SGD with momentum, for all of a model's parameters.
#include <fusedops/cpu.h>
#include <fusedops/extension.h>

namespace cpu = fusedops::cpu;
using fusedops::Host, fusedops::Tensor, fusedops::Vec;

void sgd_step(std::vector<Tensor>& params, std::vector<Tensor>& velocities, const std::vector<Tensor>& grads,
              const Tensor& lr, double momentum) {
  // Everything is checked before anything is written.
  STD_TORCH_CHECK(velocities.size() == params.size() && grads.size() == params.size(), "the lists differ in length");
  for (size_t item = 0; item < params.size(); ++item) {
    STD_TORCH_CHECK(velocities[item].numel() == params[item].numel() && grads[item].numel() == params[item].numel(),
                    "the tensors at position ", item, " differ in size");
  }
  const float rate = *lr.const_data_ptr<float>(), kept = momentum;
  for (size_t item = 0; item < params.size(); ++item) {
    float* param = params[item].mutable_data_ptr<float>();
    float* velocity = velocities[item].mutable_data_ptr<float>();
    const float* grad = grads[item].const_data_ptr<float>();
    fusedops::parallel_for(0, params[item].numel(), 32768, [=](int64_t begin, int64_t end) {
      cpu::for_each_vector<float>(end - begin, [=](int64_t offset, auto count) {
        const int64_t i = begin + offset;
        const auto step = kept * cpu::load(velocity + i, count) + cpu::load(grad + i, count);
        const auto moved = cpu::load(param + i, count) - rate * step;
        cpu::store(velocity + i, step, count);
        cpu::store(param + i, moved, count);
      });
    });
  }
}

// The learning rate is a tensor, so that a schedule does not make torch.compile start again.
FUSEDOPS_OP(sgd_step)
    .Inputs({Vec("params: float32"), Vec("velocities: float32"), Vec("grads: float32"), Host("lr: float32[]")})
    .Outputs({Vec("new_params"), Vec("new_velocities")})
    .Attrs({"momentum: double = 0.9"})
    .Inplace({{"params", "new_params"}, {"velocities", "new_velocities"}})
    .Cpu<sgd_step>();
