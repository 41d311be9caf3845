// The cross-entropy of logits whose last dimension is the classes, on either device.
#include <fusedops/detail/host/structs.h>
#include <fusedops/extension.h>

#include "ops/cross_entropy/loss.h"

namespace fusedops::cross_entropy {
namespace {

// A slice of a padded vocabulary is read where it lies.
Tensor with_contiguous_rows(const Tensor& input) {
  return input.is_contiguous() || (input.dim() == 2 && input.stride(1) == 1) ? input : torch::stable::contiguous(input);
}

std::tuple<Tensor, Tensor> forward(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                                   const Options& options) {
  const Loss loss(input, input.sizes().back(), target, weight, options);
  std::vector<int64_t> sizes(input.sizes().begin(), input.sizes().end());
  sizes.back() = 2;
  const Tensor softmaxes = allocate(input, sizes, loss.criterion().dtype);
  const Tensor losses = loss.allocate_rows();
  const Tensor logits = with_contiguous_rows(input);
  row_losses(loss.criterion(), matrix_of(logits), matrix_of(softmaxes), loss.column(losses), current_stream());
  return {loss.reduced(losses), softmaxes};
}

Tensor backward(const Tensor& input, const Tensor& target, const OptionalTensor& weight, const Tensor& softmaxes,
                const Tensor& grad_loss, const Options& options) {
  const Loss loss(input, input.sizes().back(), target, weight, options);
  const Matrix upstream = loss.checked_upstream(grad_loss);
  const Tensor grad = allocate(input);
  const Tensor logits = with_contiguous_rows(input);
  logit_grads(loss.criterion(), matrix_of(logits), matrix_of(softmaxes), upstream, matrix_of(grad), current_stream());
  return grad;
}

}  // namespace

// The loss is a scalar, or shaped like the target.
FUSEDOPS_OP(cross_entropy)
    .Inputs({"input: [..., C]", "target: int64[...]", Optional("weight: acc[C]")})
    .Outputs({"loss: acc", Saved("softmaxes: acc[..., 2]")})
    .Attrs({CROSS_ENTROPY_ATTRIBUTE_SLOTS})
    .Strided({"input"})
    .FUSEDOPS_DEVICE<with_structs<forward>>();

FUSEDOPS_GRAD_OP(cross_entropy)
    .Inputs({"input", "target", "weight", "softmaxes", Grad("loss")})
    .Outputs({Grad("input")})
    .Attrs({CROSS_ENTROPY_ATTRIBUTE_SLOTS})
    .FUSEDOPS_DEVICE<with_structs<backward>>();

}  // namespace fusedops::cross_entropy
