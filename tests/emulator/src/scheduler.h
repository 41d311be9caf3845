// Runs a grid: one block at a time, one warp at a time up to the next barrier, one lane at a time up to the next
// warp-wide instruction.
#pragma once

#include <cuda_runtime.h>

#include "fiber.h"

namespace emulator {

constexpr int kWarpSize = 32;

struct Thread;

// A warp-wide instruction. It runs once, when all 32 lanes have arrived, on their `operands`.
using WarpInstruction = void (*)(Thread* lanes);

struct Thread {
  Fiber fiber;
  int rank;  // Within the block.
  dim3 index;
  // Why it is suspended: at a warp-wide instruction, at the barrier on `line` of `file`, or, with neither, for good.
  WarpInstruction instruction;
  void* operands;
  const char* file;
  int line;
};

extern Thread* running;

// Returns null, or what went wrong.
const char* run_grid(const cudaLaunchConfig_t& config, void (*call)(const void*), const void* bound);

void join_warp(WarpInstruction instruction, void* operands);

// Abandons the launch from within one of its threads.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

}  // namespace emulator
