// Leaky integrate-and-fire neurons. A spike is a step, with the gradient of a sigmoid.
#include <fusedops/elementwise.h>

FUSEDOPS_FUNCTION(step, auto v, auto x, auto decay) {
  v = decay * v + x;
  auto soft = sigmoid(4 * (v - 1));
  auto spike = (v > 1) + (soft - detach(soft));
  return std::tuple(v - spike, spike);
}

FUSEDOPS_OP(lif)
    .Inputs({"x: [T, B, C]", "decay: [C]"})
    .States({"v: [B, C]"})
    .Outputs({"spikes: [T, B, C]"})
    .Scan<step>("T");
