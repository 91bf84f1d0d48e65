"""Conversions between element types. Each rounds once, to nearest even, and none calls a run-time helper."""

from __future__ import annotations

from convplan.codegen.maths.arithmetic import N
from convplan.layouts.elements import FLOAT16, FLOAT32, FLOAT64, Element

# The floats that arithmetic is done in, by kind. Every other float is narrow, and is carried as its bits.
WIDE_FLOATS = {"f32": FLOAT32, "f64": FLOAT64}


def storage_kind(element: Element) -> str:
    """The kind that `element` is loaded and stored as."""
    return f"f{8 * element.size}" if element in WIDE_FLOATS.values() else bits_kind(element)


def bits_kind(element: Element) -> str:
    return f"i{8 * element.size}"


def exponent_bias(element: Element) -> int:
    return (1 << (element.exponent_bits - 1)) - 1


def cast(value: N, source: Element, destination: Element, hardware_half: bool) -> N:
    """Convert between storage kinds. `hardware_half` says that the target converts between f16 and f32.

    Floats overflow to infinity, or saturate if they have none. Integers saturate, and NaN becomes 0.
    """
    if source == destination:
        return value
    if not source.is_float:
        if not destination.is_float:
            return _resize_integer(value, source, destination)
        value = value.to(_kind_between(source, destination), source.signed)
    elif value.kind not in WIDE_FLOATS:
        value = _widen(value, source, hardware_half)
    if not destination.is_float:
        return _round_to_integer(value, destination)
    if destination in WIDE_FLOATS.values():
        return value.to(storage_kind(destination))
    return _narrow(value, destination, hardware_half)


def rint(value: N) -> N:
    """The nearest whole number, ties to even, as a float of the same kind and sign."""
    if value.has_rounding:
        return value.library("rint")
    # Floats from `whole` up have no fraction bits, so the addition does the rounding.
    whole = 2.0 ** WIDE_FLOATS[value.kind].mantissa_bits
    magnitude = absolute(value)
    return (magnitude < whole).select(times_sign(magnitude + whole - whole, value), value)


def absolute(value: N) -> N:
    return value.__abs__()  # mypy loses the type variable through `abs`


def times_sign(value: N, sign: N) -> N:
    """`value`, negated where the sign bit of `sign` is set."""
    element = WIDE_FLOATS[value.kind]
    bits = bits_kind(element)
    return (value.bitcast(bits) ^ (sign.bitcast(bits) & _sign_bit(element))).bitcast(value.kind)


def at_least(value: N, low: float) -> N:
    """max(value, low), which keeps NaN. It has the operand order of x86's maximum, so that it is one instruction."""
    return (value < low).select(low, value)


def at_most(value: N, high: float) -> N:
    return (value > high).select(high, value)


def clamp(value: N, low: float, high: float) -> N:
    return at_most(at_least(value, low), high)


def _sign_bit(element: Element) -> int:
    return 1 << (8 * element.size - 1)


def _first_special(element: Element) -> int:
    """The bits that follow the largest finite value: infinity or, in a type without one, its only NaN."""
    if element.has_infinity:
        return _sign_bit(element) - (1 << element.mantissa_bits)
    return _sign_bit(element) - 1


def _integer_range(element: Element) -> tuple[int, int]:
    half = _sign_bit(element)
    return (-half, half - 1) if element.signed else (0, 2 * half - 1)


def _kind_between(integer: Element, real: Element) -> str:
    """The float kind through which `integer` reaches `real` with a single rounding."""
    if real in WIDE_FLOATS.values():
        return storage_kind(real)
    # f32 must hold every integer that does not overflow anyway.
    return "f32" if min(8 * integer.size, exponent_bias(real) + 2) <= FLOAT32.mantissa_bits else "f64"


def _resize_integer(value: N, source: Element, destination: Element) -> N:
    """Convert between integer types, saturating."""
    source_low, source_high = _integer_range(source)
    low, high = _integer_range(destination)
    if source_low < low:
        value = at_least(value, low)
    if source_high > high:
        # Comparisons are signed, so the upper half of an unsigned type looks negative.
        value = at_most(value, high) if source.signed else (value < 0).select(high, value)
    return value.to(storage_kind(destination), source.signed)


