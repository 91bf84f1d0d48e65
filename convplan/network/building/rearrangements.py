"""Operations that only move elements. Each says how it is scheduled, differentiated and traced back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from convplan.layouts.layout import Placement
from convplan.layouts.stored import stored
from convplan.memory.arrays import Array
from convplan.memory.sides import Side
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.operation import AxisWindow

if TYPE_CHECKING:
    from convplan.network.building.nodes import Node, Variable
    from convplan.network.scheduling.gradients import Backward
    from convplan.network.scheduling.places import Places
    from convplan.network.scheduling.steps import StepWriter


class Rearrangement:
    """The default methods suit an operation that keeps its input's elements in their logical order."""

    writes_anywhere: ClassVar[bool] = True  # False if its result is a view of its input's memory
    is_one_to_one: ClassVar[bool] = False  # if True, an activation after it can be applied before it instead
    passes_gradients: ClassVar[bool] = True

    def constrain(self, node: Node, places: Places) -> None:
        """Ask for the layouts in which this node needs no copy."""

    def schedule(self, node: Node, writer: StepWriter) -> None:
        """Give the result its place, and add any copies that it takes."""
        writer.copy(writer.places[node.input], writer.places[node.output])

    def differentiate(self, node: Node, gradient: Variable, backward: Backward) -> None:
        """Pass the result's gradient on to the operands."""
        backward.contribute(node.input, backward.builder.reshape(gradient, node.input.shape))

    def window(self, shape: tuple[int, ...], axis: int, new_shape: tuple[int, ...], new_axis: int) -> AxisWindow:
        """What the result's `new_axis` reads along an operand's `axis`. Only these two axes have sizes that vary."""
        return AxisWindow()

    def sources(self, node: Node, points: Array) -> Iterator[tuple[Variable, Array]]:
        """Where some elements of the result come from. `points` has a row per axis and a column per element."""
        flat = np.ravel_multi_index(tuple(points), node.output.shape)
        yield node.input, np.array(np.unravel_index(flat, node.input.shape))


@stored("Graph concat")
@dataclass(frozen=True)
class Concat(Rearrangement):
    """Joins the channels of its operands, in order."""

    def constrain(self, node: Node, places: Places) -> None:
        places.note_cuts(node.output, [member.shape[1] for member in node.reads.values()])

    def schedule(self, node: Node, writer: StepWriter) -> None:
        for member, start in members_of(node):
            place = writer.places[node.output].channels(start, member.shape[1])
            assert place
            writer.copy(writer.places[member], place)

    def differentiate(self, node: Node, gradient: Variable, backward: Backward) -> None:
        for member, start in members_of(node):
            backward.contribute(member, backward.builder.channels(gradient, start, start + member.shape[1]))

    def sources(self, node: Node, points: Array) -> Iterator[tuple[Variable, Array]]:
        for member, start in members_of(node):
            inside = (start <= points[1]) & (points[1] < start + member.shape[1])
            if inside.any():
                yield member, _shifted(points[:, inside], -start)


@stored("Graph slice")
@dataclass(frozen=True)
class Slice(Rearrangement):
    start: int  # the first channel

    writes_anywhere = False

    def constrain(self, node: Node, places: Places) -> None:
        places.note_cuts(node.input, [self.start, node.output.shape[1]])

    def schedule(self, node: Node, writer: StepWriter) -> None:
        count = node.output.shape[1]
        place = writer.places[node.input].channels(self.start, count)
        place = place or writer.unblocked(node.input, "channels_last").channels(self.start, count)
        assert place
        writer.places[node.output] = place

    def differentiate(self, node: Node, gradient: Variable, backward: Backward) -> None:
        backward.contribute_slice(node.input, self.start, gradient)

    def sources(self, node: Node, points: Array) -> Iterator[tuple[Variable, Array]]:
        yield node.input, _shifted(points, self.start)


