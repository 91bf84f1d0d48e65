"""Stages that go around any solver's: folding padded borders back, the bias gradient, and an empty batch."""

from __future__ import annotations

import math
from dataclasses import replace

from convplan.codegen.index import Index, ceil_div, clamp, index, lookup, maximum, minimum, unravel, variable
from convplan.codegen.program import (
    IMAGES,
    ITEM,
    Access,
    Buffer,
    Guard,
    Map,
    Program,
    Range,
    Stage,
    Store,
    block,
    each_item,
    whole,
)
from convplan.codegen.views import View, packed
from convplan.contraction import Axis, Contraction
from convplan.epilogue import Epilogue
from convplan.layouts.elements import FLOAT64, INT32
from convplan.layouts.layout import arrange, default_block
from convplan.roles import blocked_layout
from convplan.solvers.walks import in_order_of

_ROUND_BYTES = 4 << 20  # of padded gradients at a time
_BIAS_LANES = 16


def needs_folding(problem: Contraction) -> bool:
    return problem.result == "wide" and problem.padding_mode != "zeros"


def unfolded(problem: Contraction) -> Contraction:
    """The gradient of the padded input, a few images at a time. Its borders belong to pixels of the real input."""
    shape = (problem.wide.axes[1].size, *(axis.extent for axis in problem.axes))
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
    counts = [IMAGES, ceil_div(channels, lane.count.constant), ceil_div(problem.axes[0].wide, 16)]
    image, channel_block, band = unravel(ITEM, counts)
    channel = channel_block * lane.count + lane.variable
    pixels = [block("pixel 0", problem.axes[0].wide, 16, band)]
    pixels += [whole(f"pixel {i}", axis.wide) for i, axis in enumerate(problem.axes) if i]
    copies = [
        _copies(f"copy {i}", axis, pixels[i].variable, problem.padding_mode) for i, axis in enumerate(problem.axes)
    ]
    source = padded.at(image, channel, *(position for _, position in copies))
    source = source.guarded(*(Guard(position, a.extent) for (_, position), a in zip(copies, problem.axes, strict=True)))
    to = problem.wide.at(image, channel, *(pixel.variable for pixel in pixels)).guarded(Guard(channel, channels))
    store = problem.epilogue.store(to, Guard(channel, channels))
    fold = Map(in_order_of(to, [*pixels, lane]), source, store, problem.total, [span for span, _ in copies])
    program = inner.around(after=[Stage("fold", IMAGES * counts[1] * counts[2], [fold])])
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


def bias_gradient(gradient: View, result: Buffer, accumulates: bool, threads: int) -> list[Stage]:
    """Sum the output's gradient over images and pixels, in parts that are then added in a fixed order."""
    total = INT32 if result.element == INT32 else FLOAT64  # memory is the limit, so the wide sum is free
    channels, sizes = gradient.axes[1].size, [axis.size for axis in gradient.axes[2:]]
    along_pixels = gradient.axes[-1].factors[0][1] == 1 and sizes[-1] > 1
    lane, blocks = whole("lane", _BIAS_LANES), channels if along_pixels else ceil_div(channels, _BIAS_LANES)
    part, channel_block = whole("part", ceil_div(4 * threads, blocks)), whole("block", blocks)
    inner = [whole(f"pixel {i}", size) for i, size in enumerate(sizes)]
    pixels, channel = [span.variable for span in inner], channel_block.variable * _BIAS_LANES + lane.variable
    if along_pixels:
        inner[-1] = whole("pixel vector", ceil_div(sizes[-1], _BIAS_LANES))
        pixels[-1], channel = inner[-1].variable * _BIAS_LANES + lane.variable, channel_block.variable
    # Each part takes the same stretch of every image along its first axis, or whole images if there are enough.
    images = whole("image", IMAGES)
    spans, cut = [images, *inner], int(gradient.axes[0].size < part.count.constant)
    first, stop = (spans[cut].count * each // part.count for each in (part.variable, part.variable + 1))
    spans[cut] = Range(spans[cut].variable, stop - first, first)
    source = gradient.at(images.variable, channel, *pixels).guarded(
        Guard(channel, gradient.capacity(1)), Guard(pixels[-1], sizes[-1])
    )
    partial = packed("partial_biases", total, "shared", [part, channel_block, lane])
    to = Access(result, channel).guarded(Guard(channel, channels))
    store = Epilogue(total, accumulates).store(to, Guard(channel, channels))
    spread, summed = ([channel_block], [part, lane]) if along_pixels else ([channel_block, lane], [part])
    return [
        each_item("sum_bias", [part, channel_block], [Map([lane], source, Store(partial), total, spans)], "end"),
        Stage("add_biases", 1, [Map(spread, partial, store, total, summed)], "end"),
    ]


def empty_batch(problem: Contraction) -> Program:
    """With no images there is nothing to write, except a filter gradient of zero."""
    stages = []
    if problem.result == "filter":
        spans = [whole(f"axis {i}", axis.size) for i, axis in enumerate(problem.filter.axes)]
        to = problem.filter.at(*(span.variable for span in spans))
        store = problem.epilogue.store(to, Guard(index(0), 1))
        stages.append(Stage("clear", 1, [Map(in_order_of(to, spans), None, store, problem.total)], "end"))
    return problem.epilogue.around(Program(stages))
