// Finds a format, lays its words out in panels, and splits a product among threads.
#include <stdexcept>
#include <string>

#include <fusedops/detail/cpu/pack.h>

#include "format.h"

namespace fusedops::cpu {
namespace {

const WeightFormat* const kFormats[] = {&kFloat32Weights, &kBFloat16Weights, &kFloat16Weights, &kInt8Weights};

// Waking a thread pays from about so many multiply-adds, and reading a weight takes as long as kReadingRows use it.
constexpr int64_t kProductGrain = 1 << 19;
constexpr int64_t kReadingRows = 12;
constexpr int64_t kCopyGrain = 1 << 16;
// A worker with rows of its own reads the whole weight, which so many rows hide.
constexpr int64_t kLeastOwnRows = 48;

std::string sizes_of(int64_t rows, int64_t cols) {
  return "[" + std::to_string(rows) + ", " + std::to_string(cols) + "]";
}

void refuse_float64(std::initializer_list<Matrix> matrices) {
  for (const Matrix& matrix : matrices) {
    if (matrix.dtype == DType::kFloat64) {
      throw std::invalid_argument("a packed weight goes with float32, bfloat16 or float16, got float64");
    }
  }
}

// A panel's words, with a row for each of the weight's.
Matrix panel_of(const PackedWeight& weight, int64_t panel) {
  const WeightFormat& format = weight.format;
  char* const data = static_cast<char*>(const_cast<void*>(weight.data)) + panel * format.panel_bytes(weight.inputs);
  return {data, format.word, kPanelOutputs, format.words(weight.inputs), 1, kPanelOutputs};
}

// Calls body(panel, words, values) on threads, with room for the panel's rows as words and as float32.
template <typename Body>
void for_each_panel(const PackedWeight& weight, Range outputs, Body body) {
  const int64_t first = outputs.begin / kPanelOutputs;
  const int64_t count = weight.format.words(weight.inputs);
  const int64_t grain = ceil_div(kCopyGrain, kPanelOutputs * weight.inputs);
  parallel_for(ceil_div(outputs.end, kPanelOutputs) - first, grain, [&](int64_t begin, int64_t end) {
    const Scratch<char> words(weight.format.panel_bytes(weight.inputs));
    const Scratch<float> values(kPanelOutputs * weight.inputs);
    for (int64_t panel = first + begin; panel < first + end; ++panel) {
      body(panel, Matrix{words.data(), weight.format.word, kPanelOutputs, count, count},
           Matrix::of(values.data(), kPanelOutputs, weight.inputs, weight.inputs));
    }
  });
}

}  // namespace

const WeightFormat& weight_format(std::string_view name) {
  for (const WeightFormat* format : kFormats) {
    if (name == format->name) {
      return *format;
    }
  }
  std::string known;
  for (const WeightFormat* format : kFormats) {
    known += (known.empty() ? "" : ", ") + std::string(format->name);
  }
  throw std::invalid_argument("a weight's format must be one of " + known + ", got '" + std::string(name) + "'");
}

int64_t packed_bytes(const WeightFormat& format, int64_t outputs, int64_t inputs) {
  if (outputs < 1 || inputs < 1) {
    throw std::invalid_argument("a packed weight needs a row and a column, got " + sizes_of(outputs, inputs));
  }
  checked_product({outputs, inputs, kPanelOutputs});
  return checked_product({ceil_div(outputs, kPanelOutputs), format.panel_bytes(inputs)});
}

PackedWeight pack_weight(const WeightFormat& format, const Matrix& weight, void* data) {
  refuse_float64({weight});
  packed_bytes(format, weight.rows, weight.cols);
  const PackedWeight packed = {format, data, weight.rows, weight.cols};
  for_each_panel(packed, {0, weight.rows}, [&](int64_t panel, const Matrix& words, const Matrix& values) {
    const int64_t count = std::min(kPanelOutputs, weight.rows - panel * kPanelOutputs);
    copy_matrix(weight.row_range(panel * kPanelOutputs, count), values.row_range(0, count));
    std::fill(values.at<float>(count), values.at<float>(kPanelOutputs), 0.0f);
    for (int64_t row = 0; row < kPanelOutputs; ++row) {
      format.pack(values.at<float>(row), values.cols, words.row_range(row, 1).data);
    }
    copy_matrix(words, panel_of(packed, panel));
  });
  return packed;
}

void unpack_weight(const PackedWeight& weight, int64_t first, const Matrix& target) {
  refuse_float64({target});
  if (target.col_stride != 1) {
    throw std::invalid_argument("unpack_weight needs a target with contiguous rows");
  }
  if (first < 0 || first > weight.outputs - target.rows || target.cols != weight.inputs) {
    throw std::out_of_range("a weight of " + sizes_of(weight.outputs, weight.inputs) + " has no block of " +
                            sizes_of(target.rows, target.cols) + " at row " + std::to_string(first));
  }
  for_each_panel(weight, {first, first + target.rows}, [&](int64_t panel, const Matrix& words, const Matrix& values) {
    const int64_t begin = std::max(first, panel * kPanelOutputs);
    const int64_t count = std::min(first + target.rows, (panel + 1) * kPanelOutputs) - begin;
    copy_matrix(panel_of(weight, panel).row_range(begin % kPanelOutputs, count), words.row_range(0, count));
    for (int64_t row = 0; row < count; ++row) {
      weight.format.unpack(words.row_range(row, 1).data, values.cols, values.at<float>(row));
      dispatch_storage<float>(target.dtype, [&](auto stored) {
        store_row(values.at<float>(row), values.cols, target.at<decltype(stored)>(begin - first + row));
      });
    }
  });
}

void gemm(const Matrix& a, const PackedWeight& weight, const Matrix& c, const GemmOptions& options) {
  refuse_float64({a, c, options.bias});
  const bool bias_fits = !options.bias || (options.bias.rows == 1 && options.bias.cols == c.cols);
  if (a.cols != weight.inputs || a.cols == 0 || c.rows != a.rows || c.cols != weight.outputs || !bias_fits) {
    throw std::invalid_argument("gemm cannot multiply " + sizes_of(a.rows, a.cols) + " by a weight of " +
                                sizes_of(weight.outputs, weight.inputs) + " into " + sizes_of(c.rows, c.cols) +
                                (bias_fits ? "" : " with a bias of " + sizes_of(options.bias.rows, options.bias.cols)));
  }
  if (c.empty()) {
    return;
  }
  const WideRow<float> bias(options.bias);
  const int threads = worker_count(checked_product({a.rows + kReadingRows, a.cols, c.cols}), kProductGrain);
  // Rows first, since each worker prepares the rows that it reads.
  const int64_t blocks = ceil_div(c.cols, kBlockOutputs);
  int row_parts = int(std::clamp<int64_t>(a.rows / kLeastOwnRows, 1, threads));
  while (threads % row_parts != 0 && threads / row_parts < blocks) {
    --row_parts;
  }
  const int output_parts = int(std::min<int64_t>(threads / row_parts, blocks));
  parallel_workers(row_parts * output_parts, [&](int worker) {
    const Range rows = share(a.rows, worker / output_parts, row_parts, kTileRows);
    const Range outputs = share(c.cols, worker % output_parts, output_parts, kBlockOutputs);
    weight.format.multiply({a, weight, c, options, bias.data(), rows, outputs, worker});
  });
}

}  // namespace fusedops::cpu
