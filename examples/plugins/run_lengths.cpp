// An op whose output size depends on the data: run-length encoding.
#include <fusedops/extension.h>

using fusedops::Tensor;

// Neither loop branches on the data, since the end of a run cannot be predicted.
std::tuple<Tensor, Tensor> run_lengths(const Tensor& tokens) {
  const int64_t* sequence = tokens.const_data_ptr<int64_t>();
  const int64_t length = tokens.numel();
  int64_t runs = length > 0;
  for (int64_t i = 1; i < length; ++i) {
    runs += sequence[i] != sequence[i - 1];
  }
  Tensor values = fusedops::allocate(tokens, {runs}), counts = fusedops::allocate(tokens, {runs});
  int64_t* value_of = values.mutable_data_ptr<int64_t>();
  int64_t* count_of = counts.mutable_data_ptr<int64_t>();
  for (int64_t i = 0, run = 0, count = 0, last = length > 0 ? sequence[0] : 0; i < length; ++i) {
    const bool continues = sequence[i] == last;
    run += !continues;
    count = count * continues + 1;
    value_of[run] = last = sequence[i];
    count_of[run] = count;
  }
  return {values, counts};
}

// No input fixes Runs, so tracing gives it a size of its own, which both outputs share.
FUSEDOPS_OP(run_lengths)
    .Inputs({"tokens: int64[N]"})
    .Outputs({"values: int64[Runs]", "counts: int64[Runs]"})
    .Cpu<run_lengths>();
