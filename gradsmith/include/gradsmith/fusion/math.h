// Elementwise functions that at::vec::Vectorized lacks, or does not inline.
//
// The common float32 functions are inline, since a call would spill every vector register.
#pragma once

#include <gradsmith/fusion/lanes.h>
#include <gradsmith/lists.h>

#include <bit>
#include <numbers>

namespace gradsmith::fusion {

template <typename V>
V to_mask(V numbers) { return numbers != V(0); }
template <typename V>
V to_number(V mask) { return mask & V(1); }
template <typename V>
V invert(V mask) { return mask ^ (V(0) == V(0)); }
template <typename V>
V isnan(V x) { return x != x; }
template <typename V>
V isinf(V x) { return abs(x) == V(rt::kInf); }
template <typename V>
V sign(V x) { return to_number(x > V(0)) - to_number(x < V(0)); }
template <typename V>
V relu(V x) { return maximum(x, V(0)); }

namespace detail {

using Floats = Lanes<float>;
using Bits = at::vec::Vectorized<int32_t>;

// Adding this rounds to an integer, and leaves its biased exponent in the low bits.
inline constexpr float kRoundingConstant = 0x1.8p23f + 127;

template <typename Function>
Floats map_bits(Floats x, const Function& function) {
  using at::vec::cast;
  return Floats::generate([&](int i) { return cast<float>(function(cast<int32_t>(x.vectors[i]))); });
}

inline Floats compute_power_of_two(Floats rounded) {
  return map_bits(rounded, [](Bits bits) { return bits << Bits(23); });
}

// Evaluates two terms per step, which halves the length of the dependency chain.
template <typename... Rest>
Floats evaluate_polynomial(Floats x, double constant, double linear, Rest... rest) {
  const Floats low_terms = fmadd(x, Floats(linear), Floats(constant));
  if constexpr (sizeof...(rest) == 0) {
    return low_terms;
  } else if constexpr (sizeof...(rest) == 1) {
    return fmadd(x * x, Floats(rest...), low_terms);
  } else {
    return fmadd(x * x, evaluate_polynomial(x, rest...), low_terms);
  }
}

// exp(x) = 2^n * (1 + fraction). The coefficients here and in erf are minimax fits.
struct ExpDecomposition {
  explicit ExpDecomposition(Floats x)
      : rounded(fmadd(x, Floats(std::numbers::log2e), Floats(kRoundingConstant))),
        n(rounded - Floats(kRoundingConstant)) {
    constexpr double kLn2High = 355.0 / 512;  // Has few enough bits that products with n are exact.
    const Floats r = fmadd(n, Floats(kLn2High - std::numbers::ln2), fmadd(n, Floats(-kLn2High), x));
    fraction =
        fmadd(r * r, evaluate_polynomial(r, 0.499999982, 0.166665435, 0.0416672004, 0.00836654141, 0.0013882526), r);
  }

