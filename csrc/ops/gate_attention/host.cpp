// The projections around the attention kernels, and their gradients.
//
// Both passes take the rows a chunk at a time. What need not outlive a chunk reuses one small buffer, so inference
// never holds all the projections, nor the backward all their gradients.
#include "ops/gate_attention/host.h"

#include <fusedops/detail/host/matmul.h>

#include "ops/gate_attention/problem.h"

namespace fusedops::gate_attention {
namespace {

struct Chunk {
  int64_t first;
  int64_t count;
};

// A contiguous [rows, length, cols] array, or one chunk's worth of it. It may be absent.
struct Activation {
  Activation() = default;
  Activation(const Tensor& tensor, int64_t length, bool whole = true)
      : tensor(tensor), matrix(matrix_of(tensor)), length(length), whole(whole) {}

  // [count * length, cols]
  Matrix operator[](Chunk chunk) const {
    return matrix.row_range(whole ? chunk.first * length : 0, chunk.count * length);
  }

  OptionalTensor tensor;
  Matrix matrix;
  int64_t length = 0;
  bool whole = true;
};

// Allocates a pass's arrays, and walks over its chunks.
class Pass {
 public:
  Pass(Problem& problem, const Tensor& query, bool training)
      : problem_(problem), query_(query), chunk_size_(problem.chunk_size(training)) {}

  Activation whole(int64_t length, int64_t cols, DType dtype) const {
    return {allocate(query_, problem_.biases.shape({length, cols}), dtype), length};
  }

  // Of H * C columns. Unless `kept`, every chunk uses the same memory.
  Activation heads(int64_t length, bool kept = false) const {
    const DType dtype = problem_.attention.dtype;
    Activation result =
        kept ? whole(length, problem_.channels, dtype)
             : Activation(allocate(query_, {chunk_size_ * length, problem_.channels}, dtype), length, false);
    if (problem_.is_empty()) {
      torch::stable::zero_(*result.tensor);
    }
    return result;
  }

  int64_t chunk_size() const { return chunk_size_; }

  Buffer workspace(bool needed, int64_t (*bytes_for)(const Attention&)) const {
    problem_.attention.rows = chunk_size_;
    return Buffer(query_, needed ? bytes_for(problem_.attention) : 0);
  }

  // With no rows there is one empty chunk, so that sums over rows are still written.
  template <typename Body>
  void for_each_chunk(Body body) const {
    for (int64_t first = 0; first == 0 || first < problem_.rows; first += chunk_size_) {
      problem_.attention.first_row = first;
      problem_.attention.rows = std::min(chunk_size_, problem_.rows - first);
      body(Chunk{first, problem_.attention.rows});
    }
  }

 private:
  Problem& problem_;
  const Tensor& query_;
  const int64_t chunk_size_;
};

// What passes between the projections and the kernels, and from the forward to the backward.
struct Intermediates {
  Activation q;
  Activation k;
  Activation v;
  Activation gate;
  Activation attended;
  Activation softmax;
  Activation gated = {};  // one chunk, and only where `attended` is kept without the gate

  const Activation& result() const { return gated.tensor ? gated : attended; }

  void bind(Attention& attention, Chunk chunk) const {
    attention.q = q[chunk].data;
    attention.k = k[chunk].data;
    attention.v = v[chunk].data;
    attention.gate = gate[chunk].data;
    attention.out = result()[chunk].data;
    attention.ungated = gated.tensor ? attended[chunk].data : nullptr;
    attention.softmax = softmax[chunk].data;
  }
};

// The gradients of the weight and the bias of y = x @ weight^T + bias, summed over chunks.
class LinearGradient {
 public:
  LinearGradient(const OptionalTensor& weight, bool wants_weight, bool wants_bias, DType sum_dtype) {
    if (weight && wants_weight) {
      // Autograd wants a gradient laid out like its weight.
      const int64_t transposed[] = {1, weight->size(0)};
      weight_ = allocate(*weight, weight->sizes(), sum_dtype,
                         weight->stride(0) < weight->stride(1) ? Sizes(transposed) : Sizes());
    }
    if (weight && wants_bias) {
      bias_ = allocate(*weight, {weight->size(0)}, sum_dtype);
    }
  }

  bool is_wanted() const { return weight_ || bias_; }

  void add(Chunk chunk, const Matrix& x, const Matrix& grad_y) const {
    if (weight_) {
      matmul(*weight_, grad_y.transposed(), x, matrix_of(weight_), {chunk.first > 0});
    }
    if (bias_) {
      sum_rows(*bias_, grad_y, matrix_of(bias_), chunk.first > 0);
    }
  }

  const OptionalTensor& weight() const { return weight_; }
  const OptionalTensor& bias() const { return bias_; }

