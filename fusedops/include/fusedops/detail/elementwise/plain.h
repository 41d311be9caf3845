// The functions of real.h on attributes and literals, where the C library lacks them or means something else.
#pragma once

#include <fusedops/detail/elementwise/real.h>

namespace fusedops::detail::elementwise::plain {

// `const` and a call of its own let the compiler take it out of the loop over the elements, in spite of errno.
#ifdef __CUDACC__
#define FUSEDOPS_DETAIL_HOISTED FUSEDOPS_HOST_DEVICE
#else
#define FUSEDOPS_DETAIL_HOISTED [[gnu::const, gnu::noinline]]
#endif
#define FUSEDOPS_DETAIL_PLAIN(name)          \
  template <Plain P>                         \
  FUSEDOPS_DETAIL_HOISTED double name(P x) { \
    return name(Real<double>(x)).lanes;      \
  }
FUSEDOPS_DETAIL_PLAIN(rsqrt)
FUSEDOPS_DETAIL_PLAIN(sigmoid)
FUSEDOPS_DETAIL_PLAIN(softplus)
FUSEDOPS_DETAIL_PLAIN(normal_cdf)
FUSEDOPS_DETAIL_PLAIN(normal_pdf)
#undef FUSEDOPS_DETAIL_PLAIN
#undef FUSEDOPS_DETAIL_HOISTED

template <Plain A, Plain B, typename Common = std::common_type_t<A, B>>
FUSEDOPS_HOST_DEVICE Common min(A a, B b) {
  return Least()(Common(a), Common(b));
}

template <Plain A, Plain B, typename Common = std::common_type_t<A, B>>
FUSEDOPS_HOST_DEVICE Common max(A a, B b) {
  return Greatest()(Common(a), Common(b));
}

template <Plain P, Plain A, Plain B>
FUSEDOPS_HOST_DEVICE auto clamp(P x, A low, B high) {
  return plain::min(plain::max(x, low), high);
}

template <Plain P, Plain A, Plain B>
FUSEDOPS_HOST_DEVICE auto where(P condition, A a, B b) {
  return condition != P(0) ? a : b;
}

template <Plain P>
FUSEDOPS_HOST_DEVICE P sign(P x) {
  return P((P(0) < x) - (x < P(0)));
}

template <Plain P>
FUSEDOPS_HOST_DEVICE P detach(P x) {
  return x;
}

// A tie goes to the even integer, and in the C library away from zero.
template <Plain P>
FUSEDOPS_HOST_DEVICE P round(P x) {
  if constexpr (std::is_integral_v<P>) {
    return x;
  } else {
    return Lanes<P>::round(x);
  }
}

}  // namespace fusedops::detail::elementwise::plain
