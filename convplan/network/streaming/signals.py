"""Follows time through a graph: when each tensor's columns are decided, and which columns each reader needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from convplan.codegen.ir.index import ceil_div, round_up
from convplan.codegen.ir.sizes import SizeRange, smaller, substituted, varies, whole_ratio
from convplan.layouts.errors import UnsupportedError
from convplan.network.building.nodes import Node, Variable
from convplan.network.building.rearrangements import Reshape
from convplan.network.running.stream_image import TIME, Clock
from convplan.network.streaming.timeline import Irregular, Timeline
from convplan.problem.operation import AxisWindow


class Reading(NamedTuple):
    """One reader's view of a signal."""

    signal: Signal
    window: AxisWindow
    clock: Clock  # of the reader's windows
    low: int  # the most columns that it reads before the signal's first
    high: int  # and after its last
    filling: str | float  # of those: "reflect", "replicate" or a number

    def first_column(self, windows: int) -> int:
        """Where the window after this many begins, among the columns that the signal's own node writes."""
        return windows * self.window.stride - self.window.padding[0] + self.signal.skipped

    @property
    def is_in_step(self) -> bool:
        """Whether each push reads exactly the columns that it has just written."""
        is_plain = self.window.reach == self.window.stride and not (self.low or self.high or self.first_column(0))
        return is_plain and self.clock.times(self.window.stride) == self.signal.clock


@dataclass(eq=False)
class Signal:
    """A variable that has an axis of time."""

    axis: int
    clock: Clock  # of the columns that its node writes. A transposed layer writes a few that the variable lacks
    skipped: int  # those at the start
    length: int  # of the variable, if the signal ends
    known: int  # how many of the variable's own columns are decided
    merged: int = 1  # the axis holds this many runs of time one after another, as the rows of a linear layer do
    readings: list[Reading] = field(default_factory=list)


