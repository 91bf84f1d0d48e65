"""Reduces an axis whose windows tile the wide tensor, each point in exactly one, to more channels under one tap:

    wide[c, q * taps + t] is channel (t, c) at point q, and filter[k, c, t] is its weight

That fills the lanes where the wide tensor has few channels, as under a kernel as wide as its image or a stem that cuts
an image into patches. The gather and correlate solvers then do the work.
"""

from __future__ import annotations

from dataclasses import replace

from convplan.codegen.cpu.target import CpuTarget
from convplan.layouts.layout import Placement, merged
from convplan.problem.contraction import Axis, Contraction
from convplan.solvers.direct.correlate import Correlate
from convplan.solvers.direct.gather import Gather

_FEW_CHANNELS = 8


def _objection(problem: Contraction) -> str | None:
    axis, channels = problem.axes[-1], problem.wide.axes[1]
    is_tiled = axis.wide == axis.narrow * axis.taps and (axis.narrow == 1 or axis.stride == axis.taps)
    if axis.taps == 1 or axis.dilation > 1 or axis.pad or not is_tiled:
        return "the windows along the last axis overlap, or leave gaps"
    if problem.groups > 1 or channels.size > _FEW_CHANNELS:
        return "it needs one group, and a wide tensor of few channels"
    moved = (channels, problem.wide.axes[-1], problem.filter.axes[1], problem.filter.axes[-1])
    if any(each.halo or _stride(each) is None for each in moved):
        return "a layout cuts those channels or that axis into blocks, or gives it a halo"
    if problem.result == "wide" and (problem.epilogue.is_per_channel or problem.filter.zero_point):
        return "its epilogue differs by channel"
    return None


def _stride(axis: Placement) -> int | None:
    """From one index to the next, if that is the same throughout."""
    for extent, stride in reversed(axis.factors):
        if extent > 1:
            return stride if extent >= axis.size else None
    return 0


def _taps_as_channels(problem: Contraction) -> Contraction:
    if _objection(problem):
        return problem
    axis = problem.axes[-1]
    wide, weights = list(problem.wide.axes), list(problem.filter.axes)
    pixel_stride = _stride(wide[-1]) or 0
    wide[1] = _joined(axis.taps, pixel_stride, wide[1])
    wide[-1] = Placement.plain(axis.narrow, axis.taps * pixel_stride)
    weights[1] = _joined(axis.taps, _stride(weights[-1]) or 0, weights[1])
    weights[-1] = Placement.plain(1, 0)
    return replace(
        problem,
        wide=replace(problem.wide, axes=tuple(wide)),
        filter=replace(problem.filter, axes=tuple(weights)),
        axes=(*problem.axes[:-1], Axis.pointwise(axis.narrow)),
    )


def _joined(taps: int, tap_stride: int, channels: Placement) -> Placement:
    factors = ((taps, tap_stride), (channels.size, _stride(channels) or 0))
    return Placement(taps * channels.size, 0, merged(factors))


class PatchGather(Gather):
    name = "patch_gather"

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(_taps_as_channels(problem), target, threads)
        self._given = problem

    def limitation(self) -> str | None:
        return _objection(self._given)


class PatchCorrelate(Correlate):
    name = "patch_correlate"

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(_taps_as_channels(problem), target, threads)
        self._given = problem

    def limitation(self) -> str | None:
        return _objection(self._given)
