"""Pooling, and reductions over whole axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.frontend.operands import Quantised, require, require_wide
from convplan.frontend.site import Site
from convplan.network.building.arithmetic import working_type
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor


def pool(site: Site, x: Any, kind: str, **windows: Any) -> Any:
    """Pooling of the kind "max", "average" or "sum". `windows` are the other keywords of a `PoolDescriptor`."""
    if kind != "max":
        return site.companion(PoolDescriptor, x, kind=kind, **windows)
    if site.is_trained and (each_axis := _along_each_axis(x, windows)):
        return functools.reduce(lambda y, along: site.selected(PoolDescriptor, y, **along), each_axis, x)
    # The largest byte stands for the largest value, unless the scale is negative.
    is_reversed = isinstance(x, Quantised) and (x.scale <= 0).any()
    return site.selected(PoolDescriptor, site.floats(x) if is_reversed else x, **windows)


def _along_each_axis(x: Any, windows: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A wide max pool as one pool for each axis, if recording the winners then takes far fewer taps. Else empty.

    The last axis comes first, so the same element wins a tie.
    """
    whole = PoolDescriptor(x.shape, **windows)
    if varies(*whole.kernel) or math.prod(whole.kernel) <= 2 * math.prod(whole.stride) * sum(whole.kernel):
        return []
    found = []
    for axis in reversed(range(len(whole.kernel))):
        along: dict[str, Any] = {"ceil_mode": whole.ceil_mode}
        for name, idle in {"kernel": 1, "stride": 1, "dilation": 1, "padding": (0, 0)}.items():
            along[name] = [each if place == axis else idle for place, each in enumerate(getattr(whole, name))]
        found.append(along)
    return found


def reduced(site: Site, x: Any, axes: Collection[int], kind: str = "average") -> Any:
    """The "average", "max" or "sum" over `axes`. The result keeps those axes, with one element each."""
    require(axes, "over at least one axis")
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if kind != "max" and can_sum_channels(x, axes):
        ones = np.ones((1, x.shape[1], *[1] * (len(x.shape) - 2)))
        total = site.add(ConvDescriptor(x.shape, ones.shape, dtype=x.dtype), input=site.floats(x), filter=ones)
        return site.binary("div", total, x.shape[1]) if kind == "average" else total  # exact for whole numbers
    images, kernel = _as_images(site, x, sorted(axes))
    return site.reshaped(pool(site, images, kind, kernel=kernel), shape)


def least(site: Site, x: Any, axes: Collection[int]) -> Any:
    """The minimum over `axes`, which the result keeps."""
    return site.elementwise(reduced(site, site.elementwise(x, "neg"), axes, "max"), "neg")


def length(site: Site, x: Any, axes: Collection[int]) -> Any:
    """The L2 norm over `axes`, which the result keeps."""
    require_wide(x)
    return site.elementwise(reduced(site, site.elementwise(x, "square"), axes, "sum"), "sqrt")


def can_sum_channels(x: Any, axes: Collection[int]) -> bool:
    """Whether a 1x1 convolution can do this reduction, which is then over the channels alone."""
    return set(axes) == {1} and not varies(x.shape[1]) and str(x.dtype) == working_type(x)


def _as_images(site: Site, x: Any, axes: Sequence[int]) -> tuple[Any, list[int]]:
    """A view of `x` in which `axes` are spatial, and the pooling kernel that covers them."""
    if axes[0] > 1 and not varies(x.shape[1]):
        return x, [size if axis in axes else 1 for axis, size in enumerate(x.shape)][2:]
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    outer, kernel = [x.shape[axis] for axis in kept], [x.shape[axis] for axis in axes]
    channels = outer.pop() if outer and not varies(outer[-1]) else 1
    return site.reshaped(site.permuted(x, [*kept, *axes]), (math.prod(outer), channels, *kernel)), kernel
