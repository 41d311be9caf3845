// Schedules for the three layouts of rows, checked and placed on the operator's device.
#pragma once

#include <optional>

#include <fusedops/detail/host/tensors.h>
#include <fusedops/detail/shared/schedule.h>

namespace fusedops {

// Owns the tables that its schedules point to.
class FUSEDOPS_PART(host) Timetable {
 public:
  // [steps, sequences] rows, which need no tables.
  static Timetable dense(int64_t steps, int64_t sequences);

  // The rows of `rows` as a PackedSequence holds them.
  static Timetable packed(const Tensor& batch_sizes, int64_t sequences, const Tensor& rows);

  // The rows of `rows`, one sequence after another.
  static Timetable end_to_end(const Tensor& lengths, const Tensor& rows);

  const StepSchedule& on_host() const { return host_; }
  const StepSchedule& on_device() const { return device_; }

 private:
  int64_t* allocate_tables(int64_t size);
  void upload(const Tensor& like);

  StepSchedule host_;
  StepSchedule device_;
  std::optional<Tensor> host_tables_;
  std::optional<Tensor> device_tables_;
};

}  // namespace fusedops
