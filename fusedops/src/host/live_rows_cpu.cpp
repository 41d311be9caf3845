#include <fusedops/detail/host/live_rows.h>

#include <algorithm>
#include <cstring>

#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/cpu/vec.h>
#include <fusedops/detail/cpu/zero_rows.h>

namespace fusedops {
namespace {

// About 4 microseconds of reading or copying.
constexpr int64_t kWorkerBytes = 1 << 17;
// Gathering or spreading an element takes as long as this many multiply-adds. A product that reads or writes it takes
// half as long for that, which is most of what a thin layer saves.
constexpr int64_t kCopyCost = 2 * cpu::kLanes<float>;
// A nearly dense gradient is not worth the memory of the copies.
constexpr int64_t kMostRowsPerZero = 16;
// Elements that are read between two chances to stop.
constexpr int64_t kRun = 64;

// A float's bits without the sign, as an integer, order as its magnitude does. Unlike a comparison of floats, this
// sees a subnormal number while those are flushed.
template <typename Bits>
bool reaches(const char* data, int64_t count, Bits least) {
  constexpr Bits kMagnitude = Bits(~Bits{0}) >> 1;
  for (int64_t first = 0; first < count; first += kRun) {
    Bits most = 0;
    for (int64_t index = first; index < std::min(count, first + kRun); ++index) {
      Bits bits;
      std::memcpy(&bits, data + index * sizeof(Bits), sizeof(Bits));
      most = std::max(most, Bits(bits & kMagnitude));
    }
    if (most >= least) {
      return true;
    }
  }
  return false;
}

char* row_of(const Matrix& matrix, int64_t row) { return static_cast<char*>(matrix.row_range(row, 1).data); }

enum class Sought { kNonzero, kNonfinite };

// Among the first `count` elements of a row.
FUSEDOPS_HOST_DEVICE bool has(Sought sought, const Matrix& matrix, int64_t row, int64_t count) {
  const char* const data = row_of(matrix, row);
  const bool any = sought == Sought::kNonzero;
  switch (matrix.dtype) {  // the other limit is the bits of infinity
    case DType::kFloat64:
      return reaches<uint64_t>(data, count, any ? 1 : 0x7FF0000000000000);
    case DType::kFloat32:
      return reaches<uint32_t>(data, count, any ? 1 : 0x7F800000);
    case DType::kBFloat16:
      return reaches<uint16_t>(data, count, any ? 1 : 0x7F80);
    default:
      return reaches<uint16_t>(data, count, any ? 1 : 0x7C00);
  }
}

int64_t row_bytes(const Matrix& matrix) { return matrix.cols * size_of(matrix.dtype); }

int64_t rows_per_worker(const Matrix& matrix) { return kWorkerBytes / std::max<int64_t>(row_bytes(matrix), 1); }

// A dense gradient is known by the top 16 bits of each row's first element, in any dtype. That is all it pays for.
std::vector<int64_t> zero_rows(const Matrix& grad) {
  std::vector<int64_t> rows;
  const char* const tops = row_of(grad, 0) + size_of(grad.dtype) - sizeof(uint16_t);
  const int64_t stride = grad.row_stride * size_of(grad.dtype);
  for (int64_t row = 0, count = grad.rows; row < count; ++row) {
    uint16_t top;
    std::memcpy(&top, tops + row * stride, sizeof(top));
    if ((top & 0x7FFF) == 0 && !has(Sought::kNonzero, grad, row, std::min(grad.cols, kRun))) {
      rows.push_back(row);
    }
  }
  if (!rows.empty() && grad.cols > kRun) {
    cpu::parallel_for(int64_t(rows.size()), rows_per_worker(grad), [&](int64_t begin, int64_t end) {
      for (int64_t place = begin; place < end; ++place) {
        rows[place] = has(Sought::kNonzero, grad, rows[place], grad.cols) ? -1 : rows[place];
      }
    });
    rows.erase(std::remove(rows.begin(), rows.end(), -1), rows.end());
  }
  return rows;
}

bool any_nonfinite(const Matrix& matrix, const std::vector<int64_t>& rows) {
  return matrix && std::any_of(rows.begin(), rows.end(),
                               [&](int64_t row) { return has(Sought::kNonfinite, matrix, row, matrix.cols); });
}

}  // namespace

int64_t cpu::end_of_live_rows(const Matrix& grad) {
  int64_t end = grad.rows;
  while (end > 0 && !has(Sought::kNonzero, grad, end - 1, grad.cols)) {
    --end;
  }
  return end;
}

bool LiveRows::can_skip() { return true; }

LiveRows LiveRows::of(const Matrix& grad, int64_t row_work, std::initializer_list<Matrix> saved, const Matrix& result) {
  const std::vector<int64_t> zeros = grad.empty() ? std::vector<int64_t>() : zero_rows(grad);
  const int64_t skipped = int64_t(zeros.size());
  if (skipped == 0) {
    return {};
  }
  double copied = double(grad.cols + (result ? result.cols : 0));
  for (const Matrix& matrix : saved) {
    copied += matrix ? double(matrix.cols) : 0;
  }
  const double saving = double(skipped) * (double(row_work) + copied * kCopyCost / 2);
  const bool pays =
      skipped * kMostRowsPerZero >= grad.rows && saving > double(grad.rows - skipped) * copied * kCopyCost;
  if (!pays &&
      std::none_of(saved.begin(), saved.end(), [&](const Matrix& each) { return any_nonfinite(each, zeros); })) {
    return {};
  }
  std::vector<int64_t> indices;
  indices.reserve(grad.rows - skipped);
  for (int64_t row = 0, next = 0; row < grad.rows; ++row) {
    if (next < skipped && zeros[next] == row) {
      ++next;
    } else {
      indices.push_back(row);
    }
  }
  return {grad.rows, std::move(indices)};
}

void LiveRows::gather(const Matrix& whole, const Matrix& compact) const {
  if (compact.empty()) {
    return;
  }
  cpu::parallel_for(size(), rows_per_worker(whole), [&](int64_t begin, int64_t end) {
    for (int64_t place = begin; place < end; ++place) {
      std::memcpy(row_of(compact, place), row_of(whole, indices_[place]), row_bytes(whole));
    }
  });
}

// Rows move from the last to the first, so none is overwritten before it has moved. Hence threads split the columns.
void LiveRows::spread(const Matrix& compact, const Matrix& whole) const {
  if (!whole || whole.empty()) {
    return;
  }
  constexpr int64_t kLeastCols = 128;
  const int workers = cpu::worker_count(whole.cols, std::max(kLeastCols, kWorkerBytes / size_of(whole.dtype) / total_));
  cpu::parallel_workers(workers, [&](int worker) {
    const cpu::Range cols = cpu::share(whole.cols, worker, workers, kLeastCols / 4);
    const Matrix source = compact.col_range(cols.begin, cols.size());
    const Matrix target = whole.col_range(cols.begin, cols.size());
    for (int64_t row = total_ - 1, place = size(); row >= 0; --row) {
      if (place > 0 && indices_[place - 1] == row) {
        std::memmove(row_of(target, row), row_of(source, --place), row_bytes(target));
      } else {
        std::memset(row_of(target, row), 0, row_bytes(target));
      }
    }
  });
}

}  // namespace fusedops
