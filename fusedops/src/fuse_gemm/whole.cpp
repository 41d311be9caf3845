// Products of whole tensors. It is a part of its own, so that a kernel without one does not wait for the GEMM to
// compile.
#include <fusedops/detail/cpu/gemm.h>

#include "../fuse/dims.h"

namespace fusedops::fuse {

template <typename T>
void multiply_whole(T* out, const T* a, const T* b, const ProductDims& dims, bool adds) {
  const Products each(dims, false);
  const auto multiply = [&](T* c, const T* left, const T* right, bool accumulate) {
    const auto& [rows, cols, depth, outer, summed] = each;
    cpu::gemm(Matrix::of(left, rows.size, depth.size, rows.a, depth.a),
              Matrix::of(right, depth.size, cols.size, depth.b, cols.b),
              Matrix::of(c, rows.size, cols.size, rows.out, cols.out), {accumulate});
  };
  // Many matrices are dealt out whole. Of a few, gemm splits each.
  const int64_t count = each.outer.volume();
  const int workers = count >= 4 * cpu::thread_count() ? cpu::thread_count() : 1;
  cpu::parallel_workers(workers,
                        [&](int worker) { each.run(cpu::share(count, worker, workers), out, a, b, adds, multiply); });
}

template void multiply_whole<float>(float*, const float*, const float*, const ProductDims&, bool);
template void multiply_whole<double>(double*, const double*, const double*, const ProductDims&, bool);

}  // namespace fusedops::fuse
