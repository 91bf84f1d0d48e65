"""Packs the windows of a block of points into a private buffer, padding included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from convplan.codegen.ir.access import Access, Guard, Range, Step, Store, whole
from convplan.codegen.ir.index import Index, assign, clamp, index, maximum, minimum
from convplan.codegen.ir.program import IMAGES
from convplan.codegen.ir.statements import Map
from convplan.codegen.ir.views import in_order_of, packed, stride_along
from convplan.layouts.checks import MAX_EXTENT
from convplan.layouts.elements import Element
from convplan.problem.contraction import Axis
from convplan.solvers.common.walks import Walk


def padded_position(position: Index, size: int, mode: str) -> Index:
    """The position inside the tensor whose value a padding mode gives to `position`."""
    if mode == "reflect":
        mirrored = maximum(position, -position)
        return minimum(mirrored, 2 * (size - 1) - mirrored)
    if mode == "replicate":
        return clamp(position, 0, size - 1)
    if mode == "circular":
        return position % size
    return position


class BlockWindow(NamedTuple):
    """A block of `points` along one axis, and the `tap` and source `position` that a contraction asks for."""

    walk: Walk
    points: Range
    tap: Index
    position: Index
    group: Range | None = None  # if set, a point stands for this many neighbours, which are packed side by side


def batch_window(images: Range) -> BlockWindow:
    """The batch as one more axis, which the filter does not move along."""
    return BlockWindow(Walk(Axis.pointwise(MAX_EXTENT)), images, index(0), images.variable)


def pack_windows(
    name: str,
    element: Element,
    read: Callable[..., Access],
    windows: Sequence[BlockWindow],
    channels: tuple[Sequence[Range], Sequence[Range]],
    mode: str = "zeros",
    zero_point: Access | None = None,
    prologue: Callable[[Index, Sequence[Guard]], tuple[Step, ...]] | None = None,
) -> tuple[Map, Access]:
    """Copy what a block reads, padding included, to a private buffer. Returns the copy, and how to read from it.

    `read(*positions)` is the source. The buffer has the first `channels` outside the windows and the second inside.
    A copy to a wider type subtracts `zero_point`. One to the same type keeps it, and fills the padding with it.
    `prologue(image, guards)` gives the steps that each element goes through.
    """
    spans: list[Range] = []
    positions, guards = [], []
    asked = []  # each variable of the copy, and the value that the reader wants for it
    for number, (walk, points, tap, position, group) in enumerate(windows):
        if group or walk.copies_each_tap(points.count.high):  # each tap gets its own copy of the points
            taps = whole(f"{name} tap {number}", walk.axis.taps)
            point = points.variable * group.count + group.variable if group else points.variable
            spans += [taps, points]
            asked.append((taps.variable, tap))
            guards.append(Guard(point, IMAGES if walk.points == MAX_EXTENT else walk.points))
            position = walk.position(point, taps.variable)
        else:  # all taps share one copy of the stretch that they read
            origin = points.start * walk.step + min(walk.shift(0), walk.shift(walk.axis.taps - 1))
            offsets = whole(f"{name} offset {number}", (points.count - 1) * walk.step + walk.span(1))
            spans.append(offsets)
            asked.append((offsets.variable, position - origin))
            position = origin + offsets.variable
        if walk.is_padded and mode != "zeros":
            position = padded_position(position, walk.source_size, mode)
        elif walk.is_padded or walk.backward:
            guards.append(Guard(position, walk.source_size))
        positions.append(position)
    groups = [window.group for window in windows if window.group]
    outer_channels, inner_channels = channels
    spans = [*outer_channels, *spans, *inner_channels]
    source = read(*positions).guarded(*guards)
    copy = packed(name, element, "private", [*spans, *groups])
    steps = prologue(positions[0], source.guards) if prologue else ()
    working = source.buffer.element if steps else element  # a prologue comes before any rounding
    if zero_point:
        inside = zero_point.guarded(*source.guards)  # reads as zero in the padding
        keeps_zero_point = element == source.buffer.element
        steps = (Step("add", zero_point, inside) if keeps_zero_point else Step("sub", inside),)
    order = in_order_of(source, spans)
    if element.size < 4 and spans[-1].count in (2, 4) and stride_along(source, spans[-1]) > 1:
        order = [*in_order_of(source, spans[:-1]), spans[-1]]  # a few planes are interleaved faster than transposed
    statement = Map([*order, *groups], source, Store(copy, steps), working)
    asked += [(group.variable, index(0)) for group in groups]
    return statement, copy.where(assign(asked))


def with_room(copy: Map, access: Access, elements: int) -> tuple[list[Map], Access]:
    """The results of `pack_windows`, with a longer buffer for a reader that runs `elements` past what it needs."""
    roomy = replace(access.buffer, size=access.buffer.size + elements)
    store = copy.store._replace(to=copy.store.to._replace(buffer=roomy))
    return [replace(copy, store=store)], access._replace(buffer=roomy)
