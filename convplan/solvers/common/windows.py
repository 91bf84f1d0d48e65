"""Copies what a block of points reads into a private buffer, with its padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from convplan.codegen.index import Index, assign, clamp, index, maximum, minimum
from convplan.codegen.program import IMAGES, Access, Guard, Map, Range, Step, Store, whole
from convplan.codegen.views import in_order_of, packed
from convplan.layouts.checks import MAX_EXTENT
from convplan.layouts.elements import Element
from convplan.problem.contraction import Axis
from convplan.solvers.common.walks import Walk


def padded_position(position: Index, size: int, mode: str) -> Index:
    """Where a padding mode finds the value for a position outside the tensor."""
    if mode == "reflect":
        mirrored = maximum(position, -position)
        return minimum(mirrored, 2 * (size - 1) - mirrored)
    return clamp(position, 0, size - 1) if mode == "replicate" else position % size if mode == "circular" else position


class Window(NamedTuple):
    """A block of `points` along one axis, and the `tap` and source `position` that a contraction asks for."""

    walk: Walk
    points: Range
    tap: Index
    position: Index
    group: Range | None = None  # if set, a point stands for this many neighbours, which are packed side by side


def batch_window(images: Range) -> Window:
    """The batch as one more axis, which the filter does not move along."""
    return Window(Walk(Axis(MAX_EXTENT, MAX_EXTENT, 1)), images, index(0), images.variable)


def pack_windows(
    name: str,
    element: Element,
    read: Callable[..., Access],
    windows: Sequence[Window],
    channels: tuple[Sequence[Range], Sequence[Range]],
    mode: str = "zeros",
    zero_point: Access | None = None,
) -> tuple[Map, Access]:
    """Copy what a block reads, padding included, to a private buffer. Returns the copy, and how to read from it.

    `read(*positions)` is the source. The buffer has the first `channels` outside the windows and the second inside.
    A copy that widens takes `zero_point` out. Any other keeps it, and has it for padding.
    """
    spans: list[Range] = []
    positions, guards, asked = [], [], []
    for number, (walk, points, tap, position, group) in enumerate(windows):
        if group or walk.unfolds(points.count.high):
            taps = whole(f"{name} tap {number}", walk.axis.taps)
            point = points.variable * group.count + group.variable if group else points.variable
            spans += [taps, points]
            asked.append((taps.variable, tap))
            guards.append(Guard(point, IMAGES if walk.points == MAX_EXTENT else walk.points))
            position = walk.position(point, taps.variable)
        else:
            origin = points.start * walk.step + min(walk.shift(0), walk.shift(walk.axis.taps - 1))
            spans.append(whole(f"{name} offset {number}", (points.count - 1) * walk.step + walk.span(1)))
            asked.append((spans[-1].variable, position - origin))
            position = origin + spans[-1].variable
        if walk.is_padded and mode != "zeros":
            position = padded_position(position, walk.source_size, mode)
        elif walk.is_padded or walk.backward:
            guards.append(Guard(position, walk.source_size))
        positions.append(position)
    groups = [window.group for window in windows if window.group]
    spans = [*channels[0], *spans, *channels[1], *groups]
    source, copy = read(*positions).guarded(*guards), packed(name, element, "private", spans)
    steps: tuple[Step, ...] = ()
    if zero_point:
        inside = zero_point.guarded(*source.guards)
        steps = (Step("add", zero_point, inside) if element == source.buffer.element else Step("sub", inside),)
    statement = Map(
        in_order_of(source, spans[: len(spans) - len(groups)]) + groups, source, Store(copy, steps), element
    )
    return statement, copy.where(assign([*asked, *((group.variable, 0) for group in groups)]))


def with_room(copy: Map, access: Access, elements: int) -> tuple[list[Map], Access]:
    """The results of `pack_windows`, for a reader that runs this far past what it needs."""
    roomy = replace(access.buffer, size=access.buffer.size + elements)
    store = copy.store._replace(to=copy.store.to._replace(buffer=roomy))
    return [replace(copy, store=store)], access._replace(buffer=roomy)
