"""The arithmetic of a conversion: dequantise, scale and shift each channel, and quantise, in that order.

The 8-bit integers of a quantised tensor stand for `(stored - zero point) * scale`.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.access import CACHE_LINE, Access, Buffer, Step
from convplan.codegen.ir.index import Index, index, round_up
from convplan.layouts.checks import is_number, whole_number
from convplan.layouts.elements import FLOAT32, FLOAT64, INT32, Element
from convplan.layouts.errors import DescriptorError, shown
from convplan.memory.arrays import Array
from convplan.memory.sides import Side

FACTORS = "factors", "channel_scales", "channel_offsets"  # the buffers of the rows of `Rescaling.factors`


class Formula(NamedTuple):
    """The part of a rescaling that is compiled into a kernel."""

    working: Element  # the type of the arithmetic, and of the factors
    dequantises: bool
    is_by_channel: bool
    quantises: bool

    def steps(self, channel: Index) -> tuple[Step, ...]:
        factors, scales, offsets = (Buffer(name, self.working) for name in FACTORS)
        scale, zero_point = Access(factors, index(0)), Access(factors, index(1))
        steps = []
        if self.dequantises:
            steps += [Step("sub", zero_point), Step("mul", scale)]
        if self.is_by_channel:
            steps += [Step("mul", Access(scales, channel)), Step("add", Access(offsets, channel))]
        if self.quantises:
            steps += [Step("div", scale), Step("round"), Step("add", zero_point)]
        return tuple(steps)


class Rescaling(NamedTuple):
    formula: Formula
    factors: Array  # three rows: the scale and the zero point; each channel's scale; each channel's offset

    def addresses(self, start: int) -> dict[str, int]:
        """The address of each row's buffer, if the factors lie at `start`."""
        return {name: start + row * self.factors.strides[0] for row, name in enumerate(FACTORS)}


def checked_rescaling(
    source: Side, destination: Side, scale: Any, zero_point: Any, channel_scale: Any, channel_offset: Any
) -> Rescaling | None:
    is_quantised = scale is not None or zero_point is not None
    is_by_channel = channel_scale is not None or channel_offset is not None
    if not (is_quantised or is_by_channel):
        return None
    formula = _formula(source.element, destination.element, is_quantised, is_by_channel)
    if is_by_channel and len(source.axes) < 2:
        raise DescriptorError(f"shape {source.shape} has no channels to scale or offset; give it the axes (N, C, ...)")
    # Kernels also read the factors of unused lanes, and on a GPU want each row to be aligned.
    room = source.axes[1].size + max(source.axes[1].block, destination.axes[1].block) if is_by_channel else 0
    factors = np.zeros((len(FACTORS), round_up(room + CACHE_LINE, CACHE_LINE)), formula.working.dtype)
    if is_quantised:
        stored = destination.element if formula.quantises else source.element
        factors[0, :2] = _checked_quantisation(scale, zero_point, stored, formula.working)
    if is_by_channel:
        scales, offsets = factors[1:, : source.axes[1].size]
        _fill(scales, 1 if channel_scale is None else channel_scale, "channel_scale")
        _fill(offsets, 0 if channel_offset is None else channel_offset, "channel_offset")
    return Rescaling(formula, factors)


@functools.cache
def _formula(source: Element, destination: Element, is_quantised: bool, is_by_channel: bool) -> Formula:
    quantises = is_quantised and _is_byte(destination) and (source.is_float or is_by_channel)
    dequantises = is_quantised and _is_byte(source) and destination.is_float
    if is_quantised and not (quantises or dequantises):
        raise DescriptorError(
            f"scale and zero_point convert between a float type and int8 or uint8, not from {source.name} to "
            f"{destination.name}; change a type, or use channel_scale and channel_offset"
        )
    working = FLOAT64 if {source, destination} & {FLOAT64, INT32} else FLOAT32
    return Formula(working, dequantises, is_by_channel, quantises)


def _is_byte(kind: Element) -> bool:
    return kind.size == 1 and not kind.is_float


def _checked_quantisation(scale: Any, zero_point: Any, stored: Element, working: Element) -> tuple[float, int]:
    scales, limits = np.finfo(working.dtype), np.iinfo(stored.dtype)
    if scale is not None and not (is_number(scale) and float(scales.tiny) <= float(scale) <= float(scales.max)):
        raise DescriptorError(
            f"scale={shown(scale)}; give one positive, finite number for the whole tensor, or use channel_scale"
        )
    zero_point = 0 if zero_point is None else whole_number(zero_point, "zero_point", limits.min, limits.max)
    return 1.0 if scale is None else float(scale), zero_point


def _fill(row: Array, given: Any, argument: str) -> None:
    try:
        values = np.asarray(given)
        is_real = np.can_cast(values.dtype, np.float64, "same_kind")
        most = float(np.finfo(row.dtype).max)
        fits = (
            is_real and values.shape in ((), row.shape) and all(abs(each) <= most for each in values.ravel().tolist())
        )
    except (TypeError, ValueError, RuntimeError):
        fits = False
    if not fits:
        raise DescriptorError(
            f"{argument}={shown(given)}; give one finite {row.dtype} number, or a list or NumPy array of {len(row)}: "
            "one for each channel. If the source's channels are not its second axis, pass source_layout"
        )
    row[:] = values
