"""Cuts a contraction into Winograd tiles.

Along each axis the layer is first made dense. A stride becomes phases of the wide tensor, which act as more of its
channels under a shorter filter. A dilation becomes interleaved tiles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from convplan.codegen.index import Index, Int, assign, ceil_div, index, ravel, unravel
from convplan.codegen.program import Access, Guard, Matrix, Mixing, whole
from convplan.codegen.views import View
from convplan.problem.contraction import Axis, Contraction
from convplan.solvers.base import require, require_choice
from convplan.solvers.common.walks import Walk
from convplan.solvers.common.windows import padded_position
from convplan.solvers.winograd.toom_cook import filtering, most_products

Side: TypeAlias = Literal["inputs", "outputs", "taps"]

# In float32 the relative L2 error is up to about 1.5e-7 times a tiling's amplification. This keeps it under 1e-5.
_MAX_AMPLIFICATION = 48
_MAX_POINTS = 512
_MAX_PHASES = 64


class AxisTiling:
    def __init__(self, problem: Contraction, axis: Axis, size: int) -> None:
        """`size` is the number of outputs of one tile, in one phase."""
        self.axis, self.size, self.backward = axis, size, problem.is_backward
        self.taps = ceil_div(axis.taps, axis.stride)  # in one phase
        self.phases = axis.stride if self.backward else min(axis.stride, axis.taps)
        self.points = size + self.taps - 1
        self.matrices = filtering(size, self.taps, not problem.total.is_float, with_zero=axis.local and size == 2)
        self._first = axis.pad // axis.stride if self.backward else 0
        outputs = (axis.wide - 1 + axis.pad) // axis.stride + 1 - self._first if self.backward else axis.narrow
        whole_runs, rest = divmod(outputs, size * axis.dilation)
        self.count = whole_runs * axis.dilation + min(rest, axis.dilation)

    def matrix(self, side: Side) -> Matrix:
        return {"inputs": self.matrices.inputs, "outputs": self.matrices.outputs, "taps": self.matrices.taps}[side]

    def position(self, side: Side, tile: Index, i: Index, phase: Index) -> tuple[Index, int]:
        """Where element `i` of one side of a tile lies along its tensor's axis, and the size of that axis."""
        axis = self.axis
        if side == "taps":
            return ((self.taps - 1 - i) if self.backward else i) * axis.stride + phase, axis.taps
        run, residue = divmod(tile, axis.dilation)
        behind = self.taps - 1 if self.backward and side == "inputs" else 0
        point = (run * self.size + i - behind) * axis.dilation + residue + self._first
        if (side == "inputs") == self.backward:
            return point, axis.narrow
        return point * axis.stride + phase - axis.pad, axis.wide


