// Dropout on the CPU. It is linear in x, so the backward is the forward again, and keeps only `seed`.
#include <fusedops/detail/host/arguments.h>
#include <fusedops/extension.h>

#include <algorithm>
#include <cstring>

#include "ops/dropout/kernels.h"

namespace fusedops::dropout {
namespace {

// torch's factor to the last bit: it divides in the type of sums, and rounds to the type of x.
double torchs_scale(double rate, ScalarType type) {
  double scale = 0;
  FUSEDOPS_DISPATCH_FLOATING(type, "dropout", [&] { scale = Acc<scalar_t>(scalar_t(1 / Acc<scalar_t>(1 - rate))); });
  return scale;
}

Tensor drop(const Tensor& x, const Tensor& seed, double rate) {
  const DType dtype = dtype_of(x);
  Dropout dropout = checked_dropouts(seed, {{"rate", rate, upscale(rate), 1, x.numel()}})[0];
  if (dropout.bits && rate < 1) {
    dropout.scale = torchs_scale(rate, x.scalar_type());
  }
  Tensor out = allocate(x, x.sizes(), dtype);
  apply(dropout, dtype, x.const_data_ptr(), out.data_ptr(), x.numel());
  return out;
}

// How the bytes of torch.get_rng_state() begin. The rest is a spare normal number, which dropout leaves as it is.
struct GeneratorState {
  uint64_t seed;
  int32_t left;  // one more than the unused words
  int32_t seeded;
  uint64_t next;
  uint64_t words[kTwisterWords];
};

// The mask that torch's dropout would draw for `count` elements from a generator in `state`, and the state after it.
std::tuple<Tensor, Tensor> draw(const Tensor& state, int64_t count, double rate) {
  STD_TORCH_CHECK(count > 0, "`count` must be positive, got ", count);
  STD_TORCH_CHECK(rate > 0 && rate < 1, "`rate` must be above 0 and below 1, got ", rate);
  GeneratorState generator;
  std::memcpy(&generator, state.const_data_ptr(), sizeof(generator));
  Twister twister;
  std::copy_n(generator.words, kTwisterWords, twister.words);
  twister.used = kTwisterWords + 1 - std::clamp(generator.left, 1, kTwisterWords);

  const Tensor mask = allocate(state, {(count - 1) / 8 + 1}, ScalarType::Byte);
  twister = draw_mask(twister, rate, count, static_cast<uint8_t*>(mask.data_ptr()));

  std::copy_n(twister.words, kTwisterWords, generator.words);
  generator.left = kTwisterWords + 1 - twister.used;
  generator.next = twister.used;
  const Tensor next_state = allocate(state);
  std::memcpy(next_state.data_ptr(), state.const_data_ptr(), state.numel());
  std::memcpy(next_state.data_ptr(), &generator, sizeof(generator));
  return {mask, next_state};
}

}  // namespace

FUSEDOPS_OP(dropout)
    .Inputs({"x: [...]", "seed: any"})
    .Outputs({"out: [...]"})
    .Attrs({"rate: double = 0.5"})
    .Cpu<drop>();
FUSEDOPS_GRAD_OP(dropout).Inputs({Grad("out"), "seed"}).Outputs({Grad("x")}).Attrs({"rate: double"}).Cpu<drop>();

FUSEDOPS_OP(draw_mask)
    .Inputs({"state: uint8[5056]"})
    .Outputs({"mask: uint8[(count + 7) // 8]", "next_state: uint8[5056]"})
    .Attrs({"count: int64_t", "rate: double = 0.5"})
    .Cpu<draw>();

}  // namespace fusedops::dropout
