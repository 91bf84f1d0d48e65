"""The outputs of one node: their types and shapes, and the values that later shapes may be computed from."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from convplan.memory.arrays import Array
from convplan.onnx.layers import stand_ins
from convplan.onnx.reading.evaluation import FOLDED, evaluated
from convplan.onnx.reading.tensors import MOST_CONSTANT_ELEMENTS, Tensor, attributes_of, operator_of

INVALID = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)
Inputs = Sequence[Tensor | None]


def infer_node(node: Any, inputs: Inputs, opsets: Mapping[str, int]) -> list[Tensor]:
    """Raises one of `INVALID` if the node does not fit its inputs."""
    if standard := stand_ins.stand_in(node, inputs):
        shared = _by_onnx(standard.node, standard.inputs, {"": stand_ins.OPSET})
        return [*map(standard.output, shared), *(Tensor() for _ in node.output[len(shared) :])]
    operator = operator_of(node)
    if operator in ("MaxPool", "AveragePool", "LpPool"):
        # Runtimes have always dropped a last window that starts in the padding. ONNX's inference does from opset 22.
        opsets = {"": max(opsets.get("", 0), 22)}
    if operator == "STFT" and inputs[0] and (signal := inputs[0].shape) and len(signal) == 2:
        inputs = [Tensor.of(inputs[0].element, (*signal, 1)), *inputs[1:]]  # as PyTorch exports a real signal
    outputs = _by_onnx(node, inputs, opsets)
    if not outputs or not inputs or inputs[0] is None:
        return outputs
    return _with_values(node, inputs[0], inputs, outputs, opsets)


def _with_values(
    node: Any, first: Tensor, inputs: Inputs, outputs: list[Tensor], opsets: Mapping[str, int]
) -> list[Tensor]:
    """`outputs`, with as much of their contents as is known. `first` is the first input."""
    operator = operator_of(node)
    if operator in ("Shape", "Size") and first.shape is not None:
        return [_measured(node, first, outputs[0])]
    if operator in ("SplitToSequence", "SequenceConstruct"):
        outputs[0].items = _items(node, inputs)
    elif operator == "SequenceAt" and first.items and (place := _values(inputs[1:])):
        if not -len(first.items) <= place[0].item() < len(first.items):
            raise ValueError(f"a sequence of {len(first.items)} has no item {place[0].item()}")
        item = first.items[place[0].item()]
        return [Tensor(item.type, item.value)]
    elif operator in ("Gather", "Slice", "Cast") and first.lists_axes_of and first.element == outputs[0].element:
        return [_picked_axes(node, first.lists_axes_of, inputs, opsets) or outputs[0]]
    elif operator in FOLDED and (operator == "NonZero" or all(each.is_small for each in outputs)):
        return _folded(node, inputs, opsets) or outputs
    return outputs


def _by_onnx(node: Any, inputs: Inputs, opsets: Mapping[str, int]) -> list[Tensor]:
    """The onnx package's inference, on a model of this node alone, whose constant inputs it can read."""
    model = onnx.helper.make_model(onnx.GraphProto(name="one node"), opset_imports=[])
    model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets.items())
    model.graph.node.append(node)
    if node.domain == "ai.onnx":
        model.graph.node[0].domain = ""
    for name, tensor in dict(zip(node.input, inputs, strict=True)).items():
        if tensor is None:
            continue
        if not tensor.type.WhichOneof("value"):
            return [Tensor() for _ in node.output]
        model.graph.input.append(onnx.helper.make_value_info(name, tensor.type))
        if tensor.value is not None:
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.value, name))
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
    types = {each.name: each.type for each in inferred}
    return [_without_names(types[name]) if name in types else Tensor() for name in node.output]


def _without_names(inferred: Any) -> Tensor:
    """ONNX names each unknown axis, and would take two from different nodes for one."""
    tensor = Tensor()
    tensor.type.CopyFrom(inferred)
    for axis in (*tensor.type.tensor_type.shape.dim, *tensor.type.sequence_type.elem_type.tensor_type.shape.dim):
        if axis.dim_value < 0:
            raise ValueError(f"its output would have an axis of size {axis.dim_value}")
        if axis.HasField("dim_param"):
            axis.ClearField("dim_param")
    return tensor


def _values(inputs: Inputs) -> list[Array] | None:
    """Of the inputs that are given, if all are constant."""
    given = [each for each in inputs if each is not None]
    values = [each.value for each in given if each.value is not None]
    return values if len(values) == len(given) else None


def _folded(node: Any, inputs: Inputs, opsets: Mapping[str, int]) -> list[Tensor] | None:
    values = _values(inputs)
    try:
        return None if values is None else list(map(Tensor.constant, evaluated(node, values, opsets[""])))
    except ValueError:  # the value then stays unknown, and what needs it is reported
        return None


def _measured(node: Any, tensor: Tensor, output: Tensor) -> Tensor:
    """For a Shape or Size node."""
    if node.op_type == "Size":
        return output if tensor.sizes is None else Tensor.constant(np.asarray(np.prod(tensor.sizes, dtype=np.int64)))
    attributes = attributes_of(node)
    axes = (tensor.shape or ())[attributes.get("start", 0) : attributes.get("end")]
    return Tensor(output.type, lists_axes_of=axes) if None in axes else Tensor.constant(np.array(axes, np.int64))


def _picked_axes(node: Any, axes: Sequence[int | None], inputs: Inputs, opsets: Mapping[str, int]) -> Tensor | None:
    """A node may pick only the known axes of a shape that has unknown ones too."""
    marked = Tensor.constant(np.array([-1 if size is None else size for size in axes], np.int64))
    folded = _folded(node, [marked, *inputs[1:]], opsets)
    if not folded or folded[0].value is None:
        return None
    picked = folded[0].value
    if (picked >= 0).all():
        return folded[0]
    if picked.ndim == 1:
        return Tensor(folded[0].type, lists_axes_of=tuple(None if size < 0 else size for size in picked.tolist()))
    return None


def _items(node: Any, inputs: Inputs) -> tuple[Tensor, ...] | None:
    """ONNX gives a sequence one shape, which loses the sizes of an uneven split."""
    if node.op_type == "SequenceConstruct":
        return tuple(each for each in inputs if each is not None)
    whole = inputs[0]
    split = _values(inputs[1:])
    attributes = attributes_of(node)
    if whole is None or not whole.shape or split is None:
        return None
    axis = attributes.get("axis", 0) % len(whole.shape)
    before, length, after = whole.shape[:axis], whole.shape[axis], whole.shape[axis + 1 :]
    if split and split[0].ndim:
        lengths = split[0].tolist()
    else:
        most = int(split[0]) if split else 1
        if length is None or most < 1 or length > most * MOST_CONSTANT_ELEMENTS:
            return None
        edges = [*range(0, length, most), length]
        lengths = [end - start for start, end in itertools.pairwise(edges)]
    if not split and not attributes.get("keepdims", 1):
        return tuple(Tensor.of(whole.element, (*before, *after)) for _ in lengths)
    return tuple(Tensor.of(whole.element, (*before, each, *after)) for each in lengths)
