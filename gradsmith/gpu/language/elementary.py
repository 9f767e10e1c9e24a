"""The elementwise functions that `triton.language` lacks, for float32 and float64.

They use no `libdevice`, so the interpreter runs the same code as a GPU. Negation is
written `-1.0 * x`, because Triton's `-x` is `0 - x`, which loses the sign of zero.
"""

import math

import triton
import triton.language as tl

PI = tl.constexpr(math.pi)
INFINITY = tl.constexpr(math.inf)
_LOG10_E = tl.constexpr(math.log10(math.e))
_SQRT_PI = tl.constexpr(math.sqrt(math.pi))


@triton.jit
def constant(value, DTYPE: tl.constexpr):
    return tl.full((1, 1), value, DTYPE)


@triton.jit
def _has_sign_bit(x):
    BITS: tl.constexpr = tl.int64 if x.dtype.is_fp64() else tl.int32
    return x.to(BITS, bitcast=True) < 0


@triton.jit
def _apply_sign(magnitude, x):
    return tl.where(_has_sign_bit(x), -1.0 * magnitude, magnitude)


@triton.jit
def isnan(x):
    return x != x


@triton.jit
def isinf(x):
    return tl.abs(x) == INFINITY


@triton.jit
def maximum(x, y):
    return tl.where((x > y) | (x != x), x, y)


@triton.jit
def minimum(x, y):
    return tl.where((x < y) | (x != x), x, y)


@triton.jit
def relu(x):
    return tl.where(x < 0, 0.0, x)


@triton.jit
def sign(x):
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def trunc(x):
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def round(x):
    """Round half to even. Adding SHIFT discards the fraction, in that rounding mode."""
    SHIFT: tl.constexpr = 2.0**52 if x.dtype.is_fp64() else 2.0**23
    magnitude = tl.abs(x)
    return _apply_sign(
        tl.where(magnitude < SHIFT, magnitude + SHIFT - SHIFT, magnitude), x
    )


@triton.jit
def sqrt(x):
    return tl.sqrt(x) if x.dtype.is_fp64() else tl.sqrt_rn(x)


@triton.jit
def rsqrt(x):
    return 1.0 / tl.sqrt(x) if x.dtype.is_fp64() else tl.rsqrt(x)


@triton.jit
def reciprocal(x):
    return 1.0 / x


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-1.0 * x))


@triton.jit
def expm1(x):
    TERMS: tl.constexpr = 14 if x.dtype.is_fp64() else 7
    series = 1.0 + x * (1.0 / TERMS)
    for term in tl.static_range(TERMS - 1, 1, -1):
        series = 1.0 + x * (1.0 / term) * series
    return tl.where(tl.abs(x) < 0.4, x * series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x):
    shifted = 1.0 + x
    # The quotient corrects the rounding error of `shifted`.
    corrected = tl.log(shifted) * (x / (shifted - 1.0))
    return tl.where((shifted == 1.0) | (x == INFINITY), x, corrected)


@triton.jit
def log10(x):
    return (tl.log(x.to(tl.float64)) * _LOG10_E).to(x.dtype)


@triton.jit
def tanh(x):
    decay = expm1(-2.0 * tl.abs(x))
    return _apply_sign(tl.abs(decay / (decay + 2.0)), x)


@triton.jit
def cosh(x):
    # exp(|x|) may overflow when the result does not.
    root = tl.exp(0.5 * tl.abs(x))
    return 0.5 * root * root + 0.5 / (root * root)


@triton.jit
def sinh(x):
    return tanh(x) * cosh(x)


@triton.jit
def tan(x):
    return tl.sin(x) / tl.cos(x)


@triton.jit
def _compute_small_atan(x):
    """The arc tangent for 0 <= x <= 1: halve the angle twice, then sum the series."""
    TERMS: tl.constexpr = 11 if x.dtype.is_fp64() else 5
    half = x / (1.0 + sqrt(1.0 + x * x))
    divisor = 1.0 + sqrt(1.0 + half * half)
    quarter = half / divisor
    series = tl.zeros_like(x)
    for term in tl.static_range(TERMS - 1, -1, -1):
        series = 1.0 / (2 * term + 1) - quarter * quarter * series
    return tl.where(x < 1e-10, x, 4.0 * quarter * series)


@triton.jit
def atan2(y, x):
    rise, run = tl.abs(y), tl.abs(x)
    slope = minimum(rise, run) / maximum(rise, run)
    slope = tl.where(rise == run, (rise != 0).to(x.dtype), slope)
    angle = _compute_small_atan(slope)
    angle = tl.where(rise > run, -1.0 * angle + PI / 2, angle)
    return _apply_sign(tl.where(_has_sign_bit(x), -1.0 * angle + PI, angle), y)


@triton.jit
def atan(x):
    return atan2(x, constant(1.0, x.dtype))


@triton.jit
def asin(x):
    return atan2(x, sqrt((1.0 - x) * (1.0 + x)))


@triton.jit
def acos(x):
    return atan2(sqrt((1.0 - x) * (1.0 + x)), x)


@triton.jit
def erfc(x):
    """1 - erf(x) cancels for large x, where Laplace's continued fraction converges."""
    wide = x.to(tl.float64)
    fraction = wide
    for term in tl.static_range(40, 0, -1):
        fraction = wide + (0.5 * term) / fraction
    tail = tl.exp(-1.0 * wide * wide) / (fraction * _SQRT_PI)
    return tl.where(wide < 2.5, 1.0 - tl.erf(wide), tail).to(x.dtype)


@triton.jit
def pow(base, exponent):
    """It computes in float64, because exp amplifies the rounding error of log."""
    magnitude = tl.abs(base).to(tl.float64)
    power = tl.exp(exponent.to(tl.float64) * tl.log(magnitude)).to(base.dtype)
    power = tl.where((magnitude == 1.0) & (exponent == exponent), 1.0, power)
    is_integral = tl.floor(exponent) == exponent
    is_odd = is_integral & (tl.floor(0.5 * exponent) != 0.5 * exponent)
    power = tl.where(is_odd, _apply_sign(power, base), power)
    is_undefined = (base < 0) & (base != -INFINITY) & ~is_integral
    power = tl.where(is_undefined, float("nan"), power)
    return tl.where((exponent == 0) | (base == 1.0), 1.0, power)
