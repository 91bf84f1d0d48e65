"""Reduces a matrix product on operands such as NCHW to one on channels-last copies, which are read in whole vectors."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from convplan.codegen.cuda.copies import copy_sweep
from convplan.codegen.ir.access import Buffer
from convplan.codegen.ir.program import IMAGES, Program, Stage
from convplan.codegen.ir.sizes import is_sure
from convplan.codegen.ir.views import View
from convplan.codegen.targets.gpu import GpuTarget, lanes_for
from convplan.layouts.layout import ACTIVATION, Layout, arrange, axis_letters, default_block
from convplan.problem.contraction import Contraction
from convplan.problem.roles import gpu_channels
from convplan.solvers.composite.base import Wrapper
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.gpu.implicit_gemm import ImplicitGemm
from convplan.solvers.gpu.rates import LAUNCH_CYCLES, rates_of

_MOST_BYTES = 4 << 30  # the most for one copy
_FEWEST_BYTES = 8  # in an access that is worth making in place


def repacked_if_needed(solver: ImplicitGemm) -> Wrapper | ImplicitGemm:
    problem = solver.problem
    names = [name for name in ("wide", "narrow", "filter") if name != problem.result and _gains(problem, name)]
    return Repacked(solver, names) if names else solver


class Repacked(Wrapper):
    problem: Contraction
    target: GpuTarget

    def __init__(self, solver: ImplicitGemm, names: list[str]) -> None:
        """`names` are the problem's tensors to copy: "wide", "narrow" or "filter"."""
        self.copies = {name: _channels_last(name, getattr(solver.problem, name)) for name in names}
        changes: dict[str, Any] = dict(self.copies)
        super().__init__(solver.problem, ImplicitGemm(replace(solver.problem, **changes), solver.target, 1))

    def lower(self, knobs: Any) -> Program:
        stages = []
        for name, copy in self.copies.items():
            images = None if name == "filter" else IMAGES
            sweep = copy_sweep(getattr(self.problem, name), copy, copy.element, images=images)
            stages.append(Stage(f"repack_{name}", 1, [sweep]))
        return self.child.lower(knobs).around(stages)

    def estimate(self, knobs: Any) -> Estimate:
        child = self.child.estimate(knobs)
        moving = sum(2 * copy.bytes for copy in self.copies.values()) / rates_of(self.target).memory
        return child._replace(copying=child.copying + moving + len(self.copies) * LAUNCH_CYCLES * child.threads)

    def reasons(self, knobs: Any) -> list[str]:
        names = " and ".join(self.copies)
        return [*self.child.reasons(knobs), f"layouts: the {names} tensor is first copied to channels-last"]


def _gains(problem: Contraction, name: str) -> bool:
    """Whether a channels-last copy of this operand would be read in wider accesses than the operand itself."""
    view: View = getattr(problem, name)
    channels = view.axes[1].size
    is_grouped = problem.groups > 1 and name != "filter"
    lanes = default_block(channels, lanes_for(view.element))
    if is_grouped:  # a group's channels are not padded
        lanes = math.gcd(channels // problem.groups, lanes)
    in_place = _lanes_along(view, 1)
    if name == "filter":  # either kind of channel will do
        in_place = max(in_place, _lanes_along(view, 0))
    elif _pixel_lanes(problem, view) * view.element.size >= _FEWEST_BYTES:
        return False
    size = math.prod(axis.size for axis in view.axes) * view.element.size
    return in_place < lanes and is_sure(size <= _MOST_BYTES)


def _pixel_lanes(problem: Contraction, view: View) -> int:
    """How many pixels one access can take: several if the filter is a single point and the planes are dense."""
    while len(view.axes) > 3 and (joined := view.joined(2)):
        view = joined
    is_plane = len(view.axes) == 3 and not view.axes[2].halo and all(axis.is_pointwise for axis in problem.axes)
    return _lanes_along(view, 2) if is_plane else 1


def _lanes_along(view: View, axis: int) -> int:
    """How many neighbours along this axis one aligned access can take."""
    *others, (extent, stride) = view.axes[axis].factors
    if stride != 1:
        return 1
    others += [factor for i, other in enumerate(view.axes) if i != axis for factor in other.factors]
    numbers = [extent, view.start, *(other_stride for other_extent, other_stride in others if other_extent != 1)]
    lanes = lanes_for(view.element)
    while any(number % lanes != 0 for number in numbers):
        lanes //= 2
    return lanes


def _channels_last(name: str, view: View) -> View:
    shape = tuple(axis.size for axis in view.axes)
    pixels = axis_letters(ACTIVATION, len(shape) - 2)[2:]
    arrangement = arrange(Layout(f"N{pixels}{gpu_channels('C', shape[1], view.element)}"), shape)
    buffer = Buffer(f"repacked_{name}", view.element, "shared", math.prod(arrangement.physical_shape))
    return View(buffer, arrangement.axes, zero_point=view.zero_point)
