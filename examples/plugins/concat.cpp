// An op over a list: joins tensors along an axis. It moves bytes, so it serves every dtype.
#include <fusedops/extension.h>

#include <cstring>

using fusedops::Grad, fusedops::Tensor, fusedops::Vec;

// Fewer bytes than this are not worth another thread.
constexpr int64_t kGrainBytes = 1 << 17;

int64_t wrap_axis(int64_t axis, int64_t rank) {
  STD_TORCH_CHECK(-rank <= axis && axis < rank, "`axis` is ", axis, ", but the tensors have ", rank, " axes");
  return axis < 0 ? axis + rank : axis;
}

// Calls move(address in a part, offset in the whole, bytes) for each run that is contiguous in both.
template <typename Move>
void for_each_run(const std::vector<Tensor>& parts, int64_t axis, Move move) {
  int64_t rows = 1;
  for (int64_t outer = 0; outer < axis; ++outer) {
    rows *= parts[0].size(outer);
  }
  std::vector<std::pair<char*, int64_t>> runs;  // of the first row
  int64_t row_bytes = 0;
  for (const Tensor& part : parts) {
    if (part.numel() > 0) {
      runs.emplace_back(static_cast<char*>(part.data_ptr()), part.numel() / rows * part.element_size());
      row_bytes += runs.back().second;
    }
  }
  fusedops::parallel_for(0, rows, kGrainBytes / (row_bytes + 1) + 1, [&](int64_t begin, int64_t end) {
    int64_t in_whole = begin * row_bytes;
    for (int64_t row = begin; row < end; ++row) {
      for (const auto& [start, bytes] : runs) {
        move(start + row * bytes, in_whole, bytes);
        in_whole += bytes;
      }
    }
  });
}

Tensor concat(const std::vector<Tensor>& xs, int64_t axis) {
  axis = wrap_axis(axis, xs[0].dim());
  std::vector<int64_t> sizes(xs[0].sizes().begin(), xs[0].sizes().end());
  sizes[axis] = 0;
  for (const Tensor& x : xs) {
    STD_TORCH_CHECK(x.dim() == xs[0].dim() && x.scalar_type() == xs[0].scalar_type(), "`xs` mixes ranks or dtypes");
    for (int64_t other = 0; other < x.dim(); ++other) {
      STD_TORCH_CHECK(other == axis || x.size(other) == sizes[other], "the tensors of `xs` differ along axis ", other);
    }
    sizes[axis] += x.size(axis);
  }
  Tensor out = fusedops::allocate(xs[0], sizes);
  auto* whole = static_cast<char*>(out.mutable_data_ptr());
  for_each_run(xs, axis, [&](char* part, int64_t at, int64_t bytes) { std::memcpy(whole + at, part, bytes); });
  return out;
}

std::vector<Tensor> concat_grad(const std::vector<Tensor>& xs, const Tensor& grad_out, int64_t axis) {
  std::vector<Tensor> grad_xs;
  for (const Tensor& x : xs) {
    grad_xs.push_back(fusedops::allocate(x));
  }
  const auto* whole = static_cast<const char*>(grad_out.const_data_ptr());
  for_each_run(grad_xs, wrap_axis(axis, grad_out.dim()),
               [&](char* part, int64_t at, int64_t bytes) { std::memcpy(part, whole + at, bytes); });
  return grad_xs;
}

FUSEDOPS_OP(concat).Inputs({Vec("xs")}).Outputs({"out"}).Attrs({"axis: int64_t = 0"}).Cpu<concat>();

FUSEDOPS_GRAD_OP(concat)
    .Inputs({Vec("xs"), Grad("out")})
    .Outputs({Grad(Vec("xs"))})
    .Attrs({"axis: int64_t"})
    .Cpu<concat_grad>();
