"""Reduces an axis whose windows tile the wide tensor, each point in exactly one, to more channels under one tap:

    wide[c, q * taps + t] is channel (t, c) at point q, and filter[k, c, t] is its weight

That fills the lanes where the wide tensor has few channels, as under a kernel as wide as its image or a stem that cuts
an image into patches. The gather and correlate solvers then do the work.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from convplan.codegen.ir.sizes import is_sure
from convplan.codegen.ir.views import View
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.layout import Placement, merged
from convplan.problem.contraction import Axis, Contraction
from convplan.solvers.base import CpuSolver
from convplan.solvers.direct.correlate import Correlate
from convplan.solvers.direct.gather import Gather

_FEW_CHANNELS = 8


def _objection(problem: Contraction) -> str | None:
    axis = problem.axes[-1]
    is_tiled = axis.wide == axis.narrow * axis.taps and (axis.narrow == 1 or axis.stride == axis.taps)
    if axis.taps == 1 or axis.dilation > 1 or axis.pad or not is_tiled:
        return "the windows along the last axis overlap, or leave gaps"
    if problem.is_backward and problem.epilogue.is_per_channel:
        return "its epilogue differs by channel"
    return objection_to_joining(problem, problem.wide, problem.filter)


def objection_to_joining(problem: Contraction, *views: View) -> str | None:
    """The reason why the last axis of these tensors cannot become part of their channels, or None."""
    if problem.groups > 1 or problem.wide.axes[1].size > _FEW_CHANNELS:
        return "it needs one group, and a wide tensor of few channels"
    if any(each.halo or _stride(each) is None for view in views for each in (view.axes[1], view.axes[-1])):
        return "a layout cuts those channels or that axis into blocks, or gives it a halo"
    if problem.is_backward and problem.filter.zero_point:
        return "the filter's zero point differs by channel"
    return None


def _stride(axis: Placement) -> int | None:
    """The stride from one index of an axis to the next, or None if it is not the same throughout."""
    for extent, stride in reversed(axis.factors):
        if extent != 1:
            return stride if is_sure(extent >= axis.size) else None
    return 0


def _taps_as_channels(problem: Contraction) -> Contraction:
    axis = problem.axes[-1]
    return replace(
        problem,
        wide=joined_to_channels(problem.wide, axis.taps),
        filter=joined_to_channels(problem.filter, axis.taps),
        axes=(*problem.axes[:-1], Axis.pointwise(axis.narrow)),
    )


def joined_to_channels(view: View, taps: int) -> View:
    """`view` with each run of `taps` points along the last axis as one point, whose channels are (tap, channel)."""
    first, channels, *between, last = view.axes
    stride = _stride(last) or 0
    factors = ((taps, stride), (channels.size, _stride(channels) or 0))
    joined = Placement(taps * channels.size, 0, merged(factors))
    return replace(view, axes=(first, joined, *between, Placement.plain(last.size // taps, taps * stride)))


class _Patches(CpuSolver[Any]):
    """Hands the restated problem to the direct solver that follows this class among a solver's bases."""

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        self._declined = _objection(problem)
        super().__init__(problem if self._declined else _taps_as_channels(problem), target, threads)

    def limitation(self) -> str | None:
        return self._declined


class PatchGather(_Patches, Gather):
    name, takes_prologue = "patch_gather", False


class PatchCorrelate(_Patches, Correlate):
    name = "patch_correlate"
