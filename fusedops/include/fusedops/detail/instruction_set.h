// Texts that the loader finds in a library's file before it runs any of its code.
#pragma once

#include <fusedops/detail/exports.h>

#if defined(FUSEDOPS_BACKEND_AVX512)
FUSEDOPS_EXPORT const char* fusedops_plugin_instructions() { return "fusedops-plugin-instructions=avx512;"; }
#elif defined(FUSEDOPS_BACKEND_AVX2)
FUSEDOPS_EXPORT const char* fusedops_plugin_instructions() { return "fusedops-plugin-instructions=avx2;"; }
#endif

// A wheel's baseline library, beside which lies one for each wider set.
#ifdef FUSEDOPS_HAS_WIDER_BUILDS
FUSEDOPS_EXPORT const char* fusedops_plugin_wider_builds() { return "fusedops-plugin-has-wider-builds;"; }
#endif
