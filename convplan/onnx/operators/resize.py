"""Resize. Nearest resizing and PyTorch's kinds of linear resizing are one layer. Others use a table for each axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import is_sure, larger, varies, whole_ratio
from convplan.frontend.moves import filled_around, gathered
from convplan.frontend.operands import checked_axis, require, require_fixed
from convplan.memory.arrays import Array
from convplan.network.building.graph import Value
from convplan.onnx.translating.site import OnnxSite, translates
from convplan.problem.companions.resize import ExactResize, Line, ResizeDescriptor, TabledResize, copies_along

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_FINEST_RATIO = 64  # a scale whose denominator is at most this counts as exact
_MOST_TABLED = 1 << 26  # the most weights in the table of one axis
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


class _Sampling(NamedTuple):
    """How a Resize samples its input: ONNX's attributes, with their defaults."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    antialias: int = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0


class _ResizedAxis(NamedTuple):
    old: int
    new: int
    scale: float | None = None  # the scale that positions the samples, if it is not `new / old`
    region: tuple[float, ...] = (0.0, 1.0)

    @property
    def stays(self) -> bool:
        return self == _ResizedAxis(self.old, self.old)


@translates("Resize")
def _resize(
    site: OnnxSite,
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Any:
    if site.opset < 11:
        return _upsample(site, x, roi, **attributes)
    method, rank = _Sampling(**attributes), len(x.shape)
    axes = range(rank) if axes is None else [checked_axis(axis, rank) for axis in axes]
    olds = [x.shape[axis] for axis in axes]
    if sizes is None or sizes.shape == (0,):
        changes = [_scaled(old, scale) for old, scale in zip(olds, site.constant(scales).tolist(), strict=True)]
    else:
        changes = _fitted(olds, site.integers(sizes), keep_aspect_ratio_policy)
    if method.coordinate_transformation_mode == "tf_crop_and_resize":
        require(sizes is not None and sizes.shape != (0,), "with sizes, if it crops")
        regions = site.constant(roi).astype(float).reshape(2, len(axes)).T.tolist()
        changes = [each._replace(region=tuple(region)) for each, region in zip(changes, regions, strict=True)]
    every_axis = [_ResizedAxis(size, size) for size in x.shape]
    for axis, change in zip(axes, changes, strict=True):
        every_axis[axis] = change
    return _resized(site, x, every_axis, method)


@translates("Upsample")
def _upsample(site: OnnxSite, x: Any, scales: Any, *, mode: str = "nearest") -> Any:
    """This is also Resize in opset 10, whose specification does not say how it shrinks."""
    factors = scales if isinstance(scales, list) else site.constant(scales).tolist()
    require(min(factors) >= 1, "from opset 11, unless it only enlarges")
    axes = [_scaled(old, scale) for old, scale in zip(x.shape, factors, strict=True)]
    return _resized(site, x, axes, _Sampling(mode, "asymmetric", "floor"))


def _resized(site: OnnxSite, x: Any, axes: Sequence[_ResizedAxis], method: _Sampling) -> Any:
    shape = [axis.new for axis in axes]
    is_uniform = isinstance(x, np.ndarray) and x.size and (x == x.flat[0]).all() and not varies(*shape)
    if is_uniform and method.mode == "nearest" and method.coordinate_transformation_mode != "tf_crop_and_resize":
        require(math.prod(shape) <= _MOST_TABLED, "where its result is neither empty nor huge")
        return np.full(shape, x.flat[0])  # such as a mask of ones, from which more constants follow
    return _as_layer(site, x, axes, method) or _by_tables(site, x, axes, method)


def _scaled(old: int, scale: float) -> _ResizedAxis:
    ratio = Fraction(scale)
    if (
        ratio.denominator <= _FINEST_RATIO
        and old * ratio.numerator // ratio.denominator * ratio.denominator == old * ratio.numerator
    ):
        return _ResizedAxis(old, old * ratio.numerator // ratio.denominator)
    require(not varies(old), "where its scales give whole sizes, if those change")
    return _ResizedAxis(old, math.floor(np.float32(old) * np.float32(scale)), scale)


def _fitted(olds: Sequence[int], news: Sequence[int], policy: str) -> list[_ResizedAxis]:
    pairs = list(zip(olds, news, strict=True))
    if policy == "stretch":
        return [_ResizedAxis(*pair) for pair in pairs]
    require_fixed(*olds, *news)
    scale = {"not_larger": min, "not_smaller": max}[policy](new / old for old, new in pairs)
    return [_ResizedAxis(old, math.floor(old * scale + 0.5), scale) for old in olds]


def _as_layer(site: OnnxSite, x: Any, axes: Sequence[_ResizedAxis], method: _Sampling) -> Any:
    """The result of one layer without tables, or None if no such layer samples in this way."""
    pixels, placing = axes[2:], method.coordinate_transformation_mode
    if not pixels or not all(axis.stays for axis in axes[:2]) or any(axis.scale for axis in pixels):
        return None
    size = [axis.new for axis in pixels]
    if method.mode == "nearest":
        return None if placing == "tf_crop_and_resize" else _nearest(site, x, axes, method)
    blurs = method.antialias and not all(is_sure(axis.new >= axis.old) for axis in pixels)
    is_centred = placing in _CENTRED and all(is_sure(axis.new > 1) or axis.stays for axis in pixels)
    if method.mode == "linear" and not blurs and (is_centred or placing == "align_corners"):
        return site.companion(ResizeDescriptor, x, size, kind="linear", align_corners=not is_centred)
    return None


def _nearest(site: OnnxSite, x: Any, axes: Sequence[_ResizedAxis], method: _Sampling) -> Any:
    """A `ResizeDescriptor` can fuse with a convolution. It rounds in float32, so it is used only for whole factors."""
    placing, rounding, pixels = method.coordinate_transformation_mode, method.nearest_mode, axes[2:]
    size = [axis.new for axis in pixels]
    repeats = (placing in _CENTRED and rounding.startswith("round")) or (placing, rounding) == ("asymmetric", "floor")
    if placing == "tf_half_pixel_for_nn" and rounding.endswith("ceil"):  # this shifts even an axis whose size stays
        x = _by_tables(site, x, axes[:2], method)
    elif all(axis.stays for axis in pixels):
        return x
    require_fixed(x.shape[1])
    if repeats and all(whole_ratio(axis.new, axis.old) for axis in pixels):
        desc = ResizeDescriptor(x.shape, size)
        if all(copies_along(desc, axis) for axis in range(len(size))):
            return site.selected(ResizeDescriptor, x, size)
    return site.selected(ExactResize, x, size, lines=[_rounded_line(axis, method) for axis in pixels])


def _rounded_line(axis: _ResizedAxis, method: _Sampling) -> Line:
    """The line that, rounded down, gives the index of the input that each output copies."""
    old, new, placing = axis.old, axis.new, method.coordinate_transformation_mode
    if placing == "align_corners":
        slope, offset, divisor = 2 * (old - 1), 0, 2 * larger(new - 1, 1)
    elif placing == "asymmetric" or (placing == "pytorch_half_pixel" and new <= 1):
        slope, offset, divisor = 2 * old, 0, 2 * new
    elif placing == "tf_half_pixel_for_nn":
        slope, offset, divisor = 2 * old, old, 2 * new
    else:
        require(placing in _CENTRED, "with ONNX's own ways to place its outputs")
        slope, offset, divisor = 2 * old, old - new, 2 * new
    half = divisor // 2
    lifts = {"floor": 0, "ceil": divisor - 1, "round_prefer_floor": half - 1, "round_prefer_ceil": half}
    return Line(slope, offset + lifts[method.nearest_mode], divisor)


def _by_tables(site: OnnxSite, x: Any, axes: Sequence[_ResizedAxis], method: _Sampling) -> Any:
    margins = [(0, 0)] * len(axes)  # how many outputs lie outside the input, at each end
    for number, axis in enumerate(axes):
        if axis.stays and method.coordinate_transformation_mode != "tf_half_pixel_for_nn":
            continue
        require_fixed(axis.old, axis.new)
        require(0 < axis.new <= _MOST_TABLED, "where its result is neither empty nor huge")
        places = _places(axis, method)
        if method.coordinate_transformation_mode == "tf_crop_and_resize":
            (inside,) = np.nonzero((places >= 0) & (places <= axis.old - 1))
            require(len(inside), "where some of its region lies within the input")
            places, margins[number] = places[inside], (int(inside[0]), axis.new - 1 - int(inside[-1]))
        if method.mode == "nearest":
            x = gathered(site, x, number, np.clip(_ROUNDINGS[method.nearest_mode](places), 0, axis.old - 1))
        else:
            weigh = functools.partial(_weighted, site, *_table(axis, places, method))
            x = site.on_pixels(site.floats(x), number, weigh)
    return filled_around(site, x, margins, method.extrapolation_value)


def _places(axis: _ResizedAxis, method: _Sampling) -> Array:
    """Where each output lies in the input."""
    outputs, placing = np.arange(axis.new, dtype=float), method.coordinate_transformation_mode

    def in_input(lengths: Array) -> Array:
        places: Array = lengths / axis.scale if axis.scale else lengths * axis.old / axis.new
        # A scale such as 1/3 has been rounded to float32, so a place within that rounding of a tie counts as a tie.
        if method.mode == "nearest" and axis.scale and Fraction(axis.scale).denominator > _FINEST_RATIO:
            return places.astype(np.float32).astype(float)
        return places

    if placing in ("align_corners", "tf_crop_and_resize"):
        start, end = (each * (axis.old - 1) for each in axis.region)
        if axis.new > 1:
            return start + outputs * (end - start) / (axis.new - 1)
        return outputs if placing == "align_corners" else outputs + (start + end) / 2
    if placing == "pytorch_half_pixel" and axis.new == 1:
        return outputs
    if placing in _CENTRED:
        margin = (axis.old - in_input(np.array(axis.new))) / 2 if placing == "half_pixel_symmetric" else 0
        return in_input(outputs + 0.5) - 0.5 + margin
    return in_input(outputs + {"asymmetric": 0, "tf_half_pixel_for_nn": 0.5}[placing])


def _table(axis: _ResizedAxis, places: Array, method: _Sampling) -> tuple[Array, Array]:
    """The inputs that each output reads, and their weights."""
    stretch = max(1 / (axis.scale or axis.new / axis.old), 1) if method.antialias else 1
    reach = {"linear": 1, "cubic": 2}[method.mode] * stretch
    require(axis.new * 2 * reach <= _MOST_TABLED, "where its result is neither empty nor huge")
    positions = np.floor(places - reach)[:, None] + 1 + np.arange(math.ceil(2 * reach))
    distance, a = abs(positions - places[:, None]) / stretch, method.cubic_coeff_a
    if method.mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        weights = np.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2 * (distance < 2))
    if method.exclude_outside:
        weights *= (positions >= 0) & (positions < axis.old)
    totals = weights.sum(axis=1, keepdims=True)
    return np.clip(positions, 0, axis.old - 1), weights / np.where(totals == 0, 1, totals)


def _weighted(site: OnnxSite, positions: Array, weights: Array, x: Value, axis: int) -> Value:
    desc = TabledResize.along(axis, x.shape, len(positions), positions.shape[1], dtype=x.dtype)
    return site.add(desc, input=x, positions=positions.ravel(), weights=weights.ravel())
