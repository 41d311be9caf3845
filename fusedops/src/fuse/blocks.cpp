// Copies, merges and products of blocks.
#include <fusedops/detail/cpu/pack.h>

#include "dims.h"

namespace fusedops::fuse {

template <typename E>
void copy(E* out, const E* a, Dims dims, bool adds) {
  DimList outer(dims);
  const Dim cols = outer.take([](const Dim& dim) { return dim.out == 1; });
  const Dim rows = outer.take([](const Dim& dim) { return dim.a == 1; });
  for (int64_t position = 0, count = rows.size && cols.size ? outer.volume() : 0; position < count; ++position) {
    const Dim at = outer.offsets(position);
    if constexpr (std::is_floating_point_v<E>) {
      if (!adds) {
        cpu::copy_matrix(Matrix::of(a + at.a, rows.size, cols.size, rows.a, cols.a),
                         Matrix::of(out + at.out, rows.size, cols.size, rows.out, cols.out));
        continue;
      }
    }
    for (int64_t row = 0; row < rows.size; ++row) {
      for (int64_t col = 0; col < cols.size; ++col) {
        E& target = out[at.out + row * rows.out + col * cols.out];
        const E value = a[at.a + row * rows.a + col * cols.a];
        target = adds ? Sum::combine(target, value) : value;
      }
    }
  }
}

template <typename Op, typename E, typename Partial>
void merge(E* out, const Partial* a, Dims dims, int copies, int64_t copy_stride, bool adds) {
  DimList outer(dims);
  const Dim cols = outer.take();
  for (int64_t position = 0, count = outer.volume(); position < count; ++position) {
    const Dim at = outer.offsets(position);
    if (!adds && copies == 1 && cols.out == 1 && cols.a == 1) {
      std::copy_n(a + at.a, cols.size, out + at.out);
      continue;
    }
    for (int64_t col = 0; col < cols.size; ++col) {
      const Partial* partials = a + at.a + col * cols.a;
      Partial total = partials[0];
      for (int index = 1; index < copies; ++index) {
        total = Op::combine(total, partials[index * copy_stride]);
      }
      E& target = out[at.out + col * cols.out];
      target = adds ? Sum::combine(target, E(total)) : E(total);
    }
  }
}

template <typename T>
void multiply_tiles(T* out, const T* a, const T* b, const ProductDims& dims, bool adds) {
  const Products each(dims, true);
  each.run({0, each.outer.volume()}, out, a, b, adds, [&](T* c, const T* left, const T* right, bool accumulate) {
    cpu::multiply_block<T>(each.rows.size, each.cols.size, each.depth.size, {left, each.rows.a, each.depth.a},
                           {right, each.depth.b}, c, each.rows.out, accumulate);
  });
}

#define FUSEDOPS_INSTANTIATE(E)                                           \
  template void copy<E>(E*, const E*, Dims, bool);                        \
  template void merge<Sum, E, E>(E*, const E*, Dims, int, int64_t, bool); \
  template void merge<Max, E, E>(E*, const E*, Dims, int, int64_t, bool); \
  template void merge<Min, E, E>(E*, const E*, Dims, int, int64_t, bool); \
  template void merge<Shift, E, E>(E*, const E*, Dims, int, int64_t, bool)
FUSEDOPS_INSTANTIATE(float);
FUSEDOPS_INSTANTIATE(double);
FUSEDOPS_INSTANTIATE(int64_t);
template void merge<Sum, float, double>(float*, const double*, Dims, int, int64_t, bool);
template void multiply_tiles<float>(float*, const float*, const float*, const ProductDims&, bool);
template void multiply_tiles<double>(double*, const double*, const double*, const ProductDims&, bool);

}  // namespace fusedops::fuse
