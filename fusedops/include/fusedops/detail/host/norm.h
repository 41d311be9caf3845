// Runs the kernels of shared/norm.h on the current stream. Here any size may be 0.
#pragma once

#include <fusedops/detail/host/tensors.h>
#include <fusedops/detail/shared/norm.h>

namespace fusedops {

inline void run(const AddNormArgs& args) {
  if (!args.input.empty()) {
    add_norm(args, current_stream());
  }
}

inline void run(const Tensor& like, const AddNormGradArgs& args) {
  const bool wanted = args.grad_sum || args.grad_input || args.grad_bias || args.grad_scale || args.grad_shift;
  if (wanted && !args.grad_out.empty()) {
    add_norm_grad(args, Buffer(like, workspace_bytes(args)).data(), current_stream());
  }
}

}  // namespace fusedops
