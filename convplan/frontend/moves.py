"""Operators that only move elements: concatenation, slicing, gathering, padding and pixel shuffles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import is_sure, larger, smaller, varies
from convplan.frontend.operands import Filled, Quantised, checked_axis, require, require_fixed
from convplan.frontend.site import Site
from convplan.layouts.errors import DescriptorError
from convplan.memory.arrays import Array
from convplan.network.building.graph import Value
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.companions.resize import TabledResize
from convplan.problem.descriptor import BYTES

Padding = Sequence[tuple[int, int]]  # before and after each axis. A negative number crops


def depth_to_space(site: Site, x: Any, block: int, channels_outermost: bool = True) -> Any:
    """Spread channels over blocks of pixels. The default order is that of PyTorch's `pixel_shuffle`."""
    batch, depth, height, width = x.shape
    require_fixed(depth)
    channels = depth // block**2
    apart = (channels, block, block) if channels_outermost else (block, block, channels)
    order = (0, 1, 4, 2, 5, 3) if channels_outermost else (0, 3, 4, 1, 5, 2)
    moved = site.permuted(site.reshaped(x, (batch, *apart, height, width)), order)
    return site.reshaped(moved, (batch, channels, height * block, width * block))


def space_to_depth(site: Site, x: Any, block: int, channels_outermost: bool = True) -> Any:
    """The inverse of `depth_to_space`."""
    batch, channels, height, width = x.shape
    apart = site.reshaped(x, (batch, channels, height // block, block, width // block, block))
    moved = site.permuted(apart, (0, 1, 3, 5, 2, 4) if channels_outermost else (0, 3, 5, 1, 2, 4))
    return site.reshaped(moved, (batch, channels * block**2, height // block, width // block))


def concat(site: Site, members: Sequence[Any], axis: int = 0) -> Any:
    axis = checked_axis(axis, len(members[0].shape))
    if len({(each.shape[:axis], each.shape[axis + 1 :]) for each in members}) > 1:
        raise DescriptorError(f"the shapes {[each.shape for each in members]} differ in more than axis {axis}")
    members = [each for each in members if each.shape[axis] != 0] or members
    first = members[0]
    if all(isinstance(each, Quantised) and each.is_stored_as(first.scale, first.zero_point) for each in members):
        return replace(first, stored=concat(site, [each.stored for each in members], axis))
    lengths = [each.shape[axis] for each in members]
    if varies(*lengths):  # a graph joins only fixed channels, so pad each member to the whole length and add them
        starts = itertools.accumulate(lengths, initial=0)
        pads = [(start, sum(lengths) - start - length) for start, length in zip(starts, lengths, strict=False)]
        pairs = list(zip(members, pads, strict=True))
        pairs = [(each, pair) for each, pair in pairs if not _is_zeros(each)] or pairs  # the padding stands for those
        terms = [_padded_along(site, site.tensor(each), axis, pair) for each, pair in pairs]
        return functools.reduce(functools.partial(site.binary, "add"), terms)
    joined = site.graph.concat([site.to_channels(site.tensor(each), axis) for each in members], name=site.op.name)
    return site.from_channels(joined, axis)


def _is_zeros(x: Any) -> bool:
    numbers = x.number if isinstance(x, Filled) else x
    return isinstance(numbers, np.ndarray) and not numbers.any()


def split(site: Site, x: Any, axis: int, lengths: Sequence[int]) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [sliced(site, x, axis, start, stop) for start, stop in edges]


def clipped_index(index: int, size: int) -> int:
    """A slice's start or stop as Python reads it: a negative one counts from the end, and none lies outside."""
    return smaller(larger(index + size, 0) if index < 0 else index, size)


def sliced(site: Site, x: Any, axis: int, start: int, stop: int, step: int = 1) -> Any:
    """`x[start:stop:step]` along an axis. The bounds lie within the axis, and the step is positive."""
    size, is_bytes = x.shape[axis], isinstance(x, Quantised) or "int" in str(x.dtype)
    require(start < stop, "where its result is not empty")
    if (start, stop) != (0, size):
        may_be_heads = isinstance(x, Value) and axis > 1 and not varies(size, start, stop)
        if may_be_heads and (heads := site.graph._heads(site.to_channels(x, axis), start, stop)):
            x = site.from_channels(heads, axis)
        elif varies(size, start, stop) or (axis > 1 and not is_bytes):
            x = _padded_along(site, x, axis, (-start, stop - size))
        else:
            part = site.moved(site.to_channels(x, axis), lambda value: site.graph.channels(value, start, stop))
            x = site.from_channels(part, axis)
    return x if step == 1 else site.on_pixels(x, axis, functools.partial(_every_nth, site, step))


def _every_nth(site: Site, step: int, x: Any, axis: int) -> Any:
    return site.selected(PoolDescriptor, x, 1, stride=[step if each == axis else 1 for each in range(2, len(x.shape))])


def gathered(site: Site, x: Any, axis: int, places: Array) -> Any:
    """The elements at constant `places` along an axis. This operator has no backward pass."""
    require(len(places), "where its result is not empty")

    def pick(value: Value, axis: int) -> Value:
        desc = TabledResize.along(axis, value.shape, len(places), terms=0, dtype=value.dtype)
        return site.add(desc, input=value, positions=places)

    return site.moved(x, lambda value: site.on_pixels(value, axis, pick))


def filled_around(site: Site, x: Any, padding: Padding, fill: float) -> Any:
    """Pad with a constant, or crop."""
    if not any(map(any, padding)):
        return x
    if str(x.dtype) in BYTES:  # a graph pads bytes with their zero point, so `fill` is passed as one
        return padded(site, Quantised(x, np.ones((), np.float32), np.array(fill, x.dtype)), padding).stored
    if not fill:
        return padded(site, x, padding)
    x, padding = cropped_first(site, x, padding)
    lengths = [size if any(pair) else 1 for size, pair in zip(x.shape, padding, strict=True)]
    require_fixed(*lengths, *itertools.chain(*padding))
    border = site.graph.constant(np.pad(np.zeros(lengths), padding, constant_values=fill), x.dtype)
    return site.binary("add", padded(site, x, padding), border)


def cropped_first(site: Site, x: Any, padding: Padding) -> tuple[Any, Padding]:
    """`x` cropped by the negative entries of `padding`, and the padding that remains to be added."""
    cropped = padded(site, x, [(smaller(low, 0), smaller(high, 0)) for low, high in padding])
    return cropped, [(larger(low, 0), larger(high, 0)) for low, high in padding]


def padded(site: Site, x: Any, padding: Padding, mode: str = "zeros") -> Any:
    """Pad or crop any axes. `mode` is a `ConvDescriptor`'s padding mode."""
    fits = mode in ("zeros", "replicate") or all(
        is_sure(each < size) for size, pair in zip(x.shape, padding, strict=True) for each in pair
    )
    if fits and any(map(any, padding)) and not any(map(any, padding[:2])) and not varies(x.shape[1]):
        return _with_padded_pixels(site, x, padding[2:], mode)
    for axis, pair in enumerate(padding):
        if any(pair) and fits:
            x = _padded_along(site, x, axis, pair, mode)
        elif any(pair):  # a layer reflects or wraps only once
            require(not varies(x.shape[axis], *pair), "where the padding is narrower than an axis that changes")
            places = np.pad(np.arange(x.shape[axis]), pair, "reflect" if mode == "reflect" else "wrap")
            x = gathered(site, x, axis, places)
    return x


def _padded_along(site: Site, x: Any, axis: int, pair: tuple[int, int], mode: str = "zeros") -> Any:
    def pad(images: Any, axis: int) -> Any:
        padding = [pair if each == axis else (0, 0) for each in range(2, len(images.shape))]
        return _with_padded_pixels(site, images, padding, mode)

    return site.on_pixels(x, axis, pad)


def _with_padded_pixels(site: Site, x: Any, padding: Padding, mode: str) -> Any:
    zero_point = 0 if str(x.dtype) in BYTES else None
    if isinstance(x, Quantised) and x.is_plain:
        zero_point = x.zero_point.item()
    pad = functools.partial(site.graph.pad, padding=padding, mode=mode, name=site.op.name, zero_point=zero_point)
    return site.moved(x, pad)
