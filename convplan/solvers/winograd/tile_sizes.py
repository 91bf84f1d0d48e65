"""Decides which Winograd tile sizes a problem allows, and which of those are worth trying."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.ir.views import View
from convplan.problem.contraction import Axis, Contraction
from convplan.solvers.common.walks import Walk
from convplan.solvers.knobs import require, require_choice
from convplan.solvers.winograd.tilings import (
    MAX_AMPLIFICATION,
    AxisTiling,
    Tiling,
    filter_segments,
    keeps_windows_apart,
)
from convplan.solvers.winograd.toom_cook import most_products

_MAX_POINTS = 512
_MAX_PHASES = 64


def objection(problem: Contraction) -> str | None:
    """The reason why no tiling fits the problem, or None."""
    if any(axis.stride > 1 and axis.dilation > 1 for axis in problem.axes):
        return "an axis has both a stride and a dilation"
    if all(axis.taps <= axis.stride for axis in problem.axes):
        return "no two outputs share an input"
    options = [_mixing_sizes(problem, axis) for axis in problem.axes]
    if not all(options) or not _is_sound(Tiling(problem, [sizes[0] for sizes in options])):
        what = "too many taps or phases" if problem.total.is_float else "too many taps, channels or bits"
        return f"the filter has {what} to transform accurately"
    for axis in problem.axes:
        if not any(piece.taps for piece in Walk(Sizes().fixed(axis)).pieces(skip_padding=True)):
            return "every tap falls in padding, so the result would be nothing but rounding errors"
    return None


def tilings(problem: Contraction) -> Iterator[Tiling]:
    """The tilings worth trying, from the smallest, whose filter takes least memory, to that with fewest products."""
    options = [_useful_sizes(problem, axis) for axis in problem.axes]
    every = [Tiling(problem, sizes) for sizes in itertools.product(*options) if max(sizes) > 1]
    found = [tiling for tiling in every if _is_sound(tiling) and tiling.is_local()]
    fewest = math.inf
    for tiling in sorted(found, key=lambda tiling: (tiling.points, tiling.per_image, tiling.amplification)):
        if tiling.points * tiling.per_image < 0.95 * fewest:
            fewest = tiling.points * tiling.per_image
            yield tiling


def checked_tiling(problem: Contraction, sizes: tuple[int, ...]) -> Tiling:
    has_all_axes = isinstance(sizes, tuple) and len(sizes) == len(problem.axes)
    require(has_all_axes, f"tile_outputs is {sizes!r}; give one per axis")
    for size, axis in zip(sizes, problem.axes, strict=True):
        require_choice("a size in tile_outputs", size, _sizes(problem, axis))
    require(max(sizes) > 1, "tiles of one output save nothing; use larger tile_outputs, or a direct solver")
    tiling = Tiling(problem, sizes)
    require(_is_sound(tiling), f"{tiling} would not be accurate enough; use smaller tile_outputs")
    return tiling


def _useful_sizes(problem: Contraction, axis: Axis) -> list[int]:
    """The sizes along an axis that are local if need be, and take fewer products than every smaller one."""
    found = []
    fewest = math.inf
    must_be_local = axis.local and problem.total.is_float  # integer tiles are exact, so what they mix cancels wholly
    for size in _sizes(problem, axis):
        if not must_be_local or keeps_windows_apart(problem, axis, size):
            tiling = AxisTiling(problem, axis, size)
            if tiling.count * tiling.points < fewest:
                fewest = tiling.count * tiling.points
                found.append(size)
    return found


def _sizes(problem: Contraction, axis: Axis) -> Sequence[int]:
    """The numbers of outputs that a tile can have along an axis. A local axis may also stay untransformed, with 1."""
    sizes = _mixing_sizes(problem, axis)
    return sorted({1, *sizes}) if axis.local and problem.total.is_float else sizes


def _mixing_sizes(problem: Contraction, axis: Axis) -> Sequence[int]:
    """The sizes at which outputs share products. With one tap in a phase none do, and a tile has one output."""
    _, taps = filter_segments(problem, axis)
    if taps == 1:
        return [1]
    largest = most_products(integer=not problem.total.is_float) + 1 - taps
    return range(2, largest + 1)


def _is_sound(tiling: Tiling) -> bool:
    """Whether a tiling is small enough to emit, and accurate enough or, for integers, exact on any data."""
    problem = tiling.problem
    if tiling.points > _MAX_POINTS or tiling.phases > _MAX_PHASES:
        return False
    if problem.total.is_float:
        return tiling.amplification <= MAX_AMPLIFICATION
    largest_input = _magnitude(problem.source)
    largest_tap = _magnitude(problem.filter)
    largest_sum = largest_input * largest_tap * problem.taps * problem.source.axes[1].size // problem.groups
    # Sums may wrap on the way. The odd part of the divisor has an inverse; its factors of two cost a bit each.
    power_of_two = tiling.divisor & -tiling.divisor
    largest_transformed = max(largest_input * tiling.growth("inputs"), largest_tap * tiling.growth("taps"))
    return largest_sum * power_of_two < 2**31 and largest_transformed < 2**15


def _magnitude(view: View) -> int:
    """The greatest distance of an integer operand from zero, or from a zero point of its own type."""
    bits = 8 * view.element.size
    return int(2 ** (bits - 1) if view.element.signed and not view.zero_point else 2**bits - 1)
