// How the CPU cuts a nest: into a box for each task, and each box into tiles. Only sizes, strides and the number of
// threads decide, so results repeat bit for bit.
#pragma once

#include <fusedops/detail/elementwise/nest.h>

namespace fusedops::detail::elementwise {

// The innermost axis is cut at multiples of this: whole vectors on every back end, and a cache line of floats.
constexpr int64_t kCut = 16;

// A float32 sum takes at most about this many terms one after another, and the rest of the way is a tree.
constexpr int64_t kLongestSum = 512;

struct Schedule {
  Schedule(const Nest& nest, int element_bytes);

  int workers;
  int64_t tasks;
  int64_t parts[kMaxAxes];  // into which the tasks cut each axis; time is never cut
  int64_t tile[kMaxAxes];   // a whole tile's size along each axis

  // Tasks that add to the same elements of a write each have a copy of it.
  int64_t copies_of(const Nest& nest, const Operand& write) const;

 private:
  void cut_for_workers(const Nest& nest);
  void shape_tile(const Nest& nest, int element_bytes);
  void cut_long_sums(const Nest& nest);
};

}  // namespace fusedops::detail::elementwise
