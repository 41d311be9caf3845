// An op whose output size depends on the data: run-length encoding.
#include <fusedops/extension.h>

using fusedops::Tensor;

Tensor to_tensor(const std::vector<int64_t>& numbers, const Tensor& like) {
  Tensor tensor = torch::stable::new_empty(like, {static_cast<int64_t>(numbers.size())});
  std::copy(numbers.begin(), numbers.end(), tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

std::tuple<Tensor, Tensor> run_lengths(const Tensor& tokens) {
  const int64_t* sequence = tokens.const_data_ptr<int64_t>();
  std::vector<int64_t> values;
  std::vector<int64_t> counts;
  for (int64_t i = 0, length = tokens.numel(); i < length; ++i) {
    if (values.empty() || values.back() != sequence[i]) {
      values.push_back(sequence[i]);
      counts.push_back(0);
    }
    ++counts.back();
  }
  return {to_tensor(values, tokens), to_tensor(counts, tokens)};
}

// No input fixes Runs, so tracing gives it a size of its own, which both outputs share.
FUSEDOPS_OP(run_lengths)
    .Inputs({"tokens: int64[N]"})
    .Outputs({"values: int64[Runs]", "counts: int64[Runs]"})
    .Cpu<run_lengths>();