  Floats rounded, n, fraction{0};
};

// Requires |x| < 87.
inline Floats compute_bounded_expm1(Floats x) {
  const ExpDecomposition decomposition(x);
  const Floats scale = compute_power_of_two(decomposition.rounded);
  return fmadd(decomposition.fraction, scale, scale - Floats(1));
}

// log(x) + shift, where x = 2^n * m with m near 1.
inline Floats compute_shifted_log(Floats x, Floats shift) {
  constexpr int32_t kMinMantissaBits = std::bit_cast<int32_t>(static_cast<float>(std::numbers::sqrt2 / 2));
  const Floats is_subnormal = x < Floats(std::numeric_limits<float>::min());
  const Floats normal = where(is_subnormal, x * Floats(0x1p23), x);
  const auto exponent = [](Bits bits) { return (bits - Bits(kMinMantissaBits)) >> Bits(23); };
  const Floats m = map_bits(normal, [&](Bits bits) { return bits - (exponent(bits) << Bits(23)); });
  const Floats rounded =
      map_bits(normal, [&](Bits bits) { return exponent(bits) + Bits(std::bit_cast<int32_t>(kRoundingConstant)); });
  const Floats n = rounded - Floats(kRoundingConstant) - (is_subnormal & Floats(23));
  const Floats s = (m - Floats(1)) / (m + Floats(1));  // log(m) = 2 * atanh(s)
  const Floats result = fmadd(n, Floats(std::numbers::ln2),
                              fmadd(s, evaluate_polynomial(s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9), shift));
  // All bits set is a NaN.
  const Floats special_value = where(x == Floats(0), Floats(-rt::kInf), x | (x < Floats(0)));
  return where((x > Floats(0)) & (x < Floats(rt::kInf)), result, special_value);
}

}  // namespace detail

inline Lanes<float> exp(Lanes<float> x) {
  using namespace detail;
  constexpr float kUnderflowThreshold = -104;
  const ExpDecomposition decomposition(clamp(x, Floats(kUnderflowThreshold), Floats(89)));
  // Results may overflow and be subnormal. Lanes that underflow to 0 are masked out, because underflow is slow.
#ifdef CPU_CAPABILITY_AVX512
  const Floats mantissa = decomposition.fraction + Floats(1);
  return Floats::generate([&](int i) {
    const __mmask16 is_nonzero = _mm512_cmp_ps_mask(x.vectors[i], _mm512_set1_ps(kUnderflowThreshold), _CMP_NLE_UQ);
    return _mm512_maskz_scalef_ps(is_nonzero, mantissa.vectors[i], decomposition.n.vectors[i]);
  });
#else
  const Floats half = fmadd(decomposition.n, Floats(0.5), Floats(kRoundingConstant));
  const Floats first_scale = compute_power_of_two(half),
               second_scale = compute_power_of_two(decomposition.rounded - half + Floats(kRoundingConstant));
  return fmadd(decomposition.fraction, first_scale, first_scale) * (second_scale & (x > Floats(kUnderflowThreshold)));
#endif
}

inline Lanes<float> expm1(Lanes<float> x) {
  using namespace detail;
  const ExpDecomposition decomposition(clamp(x, Floats(-20), Floats(89)));
  const Floats half_scale =
      compute_power_of_two(decomposition.rounded - Floats(1));  // 2^n may overflow when the result does not.
  return fmadd(decomposition.fraction, half_scale, half_scale - Floats(0.5)) * Floats(2);
}

inline Lanes<float> tanh(Lanes<float> x) {
  using namespace detail;
  const Floats exp_minus_one = compute_bounded_expm1(clamp(x + x, Floats(-20), Floats(20)));
  return exp_minus_one / (exp_minus_one + Floats(2));
}

// The polynomial is log(erfc(x)) / x, which keeps both the small values and the tail accurate.
inline Lanes<float> erf(Lanes<float> x) {
  using namespace detail;
  const Floats magnitude = clamp_max(abs(x), Floats(4));
  const Floats slope = evaluate_polynomial(magnitude, -1.12837922, -0.636615358, -0.102827049, 0.0193714521,
                                           -0.000294371229, -0.00117420044, 0.000348715825, -3.56219645e-05);
  return abs(compute_bounded_expm1(magnitude * slope)) | (x & Floats(-0.0));
}

inline Lanes<float> log(Lanes<float> x) { return detail::compute_shifted_log(x, Lanes<float>(0)); }

inline Lanes<float> log1p(Lanes<float> x) {
  const Lanes<float> one(1), sum = x + one;
  return detail::compute_shifted_log(sum, (x - (sum - one)) / sum);  // Corrects the rounding error of `sum`.
}

// The exponent is the same in every lane. These special cases are many times faster than `pow`.
template <typename V>
V pow_by_number(V x, V exponent) {
  const auto scalar_exponent = exponent.get_first();
  if (scalar_exponent == 1) return x;
  if (scalar_exponent == 2) return x * x;
  if (scalar_exponent == 3) return x * x * x;
  if (scalar_exponent == 4) return (x * x) * (x * x);
  if (scalar_exponent == 0.5) return sqrt(x);
  if (scalar_exponent == -0.5) return rsqrt(x);
  if (scalar_exponent == -1) return reciprocal(x);
  if (scalar_exponent == -2) return reciprocal(x * x);
  return pow(x, exponent);
}

template <typename V>
V sigmoid(V x) { return V(1) / (V(1) + fusion::exp(neg(x))); }

// Calls `kFunction` out of line. A long formula takes minutes to compile if every function is inlined.
template <typename V, V (*kFunction)(V)>
[[gnu::noinline, gnu::flatten]] V called(V x) { return kFunction(x); }

}  // namespace gradsmith::fusion
