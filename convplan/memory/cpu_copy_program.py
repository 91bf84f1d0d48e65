"""The loop nest that copies between two arrangements of one logical shape.

Sizes and outer strides are run-time parameters, so a kernel serves every tensor with the same blocks and axis order.
Only a few interleaved elements, such as the colours of a pixel, have their number compiled in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from convplan.codegen.ir.access import ONCE, Access, Buffer, Guard, Range, Store, whole
from convplan.codegen.ir.index import Index, Whole, blocked_offset, index, minimum, ravel, round_up, variable
from convplan.codegen.ir.program import Program, each_item
from convplan.codegen.ir.statements import Map
from convplan.layouts.elements import Element
from convplan.memory.rescaling import Formula

LONGEST_RUN = 2**16
_HUGE = 2**60
_AHEAD = variable("ahead", 2 * _HUGE, -_HUGE)


class AxisAddressing(NamedTuple):
    """The part of one axis's addressing, in the source or the destination, that is compiled into the kernel."""

    blocks: tuple[tuple[int, int], ...]  # the inner (extent, stride) factors
    stride: int | None  # the outermost factor's, if it is compiled in; else a run-time parameter

    @property
    def block(self) -> int:
        return math.prod(extent for extent, _ in self.blocks)

    def offset(self, position: Index, stride: Index) -> Index:
        return blocked_offset(position, stride if self.stride is None else self.stride, self.blocks)


class AxisForms(NamedTuple):
    source: AxisAddressing
    destination: AxisAddressing
    ragged: bool = True  # False promises that the size is a multiple of `step`
    size: int | None = None  # if it is compiled in. One step then covers the axis
    width: int | None = None  # if given, a step has so many elements, and the last steps back to end with the axis
    has_factors: bool = False  # as in `CopyAxis`

    @property
    def digits(self) -> list[int]:
        """The inner loops, outermost first: the destination's blocks, and those of the source that nest with them."""
        if self.size:
            return [round_up(self.size, self.destination.block)]
        if self.width:
            return [self.width]
        cuts = {1}
        for form in (self.destination, self.source):
            cut = 1
            for extent, _ in reversed(form.blocks):
                cut *= extent
                if all(cut % other == 0 or other % cut == 0 for other in cuts):
                    cuts.add(cut)
        return [larger // smaller for larger, smaller in itertools.pairwise(sorted(cuts, reverse=True))]

    @property
    def step(self) -> int:
        """The number of elements in one step of the outer loop."""
        return math.prod(self.digits)


class AxisParameters(NamedTuple, Generic[Whole]):
    size: Whole
    steps: Whole  # the steps of the outer loop
    run: Whole  # how many of them a work item takes
    runs: Whole
    source_stride: Whole
    destination_stride: Whole


def _axis_variables(axis: int) -> AxisParameters[Index]:
    return AxisParameters(
        size=variable(f"parameter {axis} 0", _HUGE, 1),
        steps=variable(f"parameter {axis} 1", _HUGE, 1),
        run=variable(f"parameter {axis} 2", LONGEST_RUN, 1),
        runs=variable(f"parameter {axis} 3", _HUGE, 1),
        source_stride=variable(f"parameter {axis} 4", 2 * _HUGE, -_HUGE),
        destination_stride=variable(f"parameter {axis} 5", _HUGE),
    )


def copy_program(
    source: Element, destination: Element, axes: Sequence[AxisForms], formula: Formula | None, prefetches: bool
) -> Program:
    """The program that copies a tensor with these `axes`, which are in the destination's order.

    Its parameters are each axis's `AxisParameters`, then how many elements ahead to prefetch the source.
    """
    read = Access(Buffer("source", source), index(0))
    write = Access(Buffer("destination", destination), index(0))
    parameters: list[Index] = []
    items = []
    channel = index(0)
    live = []  # guards that fail in unused lanes
    loops: list[tuple[float, Range]] = []  # each with its stride in the destination
    for i, forms in enumerate(axes):
        given = _axis_variables(i)
        parameters += given
        if forms.size:
            given, outer = given._replace(size=index(forms.size)), ONCE
        else:
            items.append(whole(f"run {i}", given.runs))
            start = items[-1].variable * given.run
            outer = Range(variable(f"outer {i}", _HUGE), minimum(given.run, given.steps - start), start)
            loops.append((math.inf, outer))  # a stride known only at run time is larger than any block's
        inner = [whole(f"inner {i} {j}", extent) for j, extent in enumerate(forms.digits)]
        position = ravel([span.variable for span in (outer, *inner)], [1, *forms.digits])
        if forms.width:
            position = minimum(outer.variable * forms.width, given.size - forms.width) + inner[0].variable
        read = read._replace(offset=read.offset + forms.source.offset(position, given.source_stride))
        write = write._replace(offset=write.offset + forms.destination.offset(position, given.destination_stride))
        if forms.has_factors:
            channel = position
        for span in inner:
            loops.append((write.offset.stride(span.variable) or math.inf, span))
        if not forms.ragged:
            continue
        block = forms.destination.block
        # Otherwise a read past the end stays inside the source's last block, and its value is never written.
        if block > 1 or forms.source.block < forms.step:
            read = read.guarded(Guard(position, given.size))
        if block > 1:
            live.append(Guard(position, given.size))
        if block < forms.step:
            write = write.guarded(Guard(position, round_up(given.size, block)))
    ranges = [span for _, span in sorted(loops, key=lambda loop: -loop[0])]
    store = Store(write, formula.steps(channel), tuple(live)) if formula else Store(write)
    copy = Map(ranges, read, store, formula.working if formula else source, prefetch=_AHEAD if prefetches else 0)
    return Program([each_item("copy", items, [copy])], parameters=[*parameters, _AHEAD])
