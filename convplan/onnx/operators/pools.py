"""Pooling, and reductions over whole axes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from convplan.frontend.operands import checked_axis, require, require_wide
from convplan.frontend.pools import least, length, pool, reduced
from convplan.network.building.graph import Value
from convplan.onnx.reading.geometry import geometry_of
from convplan.onnx.translating.site import TRANSLATIONS, OnnxSite, translates

_ATTRIBUTES = {"auto_pad", "dilations", "kernel_shape", "pads", "strides"}


@translates("MaxPool")
def _max_pool(site: OnnxSite, x: Any, *, storage_order: int = 0, **attributes: Any) -> Any:
    """`storage_order` concerns only the indices."""
    return pool(site, x, "max", **_windows(x, **attributes))


@translates("AveragePool")
def _average_pool(site: OnnxSite, x: Any, *, count_include_pad: int = 0, **attributes: Any) -> Any:
    return pool(site, x, "average", count_padding=bool(count_include_pad), **_windows(x, **attributes))


@translates("LpPool")
def _lp_pool(site: OnnxSite, x: Any, *, p: int = 2, **attributes: Any) -> Value:
    require_wide(x)
    require(p > 0, "with a positive p")
    powers = _power(site, site.elementwise(x, "abs"), p)
    return _power(site, pool(site, powers, "sum", **_windows(x, **attributes)), 1 / p)


def _power(site: OnnxSite, x: Value, exponent: float) -> Value:
    """`x ** exponent` for any exponent. No element of `x` may be negative."""
    if exponent in (0.5, 1, 2):
        return x if exponent == 1 else site.elementwise(x, "square" if exponent == 2 else "sqrt")
    return site.elementwise(site.binary("mul", site.elementwise(x, "log"), exponent), "exp")


@translates("LRN")
def _local_response(
    site: OnnxSite, x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    def window(squares: Value, axis: int) -> Any:
        return pool(site, squares, "average", kernel=(size, 1), stride=1, padding=[((size - 1) // 2, size // 2), 0])

    require_wide(x)
    require(bias > 0 and alpha >= 0, "with a positive bias and alpha")
    means = site.on_pixels(site.elementwise(x, "square"), 1, window)
    return site.binary("mul", _power(site, site.binary("add", site.binary("mul", means, alpha), bias), -beta), x)


def _windows(x: Any, *, ceil_mode: int = 0, **attributes: Any) -> dict[str, Any]:
    """A pooling node's attributes, as keywords of a `PoolDescriptor`."""
    require(attributes.keys() <= _ATTRIBUTES, "with ONNX's own attributes")
    kernel, shape = attributes["kernel_shape"], (x.shape[0], 1, *x.shape[2:])
    geometry = geometry_of(shape, (1, 1, *kernel), attributes, transposed=False)
    is_explicit = attributes.get("auto_pad", "NOTSET") in ("NOTSET", "")
    keywords = {name: geometry[name] for name in ("stride", "dilation", "padding")}
    return {"kernel": kernel, "ceil_mode": bool(ceil_mode) and is_explicit, **keywords}


def _reduction(
    reduce: Callable[..., Any],
    site: OnnxSite,
    x: Any,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    rank = len(x.shape)
    axes = {checked_axis(axis, rank) for axis in ([] if axes is None else site.integers(axes))}
    if not axes and noop_with_empty_axes:
        if reduce is not length:
            return x
        require_wide(x)
        return site.elementwise(x, "abs")  # only the sum is skipped, and not the square or the root
    axes = axes or set(range(rank))
    found = reduce(site, x, axes)
    return found if keepdims else site.reshaped(found, [size for axis, size in enumerate(x.shape) if axis not in axes])


TRANSLATIONS |= {
    "GlobalAveragePool": lambda site, x: reduced(site, x, range(2, len(x.shape)), "average"),
    "GlobalMaxPool": lambda site, x: reduced(site, x, range(2, len(x.shape)), "max"),
    "ReduceMax": functools.partial(_reduction, functools.partial(reduced, kind="max")),
    "ReduceL2": functools.partial(_reduction, length),
    "ReduceMin": functools.partial(_reduction, least),
    "ReduceMean": functools.partial(_reduction, functools.partial(reduced, kind="average")),
    "ReduceSum": functools.partial(_reduction, functools.partial(reduced, kind="sum")),
}
