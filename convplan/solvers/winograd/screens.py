"""Finds, as a pass runs, the data that Winograd's algorithm cannot take. A direct kernel multiplies that instead.

A tile's rounding error follows its largest inputs, whatever an output's own window holds. So a tile is safe if every
window has a witness: an input of comparable size. The transform records each channel's energy, the sum of its squares.
A quick screen then looks for witnesses in a few pixels that between them lie in every window, and a full screen reads
all windows of the tiles that fail. A NaN, an infinity or a value that might overflow shows in the energy itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from convplan.codegen.ir.access import Access, Range, Store, whole
from convplan.codegen.ir.index import Index, Term, ceil_div, index
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.statements import ENERGY_FLOOR, WORD, Either, Loop, Statement
from convplan.codegen.ir.views import packed
from convplan.layouts.elements import Element
from convplan.solvers.winograd.routing import Findings, if_set, points, set_word, write_word

_TILES_FOR_EACH_TRIED = 8

# Limits on an energy. Below TINY, squares may have been lost to underflow. From _HUGE on, products may overflow.
TINY, _HUGE = 2.0**-100, 2.0**100

# A result's error was measured at up to 1.6e-7 * amplification * sqrt(roundings) * (the largest norm of a channel in
# the tile) * (the filter's norm). That is the worst of millions of results, with a filter that lies wholly in the
# channel of a peak: other filters give half as much. This tolerance keeps it a fifth below the promised 1e-3.
_TOLERANCE = 5_000
_TRANSFORM_ROUNDINGS = 16  # the transforms round as much as this many more terms of the sum would


def widest_spread(amplification: float, terms: int) -> float:
    """The largest safe ratio of a channel's norm in a tile to the largest input of any one window."""
    return _TOLERANCE / (amplification * math.sqrt(terms + _TRANSFORM_ROUNDINGS))


class Windows(NamedTuple):
    """Windows of a tile, each of which needs a witness."""

    each: Sequence[Range]
    members: Sequence[Range]  # the pixels of one window
    member: Mapping[Term, Index]  # maps a window's member to a pixel of the tile
    cells: Sequence[Range]  # groups of windows that have a pixel in common
    common: Store  # how to read that pixel