def _round_to_integer(value: N, destination: Element) -> N:
    source, kind = WIDE_FLOATS[value.kind], storage_kind(destination)
    low, high = _integer_range(destination)
    # NaN becomes zero. For an unsigned type, the one instruction that limits it from below does that too.
    value = at_least(value.eq(value).select(value, 0.0), low) if low else (value > 0.0).select(value, 0.0)
    if 8 * destination.size < source.mantissa_bits:
        # The anchor's last place is 1. Adding it rounds, and leaves the integer in the low bits in two's complement.
        anchor = 1.5 * 2.0**source.mantissa_bits
        return (at_most(value, high) + anchor).bitcast(bits_kind(source)).to(kind)
    # `high` is not a float of this kind, so it is put in after the conversion.
    overflows = value >= high + 1
    in_range = overflows.select(0.0, value)
    return overflows.select(high, rint(in_range).to(kind))


def _widen(bits: N, source: Element, hardware_half: bool) -> N:
    """A narrow float as f32, exactly, without arithmetic on f32 subnormals."""
    shift = FLOAT32.mantissa_bits - source.mantissa_bits
    bias = exponent_bias(source)
    if source.exponent_bits == FLOAT32.exponent_bits:
        return (bits.to("i32", signed=False) << shift).bitcast("f32")
    if hardware_half:
        return _widen_through_half(bits, source)
    extended = bits.to("i32")
    magnitude = extended & (_sign_bit(source) - 1)
    aligned = magnitude << shift
    normal = aligned + ((exponent_bias(FLOAT32) - bias) << FLOAT32.mantissa_bits)
    subnormal = (magnitude.to("f32") * 2.0 ** (1 - bias - source.mantissa_bits)).bitcast("i32")
    finite = (magnitude < (1 << source.mantissa_bits)).select(subnormal, normal)
    unsigned = (magnitude < _first_special(source)).select(finite, aligned | _first_special(FLOAT32))
    return (unsigned | (extended & _sign_bit(FLOAT32))).bitcast("f32")


def _widen_through_half(bits: N, source: Element) -> N:
    """A narrow float as f32, by moving its bits into an f16, which the hardware converts."""
    shift = FLOAT16.mantissa_bits - source.mantissa_bits
    half = bits.to("i16") << shift if shift else bits
    if source.exponent_bits == FLOAT16.exponent_bits:
        return half.bitcast("f16").to("f32")
    assert source.exponent_bits == FLOAT16.exponent_bits - 1 and not source.has_infinity
    # The top exponent bit holds a copy of the sign, and should be set for NaN alone. Only NaN, which is all ones,
    # carries into that bit when incremented, so the two differ there exactly for NaN.
    half = half ^ ((half + (1 << shift)) & (_sign_bit(FLOAT16) >> 1))
    return half.bitcast("f16").to("f32") * 2.0 ** (exponent_bias(FLOAT16) - exponent_bias(source))


def _narrow(value: N, destination: Element, hardware_half: bool) -> N:
    """The bits of the nearest narrow float. Going from f64 through f32 would round twice."""
    source, kind = WIDE_FLOATS[value.kind], storage_kind(destination)
    if hardware_half and (source, destination) == (FLOAT32, FLOAT16):
        return value.to("f16").bitcast(kind)
    wide = bits_kind(source)
    shift = source.mantissa_bits - destination.mantissa_bits
    bias = exponent_bias(destination)
    nan = _sign_bit(destination) - 1
    rebias = (exponent_bias(source) - bias) << source.mantissa_bits

    def rounded(bits: N) -> N:
        # Add just under half a step, and one more if the result would be odd. A carry moves on into the exponent.
        under_half = (1 << (shift - 1)) - 1
        return (bits + (under_half - rebias) + ((bits >> shift) & 1)) >> shift

    if not rebias:  # the same range: the sign, subnormals and overflow need no care
        return value.ne(value).select(nan, rounded(value.bitcast(wide))).to(kind)
    magnitude = absolute(value)
    # A float whose last place is the destination's smallest subnormal, so that adding it rounds to a multiple of that.
    anchor = value.constant(2.0 ** (1 - bias + shift))
    subnormal = (magnitude + anchor).bitcast(wide) - anchor.bitcast(wide)
    largest = _first_special(destination) - (0 if destination.has_infinity else 1)
    normal = at_most(rounded(magnitude.bitcast(wide)), largest)
    is_nan = value.ne(value)
    is_subnormal = magnitude < 2.0 ** (1 - bias)
    unsigned = is_nan.select(nan, is_subnormal.select(subnormal, normal))
    dropped_bits = 8 * (source.size - destination.size)
    sign = (value.bitcast(wide) >> dropped_bits) & -_sign_bit(destination)
    return (unsigned | sign).to(kind)
