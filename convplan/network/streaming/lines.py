"""A line holds a signal's new columns between its history and its padding, so that a layer reads one plain tensor.

Between pushes the history lies in a ring in the stream's state. A chunk that is short beside the history is written
straight after it there, and the history moves back only when it nears the ring's end. For a longer chunk the line is
in the arena, and the history is copied in and out. Either way a push moves at most four columns for each new one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.layouts.elements import Element
from convplan.layouts.layout import ACTIVATION, Layout, Placement, axis_letters
from convplan.memory.forms import Form, form_of
from convplan.memory.sides import Side
from convplan.network.building.nodes import Node, constant
from convplan.network.building.rearrangements import Rearrangement
from convplan.network.scheduling.places import WORDS, Block, Elsewhere, Place, Places
from convplan.network.scheduling.steps import StepWriter


class Edge(NamedTuple):
    """Padding that one push writes into a line."""

    runs_if: int
    start: int  # its first column in the line
    length: int
    filling: str | float  # as in `Reading`
    nearest: int  # the column of the signal that it touches


class Ring(NamedTuple):
    """Where the history lies in the state, in bytes."""

    holds_line: int  # whether the whole line lies there in this push
    start: int
    next_start: int  # for the next push
    moves: int  # whether the history must be copied there


@dataclass(frozen=True)
class Remember(Rearrangement):
    """Makes a line. Its input has the new columns, of which there are `new`, and "state" has the ring."""

    axis: int
    history: int  # columns
    new: int
    ring: Ring | None
    edges: Sequence[Edge]

    writes_anywhere = False

    def constrain(self, node: Node, places: Places) -> None:
        line = Place.new(by_columns(node.output.shape, node.output.element, self.axis))
        if self.ring:
            elsewhere = Elsewhere(self.ring.holds_line, places[node.reads["state"]].block, self.ring.start)
            line = line._replace(block=Block(line.block.size, elsewhere=elsewhere))
        places[node.output] = line
        places.offer(node.input, _columns(line, self.axis, self.history, node.input.shape[self.axis]))

    def schedule(self, node: Node, writer: StepWriter) -> None:
        line, state = writer.places[node.output], writer.places[node.reads["state"]]
        writer.copy(writer.places[node.input], _columns(line, self.axis, self.history, node.input.shape[self.axis]))
        if self.ring:
            history = _columns(line, self.axis, 0, self.history)
            writer.copy_if(1 - self.ring.holds_line, Place(state.block, self.ring.start, history.form), history)
        for edge in self.edges:
            self._pad(line, edge, writer)
        if self.ring:
            latest = _columns(line, self.axis, self.new, self.history)
            writer.copy_if(self.ring.moves, latest, Place(state.block, self.ring.next_start, latest.form))

    def _pad(self, line: Place, edge: Edge, writer: StepWriter) -> None:
        padding = _columns(line, self.axis, edge.start, edge.length)
        element, axes = padding.form.side
        if isinstance(edge.filling, str):
            is_mirror = edge.filling == "reflect"
            source = _columns(line, self.axis, 2 * edge.nearest - edge.start if is_mirror else edge.nearest, 1)
            stride = column_bytes(padding.form.shape, element, self.axis) // element.size
            along_time = Placement.plain(edge.length, -stride if is_mirror else 0)
            axes = (*axes[: self.axis], along_time, *axes[self.axis + 1 :])
        else:
            source = writer.places[constant(np.full(1, edge.filling), element)]
            axes = tuple(Placement.plain(axis.size, 0) for axis in axes)
        writer.copy_if(edge.runs_if, source, padding, Side(element, axes))


@dataclass(frozen=True)
class Excerpt(Rearrangement):
    """Some columns of a line."""

    axis: int
    start: int

    writes_anywhere = False

    def schedule(self, node: Node, writer: StepWriter) -> None:
        line = writer.places[node.input]
        writer.places[node.output] = _columns(line, self.axis, self.start, node.output.shape[self.axis])


class StreamPlaces(Places):
    """Signals lie as lines do, so that a layer can read one of each without a copy."""

    def usual_form(self, shape: tuple[int, ...], element: Element) -> Form:
        axes = [axis for axis, size in enumerate(shape) if varies(size)]
        return by_columns(shape, element, axes[0]) if axes else super().usual_form(shape, element)


def by_columns(shape: tuple[int, ...], element: Element, axis: int) -> Form:
    """A form with time outermost and then channels last, in which any run of columns is contiguous."""
    if len(shape) == 1:
        return form_of(shape, element, "channels_first")
    letters = axis_letters(ACTIVATION, len(shape) - 2)
    others = [each for each in (0, *range(2, len(shape)), 1) if each != axis]
    form = form_of(shape, element, Layout("".join(letters[each] for each in (axis, *others))))
    plain = (form_of(shape, element, word) for word in reversed(WORDS))
    return next((each for each in plain if each.arrangement.addressing == form.arrangement.addressing), form)


def with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def column_bytes(shape: tuple[int, ...], element: Element, axis: int) -> int:
    return math.prod(with_length(shape, axis, element.size))


def _columns(line: Place, axis: int, start: int, count: int) -> Place:
    shape, element = line.form.shape, line.form.side.element
    form = by_columns(with_length(shape, axis, count), element, axis)
    return Place(line.block, start * column_bytes(shape, element, axis), form)
