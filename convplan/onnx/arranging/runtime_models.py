"""Writes the models that ONNX Runtime runs for a session.

Each `InferenceSession` has a thread pool and an arena of its own. So several pieces become one model, in which each is
a branch that a boolean input turns on. The inputs of the other pieces have empty defaults.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convplan.onnx.arranging.pieces import ModelPiece
from convplan.onnx.reading.control_flow import graphs_of, names_read
from convplan.onnx.reading.dataflow import Dataflow
from convplan.onnx.reading.tensors import declared
from convplan.onnx.session.image import RuntimeModel, RuntimePiece
from convplan.onnx.translating.operands import Given

PLAIN_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"} | {
    f"tensor({name})": name
    for name in ("float16", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}
_LARGEST_SERIALISED = 4096  # bytes. Larger weights are lent. ONNX Runtime's shape inference cannot read those


def runtime_pieces(
    pieces: Sequence[ModelPiece], tensors: Mapping[str, Given]
) -> tuple[list[RuntimeModel], dict[ModelPiece, RuntimePiece]]:
    """`tensors` have the types and ranks of the plain tensors that these pieces read and give out."""
    plain = [each for each in pieces if tensors.keys() >= {*each.inputs, *each.outputs}]
    models, found = [], dict[ModelPiece, RuntimePiece]()
    if len(plain) > 1:
        shared, found = _in_branches(plain, tensors)
        models.append(shared)
    for piece in pieces:
        if piece not in found:
            found[piece] = RuntimePiece(len(models), piece.inputs, piece.outputs, piece.outputs, None)
            inputs = [piece.model.inputs.get(name) or _declared(tensors[name]) for name in piece.inputs]
            models.append(runtime_model(piece.model, _nodes(piece), inputs, piece.outputs))
    return models, found


def runtime_model(
    model: Dataflow, nodes: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[str], defaults: Sequence[Any] = ()
) -> RuntimeModel:
    """These nodes as a model, with the constants that they read."""
    whole = model.proto
    proto = onnx.ModelProto(
        ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import, functions=whole.functions
    )
    results = {each.name: each for each in whole.graph.output}
    proto.graph.name = "piece"
    proto.graph.node.extend(nodes)
    proto.graph.input.extend(inputs)
    proto.graph.output.extend(results.get(name) or onnx.ValueInfoProto(name=name) for name in outputs)
    proto.graph.initializer.extend(defaults)
    lent = {}
    for name in dict.fromkeys(name for node in nodes for name in names_read(node) if name in model.constants):
        array = model.constants[name]
        if array.nbytes <= _LARGEST_SERIALISED or array.dtype.name not in PLAIN_TYPES.values():
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
            continue
        lent[name] = array
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = proto.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="lent")
    return RuntimeModel(proto.SerializeToString(), lent)


def _in_branches(
    pieces: Sequence[ModelPiece], tensors: Mapping[str, Given]
) -> tuple[RuntimeModel, dict[ModelPiece, RuntimePiece]]:
    model = pieces[0].model
    read = dict.fromkeys(name for piece in pieces for name in piece.inputs)
    # What a piece gives when it is skipped is an input too. A constant's sizes could contradict the real ones.
    empties = {name: model.new_name(f"{name} when skipped") for piece in pieces for name in piece.outputs}
    optional = [tensors[name] for name in read] + [tensors[name]._replace(name=empties[name]) for name in empties]
    inputs = list(map(_declared, optional))
    defaults = {each.name: np.zeros([0] * len(each.shape), each.dtype) for each in optional}
    nodes, found = [], {}
    for number, piece in enumerate(pieces):
        switch = model.new_name(f"piece {number} runs")
        inputs.append(helper.make_tensor_value_info(switch, onnx.TensorProto.BOOL, []))
        defaults[switch] = np.array(False)
        fetched = [model.new_name(f"{name} from its piece") for name in piece.outputs]
        taken, skipped = _branch(piece, read), _empty_branch(model, [empties[name] for name in piece.outputs])
        nodes.append(helper.make_node("If", [switch], fetched, then_branch=taken, else_branch=skipped))
        found[piece] = RuntimePiece(0, piece.inputs, piece.outputs, fetched, switch)
    outputs = [name for each in found.values() for name in each.fetched]
    tensors_of_defaults = [numpy_helper.from_array(array, name) for name, array in defaults.items()]
    return runtime_model(model, nodes, inputs, outputs, tensors_of_defaults), found


def _branch(piece: ModelPiece, outer_names: Collection[str]) -> Any:
    """A piece as a graph. What it makes for a later piece needs another name, since that piece reads it as an input."""
    outputs = [onnx.ValueInfoProto(name=name) for name in piece.outputs]
    graph = helper.make_graph(_nodes(piece), "taken", [], outputs)
    _rename(graph, {name: piece.model.new_name(f"{name} within") for name in piece.outputs if name in outer_names})
    return graph


def _empty_branch(model: Dataflow, empties: Sequence[str]) -> Any:
    nodes = [helper.make_node("Identity", [name], [model.new_name(f"{name}, as a result")]) for name in empties]
    return helper.make_graph(nodes, "skipped", [], [onnx.ValueInfoProto(name=node.output[0]) for node in nodes])


def _rename(graph: Any, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in graphs_of(node):
            _rename(inner, names)
    for each in (*graph.input, *graph.initializer, *graph.output, *graph.value_info):
        each.name = names.get(each.name, each.name)


def _nodes(piece: ModelPiece) -> list[Any]:
    return [op.proto for op in piece.model.with_free_ops(piece.ops)]


def _declared(tensor: Given) -> Any:
    return declared(tensor.name, tensor.dtype, [None] * len(tensor.shape))
