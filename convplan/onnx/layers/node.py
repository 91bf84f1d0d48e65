"""Turns one Conv, ConvTranspose, ConvInteger or QLinearConv node into a descriptor or a layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from convplan.execution.create import create_layer
from convplan.execution.layer import Layer
from convplan.layouts.checks import is_sequence
from convplan.layouts.errors import BindError, DescriptorError, shown
from convplan.memory.arrays import Array
from convplan.onnx.reading.dataflow import is_convolution
from convplan.onnx.reading.geometry import algorithm_of, geometry_of
from convplan.onnx.reading.tensors import attributes_of
from convplan.problem.conv_descriptor import ConvDescriptor

# Each operator's inputs, in order, and how many of them are required.
_INPUTS = {
    "Conv": (("x", "w", "bias"), 2),
    "ConvTranspose": (("x", "w", "bias"), 2),
    "ConvInteger": (("x", "w", "x_zero_point", "w_zero_point"), 2),
    "QLinearConv": (
        ("x", "x_scale", "x_zero_point", "w", "w_scale", "w_zero_point", "y_scale", "y_zero_point", "bias"),
        8,
    ),
}
_ZERO_POINTS = {"x_zero_point": "input", "w_zero_point": "filter", "y_zero_point": "output"}


def layer_from_node(node: Any, inputs: Mapping[str, Any] | Sequence[Any], **keywords: Any) -> Layer:
    """A forward layer for a convolution node, bound to copies of `inputs` and to a new output.

    `inputs` are arrays or TensorProtos, by name or in the node's order. Keywords are those of `create_layer`.
    """
    values = _values(node, inputs)
    desc = describe(node, values)
    channels = desc.output_shape[1]
    data = {"input": values["x"], "filter": values["w"], "output": None}
    if desc.bias:
        data["bias"] = values["bias"]
    if desc.scaled:
        x, w, y = (_spread(values, name, channels).astype(np.float32) for name in ("x_scale", "w_scale", "y_scale"))
        data["scale"] = x * w / y
    for name, role in _ZERO_POINTS.items():
        if role in desc.zero_points:
            data[f"{role}_zero_point"] = _spread(values, name, channels)
    keywords = {"passes": "fwd", "constant_filter": True, **keywords}
    if keywords.get("plan") in (None, "heuristic") and node.op_type in ("Conv", "ConvTranspose"):
        keywords["algorithm"] = algorithm_of(desc, keywords.get("algorithm", "auto"))
    layer = create_layer(desc, **keywords)
    layer.bind(**{role: layer.tensor(role, value) for role, value in data.items()})
    return layer


def run_node(node: Any, inputs: Mapping[str, Any] | Sequence[Any], **keywords: Any) -> Array:
    """Run a convolution node once, and return its output. The arguments are those of `layer_from_node`."""
    with layer_from_node(node, inputs, **keywords) as layer:
        layer.execute("fwd")
        output: Array = layer.bound("output").numpy()
    return output


def input_names(node: Any) -> dict[str, str]:
    """Maps the operator's name for each input, such as "w", to the name of the tensor that this node reads there."""
    if not isinstance(node, onnx.NodeProto) or not is_convolution(node):
        found = f"a {node.domain or 'ai.onnx'} {node.op_type} node" if hasattr(node, "op_type") else type(node).__name__
        raise DescriptorError(f"node is {found}; pass a NodeProto of {', '.join(_INPUTS)}")
    known, required = _INPUTS[node.op_type]
    if not required <= len(node.input) <= len(known) or not all(node.input[:required]):
        raise DescriptorError(
            f"a {node.op_type} node has inputs {list(node.input)}; it needs {', '.join(known[:required])}, and may "
            f"have {', '.join(known[required:])}"
        )
    return {name: given for name, given in zip(known, node.input, strict=False) if given}


def describe(node: Any, operands: Mapping[str, Any]) -> ConvDescriptor:
    """The node's layer. `operands` has the keys of `input_names`, and an array or a `Given` for each."""
    x, w = operands["x"], operands["w"]
    points = {role: operands[name] for name, role in _ZERO_POINTS.items() if name in operands}
    desc = ConvDescriptor(
        x.shape,
        w.shape,
        **geometry_of(x.shape, w.shape, attributes_of(node), transposed=node.op_type == "ConvTranspose"),
        dtype=x.dtype,
        filter_dtype=w.dtype,
        output_dtype=points["output"].dtype if "output" in points else None,
        bias="bias" in operands,
        bias_dtype="int32" if node.op_type == "QLinearConv" else None,
        scaled=node.op_type == "QLinearConv",
        zero_points=[role for role, point in points.items() if may_be_nonzero(point)],
    )
    if (desc.dtype in ("int8", "uint8")) != (node.op_type in ("ConvInteger", "QLinearConv")):
        raise DescriptorError(f"{node.op_type} does not take an input of type {desc.dtype}; see its specification")
    return desc


def may_be_nonzero(zero_point: Any) -> bool:
    """A zero point that is known to be 0 is left out of a descriptor, which makes a faster layer."""
    return not isinstance(zero_point, np.ndarray) or bool(zero_point.any())


def _values(node: Any, inputs: Mapping[str, Any] | Sequence[Any]) -> dict[str, Array]:
    names = input_names(node)
    if not isinstance(inputs, Mapping):
        if not is_sequence(inputs):
            raise BindError(f"inputs={shown(inputs)} must be a list of arrays, or a dict of them by name")
        has_gaps = len(inputs) == len(node.input)  # it then has entries for the inputs that the node omits
        inputs = dict(zip(node.input if has_gaps else names.values(), inputs, strict=False))
    if missing := [name for name in names.values() if inputs.get(name) is None]:
        raise BindError(f"inputs lacks {', '.join(missing)}; give an array for each of {', '.join(names.values())}")
    return {name: _array(source, inputs[source]) for name, source in names.items()}


def _array(name: str, value: Any) -> Array:
    try:
        return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    except (ValueError, TypeError) as error:
        raise BindError(f"the input {shown(name)} is no array ({error}); pass a NumPy array") from None


def _spread(values: Mapping[str, Array], name: str, channels: int) -> Array:
    """A scale or zero point as a vector: one number or, for the filter, one for each output channel."""
    count = channels if name.startswith("w") else 1
    if values[name].size not in (1, count):
        choice = f" or {count}, one for each output channel" if count > 1 else ""
        raise BindError(f"{name} has shape {values[name].shape}; give one number{choice}")
    return np.broadcast_to(values[name].ravel(), count)
