// The fusedops plugin SDK: declare an operator, attach its kernels, and load it with fusedops.load.
// Only torch's stable ABI is used, so a plugin builds in seconds and runs on every torch from 2.11 on.
#pragma once

#ifndef TORCH_TARGET_VERSION
#define TORCH_TARGET_VERSION 0x020B000000000000
#endif

#include <fusedops/detail/allocate.h>
#include <fusedops/detail/declare.h>
#include <fusedops/detail/dispatch.h>
#include <fusedops/detail/support.h>

#ifndef FUSEDOPS_CUDA_PASS
#include <fusedops/detail/exports.h>
#include <fusedops/detail/instruction_set.h>
#endif
