"""Cuts a contraction into Winograd tiles.

Along each axis the layer is first made dense. A stride becomes phases of the wide tensor, which act as more of its
channels under a shorter filter. A dilation becomes interleaved tiles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from convplan.codegen.index import Index, Int, ceil_div, index, unravel
from convplan.codegen.program import Guard, Matrix, Mixing, Range, whole
from convplan.contraction import Axis, Contraction
from convplan.solvers.base import require, require_count
from convplan.solvers.toom_cook import MAX_PRODUCTS, Filtering, filtering
from convplan.solvers.walks import padded_position

# The relative L2 error is about 1.5e-7 times a tiling's amplification in float32, and must stay well under 2e-5.
_MAX_AMPLIFICATION = 48
_MAX_POINTS = 512
_MAX_PHASES = 64


@dataclass(frozen=True)
class AxisTiling:
    axis: Axis
    backward: bool
    size: int  # outputs of one tile, in one phase

    @cached_property
    def taps(self) -> int:
        """In one phase."""
        return ceil_div(self.axis.taps, self.axis.stride)

    @cached_property
    def phases(self) -> int:
        return self.axis.stride if self.backward else min(self.axis.stride, self.axis.taps)

    @cached_property
    def points(self) -> int:
        return self.size + self.taps - 1

    @cached_property
    def count(self) -> int:
        axis = self.axis
        outputs = (axis.wide - 1 + axis.pad) // axis.stride + 1 - self._first if self.backward else axis.narrow
        whole_runs, rest = divmod(outputs, self.size * axis.dilation)
        return whole_runs * axis.dilation + min(rest, axis.dilation)

    @property
    def matrices(self) -> Filtering:
        return filtering(self.size, self.taps)

    def input(self, tile: Index, i: Index, phase: Int) -> Index:
        """The position of input `i` of a tile."""
        if self.backward:
            return self._position(tile, i - (self.taps - 1))
        return self._position(tile, i) * self.axis.stride + phase - self.axis.pad

    def output(self, tile: Index, i: Index, phase: Int) -> Index:
        position = self._position(tile, i)
        return position * self.axis.stride + phase - self.axis.pad if self.backward else position

    def tap(self, i: Index, phase: Int) -> Index:
        return ((self.taps - 1 - i) if self.backward else i) * self.axis.stride + phase

    @property
    def _first(self) -> int:
        return self.axis.pad // self.axis.stride if self.backward else 0

    def _position(self, tile: Index, i: Index) -> Index:
        run, residue = divmod(tile, self.axis.dilation)
        return (run * self.size + i) * self.axis.dilation + residue + self._first


class Tiling:
    """All axes of one choice of tile sizes, with the variables that its transforms run over."""

    def __init__(self, problem: Contraction, sizes: Sequence[int]) -> None:
        self.problem, self.backward = problem, problem.result == "wide"
        self.sizes = tuple(sizes)
        self.axes = [AxisTiling(axis, self.backward, size) for axis, size in zip(problem.axes, sizes, strict=True)]
        self.points = math.prod(axis.points for axis in self.axes)
        self.phases = math.prod(axis.phases for axis in self.axes)
        self.per_image = math.prod(axis.count for axis in self.axes)

    @property
    def amplification(self) -> float:
        return math.prod(axis.matrices.amplification for axis in self.axes)

    @cached_property
    def point_ranges(self) -> list[Range]:
        return [whole(f"point {i}", axis.points) for i, axis in enumerate(self.axes)]

    def mixings(self, side: str, inverse: bool = False) -> list[Mixing]:
        """From the "inputs", "outputs" or "taps" of a tile to its points, or back."""
        found = []
        for i, (axis, points) in enumerate(zip(self.axes, self.point_ranges, strict=True)):
            matrix: Matrix = getattr(axis.matrices, side)
            plain = whole(f"{side} {i}", len(matrix[0]))
            found.append(
                Mixing(tuple(zip(*matrix, strict=True)), points, plain) if inverse else Mixing(matrix, plain, points)
            )
        return found

    def positions(self, side: str, tile: Index, phase: Int) -> tuple[list[Index], list[Guard]]:
        """Where the elements of one side of a tile lie, and the guards that keep them inside their tensor.

        For activations the image comes first. `tile` counts through the images.
        """
        image, *tiles = unravel(tile, [tile.high // self.per_image + 1, *(axis.count for axis in self.axes)])
        phases = unravel(index(phase), [axis.phases for axis in self.axes])
        positions, guards = [] if side == "taps" else [image], []
        for axis, own, each, mixing in zip(self.axes, tiles, phases, self.mixings(side), strict=True):
            i = mixing.inputs.variable
            if side == "taps":
                position, size = axis.tap(i, each), axis.axis.taps
            else:
                position = axis.input(own, i, each) if side == "inputs" else axis.output(own, i, each)
                size = axis.axis.wide if (side == "inputs") != self.backward else axis.axis.narrow
            if side == "inputs":
                position = padded_position(position, size, self.problem.padding_mode)
            positions.append(position)
            guards.append(Guard(position, size))
        return positions, guards

    def plain(self, side: str) -> int:
        """How many elements one side of a tile has."""
        return math.prod(len(getattr(axis.matrices, side)[0]) for axis in self.axes)

    def summary(self) -> str:
        direct = math.prod(axis.narrow * axis.taps for axis in self.problem.axes)
        return (
            f"{self}{f' in {self.phases} phases' * (self.phases > 1)}: {direct / (self.per_image * self.points * self.phases):.2f} "
            f"times fewer products, and {self.amplification:.0f} times the rounding error"
        )

    def work(self, side: str) -> float:
        """Vectors written by the passes of one transform between a side and the points, in either direction."""
        plain = [len(getattr(axis.matrices, side)[0]) for axis in self.axes]
        points = [axis.points for axis in self.axes]
        moved = (math.prod(points[: i + 1]) * math.prod(plain[i + 1 :]) for i in range(len(points)) if points[i] > 1)
        return sum(moved)

    def __str__(self) -> str:
        return f"F({'x'.join(str(a.size) for a in self.axes)}, {'x'.join(str(a.taps) for a in self.axes)})"


def objection(problem: Contraction) -> str | None:
    """Why no tiling fits."""
    taps = [ceil_div(axis.taps, axis.stride) for axis in problem.axes]
    if not problem.total.is_float:
        return "integer sums must be exact"
    if any(axis.stride > 1 and axis.dilation > 1 for axis in problem.axes):
        return "an axis has both a stride and a dilation"
    if max(taps) == 1:
        return "no two outputs share an input"
    if max(taps) >= MAX_PRODUCTS or not _is_sound(Tiling(problem, [min(each, 2) for each in taps])):
        return "the filter has too many taps or phases to transform accurately"
    return None


def tilings(problem: Contraction) -> Iterator[Tiling]:
    """The few that need the fewest products, and the smallest, whose filter takes the least memory."""
    options = []
    for axis in problem.axes:
        taps = ceil_div(axis.taps, axis.stride)
        sizes = [AxisTiling(axis, problem.result == "wide", m) for m in range(2, MAX_PRODUCTS + 2 - taps)]
        best = [t.size for t in sizes if all(t.count * t.points < s.count * s.points for s in sizes[: t.size - 2])]
        options.append(best if taps > 1 else [1])
    found = filter(_is_sound, (Tiling(problem, sizes) for sizes in itertools.product(*options)))
    fewest = math.inf
    for tiling in sorted(found, key=lambda tiling: (tiling.points, tiling.per_image, tiling.amplification)):
        if tiling.points * tiling.per_image < 0.95 * fewest:
            fewest = tiling.points * tiling.per_image
            yield tiling


def checked_tiling(problem: Contraction, sizes: object) -> Tiling:
    require(
        isinstance(sizes, tuple) and len(sizes) == len(problem.axes), f"outputs is {sizes!r}; give a size for each axis"
    )
    assert isinstance(sizes, tuple)
    for size, axis in zip(sizes, problem.axes, strict=True):
        taps = ceil_div(axis.taps, axis.stride)
        require_count("a size in outputs", size, MAX_PRODUCTS + 1 - taps if taps > 1 else 1, min(taps, 2))
    tiling = Tiling(problem, sizes)
    require(_is_sound(tiling), f"{tiling} would amplify rounding errors too much; use smaller outputs")
    return tiling


def _is_sound(tiling: Tiling) -> bool:
    return tiling.points <= _MAX_POINTS and tiling.phases <= _MAX_PHASES and tiling.amplification <= _MAX_AMPLIFICATION
