// Inference with packed weights, on the CPU. Matrices have contiguous rows, and every bias is optional.
#pragma once

#include <optional>

#include <fusedops/detail/cpu/packed.h>
#include <fusedops/detail/shared/activation.h>
#include <fusedops/detail/shared/norm.h>
#include <fusedops/detail/shared/schedule.h>

namespace fusedops::packed {

struct Layer {
  cpu::PackedWeight weight;
  Matrix bias;
};

// out = last(activation(first(x)) * up(x)) + input, where x is the input and the norm is of x or of the result.
struct FeedForward {
  Matrix input;
  Layer first;
  std::optional<Layer> up;
  Layer last;
  Activation activation;
  LayerNorm norm;
  bool norm_first;
  bool add_residual;
  Matrix out;
};

void run(const FeedForward& args);

enum class Cell { kLstm, kGru, kTanh, kRelu };

// One direction of one of torch's recurrent layers. T rows hold N sequences, with D units and a state of P.
struct Recurrence {
  Cell cell;
  bool reverse;
  StepSchedule schedule;
  Matrix input;  // [T, I]
  Layer from_input;
  Layer from_state;
  std::optional<Layer> projection;
  Matrix first_state;   // [N, P]
  Matrix first_memory;  // [N, D], for an LSTM
  Matrix out;           // [T, P]
  Matrix last_state;
  Matrix last_memory;
};

void run(const Recurrence& args);

}  // namespace fusedops::packed
