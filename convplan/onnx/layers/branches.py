"""Infers the outputs of the nodes that hold graphs: If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from convplan.onnx.reading.dataflow import Op
from convplan.onnx.reading.tensors import TensorInfo, attributes_of

# Infers a graph's outputs from its inputs. A later call for the same graph replaces what an earlier one found.
InferGraph = Callable[[Any, Sequence[TensorInfo]], list[TensorInfo]]


def infer_control_flow(op: Op, inputs: Sequence[TensorInfo | None], infer: InferGraph) -> list[TensorInfo]:
    """What is known about each output. Raises ValueError or LookupError for a malformed node."""
    given, attributes = [each or TensorInfo() for each in inputs], attributes_of(op.proto)
    if op.kind == "If":
        first, second = infer(attributes["then_branch"], []), infer(attributes["else_branch"], [])
        if given[0].array is not None:
            return first if given[0].array.all() else second
        return [_either(a, b) for a, b in zip(first, second, strict=True)]
    if op.kind == "Loop":
        return _loop(attributes["body"], given, inputs[1] is not None, infer)
    return _scan(attributes, given, infer) if op.kind == "Scan" else [TensorInfo() for _ in op.outputs]


def _either(first: TensorInfo, second: TensorInfo) -> TensorInfo:
    """What is known about a tensor that may be either of these two. Its value counts as unknown."""
    a, b, causes = first.shape, second.shape, first.causes | second.causes
    if not first.type.HasField("tensor_type"):
        return TensorInfo(first.type if first.type == second.type else onnx.TypeProto(), causes=causes)
    if a is None or b is None or len(a) != len(b):
        return TensorInfo.of(first.element, None, causes=causes)
    return TensorInfo.of(first.element, [m if m == n else None for m, n in zip(a, b, strict=True)], causes=causes)


def _loop(body: Any, inputs: list[TensorInfo], has_condition: bool, infer: InferGraph) -> list[TensorInfo]:
    trips, condition, *carried = inputs
    counters = [TensorInfo.of(onnx.TensorProto.INT64, ()), TensorInfo.of(onnx.TensorProto.BOOL, ())]
    carried = [_either(each, each) for each in carried]
    while True:  # this ends, because an axis that changes in an iteration becomes unknown
        _, *outputs = infer(body, [*counters, *carried])
        widened = [_either(before, after) for before, after in zip(carried, outputs, strict=False)]
        if all(before.type == after.type for before, after in zip(carried, widened, strict=True)):
            break
        carried = widened
    never_stops_early = not has_condition or (condition.array is not None and condition.array.all() and _goes_on(body))
    turns = max(trips.array.item(), 0) if trips.array is not None and never_stops_early else None
    return [*widened, *(_stacked(each, 0, turns) for each in outputs[len(carried) :])]


def _goes_on(body: Any) -> bool:
    """Whether a loop's body returns its condition unchanged."""
    copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    return bool(copies.get(body.output[0].name, body.output[0].name) == body.input[1].name)


def _scan(attributes: dict[str, Any], inputs: list[TensorInfo], infer: InferGraph) -> list[TensorInfo]:
    count = attributes["num_scan_inputs"]
    states = [_either(each, each) for each in inputs[:-count]]
    slices, turns = [], None
    for whole, axis in zip(inputs[-count:], attributes.get("scan_input_axes", [0] * count), strict=True):
        shape = None if whole.shape is None else list(whole.shape)
        if shape:
            turns = shape.pop(axis) or turns
        slices.append(TensorInfo.of(whole.element, shape, causes=whole.causes))
    outputs = infer(attributes["body"], [*states, *slices])[len(states) :]
    axes = attributes.get("scan_output_axes", [0] * len(outputs))
    return [*states, *(_stacked(each, axis, turns) for each, axis in zip(outputs, axes, strict=True))]


def _stacked(one: TensorInfo, axis: int, turns: int | None) -> TensorInfo:
    shape = None if one.shape is None else list(one.shape)
    if shape is not None:
        shape.insert(axis % (len(shape) + 1), turns)
    return TensorInfo.of(one.element, shape, causes=one.causes)
