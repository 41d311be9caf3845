// How a generated kernel is cut into blocks and dealt to threads, and what it does to whole blocks.
#pragma once

#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/fuse/loops.h>

#include <initializer_list>

namespace fusedops::fuse {

using cpu::parallel_workers;
using cpu::Range;

// The most dimensions of a buffer. The compiler refuses a function that needs more.
inline constexpr int kMostDims = 16;

using Extents = std::initializer_list<int64_t>;

// Fills in the strides of a temporary, and returns its number of elements. Its rows are whole vectors.
FUSEDOPS_PART(fuse) int64_t lay_out(int64_t* strides, Extents extents, int64_t layers, int element_bytes);

// A contiguous tensor.
template <typename E>
class View {
 public:
  View(E* data, Extents extents) : data_(data) {
    int64_t stride = 1;
    for (int dim = int(extents.size()) - 1; dim >= 0; stride *= extents.begin()[dim--]) {
      strides_[dim] = stride;
    }
  }

  int64_t stride(int dim) const { return strides_[dim]; }

  template <typename... Offsets>
  FUSEDOPS_INLINE E* at(Offsets... offsets) const {
    [[maybe_unused]] int dim = 0;
    E* address = data_;
    ((address += offsets * strides_[dim++]), ...);
    return address;
  }

 protected:
  View() = default;

  E* data_;
  int64_t strides_[kMostDims];
};

// Scratch memory, which is left out unless it is wanted. With `layers`, it has a first dimension of that many copies.
template <typename E>
class Temporary : public View<E> {
 public:
  [[gnu::noinline]] Temporary(bool is_wanted, Extents extents, int64_t layers = 0)
      : count_(lay_out(this->strides_, extents, layers, sizeof(E)) * is_wanted), memory_(count_) {
    this->data_ = memory_.data();
  }
  [[gnu::noinline]] ~Temporary() {}

  template <typename Op>
  [[gnu::noinline]] void reset(Op) const {
    const auto identity = broadcast(Op::template kIdentity<E>);
    for (int64_t index = 0; index < count_; index += kLanes<E>) {
      std::memcpy(this->data_ + index, &identity, sizeof(identity));
    }
  }

 private:
  int64_t count_;
  cpu::Scratch<E> memory_;
};

// A range, cut into blocks for a range-based for.
class Blocks {
 public:
  Blocks(Range whole, int64_t length) : rest_(whole), length_(length) {}

  Blocks begin() const { return *this; }
  Blocks end() const { return *this; }
  bool operator!=(const Blocks&) const { return rest_.size() > 0; }
  void operator++() { rest_.begin += length_; }
  Range operator*() const { return {rest_.begin, std::min(rest_.begin + length_, rest_.end)}; }

 private:
  Range rest_;
  int64_t length_;
};

inline Range one_step(int64_t time) { return {time, time + 1}; }

// What an axis is to a kernel, as bits.
enum Role {
  kVectorised = 1,  // some loop's vectors run along it
  kMultiplied = 2,  // a product's weights are read once for each of its blocks
  kPaired = 4,      // it belongs to a tensor that exists only in tiles
  kCrossed = 8,     // a transpose or a sum runs across it
};

// The length of an axis's blocks. One of its indices covers `footprint` elements of the largest operand.
FUSEDOPS_PART(fuse) int64_t block_length(int64_t size, double footprint, int roles);

struct GridAxis {
  int64_t size;
  int64_t unit;  // workers' shares are cut at its multiples
};

// Gives each worker one box of the axes, splitting the first axes first.
class Grid {
 public:
  // `work` is in additions. Each worker may have `private_bytes` of partial results.
  FUSEDOPS_PART(fuse) Grid(std::initializer_list<GridAxis> axes, double work, double private_bytes);

  int workers() const { return workers_; }

  FUSEDOPS_PART(fuse) Range share(int worker, int axis) const;

  // A result that is reduced over the axes in the bits of `reduced` needs this many copies, and the worker adds to
  // this one.
  FUSEDOPS_PART(fuse) int copies(unsigned reduced) const;
  FUSEDOPS_PART(fuse) int copy_of(int worker, unsigned reduced) const;

  static constexpr int kMostAxes = 8;

 private:
  int count_ = 0;
  int workers_ = 1;
  GridAxis axes_[kMostAxes];
  int parts_[kMostAxes];
};

// The states of a scan from its last step to its first, from about 2 * sqrt(steps) slots of memory: every span-th
// state, and those of one span, which are computed again from its first.
class Replay {
 public:
  explicit Replay(int64_t steps) : span_(span(steps)), checkpoints_(ceil_div(steps, span_)) {}

  static int64_t slots(int64_t steps) { return span(steps) + ceil_div(steps, span(steps)) + 1; }

  // The slot with the state before `step`, which counts down from call to call. Slot 0 must hold the first state, and
  // advance(step, from, to) runs one step.
  template <typename Advance>
  int64_t seek(int64_t step, Advance advance) {
    const int64_t start = step / span_ * span_;
    if (start != start_) {
      // On the way to the last span, two slots take turns and stay in cache.
      const auto slot = [&](int64_t at) { return at < start && at % span_ != 0 ? checkpoints_ + at % 2 : slot_of(at); };
      for (int64_t at = start_ < 0 ? 0 : start; at < step; ++at) {
        advance(at, slot(at), slot(at + 1));
      }
      start_ = start;
    }
    return slot_of(step);
  }

 private:
  static int64_t span(int64_t steps) { return int64_t(std::sqrt(double(steps))) + 1; }

  int64_t slot_of(int64_t step) const { return step % span_ == 0 ? step / span_ : checkpoints_ + step % span_; }

  int64_t span_;
  int64_t checkpoints_;
  int64_t start_ = -1;  // of the span that the slots hold
};

// One axis of an operation on blocks, with the strides of the result and the operands along it.
struct Dim {
  int64_t size;
  int64_t out;
  int64_t a;
  int64_t b = 0;
};

using Dims = std::initializer_list<Dim>;

// out = a, or out += a, between any layouts.
template <typename E>
FUSEDOPS_PART(fuse)
void copy(E* out, const E* a, Dims dims, bool adds);

// out = the reduction of `copies` partial results, which lie `copy_stride` apart, or out += that.
template <typename Op, typename E, typename Partial>
FUSEDOPS_PART(fuse)
void merge(E* out, const Partial* a, Dims dims, int copies, int64_t copy_stride, bool adds);

struct ProductDims {
  Dims batch;
  Dims rows;
  Dims cols;
  Dims depth;
};

// out = a @ b, or out += that, on the calling thread. b and out are contiguous along the last of `cols`, and b's rows
// are padded.
template <typename T>
FUSEDOPS_PART(fuse)
void multiply_tiles(T* out, const T* a, const T* b, const ProductDims& dims, bool adds);

// The same for whole tensors with any strides, on all threads.
template <typename T>
FUSEDOPS_PART(fuse_gemm)
void multiply_whole(T* out, const T* a, const T* b, const ProductDims& dims, bool adds);

}  // namespace fusedops::fuse