 private:
  OptionalTensor weight_;
  OptionalTensor bias_;
};

Tensor with_dtype_of(const Tensor& model, const Tensor& tensor) {
  return tensor.scalar_type() == model.scalar_type() ? tensor : torch::stable::to(tensor, model.scalar_type());
}

Tensors with_dtypes_of(const Tensors& models, Tensors tensors) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    tensors[index] = with_dtype_of(models[index], tensors[index]);
  }
  return tensors;
}

// The positions of the backward's results.
enum Input {
  kQuery,
  kKey,
  kQueryWeight,
  kKeyWeight,
  kValueWeight,
  kOutWeight,
  kGateWeight,
  kQueryBias,
  kKeyBias,
  kValueBias,
  kGateBias,
  kOutBias,
  kScoreMasks,
  kScoreBiases
};

}  // namespace

ForwardResults run_forward(const Tensor& query, const OptionalTensor& key, const Tensor& query_weight,
                           const Tensor& key_weight, const Tensor& value_weight, const Tensor& out_weight,
                           const OptionalTensor& gate_weight, const OptionalTensor& query_bias,
                           const OptionalTensor& key_bias, const OptionalTensor& value_bias,
                           const OptionalTensor& gate_bias, const OptionalTensor& out_bias, const Tensors& score_masks,
                           const Tensors& score_biases, int64_t num_heads, Needs needs) {
  STD_TORCH_CHECK(gate_weight || !gate_bias, "`gate_bias` must be None when `gate_weight` is, got a tensor");
  Problem problem(query, key.value_or(query), key_weight, num_heads);
  problem.biases.add("score_masks", score_masks);
  problem.biases.add("score_biases", score_biases);
  Attention& attention = problem.attention;
  const int64_t queries = attention.queries;
  const int64_t keys = attention.keys;

  const bool training = needs[1];
  const Pass pass(problem, query, training);
  const Activation x(query, queries);
  const Activation source = key ? Activation(*key, keys) : x;
  const Activation out = pass.whole(queries, out_weight.size(0), attention.dtype);
  Intermediates saved = {pass.heads(queries, training), pass.heads(keys, training),
                         pass.heads(keys, training),    gate_weight ? pass.heads(queries, training) : Activation(),
                         pass.heads(queries, training), {}};
  if (training) {
    Tensor softmax = allocate(query, problem.biases.shape({num_heads, queries, 2}), acc_dtype(attention.dtype));
    saved.softmax = {problem.is_empty() ? torch::stable::zero_(softmax) : softmax, num_heads * queries};
    saved.gated = gate_weight && keeps_ungated() ? pass.heads(queries) : Activation();
  }
  const Buffer workspace = pass.workspace(!problem.is_empty(), forward_workspace_bytes);

  pass.for_each_chunk([&](Chunk chunk) {
    const auto project = [&](const Activation& from, const Tensor& weight, const OptionalTensor& bias,
                             const Activation& to) {
      matmul(query, from[chunk], matrix_of(weight).transposed(), to[chunk], {false, matrix_of(bias)});
    };
    if (!problem.is_empty()) {
      project(x, query_weight, query_bias, saved.q);
      if (gate_weight) {
        project(x, *gate_weight, gate_bias, saved.gate);
      }
      project(source, key_weight, key_bias, saved.k);
      project(source, value_weight, value_bias, saved.v);
      saved.bind(attention, chunk);
      forward(attention, workspace.data(), current_stream());
    }
    project(saved.result(), out_weight, out_bias, out);
  });
  return {*out.tensor,
          *saved.q.tensor,
          *saved.k.tensor,
          *saved.v.tensor,
          saved.gate.tensor,
          *saved.attended.tensor,
          saved.softmax.tensor.value_or(Tensor())};
}

