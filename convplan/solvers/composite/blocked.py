"""An activation in blocked scratch, which a composite's child works on, and the loops that copy to or from it."""

from __future__ import annotations

import math

from convplan.codegen.ir.access import Buffer, Guard, Range, in_blocks, variables, whole
from convplan.codegen.ir.index import Index, ceil_div
from convplan.codegen.ir.program import IMAGES, Stage, each_item
from convplan.codegen.ir.statements import Map
from convplan.codegen.ir.views import View
from convplan.layouts.elements import Element
from convplan.layouts.layout import arrange, default_block
from convplan.problem.contraction import Contraction
from convplan.problem.roles import blocked_layout


def blocked_view(name: str, element: Element, shape: tuple[int, ...], room: int) -> View:
    """An activation of this shape, in a new shared buffer that has `room` for that many images."""
    arrangement = arrange(blocked_layout(shape), shape)
    return View(Buffer(name, element, "shared", math.prod(arrangement.physical_shape[1:]) * room), arrangement.axes)


def band_loops(view: View, rows: int) -> tuple[list[Range], list[Range], list[Index]]:
    """Returns the work items, the ranges within one, and an element's indices. An item is `rows` of a channel block."""
    channels, first, *others = (axis.size for axis in view.axes[1:])
    image, lane = whole("image", IMAGES), whole("lane", default_block(channels))
    channel_block = whole("channel block", ceil_div(channels, lane.count.constant))
    channel = channel_block.variable * lane.count + lane.variable
    bands, band = in_blocks("pixel 0", first, rows)
    pixels = [band, *(whole(f"pixel {i}", size) for i, size in enumerate(others, start=1))]
    return [image, channel_block, bands], [*pixels, lane], [image.variable, channel, *variables(pixels)]


def copy_out(problem: Contraction, copy: View, rows: int, parts: int = 1) -> Stage:
    """The stage that finishes the result from a copy, whose channels may hold several `parts` of it to be added."""
    result, part = problem.destination, whole("part", parts)
    items, spans, (image, channel, *pixels) = band_loops(result, rows)
    exists = Guard(channel, result.axes[1].size)
    store = problem.epilogue.store(result.at(image, channel, *pixels).guarded(exists), exists, channel)
    source = copy.at(image, part.variable * (copy.axes[1].size // parts) + channel, *pixels)
    return each_item("from_blocked", items, [Map(spans, source, store, problem.total, [part] if parts > 1 else [])])
