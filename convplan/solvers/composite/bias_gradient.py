"""Results that need no products: the bias gradient, and everything for an empty batch."""

from __future__ import annotations

from convplan.codegen.index import ceil_div, index
from convplan.codegen.program import (
    IMAGES,
    Access,
    Buffer,
    Guard,
    Map,
    Program,
    Stage,
    Store,
    each_item,
    share,
    whole,
)
from convplan.codegen.views import View, in_order_of, packed
from convplan.layouts.elements import FLOAT64, INT32
from convplan.problem.contraction import Contraction
from convplan.problem.epilogue import Epilogue

_BIAS_LANES = 16


def bias_gradient(gradient: View, result: Buffer, accumulates: bool, threads: int) -> list[Stage]:
    """Sum the output's gradient over images and pixels, in parts that are then added in a fixed order."""
    total = INT32 if result.element == INT32 else FLOAT64  # memory is the limit, so the wide sum is free
    channels, sizes = gradient.axes[1].size, [axis.size for axis in gradient.axes[2:]]
    along_pixels = gradient.axes[-1].stride == 1 and sizes[-1] > 1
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
    spans[cut] = share("stretch", spans[cut].count, part)._replace(variable=spans[cut].variable)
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
