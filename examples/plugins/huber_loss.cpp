// A weighted Huber loss. The output lacks every size, so it is summed over them all, in float32 or better.
#include <fusedops/elementwise.h>

FUSEDOPS_FUNCTION(huber, auto prediction, auto target, auto weight, double delta) {
  auto error = abs(prediction - target);
  return weight * where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta));
}

FUSEDOPS_OP(huber_loss)
    .Inputs({"prediction: [..., C]", "target: [..., C]", "weight: [C]"})
    .Outputs({"loss: acc[]"})
    .Attrs({"delta: double = 1.0"})
    .Map<huber>();
