// Lets a kernel take a run of its declared arguments as one struct, so that a long list is spelled only once.
//
// Such a struct is an aggregate with `static constexpr int kFields`, and is attached as with_structs<kernel>.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

namespace fusedops {
namespace detail {

template <typename... Items>
struct Types {
  static constexpr size_t kCount = sizeof...(Items);
};

template <typename... Left, typename... Right>
Types<Left..., Right...> operator+(Types<Left...>, Types<Right...>);

template <typename... Fields>
Types<Fields...> types_of(const Fields&...) {
  return {};
}

// A parameter that is no such struct is its own only field.
template <typename Parameter>
Types<Parameter> fields_of(const Parameter&, ...);

#define FUSEDOPS_DETAIL_FIELDS(count, ...)                                        \
  template <typename Struct, std::enable_if_t<Struct::kFields == count, int> = 0> \
  auto fields_of(const Struct& whole, int) {                                      \
    const auto& [__VA_ARGS__] = whole;                                            \
    return types_of(__VA_ARGS__);                                                 \
  }
FUSEDOPS_DETAIL_FIELDS(2, a, b)
FUSEDOPS_DETAIL_FIELDS(3, a, b, c)
FUSEDOPS_DETAIL_FIELDS(4, a, b, c, d)
FUSEDOPS_DETAIL_FIELDS(5, a, b, c, d, e)
FUSEDOPS_DETAIL_FIELDS(6, a, b, c, d, e, f)
FUSEDOPS_DETAIL_FIELDS(7, a, b, c, d, e, f, g)
FUSEDOPS_DETAIL_FIELDS(8, a, b, c, d, e, f, g, h)
FUSEDOPS_DETAIL_FIELDS(9, a, b, c, d, e, f, g, h, i)
FUSEDOPS_DETAIL_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
FUSEDOPS_DETAIL_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
FUSEDOPS_DETAIL_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
FUSEDOPS_DETAIL_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
FUSEDOPS_DETAIL_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
FUSEDOPS_DETAIL_FIELDS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
FUSEDOPS_DETAIL_FIELDS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
#undef FUSEDOPS_DETAIL_FIELDS

template <typename Parameter>
using FieldsOf = decltype(fields_of(std::declval<Parameter>(), 0));

template <typename Parameter, typename... Fields>
Parameter gather(const void* const* next, Types<Fields...>) {
  return {*static_cast<const Fields*>(*next++)...};
}

template <auto Function, typename Result, typename... Parameters>
struct Spread {
  static constexpr size_t first_field(size_t parameter) {
    constexpr size_t kCounts[] = {FieldsOf<Parameters>::kCount...};
    return parameter == 0 ? 0 : first_field(parameter - 1) + kCounts[parameter - 1];
  }

  template <size_t... Index>
  static Result call_with(const void* const* fields, std::index_sequence<Index...>) {
    return Function(gather<Parameters>(fields + first_field(Index), FieldsOf<Parameters>{})...);
  }

  template <typename... Fields>
  static Result call(const Fields&... fields) {
    const void* const all[] = {&fields...};
    return call_with(all, std::index_sequence_for<Parameters...>());
  }

  template <typename... Fields>
  static constexpr auto pointer(Types<Fields...>) {
    return static_cast<Result (*)(const Fields&...)>(&call<Fields...>);
  }
};

template <auto Function, typename Result, typename... Parameters>
constexpr auto spread(Result (*)(Parameters...)) {
  return Spread<Function, Result, std::decay_t<Parameters>...>::pointer(decltype((FieldsOf<Parameters>{} + ...)){});
}

}  // namespace detail

template <auto Function>
constexpr auto with_structs = detail::spread<Function>(Function);

}  // namespace fusedops
