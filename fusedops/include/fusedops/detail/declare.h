// The declaration syntax. Statements are only recorded here, as (key, value) fields: Python parses and judges them.
#pragma once

#include <fusedops/detail/kernel.h>

#include <initializer_list>

FUSEDOPS_BEGIN_WRAPPER
namespace fusedops {

// A tensor argument or result: "name" or "name: dtype[shape]", inside any markers.
struct Slot {
  Slot(const char* text) : text(text) {}
  Slot(std::string text) : text(std::move(text)) {}

  FUSEDOPS_COLD Slot marked(const char* marker) const {
    Slot slot = *this;
    slot.markers.append(marker).append(" ");
    return slot;
  }

  std::string markers;
  std::string text;
};

inline Slot Final(const Slot& slot) { return slot.marked("Final"); }
inline Slot Grad(const Slot& slot) { return slot.marked("Grad"); }
inline Slot Host(const Slot& slot) { return slot.marked("Host"); }
inline Slot Initial(const Slot& slot) { return slot.marked("Initial"); }
inline Slot Optional(const Slot& slot) { return slot.marked("Optional"); }
inline Slot Required(const Slot& attribute) { return attribute.marked("Required"); }
inline Slot Saved(const Slot& slot) { return slot.marked("Saved"); }
inline Slot Vec(const Slot& slot) { return slot.marked("Vec"); }

namespace detail {

struct InplacePair {
  Slot input;
  Slot output;
};

// Hidden, or plugins in one process would share it.
struct __attribute__((visibility("hidden"))) Registry {
  std::vector<std::string> fields;  // keys and values in turn
  std::vector<Kernel> kernels;      // in the order of the "cpu" and "cuda" fields

  static Registry& get() {
    static Registry registry;
    return registry;
  }

  // nvcc's pass over a file of Maps and Scans declares nothing a second time.
  FUSEDOPS_COLD static void add([[maybe_unused]] const char* key, [[maybe_unused]] std::string value) {
#ifndef FUSEDOPS_CUDA_PASS
    get().fields.push_back(std::string(key));
    get().fields.push_back(std::move(value));
#endif
  }

  FUSEDOPS_COLD static void add(const char* key, std::initializer_list<Slot> slots) {
    for (const Slot& slot : slots) {
      add(key, std::string(slot.markers).append("|").append(slot.text));
    }
  }
};

// <fusedops/elementwise.h> defines it.
template <typename Tag, typename Function, bool IsScan>
struct Elementwise;

template <typename Tag>
class Statement {
 public:
  Statement(const char* kind, const char* name, const char* file, const char* line) : name_(name) {
    Registry::add(kind, name);
    Registry::add("file", file);
    Registry::add("line", line);
  }

  Statement Inputs(std::initializer_list<Slot> slots) const { return with("input", slots); }
  Statement Outputs(std::initializer_list<Slot> slots) const { return with("output", slots); }
  Statement Attrs(std::initializer_list<Slot> attributes) const { return with("attr", attributes); }

  Statement Inplace(std::initializer_list<InplacePair> pairs) const {
    for (const InplacePair& pair : pairs) {
      Registry::add("inplace", {pair.input, pair.output});
    }
    return *this;
  }

  // The named inputs, or all of them, reach the kernel with their strides.
  Statement Strided() const { return with("strided", {"*"}); }
  Statement Strided(std::initializer_list<Slot> inputs) const { return with("strided", inputs); }

  // Where the first input is channels_last, so are the outputs of its rank.
  Statement KeepChannelsLast() const {
    Hooks::as_channels_last = &as_channels_last;
    return with("channels_last", {"*"});
  }

  // A leading `...` is a batch, unless one of the named optional inputs is given.
  Statement Batched(std::initializer_list<Slot> unless = {}) const {
    return with("batched", {"*"}).with("unbatched_by", unless);
  }

  Statement Autocast(const char* policy) const { return with("autocast", {policy}); }

  template <auto Function>
  Statement Cpu() const {
    return attach<Attachment<std::pair<Tag, struct CpuTag>, Function>>("cpu");
  }

  template <auto Function>
  Statement Cuda() const {
    return attach<Attachment<std::pair<Tag, struct CudaTag>, Function>>("cuda");
  }

  // Every kernel, derivatives included, from a FUSEDOPS_FUNCTION of one element.
  template <auto Function>
  Statement Map() const {
    Elementwise<Tag, std::decay_t<decltype(Function)>, false>::attach(name_);
    return with("map", {"*"});
  }

  // The same for a step that carries the states along the size named `time`.
  template <auto Function>
  Statement Scan(const char* time) const {
    Elementwise<Tag, std::decay_t<decltype(Function)>, true>::attach(name_);
    return with("scan", {time});
  }

  Statement States(std::initializer_list<Slot> slots) const { return with("state", slots); }
  Statement Reversed() const { return with("reversed", {"*"}); }

 private:
  Statement with(const char* key, std::initializer_list<Slot> values) const {
    Registry::add(key, values);
    return *this;
  }

  template <typename Attached>
  Statement attach([[maybe_unused]] const char* device) const {
#ifndef FUSEDOPS_CUDA_PASS
    Registry::add(device, Attached::Adapted::signature());
    Registry::get().kernels.push_back({&Attached::boxed, &Attached::plan});
#endif
    return *this;
  }

  const char* name_;
};

}  // namespace detail
}  // namespace fusedops
FUSEDOPS_END_WRAPPER

#define FUSEDOPS_DETAIL_STATEMENT(kind, name, id)                               \
  namespace {                                                                   \
  struct C10_CONCATENATE(FusedopsTag, id);                                      \
  }                                                                             \
  [[maybe_unused]] static const auto C10_CONCATENATE(fusedops_statement_, id) = \
      ::fusedops::detail::Statement<C10_CONCATENATE(FusedopsTag, id)>(kind, name, __FILE__, C10_STRINGIZE(__LINE__))

#define FUSEDOPS_OP(name) FUSEDOPS_DETAIL_STATEMENT("op", #name, __COUNTER__)
#define FUSEDOPS_GRAD_OP(name) FUSEDOPS_DETAIL_STATEMENT("grad_op", #name, __COUNTER__)
#define FUSEDOPS_DOUBLE_GRAD_OP(name) FUSEDOPS_DETAIL_STATEMENT("double_grad_op", #name, __COUNTER__)
