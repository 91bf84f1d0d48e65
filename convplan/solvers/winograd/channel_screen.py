"""The screen of a filter gradient's taps, whose windows each lie in a single channel.

No other channel can be a witness there, and after a ReLU few tiles have one in every channel. But a tap sums over all
tiles, so its witness may be in any of them. So this screen takes a whole block of tiles at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convplan.codegen.ir.access import Range, Store
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.statements import WORD, Loop
from convplan.codegen.ir.views import packed
from convplan.solvers.winograd.routing import Findings, points, write_word
from convplan.solvers.winograd.screens import TINY, TileScreen, magnitude_of


class ChannelScreen(NamedTuple):
    screen: TileScreen  # of the same activation, which has already run
    tiles: Range
    found: Findings
    taps: Sequence[Range]
    members: Sequence[Range]  # the pixels of one tile that the current tap reads
    pixels: Sequence[Range]  # the pixels of one tile that one energy covers

    def statement(self) -> Loop:
        """Mark the tiles in which a channel is too large for the witness of one of its taps."""
        code = Recorder(self.screen.lane.variable)
        needed = self._largest_norms(code) * (1 / self.screen.spread)
        weakest = self._weakest_witnesses(code, needed)
        for _ in _when_any(code, weakest < needed):
            for _ in self._safe_tiles(code):
                for _ in _when_any(code, weakest < self._norms(code) * (1 / self.screen.spread)):
                    write_word(code, self.found.unsafe, 1)
                    write_word(code, self.found.has_unsafe, 1)
        return Loop(self.screen.energies, [code.routine])

    def _largest_norms(self, code: Recorder) -> Recorded:
        """Each channel's largest norm in any tile that is still safe."""
        energy = code.cell(code.constant(0, self.screen.element))
        for _ in self._safe_tiles(code):
            energy.value = energy.value.apply("greater", self._energy(code))
        norms = code.cell(energy.value.apply("sqrt"))
        for _ in _when_any(code, energy.value < TINY):
            norms.value = norms.value.like(0)
            for _ in self._safe_tiles(code):
                norms.value = norms.value.apply("greater", self._norms(code))
        return norms.value

    def _weakest_witnesses(self, code: Recorder, needed: Recorded) -> Recorded:
        """Each channel's least witness over its taps. Only tiles that could bring one up to `needed` are read."""
        element, name = self.screen.element, f"{self.found.unsafe.buffer.name}_tap_witnesses"
        witnesses = packed(name, element, "private", [*self.taps, self.screen.lane])
        for _ in points(code, self.taps):
            code.write(Store(witnesses), needed.like(0))
        weakest = code.cell(needed.like(0))
        for _ in points(code, [self.tiles]):
            least_energy = (weakest.value < needed).select(needed * needed, math.inf)
            for _ in code.when_all(self._energy(code) < least_energy, holds=False):
                weakest.value = needed.like(math.inf)
                for _ in points(code, self.taps):
                    best = self._peak(code, self.members, code.reload(witnesses, element))
                    code.write(Store(witnesses), best)
                    weakest.value = (best < weakest.value).select(best, weakest.value)
        return weakest.value

    def _norms(self, code: Recorder) -> Recorded:
        """Each channel's norm in one tile. A tiny energy may have underflowed, so every pixel counts as the largest."""
        energy = self._energy(code)
        norms = code.cell(energy.apply("sqrt"))
        for _ in _when_any(code, energy < TINY):
            pixels = math.prod(span.count.high for span in self.pixels)
            bound = self._peak(code, self.pixels, energy.like(0)) * math.sqrt(pixels)
            norms.value = (energy < TINY).select(bound, norms.value)
        return norms.value

    def _peak(self, code: Recorder, pixels: Sequence[Range], so_far: Recorded) -> Recorded:
        """The largest of `so_far` and the magnitudes of some pixels. A NaN is passed over."""
        peak = code.cell(so_far)
        for _ in points(code, pixels):
            peak.value = magnitude_of(code, self.screen.reading, self.screen.element).apply("greater", peak.value)
        return peak.value

    def _energy(self, code: Recorder) -> Recorded:
        return code.load(self.screen.energy, self.screen.element)

    def _safe_tiles(self, code: Recorder) -> Iterator[None]:
        for _ in points(code, [self.tiles]):
            yield from code.when_all(code.reload(self.found.unsafe, WORD).eq(0))


def _when_any(code: Recorder, condition: Recorded) -> Iterator[None]:
    return code.when_all(condition.select(code.constant(1, WORD), 0).eq(0), holds=False)
