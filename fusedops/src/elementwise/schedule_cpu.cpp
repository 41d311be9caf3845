#include "schedule.h"

#include <fusedops/detail/cpu/threads.h>

#include <cstdlib>

namespace fusedops::detail::elementwise {
namespace {

// The fewest elements that repay waking a thread.
constexpr int64_t kGrain = 16384;
// A tile's operands take half of L1, unless that leaves too few elements to repay the moves that each tile costs.
constexpr int64_t kTileBytes = 16 << 10;
constexpr int64_t kFewestTileElements = 512;
constexpr int64_t kMostTileElements = 2048;

double volume_of(const Nest& nest) {
  double volume = 1;
  for (int axis = 0; axis < nest.rank; ++axis) {
    volume *= nest.sizes[axis];
  }
  return volume;
}

// The elements of the writes that are summed along `axis`.
int64_t summed_along(const Nest& nest, int axis) {
  int64_t count = 0;
  for (int index = 0; index < nest.write_count; ++index) {
    count += nest.sums_along(nest.writes[index], axis) ? nest.writes[index].count : 0;
  }
  return count;
}

int64_t unit_of(const Nest& nest, int axis) { return axis == nest.rank - 1 ? kCut : 1; }

}  // namespace

Schedule::Schedule(const Nest& nest, int element_bytes) {
  cut_for_workers(nest);
  shape_tile(nest, element_bytes);
  cut_long_sums(nest);
  tasks = 1;
  for (int axis = 1; axis < nest.rank; ++axis) {
    tasks *= parts[axis];
  }
  workers = std::min<int64_t>(workers, tasks);
}

int64_t Schedule::copies_of(const Nest& nest, const Operand& write) const {
  int64_t copies = 1;
  for (int axis = 1; axis < nest.rank; ++axis) {
    copies *= nest.sums_along(write, axis) ? parts[axis] : 1;
  }
  return copies;
}

// Each prime factor of the workers' number cuts the axis where it costs least, as a share of the whole work: in uneven
// parts, in copies of sums, and in short runs of memory.
void Schedule::cut_for_workers(const Nest& nest) {
  const double volume = volume_of(nest);
  workers = cpu::worker_count(int64_t(std::min(volume, 1e18)), kGrain);
  std::fill_n(parts, kMaxAxes, 1);
  for (int left = workers, factor = 2; left > 1;) {
    if (left % factor != 0) {
      ++factor;
      continue;
    }
    left /= factor;
    int best = 0;
    double least = 0;
    double inside = 1;
    for (int axis = nest.rank - 1; axis > 0; inside *= nest.sizes[axis--]) {
      const int64_t units = ceil_div(nest.sizes[axis], unit_of(nest, axis));
      const int64_t cuts = parts[axis] * factor;
      const double longest = ceil_div(units, cuts);
      const double uneven = longest * factor / ceil_div(units, parts[axis]) - 1;
      const double copies = double(summed_along(nest, axis)) * cuts / volume;
      const double cost = uneven + copies + kCut / (longest * unit_of(nest, axis) * inside);
      if (parts[axis] < units && (best == 0 || cost <= least)) {
        best = axis;
        least = cost;
      }
    }
    if (best != 0) {
      parts[best] = std::min(parts[best] * factor, ceil_div(nest.sizes[best], unit_of(nest, best)));
    }
  }
}

// Fills the tile from the innermost axis outwards, and time last.
void Schedule::shape_tile(const Nest& nest, int element_bytes) {
  int64_t box[kMaxAxes];
  for (int axis = 0; axis < nest.rank; ++axis) {
    const int64_t unit = unit_of(nest, axis);
    const int64_t longest = ceil_div(ceil_div(nest.sizes[axis], unit), parts[axis]) * unit;
    box[axis] = std::max<int64_t>(std::min(longest, nest.sizes[axis]), 1);
    tile[axis] = 1;
  }

  const int inner = nest.rank - 1;
  int64_t operands = 1;
  int64_t largest = 0;
  int across = inner;
  for (int index = 0; index < nest.read_count + nest.write_count; ++index) {
    const Operand& operand = index < nest.read_count ? nest.reads[index] : nest.writes[index - nest.read_count];
    operands += operand.data != nullptr;
    const bool every_tile = nest.sizes[0] == 1 || operand.strides[0] != 0;
    for (int axis = 0; every_tile && operand.strides[inner] > 1 && axis < inner; ++axis) {
      if (std::abs(operand.strides[axis]) == 1 && operand.count > largest) {
        largest = operand.count;
        across = axis;
      }
    }
  }
  // A transposed tensor is read in whole cache lines too.
  tile[across] = std::min(box[across], kCut);

  const int64_t budget = std::clamp(kTileBytes / (operands * element_bytes), kFewestTileElements, kMostTileElements);
  int64_t volume = tile[across];
  for (int axis = inner; axis >= 0; --axis) {
    volume /= tile[axis];
    // Each step's row is padded to whole vectors.
    const int64_t room = std::max(budget / (axis == 0 ? round_up(volume, kCut) : volume), tile[axis]);
    int64_t size = box[axis];
    if (size > room) {
      const int64_t unit = axis > 0 && volume % kCut != 0 && room >= kCut ? kCut : unit_of(nest, axis);
      size = std::min(round_up(ceil_div(size, ceil_div(size, room)), unit), room / unit * unit);
    }
    tile[axis] = size;
    volume *= size;
  }
}

void Schedule::cut_long_sums(const Nest& nest) {
  for (int axis = 1; axis < nest.rank; ++axis) {
    const int64_t tiles = nest.sizes[axis] / (parts[axis] * tile[axis]);
    if (tiles > kLongestSum && summed_along(nest, axis) > 0) {
      parts[axis] *= tiles / kLongestSum;
    }
  }
}

}  // namespace fusedops::detail::elementwise
