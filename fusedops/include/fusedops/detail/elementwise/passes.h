// A function and its derivatives, each as a pass from an array of numbers to another. The loops know nothing else.
//
// With x the function's values, y its results, J = dy/dx and H_m the Hessian of y_m:
//
//   pass      reads            writes
//   Forward   x                y
//   Backward  x, g             J^T g
//   Tangent   x, v             y, J v
//   Second    x, g, v, w       sum_m g_m H_m v,  J v,  w^T H_m v,  J^T g
//
// A zero in g, v or w stands for a derivative that nobody gave, so it outlasts an infinite or NaN partial.
#pragma once

#include <fusedops/detail/elementwise/nest.h>
#include <fusedops/detail/elementwise/wide.h>
#include <fusedops/function.h>

namespace fusedops::detail::elementwise {

template <typename Result>
constexpr int result_count() {
  if constexpr (requires { std::tuple_size<Result>::value; }) {
    return std::tuple_size<Result>::value;
  } else {
    return !std::is_void_v<Result>;
  }
}

template <typename Function, int... K, int... A>
constexpr int count_results(std::integer_sequence<int, K...>, std::integer_sequence<int, A...>) {
  return result_count<decltype(Function()((void(K), Real<float>())..., (void(A), Attribute())...))>();
}

template <typename Function>
constexpr int kResultCount =
    count_results<Function>(Indices<kValueCount<Function>>(), Indices<kAttributeCount<Function>>());

// An item may be a plain constant.
template <typename Number, int Index, typename Result>
FUSEDOPS_HOST_DEVICE Number item(const Result& result) {
  if constexpr (requires { std::tuple_size<Result>::value; }) {
    return std::get<Index>(result);
  } else {
    return result;
  }
}

template <typename Function, typename = Indices<kValueCount<Function>>, typename = Indices<kResultCount<Function>>,
          typename = Indices<kAttributeCount<Function>>>
struct Passes;

// K counts the values, M the results and A the attributes.
template <typename Function, int... K, int... M, int... A>
struct Passes<Function, std::integer_sequence<int, K...>, std::integer_sequence<int, M...>,
              std::integer_sequence<int, A...>> {
  static constexpr int kValues = sizeof...(K);
  static constexpr int kResults = sizeof...(M);
  static constexpr int kAttributes = sizeof...(A);

  template <Pass P>
  static constexpr int kReads = P == Pass::Forward    ? kValues
                                : P == Pass::Backward ? kValues + kResults
                                : P == Pass::Tangent  ? 2 * kValues
                                                      : 3 * kValues + kResults;

  template <Pass P>
  static constexpr int kWrites = P == Pass::Forward    ? kResults
                                 : P == Pass::Backward ? kValues
                                 : P == Pass::Tangent  ? 2 * kResults
                                                       : 2 * (kValues + kResults);

  // Only values and results can be integers, and no derivative. The bits are a Nest's.
  static FUSEDOPS_HOST_DEVICE bool reads_integer(unsigned bits, int read) {
    return read < kValues && (bits >> read & 1);
  }

  template <Pass P>
  static FUSEDOPS_HOST_DEVICE bool writes_integer(unsigned bits, int write) {
    return (P == Pass::Forward || P == Pass::Tangent) && write < kResults && (bits >> write & 1);
  }

  // An IntegerResults. It runs the function on zeros, of which the compiler keeps only the flags.
  template <typename V>
  [[gnu::flatten]] static unsigned integer_results(unsigned integer_values, const Attribute* attributes) {
    const Wide<V> in[] = {Wide<V>::of_word(V{}, reads_integer(integer_values, K))...};
    Wide<V> out[kResults];
    run<Pass::Forward>(in, out, attributes);
    return ((unsigned{out[M].is_integer} << M) | ...);
  }

  template <typename R>
  static FUSEDOPS_HOST_DEVICE R term(const R& weight, const Tangent<R>& partial) {
    const R product = partial.weighted_by(weight).slope;
    return partial.selected ? where(partial.slope, product, 0) : product;
  }

  // sum_m weights[m] dy_m/dx_k
  template <int Index, typename R>
  static FUSEDOPS_HOST_DEVICE R pulled(const Dual<R, K...>* y, const R* weights) {
    return (term(weights[M], y[M].by[Index]) + ...);
  }

  // sum_k weights[k] dy/dx_k
  template <typename R>
  static FUSEDOPS_HOST_DEVICE R pushed(const Dual<R, K...>& y, const R* weights) {
    return (term(weights[K], y.by[K]) + ...);
  }

  // J v and its partial derivatives, H v.
  template <typename R>
  static FUSEDOPS_HOST_DEVICE Dual<R, K...> along(const Dual<Dual<R, 0>, K...>& y) {
    return {y.value.by[0].slope, y.by[K].slope.by[0]...};
  }

  // y and its partial derivatives, J.
  template <typename R>
  static FUSEDOPS_HOST_DEVICE Dual<R, K...> undirected(const Dual<Dual<R, 0>, K...>& y) {
    return {y.value.value, Tangent<R>{y.by[K].slope.value, y.by[K].live, y.by[K].selected}...};
  }

  // No number here is const: gcc would keep a large one in memory, and lose sight of its flags.
  template <Pass P, typename R>
  static FUSEDOPS_HOST_DEVICE void run(const R* in, R* out, [[maybe_unused]] const Attribute* attributes) {
    using First = Dual<R, K...>;
    if constexpr (P == Pass::Forward) {
      auto result = Function()(R(in[K])..., attributes[A]...);
      ((out[M] = item<R, M>(result)), ...);
    } else if constexpr (P == Pass::Second) {
      using Directed = Dual<R, 0>;
      using Both = Dual<Directed, K...>;
      const R* v = in + kValues + kResults;
      auto result = Function()(Both::parameter(Directed(in[K], {v[K], true, true}), K)..., attributes[A]...);
      First directed[] = {along(item<Both, M>(result))...};
      ((out[K] = pulled<K>(directed, in + kValues)), ...);
      ((out[kValues + M] = directed[M].value), ...);
      ((out[kValues + kResults + M] = pushed(directed[M], v + kValues)), ...);
      First y[] = {undirected(item<Both, M>(result))...};
      ((out[kValues + 2 * kResults + K] = pulled<K>(y, in + kValues)), ...);
    } else {
      auto result = Function()(First::parameter(in[K], K)..., attributes[A]...);
      First y[] = {item<First, M>(result)...};
      if constexpr (P == Pass::Backward) {
        ((out[K] = pulled<K>(y, in + kValues)), ...);
      } else {
        ((out[M] = y[M].value), ...);
        ((out[kResults + M] = pushed(y[M], in + kValues)), ...);
      }
    }
  }
};

}  // namespace fusedops::detail::elementwise
