"""The groups of channels that share a norm's statistics. In a batch or instance norm each channel is one."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from convplan.codegen.ir.access import Range, whole
from convplan.codegen.ir.index import minimum, product
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.layouts.elements import FLOAT64
from convplan.solvers.companions.space import CHANNEL, IMAGE, Phase, Point, Region, Space


class Groups:
    def __init__(self, elements: Space, summed: Collection[int], size: int) -> None:
        """Statistics are taken over the `summed` axes of `elements`, and over `size` neighbouring channels."""
        self._elements = elements
        self._summed = summed
        self.size = size
        kept = elements.collapsed(summed)
        sizes = list(kept.sizes)
        sizes[CHANNEL] //= size
        # This space has groups in place of channels. It has several lanes only if each group is one channel.
        self.space = replace(kept, sizes=tuple(sizes), lane_axis=CHANNEL, width=kept.width if size == 1 else 1)

    def channels(self, code: Recorder, group: Point) -> Iterator[Point]:
        for member in code.loop(whole("member", self.size)):
            yield [group[IMAGE], group[CHANNEL] * self.size + member, *group[CHANNEL + 1 :]]

    def per_channel(self, code: Recorder) -> Recorded:
        """How many elements each channel brings to its group."""
        elements = self._elements
        pixels = math.prod(elements.sizes[CHANNEL + 1 :])
        return code.position(product([pixels, elements.images if IMAGE in self._summed else 1]), FLOAT64)

    def count(self, code: Recorder) -> Recorded:
        return self.per_channel(code) * self.size

    def within_item(self, phase: Phase) -> Phase:
        """Turn a phase over groups into one over a region of elements. The region must hold whole groups."""
        step = self._elements.step(CHANNEL)

        def over_elements(code: Recorder, region: Region) -> None:
            groups = [whole(f"one {axis}", 1) if axis in self._summed else span for axis, span in enumerate(region)]
            if self.size > 1:
                span = region[CHANNEL]
                first = span.start * step // self.size
                stop = minimum((span.start + span.count) * step // self.size, self.space.sizes[CHANNEL])
                groups[CHANNEL] = Range(whole("group", self.space.sizes[CHANNEL]).variable, stop - first, first)
            phase(code, groups)

        return over_elements
