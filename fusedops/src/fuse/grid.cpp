// The layout of temporaries, the lengths of blocks, and the split of a loop among workers.
#include <fusedops/detail/fuse/blocks.h>

#include <numeric>

namespace fusedops::fuse {
namespace {

constexpr int64_t kCacheLineElements = 16;
// An operand's block, in elements. Three of them in float32 fill a 48 KiB L1 cache.
constexpr double kBlockElements = 4096;
// Four vectors of AVX-512, which a loop takes at a time.
constexpr int64_t kVectorUnit = 64;
// Enough rows that a product is bound by arithmetic, and not by reading its weights.
constexpr int64_t kProductRows = 48;
// Enough rows to pay for adding their sum to a float64 total. Blocks of that many must still fit in L2.
constexpr int64_t kCrossedRows = 8;
// It leaves a tile's other axis at least 32.
constexpr int64_t kLongestPaired = 128;
// Waking a thread pays from this many additions.
constexpr double kWorkerGrain = 1 << 17;
// All workers' partial results together.
constexpr double kMostPrivateBytes = 96 << 20;

}  // namespace

int64_t lay_out(int64_t* strides, Extents extents, int64_t layers, int element_bytes) {
  strides += layers > 0;
  int64_t count = 1;
  for (int dim = int(extents.size()) - 1; dim >= 0; --dim) {
    strides[dim] = count;
    count = checked_product({count, extents.begin()[dim]});
    if (dim + 1 == int(extents.size())) {
      count = round_up(count, kLanes<float>);
      // Rows that lie a multiple of 1 KiB apart would share a few cache sets.
      count += count * element_bytes % 1024 == 0 ? kCacheLineElements : 0;
    }
  }
  count = round_up(count, kCacheLineElements);
  if (layers > 0) {
    strides[-1] = count;
  }
  // A vector that starts inside the last row may reach past it.
  return checked_product({count, std::max<int64_t>(layers, 1)}) + kCacheLineElements;
}

int64_t block_length(int64_t size, double footprint, int roles) {
  int64_t length = int64_t(kBlockElements / std::max(footprint, 1.0));
  if (roles & kPaired) {
    length = std::min({length, kLongestPaired, ceil_div(size, cpu::thread_count())});
  }
  if (roles & kVectorised) {
    length = std::max(length / kVectorUnit, int64_t{1}) * kVectorUnit;
  } else if (roles & kMultiplied) {
    length = std::max(length, kProductRows);
  } else if (roles & kCrossed && footprint <= 4 * kBlockElements) {
    length = std::max(length, kCrossedRows);
  }
  return std::max<int64_t>(std::min(length, size), 1);
}

Grid::Grid(std::initializer_list<GridAxis> axes, double work, double private_bytes) {
  const double affordable = std::max(2.0, kMostPrivateBytes / (private_bytes + 1));
  int64_t left = int64_t(std::clamp(std::min(work / kWorkerGrain, affordable), 1.0, double(cpu::thread_count())));
  for (const GridAxis* axis = axes.begin(); axis != axes.end(); ++axis) {
    const int64_t units = std::max<int64_t>(ceil_div(axis->size, axis->unit), 1);
    // A few units that do not divide evenly leave the split to a long axis after them.
    const auto is_long = [&](const GridAxis& later) { return later.size >= 4 * left * later.unit; };
    const bool defers = units < 4 * left && std::any_of(axis + 1, axes.end(), is_long);
    const int64_t parts = defers ? std::gcd(units, left) : std::min(units, left);
    axes_[count_] = *axis;
    parts_[count_++] = int(parts);
    workers_ *= int(parts);
    left /= parts;
  }
}

Range Grid::share(int worker, int axis) const {
  return cpu::share(axes_[axis].size, copy_of(worker, 1u << axis), parts_[axis], axes_[axis].unit);
}

int Grid::copies(unsigned reduced) const { return copy_of(workers_ - 1, reduced) + 1; }

int Grid::copy_of(int worker, unsigned reduced) const {
  int copy = 0;
  for (int axis = 0; axis < count_; ++axis) {
    if (reduced >> axis & 1) {
      copy = copy * parts_[axis] + worker % parts_[axis];
    }
    worker /= parts_[axis];
  }
  return copy;
}

}  // namespace fusedops::fuse
