"""Reads what a session must know of its model before anything is compiled."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import onnx

from convplan.onnx.arranging import explanation
from convplan.onnx.arranging.departures import first_departure
from convplan.onnx.arranging.partition import lacking_nodes, unsupported
from convplan.onnx.arranging.pieces import ModelPiece
from convplan.onnx.arranging.runtime_models import runtime_model, runtime_pieces
from convplan.onnx.reading.control_flow import graphs_of, nodes_within
from convplan.onnx.reading.dataflow import DEQUANTISING, Dataflow, is_convolution, is_for_convplan
from convplan.onnx.reading.tensors import INVALID, TensorInfo, axis_name
from convplan.onnx.session.image import ArrangementImage, Outline, SessionSettings
from convplan.onnx.session.options import CANARY_NUMBER
from convplan.onnx.session.ports import ModelMetadata, NodeArg, Port

_CANARY_OPSET = 13


def outline_of(model: Dataflow, settings: SessionSettings) -> Outline:
    lacking = lacking_nodes(model)
    if lacking and not settings.can_hand_back:
        raise unsupported(lacking)
    return Outline(
        inputs=input_ports(model),
        outputs=_inferred_outputs(model),
        overridable=[_port(each) for each in model.overridable],
        metadata=_metadata(model.proto),
        results=model.results,
        has_unknown_nodes=bool(lacking),
        has_bytes=any(op.kind in DEQUANTISING or "QLinear" in op.kind for op in model.ops),
        is_all_handed_back=settings.can_hand_back and not is_for_convplan(model.proto.graph),
        stand_in=model.weights.encoded(_stand_in(model)) if settings.can_hand_back else None,
        departure=first_departure(model),
        canary=_canary(model),
    )


def input_ports(model: Dataflow) -> list[Port]:
    return [_port(each) for each in model.inputs.values()]


def _stand_in(model: Dataflow) -> ArrangementImage:
    """The whole model on ONNX Runtime. Its explanation is read only if the model is not for convplan."""
    piece = ModelPiece(model, model.placed)
    models, pieces = runtime_pieces([piece], {})
    inner = (node for op in model.placed for graph in graphs_of(op.proto) for node in nodes_within(graph))
    reason = "the model has no convolution"
    if any(map(is_convolution, inner)):
        reason = "the model's convolutions all lie in loops, which convplan lacks"
    text = explanation.explain([piece], dict.fromkeys(model.placed, reason), {}, {})
    return ArrangementImage([pieces[piece]], models, {}, [], frozenset(), text)


def _port(value: Any) -> Port:
    tensor, axes = TensorInfo(value.type), value.type.tensor_type.shape.dim
    keys = {number: axis_name(value.name, number, axis) for number, axis in enumerate(axes) if not _is_fixed(axis)}
    return Port(_described(value), tensor.dtype, tensor.shape, keys, value.type.HasField("optional_type"))


def _described(value: Any) -> NodeArg:
    axes = value.type.tensor_type.shape.dim
    shape = [axis.dim_value if _is_fixed(axis) else axis.dim_param or None for axis in axes]
    return NodeArg(value.name, _type_in_words(value.type), shape)


def _inferred_outputs(model: Dataflow) -> list[NodeArg]:
    """The outputs as the model declares them, with what onnx's inference adds, as ONNX Runtime gives them."""
    outputs = model.proto.graph.output
    nodes = [op.proto for op in model.ops]
    whole = runtime_model(model, nodes, list(model.inputs.values()), [each.name for each in outputs])
    with contextlib.suppress(*INVALID):
        outputs = onnx.shape_inference.infer_shapes(whole.serialised, data_prop=True).graph.output
    for axis in (axis for each in outputs for axis in each.type.tensor_type.shape.dim):
        if axis.dim_param.startswith("unk__") and axis.dim_param.encode() not in whole.serialised:  # made up just now
            axis.ClearField("dim_param")
    return list(map(_described, outputs))


def _metadata(proto: Any) -> ModelMetadata:
    return ModelMetadata(
        producer_name=proto.producer_name,
        graph_name=proto.graph.name,
        domain=proto.domain,
        description=proto.doc_string,
        graph_description=proto.graph.doc_string,
        version=proto.model_version if proto.HasField("model_version") else np.iinfo(np.int64).max,
        custom_metadata_map={each.key: each.value for each in proto.metadata_props},
    )


def _canary(model: Dataflow) -> bytes:
    """The model that `options.Canary` describes."""
    names, number = model.initializer_names or ["nothing"], np.array(CANARY_NUMBER, np.float32)

    def declared(name: str) -> Any:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

    inputs = [declared(each.name) for each in model.overridable]
    constants = [onnx.numpy_helper.from_array(number, name) for name in names]
    graph = onnx.helper.make_graph([], "canary", inputs, list(map(declared, names)), constants)
    opsets = [onnx.helper.make_opsetid("", _CANARY_OPSET)]
    return bytes(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=7).SerializeToString())


def _is_fixed(axis: Any) -> bool:
    return bool(axis.HasField("dim_value") and axis.dim_value >= 0)


def _type_in_words(kind: Any) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_in_words(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_in_words(kind.optional_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({_element_in_words(kind.map_type.key_type)},{_type_in_words(kind.map_type.value_type)})"
    return f"tensor({_element_in_words(kind.tensor_type.elem_type)})"


def _element_in_words(code: int) -> str:
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    return str(names.get(code, "undefined"))
