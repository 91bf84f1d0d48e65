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

from convplan.codegen.ir.access import Range, whole
from convplan.codegen.ir.index import Index, Whole, ceil_div, lookup, maximum, minimum
from convplan.codegen.ir.sizes import bounds, larger, may_be, smaller, varies
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Axis

_MOST_TAPS_TO_CUT = 2**14  # each tap may cut its axis twice
_MOST_VARYING_TAPS = 32  # each pair of them may make a piece


class Piece(NamedTuple):
    """The points from `first` to `stop` of one phase, which all use the same taps."""

    phase: int
    first: int
    stop: int
    tap: int  # the first tap
    taps: int  # the number of taps
    shift: int  # `Walk.shift` of the first tap


@dataclass(frozen=True)
class Walk:
    """The walk along one axis: point j of a phase writes `j * out_step + phase`, and reads `j * step + shift(tap)`."""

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
        """How far apart the taps of one phase are."""
        return self.out_step // math.gcd(self.out_step, self.axis.dilation)

    @property
    def shift_step(self) -> int:
        """How far the source position moves from one tap of a phase to the next."""
        return self.shift(self.tap_step) - self.shift(0)

    @property
    def can_be_cut(self) -> bool:
        """Whether `pieces` may be asked to skip padding."""
        return self.axis.taps <= (_MOST_VARYING_TAPS if self.axis.varies else _MOST_TAPS_TO_CUT)

    def shift(self, tap: Whole) -> Whole:
        reach = tap * self.axis.dilation - self.axis.pad
        return -(reach // self.axis.stride) if self.backward else reach

    def position(self, point: Index, tap: Index) -> Index:
        """Where `point` reads the source for `tap`."""
        return point * self.step + self.shift(tap)

    def span(self, points: int) -> int:
        """The length of the source that this many points read, from the first position to the last."""
        return (points - 1) * self.step + abs(self.shift(self.axis.taps - 1) - self.shift(0)) + 1

    def copies_each_tap(self, points: int) -> bool:
        """Whether a copy for each tap is smaller than the span, as under a large stride or dilation."""
        return points * self.axis.taps < self.span(points)

    def window(self, points: int) -> int:
        """How many source positions a packed copy for this many points holds."""
        return min(self.span(points), points * self.axis.taps)

    @property
    def may_be_padded(self) -> bool:
        """Under a stride, another size than the typical one may leave a last window that reaches into the padding."""
        return self.is_padded or (self.axis.varies and self.axis.stride > 1)

    @cached_property
    def is_padded(self) -> bool:
        """Whether any tap may fall outside the source. Only the first and last points need testing."""
        for piece in self.pieces(skip_padding=False):
            if piece.taps:
                lowest, highest = sorted([piece.shift, piece.shift + (piece.taps - 1) * self.shift_step])
                if may_be(lowest < 0) or may_be((piece.stop - 1) * self.step + highest >= self.source_size):
                    return True
        return False

    @functools.lru_cache(maxsize=256)  # noqa: B019  (walks are small values)
    def pieces(self, skip_padding: bool) -> tuple[Piece, ...]:
        """The pieces of this axis: one per phase or, to skip padding, one per run of points whose taps fall inside."""
        found = []
        if skip_padding:
            is_open = varies(self.source_size, self.out_size, self.axis.pad)
            for piece in self.pieces(False):
                found += self._for_any_size(piece) if is_open else self._without_padding(piece)
            return tuple(found)
        axis = self.axis
        first_taps = {}  # by phase
        for tap in range(min(self.tap_step, axis.taps)):
            first_taps[(tap * axis.dilation - axis.pad) % self.out_step] = tap
        for phase in range(min(self.out_step, bounds(self.out_size)[1])):
            tap = first_taps.get(phase, 0)
            taps = ceil_div(axis.taps - tap, self.tap_step) if phase in first_taps else 0
            points = ceil_div(self.out_size - phase, self.out_step)
            found.append(Piece(phase, 0, points, tap, taps, self.shift(tap)))
        return tuple(found)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def census(self, block: int, skip_padding: bool) -> dict[int, tuple[int, int]]:
        """Cut the pieces at the edges of blocks. Maps each length to the number of such runs, and their total taps."""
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
        """The taps of `piece` that read inside the source at `point`."""
        position = point * self.step + piece.shift
        step = self.shift_step
        if step < 0:  # mirror the axis, so that the taps move forward
            position = self.source_size - 1 - position
            step = -step
        first = max(ceil_div(-position, step), 0)
        stop = min(ceil_div(self.source_size - position, step), piece.taps)
        return range(first, stop)

    def _without_padding(self, piece: Piece) -> list[Piece]:
        """Cut a phase at each point where one of its taps enters or leaves the source."""
        shifts = range(piece.shift, piece.shift + piece.taps * self.shift_step, self.shift_step)
        edges = {ceil_div(-shift, self.step) for shift in shifts}
        edges |= {ceil_div(self.source_size - shift, self.step) for shift in shifts}
        cuts = [0, *sorted(edge for edge in edges if 0 < edge < piece.stop), piece.stop]
        parts = []
        for first, stop in itertools.pairwise(cuts):
            inside = self._inside(piece, first)
            tap = piece.tap + inside.start * self.tap_step if inside else 0
            parts.append(Piece(piece.phase, first, stop, tap, len(inside), self.shift(tap)))
        return parts

    def _for_any_size(self, piece: Piece) -> list[Piece]:
        """Cut a phase for run-time sizes: one piece, maybe empty, per count of taps before and past the source."""
        shifts = sorted(piece.shift + tap * self.shift_step for tap in range(piece.taps))
        # Each tap is inside from the first of these points to before the second. Both fall as the shift grows.
        entering = [piece.stop, *(ceil_div(-shift, self.step) for shift in shifts), 0]
        leaving = [piece.stop, *(ceil_div(self.source_size - shift, self.step) for shift in shifts), 0]
        parts = []
        for low, high in itertools.combinations_with_replacement(range(piece.taps + 1), 2):
            firsts, stops = (0, entering[low + 1], leaving[high + 1]), (piece.stop, entering[low], leaving[high])
            if all(may_be(first < stop) for first, stop in itertools.product(firsts, stops)):
                left_out = low if self.shift_step > 0 else piece.taps - high
                tap = piece.tap + left_out * self.tap_step if high > low else 0
                first, stop = functools.reduce(larger, firsts), functools.reduce(smaller, stops)
                parts.append(Piece(piece.phase, first, stop, tap, high - low, self.shift(tap)))
        return parts


def window(walks: Sequence[Walk], block: Sequence[int]) -> int:
    """How many pixels a block of (images, *points) reads."""
    return block[0] * math.prod(walk.window(size) for walk, size in zip(walks, block[1:], strict=True))


class Run(NamedTuple):
    """The part of a block of points that lies in one piece."""

    piece: Range
    points: Range
    taps: Range  # counted within the piece
    tap: Index  # counted within the filter
    source: Index  # the position that is read
    out: Index  # the position that is written


def fields_of(pieces: Sequence[Piece], number: Index) -> list[Index]:
    """The fields of `pieces[number]`, where `number` is known only at run time."""
    return [lookup(column, number) for column in zip(*pieces, strict=True)]


def runs(name: str, walk: Walk, pieces: Sequence[Piece], points: Range) -> Run:
    """The loop of a work item over `pieces` along one axis. The bounds of each piece come from tables."""
    piece = whole(f"piece {name}", len(pieces))
    phase, first, stop, tap, taps, shift = fields_of(pieces, piece.variable)
    lengths = [each.stop - each.first for each in pieces]
    if points.count == walk.points and not varies(*lengths):  # the block is the whole axis, with every piece whole
        points = Range(points.variable, lookup(lengths, piece.variable), first)
    elif any(length != walk.points for length in lengths):  # take what the block and the piece have in common
        start, longest = maximum(first, points.start), max(bounds(length)[1] for length in lengths)
        overlap = minimum(stop, points.start + points.count) - start
        points = Range(points.variable, minimum(overlap, min(points.count.high, longest)), start)
    piece_taps = whole(f"piece tap {name}", taps)
    return Run(
        piece=piece,
        points=points,
        taps=piece_taps,
        tap=tap + piece_taps.variable * walk.tap_step,
        source=points.variable * walk.step + shift + piece_taps.variable * walk.shift_step,
        out=points.variable * walk.out_step + phase,
    )
