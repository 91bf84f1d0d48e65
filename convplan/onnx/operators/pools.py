"""Pooling, and reductions over whole axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.network.building.graph import Value
from convplan.onnx.layers.node import geometry_of
from convplan.onnx.translating.operands import Quantised, checked_axis, require, require_fixed, require_wide
from convplan.onnx.translating.site import TRANSLATIONS, Site, translates
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor

_ATTRIBUTES = {"auto_pad", "dilations", "kernel_shape", "pads", "strides"}


@translates("MaxPool")
def _max_pool(site: Site, x: Any, *, storage_order: int = 0, **attributes: Any) -> Any:
    """`storage_order` concerns only the indices."""
    return _largest(site, x, **_windows(x, **attributes))


@translates("AveragePool")
def average_pool(site: Site, x: Any, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    return site.companion(
        PoolDescriptor, x, kind="average", count_padding=bool(count_include_pad), **_windows(x, **attributes)
    )


@translates("LpPool")
def _lp_pool(site: Site, x: Any, *, p: int = 2, **attributes: Any) -> Value:
    require_wide(x)
    require(p > 0, "with a positive p")
    powers = _power(site, site.each(x, "abs"), p)
    return _power(site, site.companion(PoolDescriptor, powers, kind="sum", **_windows(x, **attributes)), 1 / p)


def _power(site: Site, x: Value, exponent: float) -> Value:
    """Of values that are not negative."""
    if exponent in (0.5, 1, 2):
        return x if exponent == 1 else site.each(x, "square" if exponent == 2 else "sqrt")
    return site.each(site.binary("mul", site.each(x, "log"), exponent), "exp")


@translates("LRN")
def _local_response(
    site: Site, x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    def window(squares: Value, axis: int) -> Value:
        keywords: dict[str, Any] = {"stride": 1, "padding": [((size - 1) // 2, size // 2), 0]}
        return site.companion(PoolDescriptor, squares, (size, 1), kind="average", **keywords)

    require_wide(x)
    require(bias > 0 and alpha >= 0, "with a positive bias and alpha")
    means = site.on_pixels(site.each(x, "square"), 1, window)
    return site.binary("mul", _power(site, site.binary("add", site.binary("mul", means, alpha), bias), -beta), x)


def _windows(x: Any, *, ceil_mode: int = 0, **attributes: Any) -> dict[str, Any]:
    require(attributes.keys() <= _ATTRIBUTES, "with ONNX's own attributes")
    kernel, shape = attributes["kernel_shape"], (x.shape[0], 1, *x.shape[2:])
    geometry = geometry_of(shape, (1, 1, *kernel), attributes, transposed=False)
    is_explicit = attributes.get("auto_pad", "NOTSET") in ("NOTSET", "")
    keywords = {name: geometry[name] for name in ("stride", "dilation", "padding")}
    return {"kernel": kernel, "ceil_mode": bool(ceil_mode) and is_explicit, **keywords}


def _largest(site: Site, x: Any, **keywords: Any) -> Any:
    """The largest byte stands for the largest value, unless the scale is negative."""
    require_fixed(x.shape[1])
    x = site.floats(x) if isinstance(x, Quantised) and (x.scale <= 0).any() else x
    return site.moved(
        x, lambda value: site.add(PoolDescriptor(value.shape, dtype=value.dtype, **keywords), input=value)
    )


@translates("GlobalAveragePool")
def global_average_pool(site: Site, x: Any) -> Any:
    return reduced(site, x, range(2, len(x.shape)))


@translates("GlobalMaxPool")
def _global_max_pool(site: Site, x: Any) -> Any:
    return reduced(site, x, range(2, len(x.shape)), "max")


def _reduction(
    kind: str, site: Site, x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    rank = len(x.shape)
    axes = {checked_axis(axis, rank) for axis in ([] if axes is None else site.integers(axes))}
    if not axes and noop_with_empty_axes:
        return x
    axes = axes or set(range(rank))
    found = reduced(site, x, axes, kind)
    return found if keepdims else site.reshaped(found, [size for axis, size in enumerate(x.shape) if axis not in axes])


for _operator, _kind in (("ReduceMean", "mean"), ("ReduceMax", "max"), ("ReduceSum", "sum")):
    TRANSLATIONS[_operator] = functools.partial(_reduction, _kind)


def reduced(site: Site, x: Any, axes: Collection[int], kind: str = "mean") -> Any:
    """The "mean", "max" or "sum" over `axes`, which stay, with one element."""
    require(axes, "over at least one axis")
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if len(axes) == 1 and kind != "max" and not varies(length := x.shape[min(axes)]) and _lies_along_channels(x, axes):
        values = site.to_channels(site.floats(x), min(axes))
        ones = np.ones((1, length, *[1] * (len(values.shape) - 2)))
        sums = site.add(ConvDescriptor(values.shape, ones.shape, dtype=values.dtype), input=values, filter=ones)
        return site.reshaped(site.binary("div", sums, length) if kind == "mean" else sums, shape)
    images, kernel = _as_images(site, x, sorted(axes))
    if kind == "max":
        return site.reshaped(_largest(site, images, kernel=kernel), shape)
    pooled = site.companion(PoolDescriptor, images, kernel, kind="average" if kind == "mean" else "sum")
    return site.reshaped(pooled, shape)


def _lies_along_channels(x: Any, axes: Collection[int]) -> bool:
    return min(axes) == 1 and str(x.dtype) in ("float32", "float64")


def _as_images(site: Site, x: Any, axes: Sequence[int]) -> tuple[Any, list[int]]:
    """`x` with `axes` among its spatial ones, and the kernel that covers them."""
    if axes[0] > 1 and not varies(x.shape[1]):
        return x, [size if axis in axes else 1 for axis, size in enumerate(x.shape)][2:]
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    outer, kernel = [x.shape[axis] for axis in kept], [x.shape[axis] for axis in axes]
    channels = outer.pop() if outer and not varies(outer[-1]) else 1
    return site.reshaped(site.permuted(x, [*kept, *axes]), (math.prod(outer), channels, *kernel)), kernel