@stored("Graph permute")
@dataclass(frozen=True)
class Permute(Rearrangement):
    order: tuple[int, ...]

    is_one_to_one = True

    def schedule(self, node: Node, writer: StepWriter) -> None:
        source = writer.places[node.input]
        side = Side(node.input.element, tuple(source.form.side.axes[axis] for axis in self.order))
        if node.output not in writer.places and (view := source.seen_as(side)):
            writer.places[node.output] = view
        else:
            writer.gather(node, side)

    def differentiate(self, node: Node, gradient: Variable, backward: Backward) -> None:
        backward.contribute(node.input, backward.builder.permute(gradient, tuple(np.argsort(self.order).tolist())))

    def sources(self, node: Node, points: Array) -> Iterator[tuple[Variable, Array]]:
        yield node.input, points[np.argsort(self.order)]


@stored("Graph reshape")
@dataclass(frozen=True)
class Reshape(Rearrangement):
    writes_anywhere = False
    is_one_to_one = True

    def constrain(self, node: Node, places: Places) -> None:
        places.note_reshape(node.input, node.output.shape)

    def window(self, shape: tuple[int, ...], axis: int, new_shape: tuple[int, ...], new_axis: int) -> AxisWindow:
        inputs_for_each = Fraction(math.prod(new_shape[new_axis + 1 :]), math.prod(shape[axis + 1 :]))
        return AxisWindow(inputs_for_each.numerator, inputs_for_each.numerator, outputs=inputs_for_each.denominator)

    def schedule(self, node: Node, writer: StepWriter) -> None:
        place = writer.places[node.input].reshaped(node.output.shape)
        place = place or writer.unblocked(node.input, "channels_first").reshaped(node.output.shape)
        assert place
        writer.places[node.output] = place


@stored("Graph widen")
@dataclass(frozen=True)
class Widen(Rearrangement):
    """Converts to float64, which no layer can write from a narrower type, or from integers, which none can read."""


@dataclass(frozen=True)
class Snapshot(Rearrangement):
    """A copy, which keeps a state's old value for bwd."""


@stored("Graph stop")
@dataclass(frozen=True)
class StopGradient(Rearrangement):
    writes_anywhere = False
    passes_gradients = False

    def schedule(self, node: Node, writer: StepWriter) -> None:
        writer.places[node.output] = writer.places[node.input]


@stored("Graph gradients")
@dataclass(frozen=True)
class Gradients(Rearrangement):
    """Stands for the nodes that differentiate its input, until those are derived from the fused layers.

    Each numbered result is the gradient for the operand with that number. Its "output" is unused.
    """


@dataclass(frozen=True)
class Fill(Rearrangement):
    """Repeats the one element that it reads. Only gradients have it, where they are zero or one."""

    def schedule(self, node: Node, writer: StepWriter) -> None:
        writer.gather(node, Side(node.input.element, tuple(Placement.plain(size, 0) for size in node.output.shape)))


@stored("Graph pad")
@dataclass(frozen=True)
class Pad(Rearrangement):
    """Fusion moves it into the next convolution or makes it a layer of its own, so it is never scheduled."""

    padding: tuple[tuple[int, ...], ...]
    mode: str
    zero_point: int = 0  # the stored value of zero in an 8-bit tensor

    def as_convolution(self, variable: Variable) -> ConvDescriptor:
        """Padding alone is a depthwise convolution with one tap of weight 1."""
        channels, dtype = variable.shape[1], variable.element.name
        return ConvDescriptor(
            variable.shape,
            (channels, *[1] * (len(variable.shape) - 1)),
            groups=channels,
            padding=self.padding,
            padding_mode=self.mode,
            dtype=dtype,
            output_dtype=dtype,
            zero_points=("input", "output") if self.zero_point else (),
        )


def members_of(concat: Node) -> list[tuple[Variable, int]]:
    """The operands of a concatenation, each with its first channel in the result."""
    members = list(concat.reads.values())
    return list(zip(members, itertools.accumulate((each.shape[1] for each in members), initial=0), strict=False))


def _shifted(points: Array, channels: int) -> Array:
    shifted = points.copy()
    shifted[1] += channels
    return shifted
