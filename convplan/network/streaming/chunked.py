"""Writes the nodes of one push: each layer without padding, on the columns that have become decidable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.sizes import Sizes, larger
from convplan.layouts.elements import UINT8
from convplan.layouts.errors import DescriptorError
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Node, Variable
from convplan.network.scheduling.passes import with_side_results
from convplan.network.streaming.lines import Edge, Excerpt, Remember, Ring, column_bytes, with_length
from convplan.network.streaming.push import PushSizes
from convplan.network.streaming.signals import Reading, Signal, Signals
from convplan.problem.kinds import operation_of


class ChunkedNodes:
    def __init__(self, signals: Signals, push: PushSizes, sizes: Sizes) -> None:
        """`signals` knows every reader already. `sizes` has the values of the graph's other sizes."""
        self._signals, self._push, self._sizes = signals, push, sizes
        self._builder = Builder()
        self._variables: dict[Variable, Variable] = {}  # for each of the graph's, the one with a push's part of it
        self._fresh: dict[Signal, Variable] = {}
        self._lines: dict[Reading, tuple[Variable, int]] = {}  # each with its history
        self._state_bytes = 0

    def finished(self) -> tuple[list[Node], Variable]:
        """The nodes, and the state that they read and replace."""
        state = Variable((max(self._state_bytes, 1),), UINT8)
        nodes = [
            replace(node, reads={**node.reads, "state": state}) if isinstance(node.op, Remember) else node
            for node in self._builder.nodes
        ]
        return nodes, state

    def add_input(self, variable: Variable) -> Variable:
        part = self._part_of(variable)
        self._remember(variable)
        return part

    def add_node(self, node: Node, readings: Mapping[str, Reading]) -> None:
        reads = {
            role: self.read(readings[role]) if role in readings else self._part_of(x) for role, x in node.reads.items()
        }
        writes = {role: self._part_of(each) for role, each in node.writes.items() if role == "output" or not readings}
        part = replace(node, op=self._sizes.fixed(node.op), reads=reads, writes=writes)
        if readings and not node.rearrangement:
            part = self._without_padding(node, part, readings["input"].signal.axis)
        self._builder.nodes.append(part)
        self._remember(node.output)

    def read(self, reading: Reading) -> Variable:
        """The columns that a reader's new windows cover."""
        signal, push = reading.signal, self._push
        if reading.is_in_step:
            return self._fresh[signal]
        line, history = self._lines[reading]
        start = push.named(history + reading.first_column(push.before(reading.clock)) - push.before(signal.clock))
        length = (push.columns(reading.clock) - 1) * reading.window.stride + reading.window.reach
        shape, axis = self._fresh[signal].shape, _axis_in_line(signal)
        excerpt = self._builder.rearranged(Excerpt(axis, start), line, with_length(line.shape, axis, length))
        return self._builder.reshape(excerpt, with_length(shape, signal.axis, length * signal.merged))

    def _without_padding(self, whole: Node, part: Node, axis: int) -> Node:
        shapes = {role: each.shape for role, each in {**part.reads, **part.writes}.items()}
        try:
            desc = part.layer.on_part(axis, shapes, (0, 0))
        except DescriptorError:
            raise self._signals.refusal(whole) from None
        if operation_of(desc).descriptor.output_shape != part.output.shape:
            raise self._signals.refusal(whole)
        is_local = axis - 2 in whole.layer.local_axes(whole.algorithm)
        return with_side_results(replace(part, op=desc, algorithm="local" if is_local else part.algorithm))

    def _part_of(self, variable: Variable) -> Variable:
        if variable.is_constant:
            return variable
        if variable not in self._variables:
            shape = self._signals.shape(variable)
            if signal := self._signals.of_variables.get(variable):
                shape = with_length(shape, signal.axis, self._push.columns(signal.clock) * signal.merged)
            self._variables[variable] = Variable(shape, variable.element)
        return self._variables[variable]

    def _remember(self, variable: Variable) -> None:
        """Give a signal a line for each kind of padding that its readers need."""
        if not (signal := self._signals.of_variables.get(variable)):
            return
        self._fresh[signal] = self._variables[variable]
        lagging = [each for each in signal.readings if not each.is_in_step]
        kinds = [_kind_of_padding(each) for each in lagging]
        first_kind = next(filter(None, kinds), None)
        by_kind = defaultdict(list)
        for reading, kind in zip(lagging, kinds, strict=True):
            by_kind[kind or first_kind].append(reading)
        for readings in by_kind.values():
            self._lines |= dict.fromkeys(readings, self._line(signal, readings))

    def _line(self, signal: Signal, readings: Sequence[Reading]) -> tuple[Variable, int]:
        push, timeline, fresh, axis = self._push, self._signals.timeline, self._apart(signal), _axis_in_line(signal)
        before, after = max(readings, key=lambda each: each.low), max(readings, key=lambda each: each.high)
        needs = [timeline.most(signal.clock.so_far - each.first_column(each.clock.so_far)) for each in readings]
        needs += [timeline.count_at(signal.clock, each.clock.start - 1) - each.first_column(0) for each in readings]
        if after.high:  # the signal's last column may have been written earlier, and its padding may copy those before
            copied = {"reflect": after.high + 1, "replicate": 1}.get(str(after.filling), 0)
            needs.append(timeline.most(signal.clock.so_far - signal.skipped - signal.length) + copied)
        history = max(0, *needs)

        # The signal's first column, in the line.
        first = push.named(history + signal.skipped - push.before(signal.clock))
        edges = []
        if before.low:
            is_due = push.reaches(self._signals.time_of_edge(signal, before.window))
            edges.append(Edge(is_due, first - before.low, before.low, before.filling, first))
        if after.high:
            end = push.named(first + push.at_end(signal.length))
            edges.append(Edge(push.ends, end, after.high, after.filling, end - 1))
        ring = self._ring(signal, history, after.high) if history else None
        length = history + fresh.shape[axis] + after.high
        line = Variable(with_length(fresh.shape, axis, length), fresh.element)
        op = Remember(axis, history, push.new(signal.clock), ring, edges)
        self._builder.nodes.append(Node(op, {"input": fresh}, {"output": line}))
        return line, history

    def _apart(self, signal: Signal) -> Variable:
        """The signal's new columns, with time as an axis of its own."""
        fresh, axis = self._fresh[signal], signal.axis
        parts = (signal.merged, fresh.shape[axis] // signal.merged) if signal.merged > 1 else (fresh.shape[axis],)
        return self._builder.reshape(fresh, (*fresh.shape[:axis], *parts, *fresh.shape[axis + 1 :]))

    def _ring(self, signal: Signal, history: int, padding: int) -> Ring:
        """The history starts at the number of columns so far, modulo a period.

        When it wraps round, it moves by a period. That is far enough to spare the columns that this push still reads.
        """
        push, fresh = self._push, self._apart(signal)
        longest, column = history // 2, column_bytes(fresh.shape, fresh.element, _axis_in_line(signal))
        period, origin = history + longest, self._state_bytes
        self._state_bytes += round_up((period + history + longest + padding) * column, CACHE_LINE)
        new = push.new(signal.clock)
        holds_line, start = push.is_positive(longest + 1 - new), push.named(push.before(signal.clock) % period)
        moves = push.is_positive(larger(start + new - period + 1, 1 - holds_line))
        next_start = push.named((start + new) % period)
        return Ring(holds_line, origin + start * column, origin + next_start * column, moves)


def _axis_in_line(signal: Signal) -> int:
    return signal.axis + (signal.merged > 1)


def _kind_of_padding(reading: Reading) -> tuple[str | float, int] | None:
    """Readers of one kind can share a line. A wider reflection takes longer to come, and would delay the others."""
    if not (reading.low or reading.high):
        return None
    return reading.filling, reading.low if reading.filling == "reflect" else 0
