// A global request is one instruction of a warp, and costs a transaction for each 32-byte sector that it touches.
// Shared memory serves up to 128 bytes' worth of lanes at a time, from 32 banks of 4 bytes. A conflict is each further
// pass that those lanes need because they want different words of one bank.
#include "counts.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>
#include <vector>

#include "memory.h"
#include "scheduler.h"

namespace emulator {

bool counting = false;

namespace {

constexpr size_t kSectorBytes = 32;
constexpr size_t kBankBytes = 4;
constexpr size_t kBanks = 32;
constexpr size_t kArgumentBytes = 4096 + 16;  // with the kernel's address

struct LaneAccess {
  const void* place;
  uintptr_t address;
  size_t bytes;
  bool is_vector;
  int lane;
};

uintptr_t arguments_start = 0;
std::vector<LaneAccess> pending[kWarpSize];

struct {
  size_t mma;
  size_t requests;
  size_t transactions;
  size_t conflicts;
} totals;

void count_global(const std::vector<LaneAccess>& lanes) {
  std::set<uintptr_t> sectors;
  for (const LaneAccess& access : lanes) {
    sectors.insert({access.address / kSectorBytes, (access.address + access.bytes - 1) / kSectorBytes});
  }
  totals.requests += 1;
  totals.transactions += sectors.size();
}

void count_shared(const std::vector<LaneAccess>& lanes) {
  const size_t words = std::max<size_t>(lanes[0].bytes / kBankBytes, 1);
  std::map<size_t, std::map<size_t, std::set<uintptr_t>>> words_by_turn_and_bank;
  for (const LaneAccess& access : lanes) {
    for (uintptr_t word = access.address / kBankBytes; word < access.address / kBankBytes + words; ++word) {
      words_by_turn_and_bank[access.lane * words / kBanks][word % kBanks].insert(word);
    }
  }
  for (const auto& [turn, banks] : words_by_turn_and_bank) {
    size_t passes = 1;
    for (const auto& [bank, wanted] : banks) {
      passes = std::max(passes, wanted.size());
    }
    totals.conflicts += passes - 1;
  }
}

}  // namespace

void count_access(const void* place, const void* address, size_t bytes, bool is_vector) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  if (start - arguments_start >= kArgumentBytes) {
    pending[lane()].push_back({place, start, bytes, is_vector, lane()});
  }
}

void count_mma() { ++totals.mma; }

void count_instructions() {
  std::map<std::tuple<const void*, bool, int>, std::vector<LaneAccess>> instructions;
  for (std::vector<LaneAccess>& accesses : pending) {
    std::map<std::pair<const void*, bool>, int> seen;
    for (const LaneAccess& access : accesses) {
      const auto holds_it = [&](const LaneAccess& other) {
        return other.is_vector && access.address - other.address < other.bytes;
      };
      if (access.is_vector || std::none_of(accesses.begin(), accesses.end(), holds_it)) {
        const bool shared = is_shared(reinterpret_cast<const void*>(access.address));
        instructions[{access.place, shared, seen[{access.place, shared}]++}].push_back(access);
      }
    }
    accesses.clear();
  }
  for (const auto& [key, lanes] : instructions) {
    std::get<bool>(key) ? count_shared(lanes) : count_global(lanes);
  }
}

void begin_counts(const void* arguments) {
  arguments_start = reinterpret_cast<uintptr_t>(arguments);
  counting = std::getenv("FUSEDOPS_EMULATOR_COUNTS") != nullptr;
  totals = {};
  std::fill_n(pending, kWarpSize, std::vector<LaneAccess>());
}

void end_counts(const cudaLaunchConfig_t& config) {
  if (FILE* file = counting ? std::fopen(std::getenv("FUSEDOPS_EMULATOR_COUNTS"), "a") : nullptr) {
    std::fprintf(file,
                 R"({"shared_bytes": %zu, "mma": %zu, "requests": %zu, "transactions": %zu, "conflicts": %zu})"
                 "\n",
                 config.dynamicSmemBytes, totals.mma, totals.requests, totals.transactions, totals.conflicts);
    std::fclose(file);
  }
}

}  // namespace emulator
