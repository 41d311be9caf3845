// The toolkit for CPU kernels, in the namespace fusedops::cpu. It includes no torch header.
//
// These names are public, and docs/fast_kernels.md describes them. The others that detail/ declares may change.
//   types      Acc, Vec, kLanes, Matrix
//   memory     for_each_vector, load, store, first_lanes, broadcast, Scratch
//   maths      fma, min, max, abs, sqrt, exp, sigmoid, tanh, reduce_sum, reduce_max
//   threads    thread_count, worker_count, parallel_workers, share, Range, ColumnSums
//   random     random_bits
//   products   gemm, GemmOptions, Strip
//   weights    weight_format, packed_bytes, pack_weight, unpack_weight, PackedWeight
#pragma once

#include <fusedops/detail/cpu/column_sums.h>
#include <fusedops/detail/cpu/gemm.h>
#include <fusedops/detail/cpu/packed.h>
#include <fusedops/detail/cpu/random.h>
#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/cpu/vec_math.h>
