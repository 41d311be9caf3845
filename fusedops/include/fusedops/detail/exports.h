// The C interface through which Python reads and binds a plugin (fusedops/runtime/stored/binary.py).
#pragma once

#include <fusedops/detail/declare.h>

#define FUSEDOPS_EXPORT extern "C" __attribute__((visibility("default"), used)) inline

// The version of this interface, of the fields and of the plan. The loader finds the text before it opens the file.
FUSEDOPS_EXPORT const char* fusedops_plugin_format() { return "fusedops-plugin-format=4;"; }

// The name given to fusedops.load or fusedops.build.extension; empty in a library built some other way.
FUSEDOPS_EXPORT const char* fusedops_plugin_name() {
#ifdef FUSEDOPS_LIBRARY_NAME
  return &C10_STRINGIZE(FUSEDOPS_LIBRARY_NAME)[sizeof("library_") - 1];
#else
  return "";
#endif
}

// Present where a build with no GPU left out the .cu sources, and so perhaps the only kernel of an op.
#ifdef FUSEDOPS_CUDA_LEFT_OUT
FUSEDOPS_EXPORT void fusedops_plugin_cuda_left_out() {}
#endif

// Null past the last one.
FUSEDOPS_EXPORT const char* fusedops_plugin_field(int64_t index) {
  const std::vector<std::string>& fields = fusedops::detail::Registry::get().fields;
  return static_cast<size_t>(index) < fields.size() ? fields[index].c_str() : nullptr;
}

// Registers a kernel for the op `space::name` at a dispatch key. Returns the registration, or null on failure.
FUSEDOPS_EXPORT void* fusedops_plugin_bind(int64_t index, const char* space, const char* name, const char* key,
                                           const int64_t* plan_numbers, const char* const* plan_strings) {
  using namespace fusedops::detail;
  const Kernel& kernel = Registry::get().kernels[index];
  if (*kernel.plan == nullptr) {
    *kernel.plan = new CheckPlan(CheckPlanReader{plan_numbers, plan_strings}.plan());
  }
  TorchLibraryHandle library = nullptr;
  if (aoti_torch_library_init_impl(space, key, __FILE__, __LINE__, &library) != 0) {
    return nullptr;
  }
  if (torch_library_impl(library, name, kernel.boxed, TORCH_ABI_VERSION) != 0) {
    aoti_torch_delete_library_object(library);
    return nullptr;
  }
  return library;
}

FUSEDOPS_EXPORT void fusedops_plugin_unbind(void* registration) {
  aoti_torch_delete_library_object(static_cast<TorchLibraryHandle>(registration));
}
