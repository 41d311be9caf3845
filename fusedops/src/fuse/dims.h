// Loops over the axes of a block, and a product of blocks as a loop of matrix products.
#pragma once

#include <fusedops/detail/fuse/blocks.h>

namespace fusedops::fuse {

// Axes, outermost first. Neighbours that step through memory as one axis are merged.
class DimList {
 public:
  DimList() = default;

  explicit DimList(Dims dims) {
    for (const Dim& dim : dims) {
      push(dim);
    }
  }

  void push(const Dim& dim) {
    if (dim.size == 1) {
      return;
    }
    Dim* outer = count_ > 0 ? &dims_[count_ - 1] : nullptr;
    if (outer && outer->out == dim.out * dim.size && outer->a == dim.a * dim.size && outer->b == dim.b * dim.size) {
      *outer = {outer->size * dim.size, dim.out, dim.a, dim.b};
    } else {
      dims_[count_++] = dim;
    }
  }

  void extend(const DimList& inner) {
    for (int index = 0; index < inner.count_; ++index) {
      push(inner.dims_[index]);
    }
  }

  // Removes the innermost axis that `fits`, or else the innermost one.
  template <typename Fits>
  Dim take(Fits fits) {
    if (count_ == 0) {
      return {1, 1, 1, 1};
    }
    int index = count_ - 1;
    while (index >= 0 && !fits(dims_[index])) {
      --index;
    }
    index = index < 0 ? count_ - 1 : index;
    const Dim taken = dims_[index];
    std::copy(dims_ + index + 1, dims_ + count_--, dims_ + index);
    return taken;
  }

  Dim take() {
    return take([](const Dim&) { return true; });
  }

  int64_t volume() const {
    int64_t product = 1;
    for (int index = 0; index < count_; ++index) {
      product *= dims_[index].size;
    }
    return product;
  }

  // The offsets of the operands at one of the `volume()` positions.
  Dim offsets(int64_t position) const {
    Dim sum = {0, 0, 0, 0};
    for (int index = count_ - 1; index >= 0; --index) {
      const Dim& dim = dims_[index];
      const int64_t at = index > 0 ? position % dim.size : position;
      sum = {0, sum.out + at * dim.out, sum.a + at * dim.a, sum.b + at * dim.b};
      position = index > 0 ? position / dim.size : 0;
    }
    return sum;
  }

 private:
  Dim dims_[kMostDims];
  int count_ = 0;
};

// [rows, depth] by [depth, cols], once for each position of `outer` and summed over those of `summed`.
struct Products {
  Dim rows;
  Dim cols;
  Dim depth;
  DimList outer;
  DimList summed;

  // With `keeps_cols`, the matrices' columns are the last axis of dims.cols even if it has one element.
  Products(const ProductDims& dims, bool keeps_cols) : outer(dims.batch), summed(dims.depth) {
    DimList all_rows(dims.rows);
    DimList all_cols(dims.cols);
    rows = all_rows.take();
    cols = keeps_cols && dims.cols.end()[-1].size == 1 ? dims.cols.end()[-1] : all_cols.take();
    depth = summed.take();
    if (summed.volume() == 0) {
      summed = {};
      depth.size = 0;
    }
    outer.extend(all_rows);
    outer.extend(all_cols);
  }

  // Calls multiply(out, a, b, adds) for the positions of `outer` in `range`.
  template <typename T, typename Multiply>
  void run(Range range, T* out, const T* a, const T* b, bool adds, Multiply multiply) const {
    for (int64_t position = range.begin; position < range.end; ++position) {
      const Dim at = outer.offsets(position);
      for (int64_t term = 0, terms = summed.volume(); term < terms; ++term) {
        const Dim along = summed.offsets(term);
        multiply(out + at.out, a + at.a + along.a, b + at.b + along.b, adds || term > 0);
      }
    }
  }
};

}  // namespace fusedops::fuse
