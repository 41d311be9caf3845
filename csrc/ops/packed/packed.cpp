// The operators behind `freeze`. A weight is the bytes of cpu::pack_weight, beside its format and its outputs.
#include <fusedops/extension.h>

#include <fusedops/detail/host/arguments.h>
#include <fusedops/detail/host/timetable.h>

#include "ops/packed/kernels.h"

namespace fusedops::packed {
namespace {

cpu::PackedWeight checked_weight(const char* name, const Tensor& bytes, const std::string& format, int64_t outputs,
                                 int64_t inputs) {
  const cpu::WeightFormat& found = cpu::weight_format(format);
  const int64_t expected = cpu::packed_bytes(found, outputs, inputs);
  STD_TORCH_CHECK(bytes.numel() == expected, "`", name, "` must have ", expected, " bytes for ", outputs,
                  " outputs and ", inputs, " inputs in ", format, ", got ", bytes.numel());
  return {found, bytes.data_ptr(), outputs, inputs};
}

int64_t width_of(const Tensor& input) { return input.size(input.dim() - 1); }

Tensor allocate_rows(const Tensor& input, int64_t width) {
  STD_TORCH_CHECK(dtype_of(input) != DType::kFloat64, "`input` must be float32, bfloat16 or float16, got float64");
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.back() = width;
  return allocate(input, sizes);
}

Tensor pack(const Tensor& weight, const std::string& format) {
  const cpu::WeightFormat& found = cpu::weight_format(format);
  const Tensor bytes = allocate(weight, {cpu::packed_bytes(found, weight.size(0), weight.size(1))}, ScalarType::Byte);
  cpu::pack_weight(found, matrix_of(weight), bytes.data_ptr());
  return bytes;
}

Tensor unpack(const Tensor& bytes, const std::string& format, int64_t outputs, int64_t inputs, ScalarType dtype) {
  const cpu::PackedWeight weight = checked_weight("weight", bytes, format, outputs, inputs);
  const Tensor out = allocate(bytes, {outputs, inputs}, dtype);
  cpu::unpack_weight(weight, 0, matrix_of(out));
  return out;
}

Tensor look_up(const Tensor& indices, const Tensor& bytes, const std::string& format, int64_t outputs, int64_t inputs,
               ScalarType dtype) {
  const cpu::PackedWeight weight = checked_weight("weight", bytes, format, outputs, inputs);
  std::vector<int64_t> sizes = indices.sizes().vec();
  sizes.push_back(inputs);
  const Tensor out = allocate(bytes, sizes, dtype);
  const Matrix rows = matrix_of(out);
  const int64_t* const wanted = indices.const_data_ptr<int64_t>();
  for (int64_t row = 0; row < rows.rows; ++row) {
    cpu::unpack_weight(weight, wanted[row], rows.row_range(row, 1));
  }
  return out;
}

Tensor linear(const Tensor& input, const Tensor& bytes, const OptionalTensor& bias, const std::string& format,
              int64_t outputs) {
  const cpu::PackedWeight weight = checked_weight("weight", bytes, format, outputs, width_of(input));
  const Tensor out = allocate_rows(input, outputs);
  cpu::gemm(matrix_of(input), weight, matrix_of(out), {false, matrix_of(bias)});
  return out;
}

Tensor feedforward(const Tensor& input, const Tensor& first, const OptionalTensor& first_bias, const OptionalTensor& up,
                   const OptionalTensor& up_bias, const Tensor& last, const OptionalTensor& last_bias,
                   const OptionalTensor& norm_scale, const OptionalTensor& norm_bias, const std::string& format,
                   int64_t hidden, int64_t outputs, const std::string& activation, std::optional<double> norm_epsilon,
                   bool norm_first, bool add_residual) {
  const int64_t width = width_of(input);
  STD_TORCH_CHECK(outputs == width || !(add_residual || norm_epsilon),
                  "with a norm or a residual, `outputs` must be the input's width, ", width, ", got ", outputs);
  STD_TORCH_CHECK(up || !up_bias, "`up_bias` needs `up`");
  const Layer first_layer = {checked_weight("first", first, format, hidden, width), matrix_of(first_bias)};
  const Layer last_layer = {checked_weight("last", last, format, outputs, hidden), matrix_of(last_bias)};
  std::optional<Layer> up_layer;
  if (up) {
    up_layer.emplace(Layer{checked_weight("up", *up, format, hidden, width), matrix_of(up_bias)});
  }
  const LayerNorm norm =
      checked_norm("norm", norm_epsilon.has_value(), norm_scale, norm_bias, norm_epsilon.value_or(0), dtype_of(input));
  const Tensor out = allocate_rows(input, outputs);
  run(FeedForward{matrix_of(input), first_layer, up_layer, last_layer, checked_activation(activation), norm, norm_first,
                  add_residual, matrix_of(out)});
  return out;
}

Cell checked_cell(const std::string& name) {
  STD_TORCH_CHECK(name == "lstm" || name == "gru" || name == "tanh" || name == "relu",
                  "`cell` must be lstm, gru, tanh or relu, got '", name, "'");
  return name == "lstm" ? Cell::kLstm : name == "gru" ? Cell::kGru : name == "tanh" ? Cell::kTanh : Cell::kRelu;
}

std::tuple<Tensor, Tensor, OptionalTensor> recurrence(const Tensor& input, const Tensor& hx, const OptionalTensor& cx,
                                                      const Tensor& weight_ih, const Tensor& weight_hh,
                                                      const OptionalTensor& bias_ih, const OptionalTensor& bias_hh,
                                                      const OptionalTensor& weight_hr,
                                                      const OptionalTensor& batch_sizes, const std::string& format,
                                                      const std::string& cell_name, bool reverse) {
  const Cell cell = checked_cell(cell_name);
  const int64_t sequences = hx.size(0);
  const int64_t width = hx.size(1);
  const int64_t units = cx ? cx->size(1) : width;
  const int64_t gates = units * (cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1);
  STD_TORCH_CHECK(cx.has_value() == (cell == Cell::kLstm) && (cx || !weight_hr),
                  "an LSTM needs `cx`, and no other cell takes `cx` or `weight_hr`");
  STD_TORCH_CHECK(weight_hr || units == width, "without `weight_hr`, `hx` must be as wide as `cx`, ", units, ", got ",
                  width);
  STD_TORCH_CHECK(batch_sizes ? input.dim() == 2 : input.dim() == 3 && input.size(1) == sequences,
                  "`input` must be [steps, ", sequences, ", features], or have 2 dimensions with `batch_sizes`");
  STD_TORCH_CHECK(!(bias_ih || bias_hh) || (bias_ih ? bias_ih : bias_hh)->numel() == gates, "the biases must have ",
                  gates, " elements");
  const Layer from_input = {checked_weight("weight_ih", weight_ih, format, gates, width_of(input)), matrix_of(bias_ih)};
  const Layer from_state = {checked_weight("weight_hh", weight_hh, format, gates, width), matrix_of(bias_hh)};
  std::optional<Layer> projection;
  if (weight_hr) {
    projection.emplace(Layer{checked_weight("weight_hr", *weight_hr, format, width, units), {}});
  }
  const Tensor out = allocate_rows(input, width);
  const Tensor h_n = allocate(hx);
  const OptionalTensor c_n = cx ? OptionalTensor(allocate(*cx)) : std::nullopt;
  const Timetable timetable =
      batch_sizes ? Timetable::packed(*batch_sizes, sequences, input) : Timetable::dense(input.size(0), sequences);
  run(Recurrence{cell, reverse, timetable.on_host(), matrix_of(input), from_input, from_state, projection,
                 matrix_of(hx), matrix_of(cx), matrix_of(out), matrix_of(h_n), matrix_of(c_n)});
  return {out, h_n, c_n};
}

}  // namespace

FUSEDOPS_OP(pack_weight)
    .Inputs({"weight: [N, K]"})
    .Outputs({"out: uint8[B]"})
    .Attrs({Required("format: std::string")})
    .Strided()
    .Cpu<pack>();

FUSEDOPS_OP(unpack_weight)
    .Inputs({"weight: uint8[B]"})
    .Outputs({"out: dtype[outputs, inputs]"})
    .Attrs({Required("format: std::string"), Required("outputs: int64_t"), Required("inputs: int64_t"),
            Required("dtype: ScalarType")})
    .Cpu<unpack>();

FUSEDOPS_OP(packed_embedding)
    .Inputs({"indices: int64[...]", "weight: uint8[B]"})
    .Outputs({"out: dtype[..., inputs]"})
    .Attrs({Required("format: std::string"), Required("outputs: int64_t"), Required("inputs: int64_t"),
            Required("dtype: ScalarType")})
    .Cpu<look_up>();

FUSEDOPS_OP(packed_linear)
    .Inputs({"input: [..., K]", "weight: uint8[B]", Optional("bias: [outputs]")})
    .Outputs({"out: [..., outputs]"})
    .Attrs({Required("format: std::string"), Required("outputs: int64_t")})
    .Batched()
    .Cpu<linear>();

// With no `norm_epsilon` there is no norm.
FUSEDOPS_OP(packed_feedforward)
    .Inputs({"input: [..., K]", "first: uint8[B]", Optional("first_bias: [hidden]"), Optional("up: uint8[B]"),
             Optional("up_bias: [hidden]"), "last: uint8[C]", Optional("last_bias: [outputs]"),
             Optional("norm_scale: any[K]"), Optional("norm_bias: any[K]")})
    .Outputs({"out: [..., outputs]"})
    .Attrs({Required("format: std::string"), Required("hidden: int64_t"), Required("outputs: int64_t"),
            Required("activation: std::string"), "norm_epsilon: std::optional<double>", "norm_first: bool",
            "add_residual: bool"})
    .Batched()
    .Cpu<feedforward>();

// One direction. `input` is time-major: [steps, N, I], or a PackedSequence's [T, I] with its `batch_sizes`.
FUSEDOPS_OP(packed_recurrence)
    .Inputs({"input: [..., I]", "hx: [N, P]", Optional("cx: [N, D]"), "weight_ih: uint8[A]", "weight_hh: uint8[B]",
             Optional("bias_ih: [G]"), Optional("bias_hh: [G]"), Optional("weight_hr: uint8[C]"),
             Optional(Host("batch_sizes: int64[S]"))})
    .Outputs({"out: [..., P]", "h_n: [N, P]", Optional("c_n: [N, D]")})
    .Attrs({Required("format: std::string"), Required("cell: std::string"), "reverse: bool"})
    .Cpu<recurrence>();

}  // namespace fusedops::packed
