"""How one spatial axis of a source is read as the points of a destination go by.

Going backward (writing the wide tensor), the outputs fall into `stride` phases, each a dense convolution with its own
taps, so no inserted zero is ever multiplied. Borders are handled the same way: a piece is a run of points, in one
phase, that all use the same run of taps.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.index import Index, Whole, ceil_div, lookup, maximum, minimum
from convplan.codegen.program import Range, whole
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Axis

_MOST_TAPS_TO_CUT = 2**14  # each tap may cut its axis twice


class Piece(NamedTuple):
    phase: int
    first: int  # point
    stop: int
    tap: int  # the first one
    taps: int
    shift: int  # of the first tap


@dataclass(frozen=True)
class Walk:
    """Point j of a phase writes `j * out_step + phase`, and for tap t reads `j * step + shift(t)`."""

    axis: Axis
    backward: bool = False

    @property
    def source_size(self) -> int:
        return self.axis.narrow if self.backward else self.axis.wide

    @property
    def out_size(self) -> int:
        return self.axis.wide if self.backward else self.axis.narrow

    @property
    def out_step(self) -> int:
        return self.axis.stride if self.backward else 1

    @property
    def step(self) -> int:
        return 1 if self.backward else self.axis.stride

    @property
    def points(self) -> int:
        return ceil_div(self.out_size, self.out_step)

    @property
    def tap_step(self) -> int:
        """Between the taps of one phase."""
        return self.out_step // math.gcd(self.out_step, self.axis.dilation)

    @property
    def shift_step(self) -> int:
        return self.shift(self.tap_step) - self.shift(0)

    @property
    def can_be_cut(self) -> bool:
        """Whether `pieces` may be asked to skip padding."""
        return self.axis.taps <= _MOST_TAPS_TO_CUT

    def shift(self, tap: Whole) -> Whole:
        reach = tap * self.axis.dilation - self.axis.pad
        return -(reach // self.axis.stride) if self.backward else reach

    def position(self, point: Index, tap: Index) -> Index:
        """Where `point` reads the source for `tap`."""
        return point * self.step + self.shift(tap)

    def span(self, points: int) -> int:
        """How far apart the first and last source positions of this many points lie, plus one."""
        return (points - 1) * self.step + abs(self.shift(self.axis.taps - 1) - self.shift(0)) + 1

    def unfolds(self, points: int) -> bool:
        """Whether a copy for each tap is smaller than the span, as under a large stride or dilation."""
        return points * self.axis.taps < self.span(points)

    def window(self, points: int) -> int:
        return min(self.span(points), points * self.axis.taps)

    @cached_property
    def is_padded(self) -> bool:
        return any(
            len(self._inside(piece, j)) < piece.taps for piece in self.pieces(False) for j in (0, piece.stop - 1)
        )

    @functools.lru_cache(maxsize=256)  # noqa: B019  (walks are small values)
    def pieces(self, skip_padding: bool) -> tuple[Piece, ...]:
        if skip_padding:
            return tuple(part for piece in self.pieces(False) for part in self._without_padding(piece))
        axis = self.axis
        firsts = {(t * axis.dilation - axis.pad) % self.out_step: t for t in range(min(self.tap_step, axis.taps))}
        found = []
        for phase in range(min(self.out_step, self.out_size)):
            tap = firsts.get(phase, 0)
            taps = ceil_div(axis.taps - tap, self.tap_step) if phase in firsts else 0
            found.append(Piece(phase, 0, ceil_div(self.out_size - phase, self.out_step), tap, taps, self.shift(tap)))
        return tuple(found)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def census(self, block: int, skip_padding: bool) -> dict[int, tuple[int, int]]:
        """Cut the pieces at the edges of blocks. For each length: how many runs have it, and their taps in all."""
        runs, taps = Counter[int](), Counter[int]()
        for piece in self.pieces(skip_padding):
            head = min(-piece.first % block, piece.stop - piece.first)
            whole_blocks, tail = divmod(piece.stop - piece.first - head, block)
            for length, count in ((head, 1), (block, whole_blocks), (tail, 1)):
                if length and count:
                    runs[length] += count
                    taps[length] += count * piece.taps
        return {length: (runs[length], taps[length]) for length in runs}

    def _inside(self, piece: Piece, point: int) -> range:
        """Which of the piece's taps read inside the source at `point`."""
        position, step = point * self.step + piece.shift, self.shift_step
        if step < 0:
            position, step = self.source_size - 1 - position, -step
        return range(max(ceil_div(-position, step), 0), min(ceil_div(self.source_size - position, step), piece.taps))

    def _without_padding(self, piece: Piece) -> list[Piece]:
        shifts = range(piece.shift, piece.shift + piece.taps * self.shift_step, self.shift_step)
        edges = {ceil_div(edge - shift, self.step) for shift in shifts for edge in (0, self.source_size)}
        cuts = [0, *sorted(edge for edge in edges if 0 < edge < piece.stop), piece.stop]
        parts = []
        for first, stop in itertools.pairwise(cuts):
            inside = self._inside(piece, first)
            tap = piece.tap + inside.start * self.tap_step if inside else 0
            parts.append(Piece(piece.phase, first, stop, tap, len(inside), self.shift(tap)))
        return parts


def window(walks: Sequence[Walk], block: Sequence[int]) -> int:
    """How many pixels a block of (images, *points) reads."""
    return block[0] * math.prod(walk.window(size) for walk, size in zip(walks, block[1:], strict=True))


class Run(NamedTuple):
    """The part of a block of points that lies in one piece."""

    piece: Range
    points: Range
    taps: Range  # counted within the piece
    tap: Index
    source: Index
    out: Index


def runs(name: str, walk: Walk, pieces: Sequence[Piece], points: Range) -> Run:
    """One axis of a work item as a loop over `pieces`, whose bounds come from tables."""
    piece = whole(f"piece {name}", len(pieces))
    phase, first, stop, tap, taps, shift = (lookup(column, piece.variable) for column in zip(*pieces, strict=True))
    if points.count == walk.points:
        points = Range(points.variable, lookup([p.stop - p.first for p in pieces], piece.variable), first)
    elif any(p.stop - p.first < walk.points for p in pieces):
        start, longest = maximum(first, points.start), max(p.stop - p.first for p in pieces)
        count = minimum(minimum(stop, points.start + points.count) - start, min(points.count.high, longest))
        points = Range(points.variable, count, start)
    step = whole(f"piece tap {name}", taps)
    source = points.variable * walk.step + shift + step.variable * walk.shift_step
    return Run(
        piece, points, step, tap + step.variable * walk.tap_step, source, points.variable * walk.out_step + phase
    )
