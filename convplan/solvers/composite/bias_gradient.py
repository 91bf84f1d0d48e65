"""Reduces a filter gradient with a bias to one without, which a child plan computes, followed by

bias_gradient[k] = sum over images n and pixels q of output_gradient[n, k, q]
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from convplan.codegen.ir.access import Access, Buffer, Guard, Store, share, whole
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.program import IMAGES, Program, Stage, each_item
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Map
from convplan.codegen.ir.views import View, packed
from convplan.codegen.targets import Target
from convplan.codegen.targets.gpu import GpuTarget
from convplan.layouts.elements import FLOAT64, INT32
from convplan.problem.contraction import Contraction
from convplan.problem.epilogue import Epilogue
from convplan.problem.passes import STANDARD_THREADS
from convplan.solvers.composite.base import Composite

_BIAS_LANES = 16


class WithBiasGradient(Composite):
    problem: Contraction

    @classmethod
    def serves(cls, problem: object, target: Target) -> bool:
        return isinstance(problem, Contraction) and problem.bias_gradient is not None

    @classmethod
    def child_problem(cls, problem: Contraction) -> Contraction:
        return replace(problem, bias_gradient=None)

    def lower(self, knobs: Any) -> Program:
        problem = self.problem
        assert problem.bias_gradient
        gradient = problem.wide if problem.transposed else problem.narrow
        if isinstance(self.target, GpuTarget):
            workers = self.target.multiprocessors
        else:
            workers = STANDARD_THREADS if problem.reproducible else getattr(knobs, "threads", 1)
        stages = _channel_sums(gradient, problem.bias_gradient, problem.epilogue.accumulates, workers)
        return self.child.lower(knobs).around(after=stages)


def _channel_sums(gradient: View, result: Buffer, accumulates: bool, threads: int) -> list[Stage]:
    """Sum the output's gradient over images and pixels, in parts that are then added in a fixed order."""
    total = INT32 if result.element == INT32 else FLOAT64  # memory is the limit, so the wide sum is free
    channels = gradient.axes[1].size
    sizes = [axis.size for axis in gradient.axes[2:]]

    # The lanes run along whichever is contiguous: the last axis of pixels, or the channels.
    along_pixels = gradient.axes[-1].stride == 1 and typical(sizes[-1]) > 1
    blocks = channels if along_pixels else ceil_div(channels, _BIAS_LANES)
    lane = whole("lane", _BIAS_LANES)
    channel_block = whole("block", blocks)
    part = whole("part", ceil_div(4 * threads, blocks))
    pixel_spans = [whole(f"pixel {i}", size) for i, size in enumerate(sizes)]
    pixels = [span.variable for span in pixel_spans]
    if along_pixels:
        pixel_spans[-1] = whole("pixel vector", ceil_div(sizes[-1], _BIAS_LANES))
        pixels[-1] = pixel_spans[-1].variable * _BIAS_LANES + lane.variable
        channel = channel_block.variable
        kept, added = [channel_block], [part, lane]
    else:
        channel = channel_block.variable * _BIAS_LANES + lane.variable
        kept, added = [channel_block, lane], [part]

    # Each part takes whole images if there are enough, or else the same stretch of every image's first axis.
    images = whole("image", IMAGES)
    spans = [images, *pixel_spans]
    cut = 0 if typical(gradient.axes[0].size) >= part.count.constant else 1
    spans[cut] = share("stretch", spans[cut].count, part)._replace(variable=spans[cut].variable)

    source = gradient.at(images.variable, channel, *pixels)
    source = source.guarded(Guard(channel, gradient.capacity(1)), Guard(pixels[-1], sizes[-1]))
    partial = packed("partial_biases", total, "shared", [part, channel_block, lane])
    exists = Guard(channel, channels)
    store = Epilogue(total, accumulates).store(Access(result, channel).guarded(exists), exists)
    return [
        each_item("sum_bias", [part, channel_block], [Map([lane], source, Store(partial), total, spans)], "end"),
        Stage("add_biases", 1, [Map(kept, partial, store, total, added)], "end"),
    ]
