// Runs a nest on torch's threads. Tasks that sum into the same elements work on copies, which are added in order.
#include "worker.h"

namespace fusedops::detail::elementwise {
namespace {

// Elements that repay a thread when they are only zeroed or added.
constexpr int64_t kSumGrain = 1 << 16;

bool is_summed(const Nest& nest, const Operand& write) {
  bool summed = false;
  for (int axis = 0; write.data != nullptr && axis < nest.rank; ++axis) {
    summed |= nest.sums_along(write, axis);
  }
  return summed;
}

template <typename T>
void add_copies(const T* copies, int64_t copy_count, const Operand& write) {
  constexpr int64_t kChunk = 256;
  const bool integer = sizeof(T) == 8 && write.integer;
  const Mover<T> scatter = Movers<T>::of(write.type, write.integer).scatter;
  cpu::parallel_for(write.count, kSumGrain / copy_count, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kChunk) {
      const int64_t count = std::min(kChunk, end - first);
      double sums[kChunk] = {};
      for (int64_t copy = 0; copy < copy_count; ++copy) {
        for (int64_t index = 0; index < count; ++index) {
          sums[index] = add_words<double>(integer, sums[index], copies[copy * write.count + first + index]);
        }
      }
      T rounded[kChunk];
      std::copy_n(sums, count, rounded);
      scatter(write.data + first * width_of(write.type), rounded, {count, 1, 1}, {1, 0, 0});
    }
  });
}

template <typename T>
void run_nest(const Nest& nest, const RowKernel<T>* kernels) {
  const Schedule schedule(nest, sizeof(T));
  // A write that is not summed has no copies, nor has one that is summed in place.
  int64_t copies[kMaxWrites];
  int64_t total = 0;
  for (int index = 0; index < nest.write_count; ++index) {
    const Operand& write = nest.writes[index];
    copies[index] = is_summed(nest, write) ? schedule.copies_of(nest, write) : 0;
    copies[index] -= copies[index] == 1 && write.type == type_of_words<T>(write);
    total += copies[index] * write.count;
  }

  const cpu::Scratch<T> scratch(total);
  T* sums[kMaxWrites] = {};
  T* next = scratch.data();
  for (int index = 0; index < nest.write_count; ++index) {
    const Operand& write = nest.writes[index];
    if (is_summed(nest, write)) {
      sums[index] = copies[index] > 0 ? next : reinterpret_cast<T*>(write.data);
      next += copies[index] * write.count;
      cpu::parallel_for(std::max<int64_t>(copies[index], 1) * write.count, kSumGrain, [&](int64_t begin, int64_t end) {
        std::memset(sums[index] + begin, 0, (end - begin) * sizeof(T));
      });
    }
  }

  cpu::parallel_workers(schedule.workers, [&](int index) {
    Worker<T> worker(nest, schedule, kernels, sums);
    const cpu::Range tasks = cpu::share(schedule.tasks, index, schedule.workers);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      worker.run(task);
    }
  });

  for (int index = 0; index < nest.write_count; ++index) {
    if (copies[index] > 0) {
      add_copies(sums[index], copies[index], nest.writes[index]);
    }
  }
}

}  // namespace

void run_on_cpu(const Nest& nest, const RowKernel<float>* kernels) { run_nest(nest, kernels); }
void run_on_cpu(const Nest& nest, const RowKernel<double>* kernels) { run_nest(nest, kernels); }

}  // namespace fusedops::detail::elementwise
