// Sums the scores' gradient into the biases' gradients, without a race and in a fixed order.
//
// A task adds to one slice of each gradient, and each member of its team to the columns of its own keys. The first
// worker to meet a slice adds to it directly; any other gets a copy of its own, and the copies are added afterwards in
// the workers' order. Tasks that share a slice of the pair bias are neighbours, so it needs at most one copied slice
// for each team.
#pragma once

#include <memory>

#include "cpu/attention/schedule.h"
#include "cpu/attention/tiles.h"

namespace fusedops::attention {

template <typename T>
class BiasGradients {
 public:
  BiasGradients(const Attention& attention, const Schedule& schedule);

  bool empty() const { return strides_.empty(); }

  // Adds a block of the scores' gradient, for the task of that index. `keys` counts from the member's first.
  void add(int64_t task, int member, Range queries, Range keys, Rows<const T> block) const;

  // Where `add` would add these rows, if that is one place and whole vectors of it. Otherwise null.
  Rows<T> sole_target(int64_t task, int member, Range queries, Range keys) const;

  // Call it once all workers have finished.
  void merge_copies() const;

 private:
  struct Copy {
    Rows<T> original;
    int64_t rows;
    int64_t cols;
    std::unique_ptr<T[]> values;
  };

  const Schedule& schedule_;
  std::vector<const Strides*> strides_;  // of the biases that have a gradient
  std::vector<Rows<T>> slices_;          // [such a bias, member, task]: where the task's first query adds
  std::vector<Copy> copies_;
};

}  // namespace fusedops::attention
