#include <fusedops/detail/host/timetable.h>

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <numeric>

namespace fusedops {
namespace {

// A private copy, so that what is checked is what is used.
std::vector<int64_t> sizes_that_sum_to(const Tensor& tensor, int64_t total, const char* name) {
  const auto* data = static_cast<const int64_t*>(tensor.const_data_ptr());
  const std::vector<int64_t> sizes(data, data + tensor.numel());
  int64_t sum = 0;
  for (size_t index = 0; index < sizes.size(); ++index) {
    STD_TORCH_CHECK(sizes[index] >= 0, "`", name, "` must not be negative, got ", sizes[index], " at index ", index);
    const bool overflows = __builtin_add_overflow(sum, sizes[index], &sum);
    STD_TORCH_CHECK(!overflows, "`", name, "` must sum to ", total, ", the rows of `input`, but overflows 64 bits");
  }
  STD_TORCH_CHECK(sum == total, "`", name, "` must sum to ", total, ", the rows of `input`, got ", sum);
  return sizes;
}

}  // namespace

Timetable Timetable::dense(int64_t steps, int64_t sequences) {
  Timetable timetable;
  timetable.host_ = timetable.device_ = {sequences == 0 ? 0 : steps, sequences};
  return timetable;
}

Timetable Timetable::packed(const Tensor& batch_sizes, int64_t sequences, const Tensor& rows) {
  const std::vector<int64_t> sizes = sizes_that_sum_to(batch_sizes, rows.size(0), "batch_sizes");
  const int64_t steps = int64_t(sizes.size());
  STD_TORCH_CHECK(steps == 0 || sizes[0] == sequences, "`hx` must hold the ", sizes[0],
                  " sequences of `batch_sizes`, got ", sequences);
  for (int64_t step = 0; step < steps; ++step) {
    STD_TORCH_CHECK(sizes[step] > 0 && (step == 0 || sizes[step] <= sizes[step - 1]),
                    "`batch_sizes` must be positive and never rise, got ", sizes[step], " at index ", step);
  }
  Timetable timetable;
  int64_t* const table = timetable.allocate_tables(2 * steps);
  std::copy(sizes.begin(), sizes.end(), table);
  std::exclusive_scan(sizes.begin(), sizes.end(), table + steps, int64_t{0});
  timetable.host_ = {steps, sequences, table, table + steps};
  timetable.upload(rows);
  return timetable;
}

Timetable Timetable::end_to_end(const Tensor& lengths, const Tensor& rows) {
  const std::vector<int64_t> sizes = sizes_that_sum_to(lengths, rows.size(0), "lengths");
  const int64_t sequences = int64_t(sizes.size());
  const int64_t steps = sizes.empty() ? 0 : *std::max_element(sizes.begin(), sizes.end());
  Timetable timetable;
  int64_t* const batch_sizes = timetable.allocate_tables(steps + 2 * sequences);
  int64_t* const sequence_rows = batch_sizes + steps;
  int64_t* const origins = sequence_rows + sequences;

  // A counting sort: the sequences of length n come after those that are longer, which are the ones step n reaches.
  std::vector<int64_t> longer(steps + 1);
  for (const int64_t size : sizes) {
    ++longer[size];
  }
  std::exclusive_scan(longer.rbegin(), longer.rend(), longer.rbegin(), int64_t{0});
  std::copy_n(longer.begin(), steps, batch_sizes);
  for (int64_t origin = 0, row = 0; origin < sequences; row += sizes[origin++]) {
    const int64_t sequence = longer[sizes[origin]]++;
    sequence_rows[sequence] = row;
    origins[sequence] = origin;
  }
  timetable.host_ = {steps, sequences, batch_sizes, nullptr, sequence_rows, origins};
  timetable.upload(rows);
  return timetable;
}

int64_t* Timetable::allocate_tables(int64_t size) {
  host_tables_ = torch::stable::empty({size}, torch::headeronly::ScalarType::Long, std::nullopt,
                                      torch::stable::Device(torch::headeronly::DeviceType::CPU));
  return static_cast<int64_t*>(host_tables_->data_ptr());
}

void Timetable::upload(const Tensor& like) {
  device_ = host_;
  device_tables_ = table_on_device(like, *host_tables_);
  const auto* const from = static_cast<const int64_t*>(host_tables_->const_data_ptr());
  const auto* const to = static_cast<const int64_t*>(device_tables_->const_data_ptr());
  for (const int64_t** table : {&device_.batch_sizes, &device_.step_rows, &device_.sequence_rows, &device_.origins}) {
    *table = *table ? to + (*table - from) : nullptr;
  }
}

}  // namespace fusedops
