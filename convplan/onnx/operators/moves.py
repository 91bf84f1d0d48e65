"""Operators that only move elements: reshapes, transposes, joins, cuts and padding."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.sizes import is_sure, larger, may_be, smaller, varies
from convplan.memory.arrays import Array
from convplan.network.building.graph import Value
from convplan.onnx.translating.operands import Quantised, checked_axis, require, require_fixed, sliced_places
from convplan.onnx.translating.site import Site, broadcast_shape, translates
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.companions.resize import TabledResize
from convplan.problem.descriptor import BYTES

_PADDING_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@translates("Reshape")
def _reshape(site: Site, x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    sizes = site.integers(shape)
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        place = sizes.index(-1)
        sizes[place] = math.prod(x.shape) // math.prod(sizes[:place] + sizes[place + 1 :])
    return site.reshaped(x, sizes)


@translates("Flatten")
def _flatten(site: Site, x: Any, *, axis: int = 1) -> Any:
    axis = axis if axis == len(x.shape) else checked_axis(axis, len(x.shape))
    return site.reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@translates("Squeeze")
def _squeeze(site: Site, x: Any, axes: Any = None) -> Any:
    given = [] if axes is None else site.integers(axes)
    dropped = {checked_axis(axis, len(x.shape)) for axis in given}
    if not given:
        require_fixed(*(size for size in x.shape if may_be(size <= 1)))
        dropped = {axis for axis, size in enumerate(x.shape) if size == 1}
    return site.reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@translates("Unsqueeze")
def _unsqueeze(site: Site, x: Any, axes: Any) -> Any:
    given, shape = site.integers(axes), list(x.shape)
    for axis in sorted(checked_axis(axis, len(shape) + len(given)) for axis in given):
        shape.insert(axis, 1)
    return site.reshaped(x, shape)


@translates("Transpose")
def _transpose(site: Site, x: Any, *, perm: Sequence[int] | None = None) -> Any:
    return site.permuted(x, range(len(x.shape))[::-1] if perm is None else perm)


@translates("Expand")
def _expand(site: Site, x: Any, shape: Any) -> Any:
    return site.expanded(x, broadcast_shape(x.shape, site.integers(shape)))


@translates("DepthToSpace")
def _depth_to_space(site: Site, x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, depth, height, width = x.shape
    require_fixed(depth)
    channels = depth // blocksize**2
    apart, order = {
        "DCR": ((blocksize, blocksize, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, blocksize, blocksize), (0, 1, 4, 2, 5, 3)),
    }[mode]
    moved = site.permuted(site.reshaped(x, (batch, *apart, height, width)), order)
    return site.reshaped(moved, (batch, channels, height * blocksize, width * blocksize))


@translates("SpaceToDepth")
def _space_to_depth(site: Site, x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.shape
    apart = site.reshaped(x, (batch, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    moved = site.permuted(apart, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
    return site.reshaped(moved, (batch, channels * blocksize**2, height // blocksize, width // blocksize))


def concat(site: Site, *members: Any, axis: int) -> Any:
    axis = checked_axis(axis, len(members[0].shape))
    if len({(each.shape[:axis], each.shape[axis + 1 :]) for each in members}) > 1:
        raise ValueError(f"the shapes {[each.shape for each in members]} differ in more than axis {axis}")
    members = tuple(each for each in members if each.shape[axis] != 0) or members
    first = members[0]
    if all(isinstance(each, Quantised) and each.is_stored_as(first.scale, first.zero_point) for each in members):
        return replace(first, stored=concat(site, *(each.stored for each in members), axis=axis))
    values, lengths = [site.tensor(each) for each in members], [each.shape[axis] for each in members]
    if varies(*lengths):  # channels must be fixed, so each is padded to the whole length, and those are added
        starts = itertools.accumulate(lengths, initial=0)
        pads = [(start, sum(lengths) - start - length) for start, length in zip(starts, lengths, strict=False)]
        padded = [_padded_along(site, each, axis, pair) for each, pair in zip(values, pads, strict=True)]
        return functools.reduce(functools.partial(site.binary, "add"), padded)
    return site.from_channels(
        site.graph.concat([site.to_channels(each, axis) for each in values], name=site.op.name), axis
    )


@translates("Split")
def _split(site: Site, x: Any, split: Any = None, *, axis: int = 0, num_outputs: int | None = None) -> list[Any]:
    axis, count = checked_axis(axis, len(x.shape)), len(site.op.outputs)
    most = ceil_div(x.shape[axis], count)
    lengths = [most] * (count - 1) + [x.shape[axis] - most * (count - 1)] if split is None else site.integers(split)
    if sum(lengths) != x.shape[axis] or len(lengths) != count:
        raise ValueError(f"an axis of {x.shape[axis]} cannot be split into {lengths} for {count} outputs")
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [_cut(site, x, axis, start, stop) for start, stop in edges]


@translates("Slice")
def _slice(site: Site, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, ends = site.integers(starts), site.integers(ends)
    axes = range(len(starts)) if axes is None else site.integers(axes)
    steps = [1] * len(starts) if steps is None else site.integers(steps)
    for axis, start, stop, step in zip(axes, starts, ends, steps, strict=True):
        axis = checked_axis(axis, len(x.shape))
        size = x.shape[axis]
        if step < 0 or (step > 1 and axis < 2):
            require_fixed(size, start, stop, step)
            x = picked(site, x, axis, sliced_places(size, start, stop, step))
            continue
        start, stop = (each + size if each < 0 else each for each in (start, stop))
        x = _cut(site, x, axis, *(smaller(larger(each, 0), size) for each in (start, stop)))
        if step != 1:
            x = site.on_pixels(x, axis, functools.partial(_every_nth, site, step))
    return x


def _cut(site: Site, x: Any, axis: int, start: int, stop: int) -> Any:
    size = x.shape[axis]
    require(start < stop, "where its result is not empty")
    if (start, stop) == (0, size):
        return x
    is_bytes = isinstance(x, Quantised) or "int" in str(x.dtype)
    if varies(size, start, stop) or (axis > 1 and not is_bytes):
        return _padded_along(site, x, axis, (-start, stop - size))
    part = site.moved(site.to_channels(x, axis), lambda value: site.graph.channels(value, start, stop))
    return site.from_channels(part, axis)


def _every_nth(site: Site, step: int, x: Any, axis: int) -> Any:
    strides = [step if each == axis else 1 for each in range(2, len(x.shape))]
    return site.moved(
        x, lambda value: site.add(PoolDescriptor(value.shape, 1, stride=strides, dtype=value.dtype), input=value)
    )


@translates("Gather")
def _gather(site: Site, x: Any, indices: Any, *, axis: int = 0) -> Any:
    axis, places = checked_axis(axis, len(x.shape)), site.constant(indices)
    size = x.shape[axis]
    require_fixed(size)
    if not ((-size <= places) & (places < size)).all():
        raise ValueError(f"an index lies outside an axis of {size}")
    return site.reshaped(
        picked(site, x, axis, places.ravel() % size), (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
    )


def picked(site: Site, x: Any, axis: int, places: Array) -> Any:
    """The elements at these places along an axis."""
    require(len(places), "where its result is not empty")

    def pick(value: Value, axis: int) -> Value:
        desc = TabledResize.along(axis, value.shape, len(places), terms=0, dtype=value.dtype)
        return site.add(desc, input=value, positions=places)

    return site.moved(x, lambda value: site.on_pixels(value, axis, pick))


@translates("Pad")
def _pad(site: Site, x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    rank, pads = len(x.shape), site.integers(pads)
    axes = range(rank) if axes is None else [checked_axis(axis, rank) for axis in site.integers(axes)]
    padding = [(0, 0)] * rank
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        padding[axis] = low, high
    x = _padded(site, x, [(smaller(low, 0), smaller(high, 0)) for low, high in padding], "constant")
    padding = [(larger(low, 0), larger(high, 0)) for low, high in padding]
    if mode != "constant":
        return _padded(site, x, padding, mode)
    return filled_around(site, x, padding, 0 if value is None else site.number(value))


def filled_around(site: Site, x: Any, padding: Sequence[tuple[int, int]], fill: float) -> Any:
    if not any(map(any, padding)):
        return x
    if str(x.dtype) in BYTES:  # which are padded with their zero point
        return _padded(site, Quantised(x, np.ones((), np.float32), np.array(fill, x.dtype)), padding, "constant").stored
    padded = _padded(site, x, padding, "constant")
    if not fill:
        return padded
    lengths = [size if any(pair) else 1 for size, pair in zip(x.shape, padding, strict=True)]
    require_fixed(*lengths, *itertools.chain(*padding))
    return site.binary("add", padded, np.pad(np.zeros(lengths, x.dtype), padding, constant_values=fill))


def _padded(site: Site, x: Any, padding: Sequence[tuple[int, int]], mode: str) -> Any:
    fits = mode == "constant" or all(
        is_sure(each < size) for size, pair in zip(x.shape, padding, strict=True) for each in pair
    )
    if fits and any(map(any, padding)) and not any(map(any, padding[:2])) and not varies(x.shape[1]):
        return _with_padded_pixels(site, x, padding[2:], mode)
    for axis, pair in enumerate(padding):
        if any(pair) and fits:
            x = _padded_along(site, x, axis, pair, mode)
        elif any(pair):
            require(not varies(x.shape[axis], *pair), "where the padding is narrower than an axis that changes")
            x = picked(site, x, axis, np.pad(np.arange(x.shape[axis]), pair, mode))  # type: ignore[call-overload]
    return x


def _padded_along(site: Site, x: Any, axis: int, pair: tuple[int, int], mode: str = "constant") -> Any:
    def pad(images: Any, axis: int) -> Any:
        return _with_padded_pixels(
            site, images, [pair if each == axis else 0 for each in range(2, len(images.shape))], mode
        )

    return site.on_pixels(x, axis, pad)


def _with_padded_pixels(site: Site, x: Any, padding: Any, mode: str) -> Any:
    keywords: dict[str, Any] = {"mode": _PADDING_MODES[mode], "name": site.op.name}
    if isinstance(x, Quantised) and x.is_plain:
        keywords["zero_point"] = x.zero_point.item()
    elif str(x.dtype) in BYTES:
        keywords["zero_point"] = 0
    return site.moved(x, lambda value: site.graph.pad(value, padding, **keywords))