class Tiling:
    """All axes of one choice of tile sizes, with the variables that its transforms run over."""

    def __init__(self, problem: Contraction, sizes: Sequence[int]) -> None:
        self.problem, self.sizes = problem, tuple(sizes)
        self.axes = [AxisTiling(problem, axis, size) for axis, size in zip(problem.axes, sizes, strict=True)]
        self.points = math.prod(axis.points for axis in self.axes)
        self.phases = math.prod(axis.phases for axis in self.axes)
        self.source_phases, self.result_phases = (1, self.phases) if problem.is_backward else (self.phases, 1)
        self.per_image = math.prod(axis.count for axis in self.axes)
        self.amplification = math.prod(axis.matrices.amplification for axis in self.axes)
        self.divisor = math.prod(axis.matrices.divisor for axis in self.axes)
        self.point = whole("point", self.points)

    def __str__(self) -> str:
        return f"F({'x'.join(str(a.size) for a in self.axes)}, {'x'.join(str(a.taps) for a in self.axes)})"

    def summary(self) -> str:
        direct = math.prod(axis.narrow * axis.taps for axis in self.problem.axes)
        gain = direct / (self.per_image * self.points * self.phases)
        phases = f" in {self.phases} phases" if self.phases > 1 else ""
        error = f"{self.amplification:.0f} times the rounding error" if self.amplification else "exact"
        return f"{self}{phases}: {gain:.2f} times fewer products, and {error}"

    def mixings(self, side: Side, inverse: bool = False) -> list[Mixing]:
        """From one side of a tile to its points, or back."""
        found = []
        for i, axis in enumerate(self.axes):
            matrix = axis.matrix(side)
            plain, points = whole(f"{side} {i}", len(matrix[0])), whole(f"point {i}", axis.points)
            found.append(
                Mixing(tuple(zip(*matrix, strict=True)), points, plain) if inverse else Mixing(matrix, plain, points)
            )
        return found

    def by_axis(self, access: Access) -> Access:
        """An access in terms of `point`, in terms of each axis's points."""
        spans = [mixing.outputs for mixing in self.mixings("inputs")]
        flat = ravel([span.variable for span in spans], [span.count for span in spans])
        return access.where(assign([(self.point.variable, flat)]))

    def positions(self, side: Side, tile: Index, phase: Int) -> tuple[list[Index], list[Guard]]:
        """Where the elements of one side of a tile lie, and the guards that keep them inside their tensor.

        For activations the image comes first. `tile` counts through the images.
        """
        image, *tiles = unravel(tile, [tile.high // self.per_image + 1, *(axis.count for axis in self.axes)])
        phases = unravel(index(phase), [axis.phases for axis in self.axes])
        guards = []
        for axis, own_tile, own_phase, mixing in zip(self.axes, tiles, phases, self.mixings(side), strict=True):
            position, size = axis.position(side, own_tile, mixing.inputs.variable, own_phase)
            mode = self.problem.padding_mode if side == "inputs" else "zeros"
            guards.append(Guard(padded_position(position, size, mode), size))
        return [image] * (side != "taps") + [guard.position for guard in guards], guards

    def plain(self, side: Side) -> int:
        """How many elements one side of a tile has."""
        return math.prod(len(axis.matrix(side)[0]) for axis in self.axes)

    def work(self, side: Side) -> int:
        """Vectors written by the passes of one transform between a side and the points, in either direction."""
        plain, points = [len(axis.matrix(side)[0]) for axis in self.axes], [axis.points for axis in self.axes]
        return sum(math.prod(points[: i + 1] + plain[i + 1 :]) for i in range(len(points)) if points[i] > 1)

    def is_sound(self) -> bool:
        """Whether it is small enough to emit, and accurate enough or, for integers, exact on any data."""
        problem, small = self.problem, self.points <= _MAX_POINTS and self.phases <= _MAX_PHASES
        if problem.total.is_float:
            return small and self.amplification <= _MAX_AMPLIFICATION
        x, w = _magnitude(problem.source), _magnitude(problem.filter)
        largest_sum = x * w * problem.taps * problem.source.axes[1].size // problem.groups
        # Sums may wrap on the way. The odd part of the divisor has an inverse; its factors of two cost a bit each.
        recoverable = largest_sum * (self.divisor & -self.divisor) < 2**31
        return small and recoverable and max(x * self._growth("inputs"), w * self._growth("taps")) < 2**15

    def is_local(self) -> bool:
        """Whether it keeps each result to its own window, along the axes that ask for that."""
        return all(_is_local(self.problem, axis.axis, axis.size) for axis in self.axes)

    def _growth(self, side: Side) -> float:
        return math.prod(max(sum(map(abs, row)) for row in axis.matrix(side)) for axis in self.axes)


def objection(problem: Contraction) -> str | None:
    """Why no tiling fits."""
    if any(axis.stride > 1 and axis.dilation > 1 for axis in problem.axes):
        return "an axis has both a stride and a dilation"
    if all(axis.taps <= axis.stride for axis in problem.axes):
        return "no two outputs share an input"
    options = [_mixing_sizes(problem, axis) for axis in problem.axes]
    if not all(options) or not Tiling(problem, [sizes[0] for sizes in options]).is_sound():
        what = "too many taps or phases" if problem.total.is_float else "too many taps, channels or bits"
        return f"the filter has {what} to transform accurately"
    if not all(any(piece.taps for piece in Walk(axis).pieces(skip_padding=True)) for axis in problem.axes):
        return "every tap falls in padding, so the result would be nothing but rounding errors"
    return None


def tilings(problem: Contraction) -> Iterator[Tiling]:
    """From the smallest, whose filter takes least memory, to the one with the fewest products."""
    options = []
    for axis in problem.axes:
        each = [AxisTiling(problem, axis, size) for size in _sizes(problem, axis) if _is_local(problem, axis, size)]
        products = [tiling.count * tiling.points for tiling in each]
        options.append([tiling.size for i, tiling in enumerate(each) if all(products[i] < n for n in products[:i])])
    mixing = [sizes for sizes in itertools.product(*options) if max(sizes) > 1]
    found = filter(Tiling.is_sound, (Tiling(problem, sizes) for sizes in mixing))
    fewest = math.inf
    for tiling in sorted(found, key=lambda tiling: (tiling.points, tiling.per_image, tiling.amplification)):
        if tiling.points * tiling.per_image < 0.95 * fewest:
            fewest = tiling.points * tiling.per_image
            yield tiling


def checked_tiling(problem: Contraction, sizes: tuple[int, ...]) -> Tiling:
    require(
        isinstance(sizes, tuple) and len(sizes) == len(problem.axes), f"tile_outputs is {sizes!r}; give one per axis"
    )
    for size, axis in zip(sizes, problem.axes, strict=True):
        require_choice("a size in tile_outputs", size, _sizes(problem, axis))
    require(max(sizes) > 1, "tiles of one output save nothing; use larger tile_outputs, or a direct solver")
    tiling = Tiling(problem, sizes)
    require(tiling.is_sound(), f"{tiling} would not be accurate enough; use smaller tile_outputs")
    return tiling


def _sizes(problem: Contraction, axis: Axis) -> Sequence[int]:
    """How many outputs a tile can have along an axis. A local one may also be left as it is."""
    sizes = _mixing_sizes(problem, axis)
    return sorted({1, *sizes}) if axis.local and problem.total.is_float else sizes


def _mixing_sizes(problem: Contraction, axis: Axis) -> Sequence[int]:
    taps = ceil_div(axis.taps, axis.stride)
    return range(2, most_products(not problem.total.is_float) + 2 - taps) if taps > 1 else [1]


def _is_local(problem: Contraction, axis: Axis, size: int) -> bool:
    if not axis.local or not problem.total.is_float:  # integer tiles are exact, so what they mix cancels wholly
        return True
    if problem.result == "filter":
        return size == 1  # the taps are the results, and any larger tile mixes them
    # Zeros fill up the phases that have fewer taps than the first, and would be multiplied by what lies beyond.
    has_short_phases = axis.taps % axis.stride > 0 and (problem.is_backward or axis.taps > axis.stride)
    return size <= 2 and not has_short_phases


def _magnitude(view: View) -> int:
    """The most that an integer operand can be from zero, or from a zero point of its own type."""
    bits = 8 * view.element.size
    return int(2 ** (bits - 1) if view.element.signed and not view.zero_point else 2**bits - 1)