class Signals:
    def __init__(self, time: SizeRange, others: Mapping[str, int], shortest: int) -> None:
        """`others` are the values of the graph's other sizes."""
        self.timeline, self._time = Timeline(), time
        self._replacements = {**others, time.name: round_up(TIME.size, time.multiple_of)}
        self.of_variables: dict[Variable, Signal] = {}
        self._margins = [TIME.size - shortest]  # formulas that are not negative for any signal that the graph takes

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """The shape for the whole signal, as formulas of the time."""
        return tuple(substituted(size, self._replacements) for size in variable.shape)

    def axes_of_time(self, variable: Variable) -> list[int]:
        return [axis for axis, size in enumerate(self.shape(variable)) if varies(size)]

    def add_input(self, name: str, variable: Variable) -> None:
        if not (axes := self.axes_of_time(variable)):
            return
        length = self.shape(variable)[axes[0]]
        rate = whole_ratio(length, self._replacements[self._time.name])
        if len(axes) > 1 or not rate:
            raise UnsupportedError(
                f"the input {name!r} has shape {variable.shape}; to be streamed, only one axis may depend on "
                f"{self._time.name}, and it must be a whole multiple of that"
            )
        count = TIME.size * rate
        self.of_variables[variable] = Signal(axes[0], Clock(count, 1, length), 0, length, count)

    def add_node(self, node: Node) -> dict[str, Reading]:
        """The readings of the node's operands that are signals, by role. Raises if it cannot be streamed."""
        operands = {role: self.of_variables[each] for role, each in node.reads.items() if each in self.of_variables}
        axes = self.axes_of_time(node.output)
        if not (operands or axes):
            return {}
        if len(axes) != 1 or not operands:
            raise self.refusal(node)
        window = self._window(node, operands, axes[0])
        merged = self._merged(node, list(operands.values()), axes[0], window)
        # Other operands line up with the result, of which a window gives several columns.
        beside = AxisWindow(window.outputs, window.outputs, (window.skipped, 0))
        windows = {role: window if role == "input" else beside for role in operands}
        length = self.shape(node.output)[axes[0]] // merged
        try:
            clock = self._clock([(operands[role], windows[role]) for role in operands], window, length)
            written, known = clock.times(window.outputs), clock.so_far
            if (window.outputs, window.skipped) != (1, 0):
                known = self.timeline.least_of([written.so_far - window.skipped, self.timeline.never_falling(length)])
            self.of_variables[node.output] = Signal(axes[0], written, window.skipped, length, known, merged)
            self._margins.append(length - 1)
            return {
                role: self._reading(operands[role], windows[role], clock, _filling(node, windows[role], role))
                for role in operands
            }
        except Irregular:
            raise self.refusal(node) from None

    def add_output(self, name: str, variable: Variable) -> Reading:
        if not (signal := self.of_variables.get(variable)) or signal.merged > 1:
            raise UnsupportedError(
                f"the output {name!r} has no axis of {self._time.name} alone; remove it to stream the rest"
            )
        return self._reading(
            signal, AxisWindow(), self._clock([(signal, AxisWindow())], AxisWindow(), signal.length), 0
        )

    def margin(self) -> int:
        """As in `StreamImage`. The margins that never fall come down to one least length."""
        is_rising = {each: self.timeline.never_falling(each) == each for each in self._margins}
        shortest = max(self.timeline.first_time(each, 0, 1) for each in is_rising if is_rising[each])
        return functools.reduce(smaller, (each for each in is_rising if not is_rising[each]), TIME.size - shortest)

    def refusal(self, node: Node) -> UnsupportedError:
        kind = type(node.op).__name__.lower() if node.rearrangement else node.layer.in_words()
        label = f"{' + '.join(node.names)} ({kind})" if node.names else kind
        name = self._time.name
        if self._has_too_narrow_a_range(node):
            return UnsupportedError(f"the layer {label} has one length of result for {self._time}; widen that Size")
        return UnsupportedError(
            f"the layer {label} cannot be streamed along {name}: it needs the whole signal or its length, or has no "
            "form for chunks; stream the part of the model before it"
        )

    def _has_too_narrow_a_range(self, node: Node) -> bool:
        source = self.of_variables.get(node.reads.get("input", node.output))
        window = source and not node.rearrangement and node.layer.window(source.axis)
        return bool(window and not varies(window.reach, *window.padding) and not self.axes_of_time(node.output))

    def _window(self, node: Node, operands: Mapping[str, Signal], axis: int) -> AxisWindow:
        window: AxisWindow | None
        if node.rearrangement:
            first = next(iter(node.reads.values()))
            before, after = self.shape(first), self.shape(node.output)
            window = node.rearrangement.window(before, self.of_variables[first].axis, after, axis)
        else:
            lines_up = all(each.axis == axis and role in node.layer.pixel_roles for role, each in operands.items())
            window = node.layer.window(axis) if lines_up and "input" in operands else None
        if window is None or varies(window.reach, window.padding[0]) or window.mode == "circular":
            raise self.refusal(node)
        return window

    def _merged(self, node: Node, operands: list[Signal], axis: int, window: AxisWindow) -> int:
        """The result's `merged`. Only a reshape changes it, and no window may reach from one run into the next."""
        first = operands[0]
        if isinstance(node.op, Reshape):
            runs = math.prod(self.shape(node.input)[: first.axis]) * first.merged
            merged, rest = divmod(runs, math.prod(self.shape(node.output)[:axis]))
            fits = not rest
        else:
            merged = first.merged
            fits = all(each.merged == merged for each in operands) and (merged == 1 or window == AxisWindow())
        if not fits:
            raise self.refusal(node)
        return merged

    def _clock(self, operands: list[tuple[Signal, AxisWindow]], window: AxisWindow, length: int) -> Clock:
        """A window is computed once all that it reads is decided, and its result is sure to exist."""
        total = ceil_div(length + window.skipped, window.outputs)
        counts = [(signal.known + own.padding[0] - own.reach) // own.stride + 1 for signal, own in operands]
        shifts = [(count - x.known, total - x.length) for count, (x, _) in zip(counts, operands, strict=True)]
        if not any(not varies(ours, theirs) and ours <= theirs for ours, theirs in shifts):
            counts.append(self.timeline.never_falling(total))
        count = self.timeline.least_of(counts)
        ready = max(self.time_of_edge(signal, own) for signal, own in operands)
        return Clock(count, self.timeline.first_time(count, 1, ready), total)

    def time_of_edge(self, signal: Signal, window: AxisWindow) -> int:
        """When the columns have come from which the padding before a signal is made."""
        wanted = max(window.padding[0], 0) + 1 if window.mode == "reflect" else 1
        return self.timeline.first_time(signal.known, wanted, signal.clock.start)

    def _reading(self, signal: Signal, window: AxisWindow, clock: Clock, filling: str | float) -> Reading:
        low = window.padding[0]
        overhang = (clock.total - 1) * window.stride + window.reach - low - signal.length
        reading = Reading(signal, window, clock, max(low, 0), max(self.timeline.most(overhang), 0), filling)
        if filling == "reflect":
            self._margins += [signal.length - 1 - low, signal.length - 1 - overhang]
        signal.readings.append(reading)
        return reading


def _filling(node: Node, window: AxisWindow, role: str) -> str | float:
    element = node.reads[role].element
    if window.mode == "lowest" and element.is_float:
        return -np.inf if element.has_infinity else -448.0  # the lowest float8_e4m3fn
    if window.mode == "lowest":
        return np.iinfo(element.name).min
    if window.mode != "zeros":
        return window.mode
    zero_point = node.reads.get(f"{role}_zero_point")
    if zero_point is None:
        return 0
    if zero_point.data is None:
        raise UnsupportedError(f"{role}_zero_point is cut from joined constants; for a stream, give it one of its own")
    return float(zero_point.data.item())
