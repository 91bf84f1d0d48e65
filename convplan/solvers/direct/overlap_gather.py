"""Reduces a pass that writes a wide tensor of few channels to one that writes each window of the last axis apart:

    window[q, t, c] = sum over k of narrow[k, q] * filter[k, c, t]
    wide[c, p]      = sum of window[q, t, c] over the windows that overlap there, with q * stride + t - pad = p

The taps then fill the lanes, as in an inverse STFT. The gather solver computes the windows, and a stage adds them up.
"""

from __future__ import annotations

import math
from dataclasses import replace

from convplan.codegen.ir.access import Access, Buffer, Guard, Range, block, in_blocks, whole
from convplan.codegen.ir.index import ceil_div, clamp, variable
from convplan.codegen.ir.program import IMAGES, Program, Stage, each_item
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Map
from convplan.codegen.ir.views import View
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.layout import Placement
from convplan.problem.contraction import Axis, Contraction
from convplan.problem.epilogue import Epilogue
from convplan.solvers.common.blocking import images_per_round
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherKnobs
from convplan.solvers.direct.patches import joined_to_channels, objection_to_joining

_ROUND_BYTES = 4 << 20  # bytes of windows in one round, unless one image needs more
_MOST_BYTES = 64 << 20
_FEWEST_TAPS = 16
_RUN = 64  # points of the wide tensor that sum over the same windows
_ITEM_RUNS = 16


class OverlapGather(Gather):
    name, takes_prologue = "overlap_gather", False
    free_knobs = ()

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(problem if _objection(problem) else _for_windows(problem), target, threads)
        self._given = problem

    def limitation(self) -> str | None:
        return _objection(self._given)

    def estimate(self, knobs: GatherKnobs) -> Estimate:
        child, windows = super().estimate(knobs), self.problem.wide
        how = "scattered" if self._given.wide.axes[1].size > 1 else "straight"
        adding = self.costs.copy(windows.elements, self.lanes, how)
        adding += self.costs.fetch(windows.bytes, windows.bytes) + self.costs.barrier(child.threads)
        return child._replace(copying=child.copying + adding).times(self._given.batch / self.problem.batch)

    def lower(self, knobs: GatherKnobs) -> Program:
        program = super().lower(knobs).around(after=[_add_windows(self._given, self.problem.wide)])
        return self._given.epilogue.around(program.in_rounds_of(self.problem.batch))

    def reasons(self, knobs: GatherKnobs) -> list[str]:
        return [*super().reasons(knobs), "windows: each is computed apart, and then they are added where they overlap"]


def _objection(problem: Contraction) -> str | None:
    axis = problem.axes[-1]
    if not problem.is_backward:
        return "it serves bwd, and fwd of a transposed layer"
    if axis.taps < _FEWEST_TAPS or axis.dilation > 1:
        return f"the last axis needs {_FEWEST_TAPS} taps or more, side by side"
    if problem.epilogue.batch_stats:
        return "it keeps no batch statistics"
    if typical(_image_bytes(problem)) > _MOST_BYTES:
        return "one image's windows would take too much memory"
    return objection_to_joining(problem, problem.filter)


def _window_sizes(problem: Contraction) -> list[int]:
    """The shape of one image's windows: the points along each axis, then the elements of a window."""
    *others, last = problem.axes
    return [*(axis.wide for axis in others), last.narrow, last.taps * problem.wide.axes[1].size]


def _image_bytes(problem: Contraction) -> int:
    return math.prod(_window_sizes(problem)) * problem.total.size


def _for_windows(problem: Contraction) -> Contraction:
    """The child problem, which computes the windows of a few images at a time, each in one run of memory."""
    images = min(typical(problem.batch), images_per_round(_image_bytes(problem), _ROUND_BYTES))
    sizes = [images, *_window_sizes(problem)]
    batch, *points, channels = (Placement.plain(size, math.prod(sizes[i + 1 :])) for i, size in enumerate(sizes))
    last = problem.axes[-1]
    return replace(
        problem,
        wide=View(Buffer("windows", problem.total, "shared", math.prod(sizes)), (batch, channels, *points)),
        filter=joined_to_channels(problem.filter, last.taps),
        batch=images,
        axes=(*problem.axes[:-1], Axis.pointwise(last.narrow)),
        epilogue=Epilogue(problem.total),
    )


def _add_windows(problem: Contraction, windows: View) -> Stage:
    *others, axis = problem.axes
    channels = problem.wide.axes[1].size
    image, channel = whole("image", IMAGES), whole("channel", channels)
    lines = [whole(f"pixel {i}", other.wide) for i, other in enumerate(others)]
    line = [span.variable for span in lines]
    stretch, run = in_blocks("run", ceil_div(axis.wide, _RUN), _ITEM_RUNS)
    point = block("point", axis.wide, _RUN, run.variable)

    # Every window that meets the run is visited, and a guard drops the points that it does not reach.
    start = run.variable * _RUN + axis.pad
    first = clamp((start - axis.taps) // axis.stride + 1, 0, axis.narrow)
    stop = clamp((start + _RUN - 1) // axis.stride + 1, 0, axis.narrow)
    window = Range(variable("window", axis.narrow), stop - first, first)
    tap = point.variable + axis.pad - window.variable * axis.stride
    origin = windows.at(image.variable, 0, *line, window.variable)
    source = Access(origin.buffer, origin.offset + tap * channels + channel.variable).guarded(Guard(tap, axis.taps))

    to = problem.wide.at(image.variable, channel.variable, *line, point.variable)
    store = problem.epilogue.store(to, Guard(channel.variable, channels), channel.variable)
    total = Map([run, channel, point], source, store, problem.total, [window])
    return each_item("add_windows", [image, *lines, stretch], [total])