BackwardResults run_backward(const Tensor& query, const OptionalTensor& key, const Tensor& query_weight,
                             const Tensor& key_weight, const Tensor& value_weight, const Tensor& out_weight,
                             const OptionalTensor& gate_weight, const Tensors& score_masks, const Tensors& score_biases,
                             const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& gate,
                             const Tensor& attended, const Tensor& softmax, const Tensor& grad_out, int64_t num_heads,
                             Needs needs) {
  Problem problem(query, key.value_or(query), key_weight, num_heads);
  problem.biases.add("score_masks", score_masks);
  problem.biases.add("score_biases", score_biases);
  Attention& attention = problem.attention;
  const int64_t queries = attention.queries;
  const int64_t keys = attention.keys;
  const DType dtype = attention.dtype;
  STD_TORCH_CHECK(k.size(k.dim() - 2) == keys, "`k` must hold ", keys, " keys, got ", k.size(k.dim() - 2));
  STD_TORCH_CHECK(gate.has_value() == gate_weight.has_value(), "`gate` must be given exactly when `gate_weight` is");

  const Pass pass(problem, query, true);
  const Activation x(query, queries);
  const Activation source = key ? Activation(*key, keys) : x;
  const Activation d_out(grad_out, queries);
  const Intermediates saved = {{q, queries},
                               {k, keys},
                               {v, keys},
                               gate ? Activation(*gate, queries) : Activation(),
                               {attended, queries},
                               {softmax, num_heads * queries},
                               gate && keeps_ungated() ? pass.heads(queries) : Activation()};

  const DType sum_dtype = pass.chunk_size() < problem.rows ? acc_dtype(dtype) : dtype;
  const LinearGradient query_layer(query_weight, needs[kQueryWeight], needs[kQueryBias], sum_dtype);
  const LinearGradient key_layer(key_weight, needs[kKeyWeight], needs[kKeyBias], sum_dtype);
  const LinearGradient value_layer(value_weight, needs[kValueWeight], needs[kValueBias], sum_dtype);
  const LinearGradient gate_layer(gate_weight, needs[kGateWeight], needs[kGateBias], sum_dtype);
  const LinearGradient out_layer(out_weight, needs[kOutWeight], needs[kOutBias], sum_dtype);
  const Tensors d_masks = needs[kScoreMasks] ? problem.biases.start_gradients(score_masks, 0) : Tensors();
  const Tensors d_biases =
      needs[kScoreBiases] ? problem.biases.start_gradients(score_biases, score_masks.size()) : Tensors();
  const Activation d_query = needs[kQuery] ? pass.whole(queries, query.sizes().back(), dtype) : Activation();
  const Activation d_key = key && needs[kKey] ? pass.whole(keys, key->sizes().back(), dtype) : Activation();
  const Activation& d_source = key ? d_key : d_query;

  const auto heads_if = [&](bool wanted, int64_t length) { return wanted ? pass.heads(length) : Activation(); };
  const Activation d_q = heads_if(d_query.tensor || query_layer.is_wanted(), queries);
  const Activation d_gate = heads_if(gate && (d_query.tensor || gate_layer.is_wanted()), queries);
  const Activation d_k = heads_if(d_source.tensor || key_layer.is_wanted(), keys);
  const Activation d_v = heads_if(d_source.tensor || value_layer.is_wanted(), keys);
  const bool needs_kernel =
      !problem.is_empty() && (d_q.tensor || d_gate.tensor || d_k.tensor || d_v.tensor || !d_masks.empty() ||
                              !d_biases.empty() || (saved.gated.tensor && out_layer.weight()));
  const Activation d_attended = heads_if(needs_kernel, queries);
  const Buffer workspace = pass.workspace(needs_kernel, backward_workspace_bytes);

  pass.for_each_chunk([&](Chunk chunk) {
    // Takes the gradient of a projection back to its layer and its input.
    const auto propagate = [&](const Activation& d_y, const LinearGradient& layer, const Tensor& weight,
                               const Activation& input, const Activation& d_input, bool accumulate) {
      if (d_y.tensor) {
        layer.add(chunk, input[chunk], d_y[chunk]);
      }
      if (d_input.tensor) {
        matmul(query, d_y[chunk], matrix_of(weight), d_input[chunk], {accumulate});
      }
    };
    if (needs_kernel) {
      matmul(query, d_out[chunk], matrix_of(out_weight), d_attended[chunk]);
      saved.bind(attention, chunk);
      const Gradients grads = {d_attended[chunk].data, d_q[chunk].data,    d_k[chunk].data,
                               d_v[chunk].data,        d_gate[chunk].data, workspace.data()};
      backward(attention, grads, current_stream());
    }
    out_layer.add(chunk, saved.result()[chunk], d_out[chunk]);
    propagate(d_q, query_layer, query_weight, x, d_query, false);
    if (gate) {
      propagate(d_gate, gate_layer, *gate_weight, x, d_query, true);
    }
    propagate(d_k, key_layer, key_weight, source, d_source, !key);
    propagate(d_v, value_layer, value_weight, source, d_source, true);
  });

  const auto result = [&](const OptionalTensor& sums) { return sums ? with_dtype_of(query, *sums) : Tensor(); };
  return {result(d_query.tensor),
          result(d_key.tensor),
          result(query_layer.weight()),
          result(key_layer.weight()),
          result(value_layer.weight()),
          result(out_layer.weight()),
          result(gate_layer.weight()),
          result(query_layer.bias()),
          result(key_layer.bias()),
          result(value_layer.bias()),
          result(gate_layer.bias()),
          result(out_layer.bias()),
          with_dtypes_of(score_masks, d_masks),
          with_dtypes_of(score_biases, d_biases)};
}

}  // namespace fusedops::gate_attention
