// `Lanes`: the SIMD values that one iteration of a kernel loop processes.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

namespace gradsmith::fusion {

// Holds several independent vectors, so that instruction-level parallelism hides their latency.
template <typename T>
struct Lanes {
  using Vector = at::vec::Vectorized<T>;
  static constexpr int kVectorCount = sizeof(T) == 4 && sizeof(Vector) == 64 ? 4 : 2;  // Bounded by the register count.
  static constexpr int64_t kCount = kVectorCount * Vector::size();

  // `make_vector(i)` returns vector `i`.
  template <typename MakeVector>
  static Lanes generate(const MakeVector& make_vector) {
    if constexpr (kVectorCount == 4) {
      return Lanes(make_vector(0), make_vector(1), make_vector(2), make_vector(3));
    } else {
      return Lanes(make_vector(0), make_vector(1));
    }
  }

  Lanes(Vector a, Vector b) : vectors{a, b} {}
  Lanes(Vector a, Vector b, Vector c, Vector d) : vectors{a, b, c, d} {}
  explicit Lanes(T value) : Lanes(generate([&](int) { return Vector(value); })) {}

  static Lanes repeat(Vector vector) { return generate([&](int) { return vector; }); }
  static Lanes load(const T* source) {
    return generate([&](int i) { return Vector::loadu(source + i * Vector::size()); });
  }
  static Lanes make_indices() { return generate([](int i) { return Vector::arange(i * Vector::size(), 1); }); }

  void store(T* destination) const {
#pragma GCC unroll 4
    for (int i = 0; i < kVectorCount; ++i) vectors[i].store(destination + i * Vector::size());
  }

  T get_first() const {
    T values[Vector::size()];
    vectors[0].store(values);
    return values[0];
  }

  // Combines the vectors lane by lane.
  template <typename Combine>
  Vector fold(const Combine& combine) const {
    const Vector combined = combine(vectors[0], vectors[1]);
    if constexpr (kVectorCount == 4) return combine(combined, Vector(combine(vectors[2], vectors[3])));
    return combined;
  }

  template <typename Combine>
  T reduce(const Combine& combine) const { return at::vec::vec_reduce_all<T>(combine, fold(combine)); }

  // GCC 12 keeps a const aggregate on the stack, unless it has a mutable member.
  mutable Vector vectors[kVectorCount];
};

template <typename Narrow>
Lanes<float> load_narrow(const Narrow* source) {
  return Lanes<float>::generate([&](int i) {
    Lanes<float>::Vector wide;
    at::vec::load_to_float(source + i * wide.size(), wide);
    return wide;
  });
}

template <typename Narrow>
at::vec::Vectorized<Narrow> convert_to_narrow(Lanes<float>::Vector low, Lanes<float>::Vector high) {
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<Narrow, at::BFloat16>) {
    constexpr int kSubnormal = 0x20;  // The conversion instruction flushes subnormals to zero.
    if (C10_LIKELY(
            _kortestz_mask16_u8(_mm512_fpclass_ps_mask(low, kSubnormal), _mm512_fpclass_ps_mask(high, kSubnormal)))) {
      return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(high, low));
    }
  }
#endif
  return at::vec::convert_from_float<Narrow>(low, high);
}

template <typename Narrow>
void store_narrow(Lanes<float> lanes, Narrow* destination) {
#pragma GCC unroll 2
  for (int i = 0; i < Lanes<float>::kVectorCount; i += 2) {
    convert_to_narrow<Narrow>(lanes.vectors[i], lanes.vectors[i + 1])
        .store(destination + i * Lanes<float>::Vector::size());
  }
}

#define GRADSMITH_LANEWISE(name, ...)                                                   \
  template <typename T, typename... Others>                                             \
  Lanes<T> name(Lanes<T> x, Others... others) {                                         \
    return Lanes<T>::generate([&](int i) { return __VA_ARGS__; });                      \
  }
#define GRADSMITH_METHOD(name) GRADSMITH_LANEWISE(name, x.vectors[i].name(others.vectors[i]...))
#define GRADSMITH_FUNCTION(name) GRADSMITH_LANEWISE(name, at::vec::name(x.vectors[i], others.vectors[i]...))
#define GRADSMITH_OPERATOR(symbol)                                                      \
  template <typename T>                                                                 \
  Lanes<T> operator symbol(Lanes<T> a, Lanes<T> b) {                                    \
    return Lanes<T>::generate([&](int i) { return a.vectors[i] symbol b.vectors[i]; }); \
  }

GRADSMITH_OPERATOR(+) GRADSMITH_OPERATOR(-) GRADSMITH_OPERATOR(*) GRADSMITH_OPERATOR(/)
GRADSMITH_OPERATOR(&) GRADSMITH_OPERATOR(|) GRADSMITH_OPERATOR(^)
GRADSMITH_OPERATOR(==) GRADSMITH_OPERATOR(!=) GRADSMITH_OPERATOR(<) GRADSMITH_OPERATOR(<=)
GRADSMITH_OPERATOR(>) GRADSMITH_OPERATOR(>=)

GRADSMITH_METHOD(neg) GRADSMITH_METHOD(abs)
GRADSMITH_METHOD(floor) GRADSMITH_METHOD(ceil) GRADSMITH_METHOD(round) GRADSMITH_METHOD(trunc)
GRADSMITH_METHOD(sqrt) GRADSMITH_METHOD(rsqrt) GRADSMITH_METHOD(reciprocal) GRADSMITH_METHOD(pow)
GRADSMITH_METHOD(exp) GRADSMITH_METHOD(expm1) GRADSMITH_METHOD(erf) GRADSMITH_METHOD(erfc)
GRADSMITH_METHOD(log) GRADSMITH_METHOD(log1p) GRADSMITH_METHOD(log2) GRADSMITH_METHOD(log10)
GRADSMITH_METHOD(sin) GRADSMITH_METHOD(cos) GRADSMITH_METHOD(tan)
GRADSMITH_METHOD(asin) GRADSMITH_METHOD(acos) GRADSMITH_METHOD(atan) GRADSMITH_METHOD(atan2)
GRADSMITH_METHOD(sinh) GRADSMITH_METHOD(cosh) GRADSMITH_METHOD(tanh)

GRADSMITH_FUNCTION(maximum) GRADSMITH_FUNCTION(minimum) GRADSMITH_FUNCTION(fmadd)
GRADSMITH_FUNCTION(clamp) GRADSMITH_FUNCTION(clamp_max)

#undef GRADSMITH_LANEWISE
#undef GRADSMITH_OPERATOR
#undef GRADSMITH_METHOD
#undef GRADSMITH_FUNCTION

// A mask has all bits set in its true lanes.
template <typename T>
Lanes<T> where(Lanes<T> mask, Lanes<T> true_value, Lanes<T> false_value) {
  using Vector = typename Lanes<T>::Vector;
  return Lanes<T>::generate(
      [&](int i) { return Vector::blendv(false_value.vectors[i], true_value.vectors[i], mask.vectors[i]); });
}

}  // namespace gradsmith::fusion
