"""Finds, as a pass runs, the data that Winograd's algorithm cannot take. A direct kernel multiplies that instead.

A tile's rounding error follows its largest inputs, whatever an output's own window holds. So a tile is safe if every
window has a witness: an input of comparable size. The transform records each channel's energy, the sum of its squares.
A quick screen then looks for witnesses in a few pixels that between them lie in every window, and a full screen reads
all windows of the tiles that fail. A NaN, an infinity or a value that might overflow shows in the energy itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from convplan.codegen.index import Index, Term, index
from convplan.codegen.program import ENERGY_FLOOR, WORD, Access, Either, Loop, Range, Statement, Store
from convplan.codegen.recorder import Recorder, Traced
from convplan.codegen.routine import Routine
from convplan.codegen.views import packed
from convplan.layouts.elements import Element

# Energies. Below the first, squares may have been lost to underflow. From the second, products may overflow.
_TINY, _HUGE = 2.0**-100, 2.0**100

# A result's error was measured at up to 4e-8 * amplification * sqrt(terms of its sum) * (the largest norm of a channel
# in the tile) * (the sum of the filter's magnitudes). This number keeps that to half of the promised 1e-3.
_TOLERANCE = 13_000


def widest_spread(amplification: float, terms: int) -> float:
    """How many times the norm of a channel in a tile may exceed the largest input of each window."""
    return _TOLERANCE / (amplification * math.sqrt(terms))


class Windows(NamedTuple):
    """Windows of a tile, each of which needs a witness."""

    each: Sequence[Range]
    members: Sequence[Range]  # the pixels of one window
    member: Mapping[Term, Index]  # which of the tile's pixels that is
    cells: Sequence[Range]  # groups of windows that have a pixel in common
    common: Store  # how to read that pixel


class TileScreen(NamedTuple):
    """The screen of one activation's tiles."""

    reading: Store  # an element of a tile, and the steps that it goes through as it is read
    element: Element
    lane: Range
    vectors: Sequence[Range]  # of one pixel
    pixels: Sequence[Range]  # of one tile
    energy: Access
    energies: Sequence[Range]  # the vectors of `energy` that one tile has
    windows: Sequence[Windows]
    spread: float

    def statements(self, tiles: Range, unsafe: Access, clear: Statement) -> list[Statement]:
        """Set the word `unsafe` of each tile to one or zero, and run `clear` for those that are unsafe."""
        suspects = tiles._replace(only_where=unsafe)
        full = [Loop([suspects], [self._full(unsafe)])] if self.windows else []
        return [Loop([tiles], [self._quick(unsafe)]), *full, Loop([suspects], [clear])]

    def _quick(self, unsafe: Access) -> Routine:
        code = Recorder(self.lane.variable)
        energy = self._energy(code)
        is_safe = _all(energy < _HUGE)
        if self.windows:
            largest = energy.across("greater")
            least = largest.apply("sqrt") * (1 / self.spread)
            passes = code.cell(is_safe & (largest.like(_TINY) < largest))
            for windows in self.windows:
                for _ in _points(code, windows.cells):
                    passes.value &= ~_all(self._magnitude(code, windows.common) < least)
            is_safe = _all(passes.value)
        _write_word(code, unsafe, ~is_safe)
        return code.routine

    def _full(self, unsafe: Access) -> Routine:
        code = Recorder(self.lane.variable)
        energy = self._energy(code)
        witnesses = packed(f"{unsafe.buffer.name}_witnesses", self.element, "private", [*self.pixels, self.lane])
        for _ in code.when(_all(energy < _HUGE)):
            peak = code.cell(energy.like(0))
            for _ in _points(code, self.pixels):
                magnitude = self._magnitude(code, self.reading)
                code.write(Store(witnesses), magnitude * self.spread)
                peak.value = peak.value.apply("greater", magnitude)
            # Where the energy is too small to tell, all pixels count as the largest. A tile of zeros then passes.
            pixels = math.prod(span.count.high for span in self.pixels)
            norm = _all(energy < _TINY).select(peak.value * math.sqrt(pixels), energy.apply("sqrt")).across("greater")
            code.write(Store(unsafe), code.constant(0, WORD))
            for windows in self.windows:
                for _ in _points(code, windows.each):
                    for _ in code.when(code.reload(unsafe, WORD).eq(0)):
                        best = code.cell(energy.like(0))
                        for _ in _points(code, windows.members):
                            witness = code.reload(witnesses.where(windows.member), self.element)
                            best.value = best.value.apply("greater", witness)
                        _write_word(code, unsafe, _all(best.value < norm))
        return code.routine

    def _energy(self, code: Recorder) -> Traced:
        """The largest in each lane, or a NaN."""
        largest = code.cell(code.constant(0, self.element))
        for _ in _points(code, self.energies):
            largest.value = largest.value.apply("max", code.load(self.energy, self.element))
        return largest.value

    def _magnitude(self, code: Recorder, reading: Store) -> Traced:
        """The largest in each lane of one pixel."""
        largest = code.cell(code.constant(0, self.element))
        for _ in _points(code, self.vectors):
            value = code.load(reading.to, self.element)
            for step in reading.steps:
                operands = [code.load(step.operand, self.element)] if step.operand else []
                value = value.apply(step.name, *operands, numbers=step.numbers)
            largest.value = largest.value.apply("greater", value.apply("abs"))
        return largest.value


