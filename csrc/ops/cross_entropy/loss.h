// What the host code of both losses shares: the checked criterion, and the reduction of the rows' losses.
#pragma once

#include <string>

#include <fusedops/detail/host/tensors.h>

#include "ops/cross_entropy/kernels.h"

#define CROSS_ENTROPY_ATTRIBUTE_SLOTS \
  "reduction: std::string = \"mean\"", "ignore_index: int64_t = -100", "label_smoothing: double = 0.0"

namespace fusedops::cross_entropy {

struct Options {
  static constexpr int kFields = 3;
  const std::string& reduction;
  int64_t ignore_index;
  double label_smoothing;
};

class Loss {
 public:
  // `like` has the device and the dtype of the logits.
  Loss(const Tensor& like, int64_t classes, const Tensor& target, const OptionalTensor& weight, const Options& options);

  const Criterion& criterion() const { return criterion_; }

  bool reduces() const { return reduces_; }

  // Room for a loss for each row, shaped like the target.
  Tensor allocate_rows() const { return allocate(target_, target_.sizes(), criterion_.dtype); }

  // Such a tensor as a column. A reduced loss, or its gradient, is repeated for each row.
  Matrix column(const Tensor& tensor, bool reduced = false) const;

  Tensor reduced(const Tensor& row_losses) const;

  Matrix checked_upstream(const Tensor& grad_loss) const;

 private:
  const Tensor& target_;
  bool reduces_;
  Buffer totals_;
  Criterion criterion_;
};

}  // namespace fusedops::cross_entropy
