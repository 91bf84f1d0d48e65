"""Schedules one push of a stream."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from convplan.codegen.ir.index import index
from convplan.codegen.ir.sizes import Sizes, larger, renamed, size_of, with_sizes
from convplan.layouts.errors import UnsupportedError
from convplan.memory.forms import form_of
from convplan.network.building.graph import SAVED, Graph, Port
from convplan.network.building.nodes import Variable, needed
from convplan.network.building.rearrangements import Gradients
from convplan.network.running.stream_image import (
    COLUMNS,
    LONGEST_CHUNK,
    TIME,
    Clock,
    StreamImage,
    Streaming,
    StreamPort,
)
from convplan.network.scheduling.passes import Fusing, PassNodes, results_of
from convplan.network.scheduling.schedule import Schedule, placed
from convplan.network.scheduling.steps import NetworkStep
from convplan.network.streaming.chunked import ChunkedNodes
from convplan.network.streaming.lines import StreamPlaces, with_length
from convplan.network.streaming.push import PushSizes
from convplan.network.streaming.rewrites import with_plain_ends
from convplan.network.streaming.signals import Signals

_USUAL_COLUMNS = 16  # of the slowest signal, in the chunk that plans are made for unless one is given


def stream_schedule(graph: Graph, fusing: Fusing, threads: int, how: Streaming) -> tuple[Schedule, StreamImage]:
    (time,) = [each for each in graph._ranges if each.name == how.axis]
    others, names = dict(how.others), dict(how.names)
    signals, results = Signals(time, others, how.shortest), results_of(graph)
    nodes = needed(graph._builder.nodes, results)
    if graph._updates or graph._initial or any(isinstance(node.op, Gradients) for node in nodes):
        raise UnsupportedError("a stream is for inference, and keeps its own state; leave out states and gradients")
    # A prologue would change the padding that a line holds.
    nodes = fusing._replace(has_prologues=False).fused(with_plain_ends(nodes, signals), results)

    for name, port in graph._inputs.items():
        signals.add_input(names[name], port.variable)
    readings = [signals.add_node(node) for node in nodes]
    of_outputs = {name: signals.add_output(names[name], port.variable) for name, port in graph._outputs.items()}
    margin = signals.margin()
    slowest = min(signals.timeline.trend(each.length).rate for each in signals.of_variables.values())
    push = PushSizes(signals.timeline, min(how.chunk or math.ceil(_USUAL_COLUMNS / slowest), LONGEST_CHUNK))

    chunked = ChunkedNodes(signals, push, Sizes(others))
    inputs = {name: chunked.add_input(port.variable) for name, port in graph._inputs.items()}
    for node, own in zip(nodes, readings, strict=True):
        chunked.add_node(node, own)
    outputs = {name: chunked.read(reading) for name, reading in of_outputs.items()}
    nodes, state = chunked.finished()
    whole = PassNodes(nodes, _dense(inputs | {SAVED: state}), _dense(outputs))
    found = placed({"fwd": whole}, fusing.target, threads, fusing.reproducible, StreamPlaces)
    steps = [_for_any_clock(step, push) for step in found.steps["fwd"]]

    def described(variable: Variable, axis: int, clock: Clock) -> StreamPort:
        return StreamPort(with_length(variable.shape, axis, push.new(clock)), axis, clock)

    of_inputs = {name: signals.of_variables.get(port.variable) for name, port in graph._inputs.items()}
    image = StreamImage(
        inputs={
            name: described(inputs[name], each.axis, each.clock) if each else StreamPort(inputs[name].shape, None, None)
            for name, each in of_inputs.items()
        },
        outputs={name: described(outputs[name], each.signal.axis, each.clock) for name, each in of_outputs.items()},
        definitions=signals.timeline.definitions,
        sizes=push.definitions,
        multiple_of=time.multiple_of,
        margin=margin,
        refusal=push.ends * push.is_positive(larger(push.at_end(TIME.size % time.multiple_of), -push.at_end(margin))),
    )
    return found._replace(steps={"fwd": steps}), image


def _for_any_clock(step: NetworkStep, push: PushSizes) -> NetworkStep:
    """A step runs only if it has new columns."""
    step = replace(step, runs_if=step.runs_if * push.has_columns(step.result_shapes))
    if not (step.node and step.node.layer.ranges):
        return step
    (own,) = step.node.layer.ranges
    desc = with_sizes(step.node.op, lambda size: size_of(renamed(index(size), own.name, COLUMNS)))
    return replace(step, node=replace(step.node, op=desc), columns=own.name)


def _dense(variables: Mapping[str, Variable]) -> dict[str, Port]:
    return {
        name: Port(each, form_of(each.shape, each.element, "channels_first").layout) for name, each in variables.items()
    }