def screen_filter(
    source: Access, element: Element, lane: Index, taps: Sequence[Range], vectors: Sequence[Range], unsafe: Access
) -> Routine:
    """Set the word `unsafe` if a panel of the filter has a value that is huge or not finite, or is meant to be exact.

    Whole numbers are meant to count, and a tap that is zero throughout is a mask, as in a causal image model.
    """
    code = Recorder(lane)
    total, fractions = (code.cell(code.constant(0, element)) for _ in range(2))
    has_mask = code.cell(total.value < 0)
    for _ in _points(code, taps):
        energy = code.cell(code.constant(0, element))
        for _ in _points(code, vectors[:-1]):
            squares = code.constant(ENERGY_FLOOR, element)
            for vector in code.loop(vectors[-1], unroll=vectors[-1].count.high):
                value = code.load(source.given(vectors[-1].variable, vector), element)
                squares = value.fma(value, squares)
            energy.value += squares
        total.value += energy.value
        fractions.value += (energy.value - energy.value.apply("round")).apply("abs")  # whole numbers leave none
        has_mask.value |= _all(energy.value < _TINY)
    is_exact = _all(has_mask.value) | _all(fractions.value < _TINY)
    is_zero = _all(total.value < _TINY)  # which is exact either way
    _write_word(code, unsafe, ~_all(total.value < _HUGE) | (is_exact & ~is_zero))
    return code.routine


class Verdict(NamedTuple):
    """Words that a screen has written: one for each point of `spans` or, if those are none, for each tile."""

    unsafe: Access
    spans: Sequence[Range] = ()


class Routing(NamedTuple):
    """Which tiles of a block the direct kernel takes."""

    tiles: Range
    direct: Access  # a word for each

    @classmethod
    def of(cls, tiles: Range) -> Routing:
        return cls(tiles, packed("direct_tiles", WORD, "private", [tiles]))

    @property
    def direct_tiles(self) -> Range:
        return self.tiles._replace(only_where=self.direct)

    def decide(self, each_tile: Sequence[Access], all_tiles: Sequence[Verdict], most: Index) -> Routine:
        """Those for which any of the words `each_tile` is set. If they are more than `most`, or a word of `all_tiles`
        is set, it takes the whole block.
        """
        code = Recorder(index(0))
        zero = code.constant(0, WORD)
        count, vetoes = code.cell(zero), code.cell(zero)
        for _ in _points(code, [self.tiles]):
            word = zero
            for unsafe in each_tile:
                word |= code.load(unsafe, WORD)
            code.write(Store(self.direct), word)
            count.value += word
        for unsafe, spans in all_tiles:
            for _ in _points(code, spans):
                vetoes.value |= code.load(unsafe, WORD)
        for _ in code.when((code.position(most, WORD) < count.value) | ~vetoes.value.eq(0)):
            for _ in _points(code, [self.tiles]):
                code.write(Store(self.direct), code.constant(1, WORD))
        return code.routine

    def unless_all(self, body: Sequence[Statement], otherwise: Sequence[Statement]) -> Either:
        """Run `body` if some tile is left to Winograd's algorithm."""
        return Either([self.tiles], self.direct, self.tiles.count - 1, body, otherwise)

    def if_any(self, body: Sequence[Statement]) -> Either:
        """Run `body` if the direct kernel takes some tile."""
        return Either([self.tiles], self.direct, index(0), [], body)


def set_word(word: Access, number: int) -> Routine:
    code = Recorder(index(0))
    code.write(Store(word), code.constant(number, WORD))
    return code.routine


def _points(code: Recorder, spans: Sequence[Range]) -> Iterator[list[Index]]:
    """Loops that bind the variables of `spans`, even where they run once."""
    return code.nest(spans, unroll=0)


def _all(condition: Traced) -> Traced:
    return condition.across("and")


def _write_word(code: Recorder, word: Access, condition: Traced) -> None:
    code.write(Store(word), condition.select(code.constant(1, WORD), 0))
