"""The outputs of the nodes that hold graphs: If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import onnx

from convplan.onnx.reading.tensors import Tensor, attributes_of, operator_of

# From a graph and its inputs to its outputs. A later call for the same graph replaces what an earlier one found.
Walk = Callable[[Any, Sequence[Tensor]], list[Tensor]]


def graphs_of(node: Any) -> list[Any]:
    graphs: list[Any] = []
    for attribute in node.attribute:
        graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
    return graphs


def nodes_within(graph: Any) -> Iterator[Any]:
    """Of a graph or a function, at any depth."""
    for node in graph.node:
        yield node
        for inner in graphs_of(node):
            yield from nodes_within(inner)


def infer_control_flow(node: Any, inputs: Sequence[Tensor | None], walk: Walk) -> list[Tensor]:
    """Raises ValueError or LookupError for a node that is malformed."""
    given = [each or Tensor() for each in inputs]
    attributes = attributes_of(node)
    operator = operator_of(node)
    if operator == "If":
        return _if(given[0], walk(attributes["then_branch"], []), walk(attributes["else_branch"], []))
    if operator == "Loop":
        return _loop(attributes["body"], given, inputs[1] is not None, walk)
    if operator == "Scan":
        return _scan(attributes, given, walk)
    return [Tensor() for _ in node.output]


def _if(condition: Tensor, first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    if condition.value is not None:
        return first if condition.value.all() else second
    return [_either(a, b) for a, b in zip(first, second, strict=True)]


def _either(first: Tensor, second: Tensor) -> Tensor:
    """What holds whichever of the two it is."""
    a, b = first.shape, second.shape
    if not first.type.HasField("tensor_type"):
        either = Tensor(first.type) if first.type == second.type else Tensor()
    elif a is None or b is None or len(a) != len(b):
        either = Tensor.of(first.element, None)
    else:
        either = Tensor.of(first.element, [m if m == n else None for m, n in zip(a, b, strict=True)])
    either.causes = first.causes | second.causes
    return either


def _loop(body: Any, inputs: list[Tensor], has_condition: bool, walk: Walk) -> list[Tensor]:
    trips, condition, *carried = inputs
    counters = [Tensor.of(onnx.TensorProto.INT64, ()), Tensor.of(onnx.TensorProto.BOOL, ())]
    carried = [_either(each, each) for each in carried]
    while True:  # an axis that changes in a turn becomes unknown, so this ends
        _, *outputs = walk(body, [*counters, *carried])
        widened = [_either(before, after) for before, after in zip(carried, outputs, strict=False)]
        if all(before.type == after.type for before, after in zip(carried, widened, strict=True)):
            break
        carried = widened
    never_stops_early = not has_condition or (condition.value is not None and condition.value.all() and _goes_on(body))
    turns = max(trips.value.item(), 0) if trips.value is not None and never_stops_early else None
    return [*widened, *(_stacked(each, 0, turns) for each in outputs[len(carried) :])]


def _goes_on(body: Any) -> bool:
    """Whether a loop's body hands its condition on unchanged."""
    copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    return bool(copies.get(body.output[0].name, body.output[0].name) == body.input[1].name)


def _scan(attributes: dict[str, Any], inputs: list[Tensor], walk: Walk) -> list[Tensor]:
    count = attributes["num_scan_inputs"]
    states = [_either(each, each) for each in inputs[:-count]]
    slices, turns = [], None
    for whole, axis in zip(inputs[-count:], attributes.get("scan_input_axes", [0] * count), strict=True):
        shape = None if whole.shape is None else list(whole.shape)
        if shape:
            turns = shape.pop(axis) or turns
        slices.append(Tensor(Tensor.of(whole.element, shape).type, causes=whole.causes))
    outputs = walk(attributes["body"], [*states, *slices])[len(states) :]
    axes = attributes.get("scan_output_axes", [0] * len(outputs))
    return [*states, *(_stacked(each, axis, turns) for each, axis in zip(outputs, axes, strict=True))]


def _stacked(one: Tensor, axis: int, turns: int | None) -> Tensor:
    shape = None if one.shape is None else list(one.shape)
    if shape is not None:
        shape.insert(axis % (len(shape) + 1), turns)
    return Tensor(Tensor.of(one.element, shape).type, causes=one.causes)


def in_order(nodes: Iterable[Any]) -> list[Any]:
    """Each node after those that feed it. ONNX demands that, but edited models break it and ONNX Runtime lets them."""
    nodes = list(nodes)
    makers = {}
    for number, node in enumerate(nodes):
        makers.update({name: number for name in node.output if name})
    ordered = []
    seen = set()
    stack = [(number, False) for number in reversed(range(len(nodes)))]
    while stack:
        number, is_ready = stack.pop()
        if is_ready:
            ordered.append(nodes[number])
        elif number not in seen:
            seen.add(number)
            stack.append((number, True))
            stack.extend((makers[name], False) for name in names_read(nodes[number]) if name in makers)
    return ordered


def names_read(node: Any) -> list[str]:
    """With those that its branches and loops take from outside."""
    names = list(node.input)
    for graph in graphs_of(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own |= {each.values.name for each in graph.sparse_initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)] + [each.name for each in graph.output]
        names += [name for name in read if name not in own]
    return names
