#include "ops/cross_entropy/loss.h"

#include <stdexcept>

namespace fusedops::cross_entropy {
namespace {

// Python sees an IndexError, as from torch.
void check_targets(const Criterion& criterion) {
  for (int64_t row = 0; row < criterion.rows; ++row) {
    const int64_t target = criterion.targets[row];
    if ((target < 0 || target >= criterion.classes) && !criterion.ignores(row)) {
      throw std::out_of_range("cross_entropy: Target " + std::to_string(target) + " is out of bounds. There are " +
                              std::to_string(criterion.classes) + " classes, and `ignore_index` is " +
                              std::to_string(criterion.ignore_index));
    }
  }
}

}  // namespace

Loss::Loss(const Tensor& like, int64_t classes, const Tensor& target, const OptionalTensor& weight,
           const Options& options)
    : target_(target),
      reduces_(options.reduction != "none"),
      totals_(like, sizeof(Totals)),
      criterion_{acc_dtype(dtype_of(like)),
                 target.numel(),
                 classes,
                 static_cast<const int64_t*>(target.const_data_ptr()),
                 weight ? weight->const_data_ptr() : nullptr,
                 options.ignore_index,
                 options.label_smoothing,
                 options.reduction == "mean",
                 reinterpret_cast<Totals*>(totals_.data())} {
  STD_TORCH_CHECK(!reduces_ || criterion_.mean || options.reduction == "sum",
                  "`reduction` must be 'mean', 'sum' or 'none', got '", options.reduction, "'");
  STD_TORCH_CHECK(options.label_smoothing >= 0 && options.label_smoothing <= 1,
                  "`label_smoothing` must be between 0.0 and 1.0, got ", options.label_smoothing);
  if (target.is_cpu()) {  // a GPU checks its own, in `weigh`
    check_targets(criterion_);
  }
  weigh(criterion_, current_stream());
}

Matrix Loss::column(const Tensor& tensor, bool reduced) const {
  return {tensor.data_ptr(), criterion_.dtype, criterion_.rows, 1, reduced ? 0 : 1};
}

Tensor Loss::reduced(const Tensor& row_losses) const {
  if (!reduces_) {
    return row_losses;
  }
  const Tensor out = allocate(target_, Sizes{}, criterion_.dtype);
  reduce(criterion_, column(row_losses), out.data_ptr(), current_stream());
  return out;
}

Matrix Loss::checked_upstream(const Tensor& grad_loss) const {
  const int64_t count = reduces_ ? 1 : criterion_.rows;
  STD_TORCH_CHECK(grad_loss.numel() == count && dtype_of(grad_loss) == criterion_.dtype, "`Grad(loss)` must have ",
                  count, " elements of ", name_of(criterion_.dtype), ", got ", grad_loss.numel(), " of ",
                  name_of(dtype_of(grad_loss)));
  return column(grad_loss, reduces_);
}

}  // namespace fusedops::cross_entropy
