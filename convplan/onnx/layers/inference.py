"""Infers the outputs of one node: their types and shapes, and the values that later shapes may be computed from.

A layer that a session can translate gets the shapes that it has in a session, and constants are folded as a session
folds them. All other nodes go to the onnx package's shape inference.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from convplan.codegen.ir.sizes import Size
from convplan.onnx.layers import qdq, stand_ins
from convplan.onnx.reading.dataflow import MEASURING, Op, Wiring
from convplan.onnx.reading.evaluation import FOLDED
from convplan.onnx.reading.tensors import MOST_CONSTANT_ELEMENTS, TensorInfo, attributes_of
from convplan.onnx.translating import folding
from convplan.onnx.translating.operands import Given
from convplan.onnx.translating.site import OnnxSite
from convplan.onnx.translating.translation import REFUSING, translated, why_lacking

Inputs = Sequence[TensorInfo | None]  # None is an omitted input

_SERIALS = itertools.count()  # for the names of unknown sizes, which must all differ


def infer_node(op: Op, inputs: Inputs, wiring: Wiring) -> list[TensorInfo]:
    """What is known about each output. Raises if the node does not fit its inputs."""
    given = [each for each in inputs if each is not None]
    if op.kind in MEASURING and given and (shape := given[0].shape) is not None:
        # With a `Size` for each unknown axis, a later node can still pick out the known ones.
        sizes = [Size(f"unknown{next(_SERIALS)}", 1, 2**31 - 1) if size is None else size for size in shape]
        value = folding.measured(op, tuple(sizes))
        return [TensorInfo.like(value, value)]
    outputs = _by_translation(op, inputs, wiring) or _by_onnx(op, inputs, wiring.opsets)
    if op.kind in ("SplitToSequence", "SequenceConstruct"):
        return [replace(outputs[0], items=_pieces(op, *given) if op.kind == "SplitToSequence" else tuple(given))]
    if op.kind == "SequenceAt" and (items := given[0].items) and given[1].array is not None:
        if not -len(items) <= (place := given[1].array.item()) < len(items):
            raise ValueError(f"a sequence of {len(items)} has no item {place}")
        return [items[place]]
    is_small = op.kind == "NonZero" or all(each.is_small for each in outputs)
    if op.kind in FOLDED and is_small and all(each.value is not None for each in given):
        with contextlib.suppress(*REFUSING):  # the value then stays unknown, and what needs it is reported
            values = folding.folded(op, [each.value for each in given], wiring.opsets[""])
            outputs = [TensorInfo.like(each, each) for each in values]
    return qdq.with_quantisation(op, inputs, outputs)


def operand_of(name: str, tensor: TensorInfo) -> Any:
    """The tensor as an operand of a translation: its array if that is known, and otherwise a `Given`."""
    return Given(name, tensor.sizes or (), tensor.dtype) if tensor.array is None else tensor.array


def _by_translation(op: Op, inputs: Inputs, wiring: Wiring) -> list[TensorInfo] | None:
    """Translate the node into a graph of its own, which is then dropped. None if it is not translated."""
    is_open = any(each and (each.sizes is None or each.dtype is None) for each in inputs)
    # The foldable operators are arithmetic and moves, for which onnx gives the same shapes in less time.
    if is_open or op.kind in FOLDED or why_lacking(op, wiring):
        return None
    operands = [each and operand_of(name, each) for name, each in zip(op.inputs, inputs, strict=True)]
    try:
        results = translated(OnnxSite(wiring, "auto", can_hand_back=False), op, operands)
    except REFUSING:
        return None
    return list(map(TensorInfo.like, results)) if len(results) == len(op.outputs) else None


def _by_onnx(op: Op, inputs: Inputs, opsets: Mapping[str, int]) -> list[TensorInfo]:
    if standard := stand_ins.stand_in(op.proto, inputs):
        shared = _inferred_alone(standard.node, standard.inputs, {"": stand_ins.OPSET})
        return [*map(standard.output, shared), *(TensorInfo() for _ in op.outputs[len(shared) :])]
    if op.kind in ("MaxPool", "AveragePool", "LpPool"):
        # Runtimes have always dropped a last window that starts in the padding. ONNX's inference does from opset 22.
        opsets = {"": max(opsets.get("", 0), 22)}
    if op.kind == "STFT" and inputs[0] and (signal := inputs[0].shape) and len(signal) == 2:
        inputs = [TensorInfo.of(inputs[0].element, (*signal, 1)), *inputs[1:]]  # PyTorch omits the last axis of 1
    return _inferred_alone(op.proto, inputs, opsets)


def _inferred_alone(node: Any, inputs: Inputs, opsets: Mapping[str, int]) -> list[TensorInfo]:
    """Run onnx's shape inference on a model of this one node, with its known inputs as initializers."""
    imports = [onnx.helper.make_opsetid(*each) for each in opsets.items()]
    model = onnx.helper.make_model(onnx.GraphProto(name="one node", node=[node]), opset_imports=imports)
    if node.domain == "ai.onnx":
        model.graph.node[0].domain = ""
    for name, tensor in dict(zip(node.input, inputs, strict=True)).items():
        if tensor is None:
            continue
        if not tensor.type.WhichOneof("value"):
            return [TensorInfo() for _ in node.output]
        model.graph.input.append(onnx.helper.make_value_info(name, tensor.type))
        if tensor.array is not None:
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.array, name))
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
    types = {each.name: each.type for each in inferred}
    for each in types.values():
        for axis in (*each.tensor_type.shape.dim, *each.sequence_type.elem_type.tensor_type.shape.dim):
            if axis.dim_value < 0:
                raise ValueError(f"its output would have an axis of size {axis.dim_value}")
            if axis.HasField("dim_param"):  # onnx numbers unknown axes afresh, so two nodes' names would clash
                axis.ClearField("dim_param")
    return [TensorInfo(types[name]) if name in types else TensorInfo() for name in node.output]


def _pieces(op: Op, whole: TensorInfo, split: TensorInfo | None = None) -> tuple[TensorInfo, ...] | None:
    """The members of a SplitToSequence. ONNX gives them all one shape, which loses the sizes of an uneven split."""
    if not whole.shape or (split and split.array is None):
        return None
    attributes = attributes_of(op.proto)
    axis = attributes.get("axis", 0) % len(whole.shape)
    before, length, after = whole.shape[:axis], whole.shape[axis], whole.shape[axis + 1 :]
    lengths: Any = split.value.tolist() if split else 1
    if isinstance(most := lengths, int):
        if length is None or most < 1 or length > most * MOST_CONSTANT_ELEMENTS:
            return None
        lengths = [min(most, length - start) for start in range(0, length, most)]
    keeps_axis = split or attributes.get("keepdims", 1)
    return tuple(TensorInfo.of(whole.element, (*before, *([each] if keeps_axis else []), *after)) for each in lengths)
