"""Float32 functions on whole vectors, within a few units in the last place over the whole range."""

import math
from collections.abc import Sequence

from graphmill_engine.targets.cpu.ir import Type, Value
from graphmill_engine.targets.cpu.processor import Processor

_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to an integer, which then stands in the sum's low bits."""
_WIDE_ROUNDER = 1.5 * 2**52
LARGEST_ANGLE = 2.0**20
_PI_HIGH, _PI_LOW = 3.141592651605606, 1.984187159361081e-09
"""The first has so few bits that its multiples are exact."""
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_EXP_NEAR_ZERO = (1.0, 0.999999707, 0.499991492, 0.166676366, 0.0418979768, 0.00829030631)
"""exp(x) for |x| <= log(2) / 2, fitted for the least relative error: 1e-7."""
_ERF_EXPONENT = (
    1.12837921,
    0.636616486,
    0.102814531,
    -0.0193221997,
    0.000206594944,
    0.00125096305,
    -0.00038066804,
    4.06544771e-05,
)
"""-log(erfc(x)) / x on [0, 4], fitted for the least relative error in erf. The lowest power comes first."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.function.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = x.function.fma(result, x, coefficient)
    return result


def _at_most(x: Value, bound: float) -> Value:
    return x.function.select(x > bound, bound, x)  # In this form NaN survives.


def _at_least(x: Value, bound: float) -> Value:
    return x.function.select(x < bound, bound, x)


def _split_exponent(x: Value) -> tuple[Value, Value, Value]:
    """n, as a float and as an integer, and r, with x = n log(2) + r and r small."""
    function = x.function
    shifted = function.fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    integer = shifted.convert("bitcast", "i32") - 0x4B400000
    return whole, integer, function.fma(whole, -_LN2_LOW, function.fma(whole, -_LN2_HIGH, x))


def _power_of_two(integer: Value) -> Value:
    return (integer + 127).binary("shl", 23).convert("bitcast", "float")


def exp(x: Value, processor: Processor) -> Value:
    function = x.function
    whole, integer, rest = _split_exponent(_at_most(_at_least(x, -104.0), 89.0))
    near_one = _polynomial(rest, [1 / math.factorial(power) for power in range(7)])
    if processor.has("avx512f") and x.type.lanes == 16:
        every_lane, usual_rounding = function.constant(-1, Type("i16")), function.constant(4, Type("i32"))
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return function.call(x.type, name, near_one, whole, near_one, every_lane, usual_rounding)
    half = integer.binary("ashr", 1)  # In two factors, so that it overflows and underflows as it should.
    return near_one * _power_of_two(half) * _power_of_two(integer - half)


def exp_below_zero(x: Value) -> Value:
    """exp(x) for x <= 0 or NaN, as a softmax's weights need it. A result below 2**-126 is 0."""
    function = x.function
    x = _at_least(x, -88.0)
    biased = function.fma(x, 1 / math.log(2), _ROUNDER + 127)
    whole = biased - (_ROUNDER + 127)
    rest = function.fma(whole, -math.log(2), x)  # Its error grows with -x, as the weight vanishes.
    return _polynomial(rest, _EXP_NEAR_ZERO) * biased.convert("bitcast", "i32").binary("shl", 23).convert(
        "bitcast", "float"
    )


def _moderate_expm1(x: Value) -> Value:
    """exp(x) - 1 for |x| below 80."""
    _, integer, rest = _split_exponent(x)
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(2, 8)])
    scale = _power_of_two(integer)
    return x.function.fma(x.function.fma(rest * rest, series, rest), scale, scale - 1.0)


def expm1(x: Value, processor: Processor) -> Value:
    moderate = _moderate_expm1(_at_most(_at_least(x, -20.0), 20.0))
    return x.function.intrinsic("copysign", x.function.select(x > 20.0, exp(x, processor), moderate), x)


def sine(x: Value, *, quarter_turn: bool) -> Value:
    """sin(x), or cos(x) with the turn, for |x| up to LARGEST_ANGLE. The angle is reduced in float64."""
    function, wide, half = x.function, x.convert("fpext", "double"), 0.5 * quarter_turn
    shifted = function.fma(wide, 1 / math.pi, half) + _WIDE_ROUNDER
    turns = shifted - _WIDE_ROUNDER - half
    rest = function.fma(turns, -_PI_LOW, function.fma(turns, -_PI_HIGH, wide))
    value = rest * _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    odd_sign = shifted.convert("bitcast", "i64").binary("shl", 63)
    signed = value.convert("bitcast", "i64").binary("xor", odd_sign)
    return signed.convert("bitcast", "double").convert("fptrunc", "float")


def tanh(x: Value, processor: Processor) -> Value:
    size = _at_most(x.function.intrinsic("fabs", x), 10.0)
    grown = _moderate_expm1(size + size)
    return x.function.intrinsic("copysign", grown / (grown + 2.0), x)


def erf(x: Value, processor: Processor) -> Value:
    size = _at_most(x.function.intrinsic("fabs", x), 4.0)
    exponent = size * _polynomial(size, [-coefficient for coefficient in _ERF_EXPONENT])
    return x.function.intrinsic("copysign", _moderate_expm1(exponent), x)


def log(x: Value, processor: Processor) -> Value:
    function = x.function
    tiny = x < 2.0**-126
    # x = 2**n * m with m between the square roots of 1/2 and 2; then log(m) = 2 atanh((m - 1) / (m + 1)).
    bits = function.select(tiny, x * 2.0**24, x).convert("bitcast", "i32") - 0x3F3504F3
    whole = bits.binary("ashr", 23).convert("sitofp", "float")
    whole = function.select(tiny, whole - 24.0, whole)
    mantissa = ((bits & 0x7FFFFF) + 0x3F3504F3).convert("bitcast", "float")
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    small = ratio * _polynomial(ratio * ratio, [2 / power for power in (1, 3, 5, 7, 9)])
    result = function.fma(whole, _LN2_HIGH, function.fma(whole, _LN2_LOW, small))
    result = function.select(x.compare("oeq", 0.0), -math.inf, function.select(x < math.inf, result, x))
    return function.select(x < 0.0, math.nan, result)


def log1p(x: Value, processor: Processor) -> Value:
    """The rounding of 1 + x is undone by the ratio of x to what was really added."""
    total = x + 1.0
    corrected = log(total, processor) * (x / (total - 1.0))
    return x.function.select(total.compare("oeq", 1.0) | total.compare("oeq", math.inf), x, corrected)


FLOAT32_FUNCTIONS = {"erf": erf, "exp": exp, "expm1": expm1, "log": log, "log1p": log1p, "tanh": tanh}
