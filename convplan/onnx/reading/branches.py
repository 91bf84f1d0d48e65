"""A branch of an If as a model of its own, whose inputs are the tensors that it takes from outside."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx

from convplan.layouts.errors import UnsupportedError, shown
from convplan.onnx.reading.control_flow import names_taken
from convplan.onnx.reading.dataflow import Dataflow, Op
from convplan.onnx.reading.loading import loaded

BRANCHES = {True: "then_branch", False: "else_branch"}


def branch_of(model: Dataflow, op: Op, holds: bool, declared: Mapping[str, Any]) -> Dataflow:
    """The branch that runs if the condition `holds`. `declared` has the ValueInfoProtos of the If's roots."""
    key = op, holds, tuple(each.SerializeToString() for each in declared.values())
    if key not in model.branches:
        model.branches[key] = _new_branch(model, op, BRANCHES[holds], declared)
    return model.branches[key]


def _new_branch(model: Dataflow, op: Op, attribute: str, declared: Mapping[str, Any]) -> Dataflow:
    graph = next((each.g for each in op.proto.attribute if each.name == attribute), None)
    if graph is None or graph.input or len(graph.output) != len(op.outputs):
        raise UnsupportedError(f"its {attribute} is missing, or has other inputs or outputs than it should")
    free = model.needed_for(names_taken(graph), model.free)  # as any piece does, it evaluates these for itself
    outer = {*names_taken(graph), *(name for each in free for name in each.reads)}
    own = {each.name for each in graph.initializer} | {name for node in graph.node for name in node.output if name}
    if hidden := sorted(own & outer):
        raise UnsupportedError(f"its {attribute} has a tensor {shown(hidden[0])}, and so has the graph around it")

    whole = model.proto
    proto = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions)
    proto.graph.CopyFrom(graph)
    proto.graph.node.extend(each.proto for each in free)
    proto.graph.input.extend(each for name, each in declared.items() if name in outer)
    branch = loaded(proto, model.weights)
    branch.constants.update((name, model.constants[name]) for name in sorted(outer) if name in model.constants)
    return Dataflow(branch, model.weights, widens=True)
