"""The input gradient under a padding mode: compute it for the padded input, then fold the borders back."""

from __future__ import annotations

import math
from dataclasses import replace

from convplan.codegen.index import Index, ceil_div, clamp, lookup, maximum, minimum, variable
from convplan.codegen.program import (
    IMAGES,
    Buffer,
    Guard,
    Map,
    Program,
    Range,
    block,
    each_item,
    whole,
)
from convplan.codegen.views import View, in_order_of
from convplan.layouts.errors import UnsupportedError
from convplan.layouts.layout import arrange, default_block
from convplan.problem.contraction import Axis, Contraction
from convplan.problem.epilogue import Epilogue
from convplan.problem.roles import blocked_layout

_ROUND_BYTES = 4 << 20  # of padded gradients at a time
_MOST_PADDED = 2**24  # elements, for an image that is nearly all padding
_BAND = 16  # rows that one work item folds


def needs_folding(problem: Contraction) -> bool:
    return problem.is_backward and problem.padding_mode != "zeros"


def unfolded(problem: Contraction) -> Contraction:
    """The gradient of the padded input, a few images at a time. Its borders belong to pixels of the real input."""
    shape = (problem.wide.axes[1].size, *(axis.extent for axis in problem.axes))
    if math.prod(shape) > max(
        _MOST_PADDED, 64 * (problem.wide.elements + problem.narrow.elements) // (problem.batch or 1)
    ):
        raise UnsupportedError(
            f"bwd with padding_mode={problem.padding_mode!r} holds one padded image, and {shape} is far larger than "
            "the tensors; use less padding, or passes=('fwd', 'upd')"
        )
    images = max(1, min(problem.batch, _ROUND_BYTES // (math.prod(shape) * problem.total.size)))
    arrangement = arrange(blocked_layout((images, *shape)), (images, *shape))
    buffer = Buffer("padded_gradient", problem.total, "shared", math.prod(arrangement.physical_shape))
    axes = tuple(axis._replace(wide=axis.extent, pad=0) for axis in problem.axes)
    wide = View(buffer, arrangement.axes)
    return replace(problem, wide=wide, batch=images, axes=axes, padding_mode="zeros", epilogue=Epilogue(problem.total))


def folded(problem: Contraction, inner: Program) -> Program:
    """`inner`, which computes `unfolded(problem)`, then the sum of each pixel's copies."""
    padded, channels = unfolded(problem).wide, problem.wide.axes[1].size
    lane = whole("lane", default_block(channels))
    items = [whole("image", IMAGES), whole("block", ceil_div(channels, lane.count.constant))]
    items.append(whole("band", ceil_div(problem.axes[0].wide, _BAND)))
    image, channel_block, band = (span.variable for span in items)
    channel = channel_block * lane.count + lane.variable
    pixels = [block("pixel 0", problem.axes[0].wide, _BAND, band)]
    pixels += [whole(f"pixel {i}", axis.wide) for i, axis in enumerate(problem.axes) if i]
    copies = [
        _copies(f"copy {i}", axis, pixels[i].variable, problem.padding_mode) for i, axis in enumerate(problem.axes)
    ]
    source = padded.at(image, channel, *(position for _, position in copies))
    source = source.guarded(*(Guard(position, a.extent) for (_, position), a in zip(copies, problem.axes, strict=True)))
    to = problem.wide.at(image, channel, *(pixel.variable for pixel in pixels)).guarded(Guard(channel, channels))
    store = problem.epilogue.store(to, Guard(channel, channels))
    fold = Map(in_order_of(to, [*pixels, lane]), source, store, problem.total, [span for span, _ in copies])
    program = inner.around(after=[each_item("fold", items, [fold])])
    return problem.epilogue.around(replace(program, images_per_round=min(padded.axes[0].size, inner.images_per_round)))


def _copies(name: str, axis: Axis, pixel: Index, mode: str) -> tuple[Range, Index]:
    """The positions along the padded axis that hold a copy of `pixel`."""
    size, own = axis.wide, pixel + axis.pad
    if mode == "circular":
        span = whole(name, (axis.extent - 1 - own % size) // size + 1)
        return span, own % size + span.variable * size
    if mode == "replicate":
        start = maximum(own * minimum(pixel, 1), 0)
        stop = minimum(own + 1 + maximum(pixel + 2 - size, 0) * (axis.extent + abs(axis.pad)), axis.extent)
        span = Range(variable(name, axis.extent), stop - start, start)
        return span, span.variable
    low = clamp(minimum(pixel, axis.pad - pixel + 1), 0, 1)
    high = clamp(minimum(size - 1 - pixel, axis.extent - axis.pad - 2 * (size - 1) + pixel), 0, 1)
    span = Range(variable(name, 3), low + high + 1, 1 - low)
    return span, lookup((0, 0, 2 * size - 2), span.variable) + lookup((-1, 1, -1), span.variable) * pixel + axis.pad