class TileScreen(NamedTuple):
    """The screen of one activation's tiles."""

    reading: Store  # an element of a tile, and the steps that it goes through as it is read
    element: Element
    lane: Range
    vectors: Sequence[Range]  # the vectors of one pixel
    pixels: Sequence[Range]  # the pixels of one tile
    energy: Access
    energies: Sequence[Range]  # the vectors of `energy` that one tile has
    windows: Windows | None  # without any, it looks only for values that are huge or not finite
    spread: float

    def around(
        self,
        transform: Callable[[Range], Statement],
        tiles: Range,
        found: Findings,
        clear: Statement,
        share: Fraction,
        block_screen: Statement | None = None,
    ) -> list[Statement]:
        """Transform a block of tiles and screen them. `clear` turns the points of an unsafe one into zeros.

        If more than `share` of them are unsafe, the block is given up. The first few are tried alone, to see that soon.
        `block_screen` may find more unsafe tiles, once all are transformed.
        """
        part = whole("part of the tiles", 2)._replace(only_where=found.goes_on)
        first = ceil_div(tiles.count, _TILES_FOR_EACH_TRIED)
        start = part.variable * first
        so_far = tiles._replace(count=first + part.variable * (tiles.count - first))
        own = Range(tiles.variable, so_far.count - start, tiles.start + start)
        most = so_far.count * share.numerator // share.denominator

        suspects = own._replace(only_where=found.unsafe)
        full = [Loop([suspects], [self._full(self.windows, found.unsafe)])] if self.windows else []
        forget = Either([so_far], found.unsafe, index(0), [set_word(found.has_unsafe, 0)], [])
        give_up = Either([so_far], found.unsafe, most, [], [set_word(found.goes_on, 0)])
        look_again = if_set(found.has_unsafe, [*full, forget, give_up])
        clear_unsafe = if_set(found.goes_on, [Loop([tiles._replace(only_where=found.unsafe)], [clear])])
        return [
            set_word(found.has_unsafe, 0),
            set_word(found.goes_on, 1),
            Loop([part], [transform(own), Loop([own], [self._quick(found)]), look_again]),
            *([if_set(found.goes_on, [block_screen])] if block_screen else []),
            if_set(found.has_unsafe, [clear_unsafe]),
        ]

    def _quick(self, found: Findings) -> Routine:
        code = Recorder(self.lane.variable)

        def suspect_if(condition: Recorded, holds: bool = True) -> None:
            for _ in code.when_all(condition, holds):
                write_word(code, found.unsafe, 1)
                write_word(code, found.has_unsafe, 1)

        write_word(code, found.unsafe, 0)
        energy = self._energy(code)
        suspect_if(energy < _HUGE, holds=False)
        if self.windows:
            suspect_if(energy < TINY)
            least = energy.across("greater").apply("sqrt") * (1 / self.spread)
            for _ in points(code, self.windows.cells):
                suspect_if(self._magnitude(code, self.windows.common) < least)
        return code.routine

    def _full(self, windows: Windows, unsafe: Access) -> Routine:
        code = Recorder(self.lane.variable)
        energy = self._energy(code)
        witnesses = packed(f"{unsafe.buffer.name}_witnesses", self.element, "private", [*self.pixels, self.lane])
        for _ in code.when_all(energy < _HUGE):
            write_word(code, unsafe, 0)
            peak = code.cell(energy.like(0))
            for _ in points(code, self.pixels):
                magnitude = self._magnitude(code, self.reading)
                code.write(Store(witnesses), magnitude * self.spread)
                peak.value = peak.value.apply("greater", magnitude)
            norms = code.cell(energy.apply("sqrt"))
            # A tiny energy may have underflowed, so every pixel counts as the largest.
            for _ in code.when_all(energy < TINY):
                norms.value = peak.value * math.sqrt(math.prod(span.count.high for span in self.pixels))
            norm = norms.value.across("greater")
            for _ in code.when_all(norm.eq(0), holds=False):  # a tile of zeros is exact
                self._search(code, windows, witnesses, norm, unsafe)
        return code.routine

    def _search(self, code: Recorder, windows: Windows, witnesses: Access, norm: Recorded, unsafe: Access) -> None:
        """Set `unsafe` at the first window whose `witnesses` are all below `norm`."""
        for _ in points(code, windows.each):
            for _ in code.when_all(code.reload(unsafe, WORD).eq(0)):
                best = code.cell(norm.like(0))
                for _ in points(code, windows.members):
                    best.value = best.value.apply("greater", code.reload(witnesses.where(windows.member), self.element))
                for _ in code.when_all(best.value < norm):
                    write_word(code, unsafe, 1)

    def _energy(self, code: Recorder) -> Recorded:
        """The tile's largest energy in each lane, or a NaN if any is one."""
        largest = code.cell(code.constant(0, self.element))
        for _ in points(code, self.energies):
            largest.value = largest.value.apply("max", code.load(self.energy, self.element))
        return largest.value

    def _magnitude(self, code: Recorder, reading: Store) -> Recorded:
        """The largest magnitude in each lane, over the vectors of one pixel."""
        largest = code.cell(code.constant(0, self.element))
        for _ in points(code, self.vectors):
            largest.value = largest.value.apply("greater", magnitude_of(code, reading, self.element))
        return largest.value


def magnitude_of(code: Recorder, reading: Store, element: Element) -> Recorded:
    """The magnitudes of one vector of an activation, after the steps that it goes through as it is read."""
    value = code.load(reading.to, element)
    for step in reading.steps:
        operands = [code.load(step.operand, element)] if step.operand else []
        value = value.apply(step.name, *operands, numbers=step.numbers)
    return value.apply("abs")


def screen_filter(
    source: Access, element: Element, lane: Index, taps: Sequence[Range], vectors: Sequence[Range], unsafe: Access
) -> Routine:
    """Set the flag `unsafe` if a panel of the filter has a value that is huge or not finite, or is meant to be exact.

    Two kinds of filter are taken to be exact: one of whole numbers, which counts, and one with a tap that is all zeros,
    which is a mask as in a causal image model.
    """
    code = Recorder(lane)
    total, fractions = (code.cell(code.constant(0, element)) for _ in range(2))
    write_word(code, unsafe, 0)
    for _ in points(code, taps):
        energy = code.cell(code.constant(0, element))
        for _ in points(code, vectors[:-1]):
            squares = code.constant(ENERGY_FLOOR, element)
            for vector in code.loop(vectors[-1], unroll=vectors[-1].count.high):
                value = code.load(source.given(vectors[-1].variable, vector), element)
                squares = value.fma(value, squares)
            energy.value += squares
        total.value += energy.value
        fractions.value += (energy.value - energy.value.apply("round")).apply("abs")  # whole numbers leave none
        for _ in code.when_all(energy.value < TINY):
            write_word(code, unsafe, 1)
    for _ in code.when_all(fractions.value < TINY):
        write_word(code, unsafe, 1)
    for _ in code.when_all(total.value < TINY):  # a panel of zeros is exact either way
        write_word(code, unsafe, 0)
    for _ in code.when_all(total.value < _HUGE, holds=False):
        write_word(code, unsafe, 1)
    return code.routine
