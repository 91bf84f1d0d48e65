"""What one Conv, ConvTranspose, ConvInteger or QLinearConv node means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from convplan.codegen.ir.sizes import larger
from convplan.execution.create import create_layer
from convplan.execution.layer import Layer
from convplan.layouts.checks import one_of
from convplan.layouts.errors import BindError, DescriptorError
from convplan.memory.arrays import Array
from convplan.onnx.reading.tensors import attributes_of, operator_of
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.locality import algorithm_for_model

# Each operator's inputs, in order, and how many of them it must have.
OPERATORS = {
    "Conv": (("x", "w", "bias"), 2),
    "ConvTranspose": (("x", "w", "bias"), 2),
    "ConvInteger": (("x", "w", "x_zero_point", "w_zero_point"), 2),
    "QLinearConv": (
        ("x", "x_scale", "x_zero_point", "w", "w_scale", "w_zero_point", "y_scale", "y_zero_point", "bias"),
        8,
    ),
}
_ZERO_POINTS = {"x_zero_point": "input", "w_zero_point": "filter", "y_zero_point": "output"}


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    value: Array | None = None


def is_convolution(node: Any) -> bool:
    return operator_of(node) in OPERATORS


def layer_from_node(node: Any, inputs: Mapping[str, Any] | Sequence[Any], **keywords: Any) -> Layer:
    """A forward layer with every role bound to a new tensor: copies of `inputs`, and an output.

    `inputs` are arrays or TensorProtos, by name or in the node's order. Keywords are those of `create_layer`.
    """
    values = _values(node, inputs)
    desc = describe(node, {name: Operand(value.shape, value.dtype, value) for name, value in values.items()})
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
    is_planned_here = keywords.get("plan") in (None, "heuristic")
    if is_planned_here and keywords.get("algorithm", "auto") == "auto" and node.op_type in ("Conv", "ConvTranspose"):
        keywords["algorithm"] = algorithm_for_model(desc.filter_shape[2:], desc.padding, desc.dilation)
    layer = create_layer(desc, **keywords)
    layer.bind(**{role: layer.tensor(role, value) for role, value in data.items()})
    return layer


def run_node(node: Any, inputs: Mapping[str, Any] | Sequence[Any], **keywords: Any) -> Array:
    """The node's output. The arguments are those of `layer_from_node`."""
    with layer_from_node(node, inputs, **keywords) as layer:
        layer.execute("fwd")
        output: Array = layer.bound("output").numpy()
    return output


def input_names(node: Any) -> dict[str, str]:
    """From what the operator calls each input that the node has, to its name in the graph."""
    if not isinstance(node, onnx.NodeProto) or not is_convolution(node):
        found = f"a {node.domain or 'ai.onnx'} {node.op_type} node" if hasattr(node, "op_type") else type(node).__name__
        raise DescriptorError(f"node is {found}; pass a NodeProto of {', '.join(OPERATORS)}")
    known, required = OPERATORS[node.op_type]
    if not required <= len(node.input) <= len(known) or not all(node.input[:required]):
        raise DescriptorError(
            f"a {node.op_type} node has inputs {list(node.input)}; it needs {', '.join(known[:required])}, and may "
            f"have {', '.join(known[required:])}"
        )
    return {name: given for name, given in zip(known, node.input, strict=False) if given}


def describe(node: Any, operands: Mapping[str, Operand]) -> ConvDescriptor:
    """`operands` go by the keys of `input_names`."""
    x, w = operands["x"], operands["w"]
    # A zero point that is known to be 0 is left out, because layers without are faster.
    points = {role: operands[name].value for name, role in _ZERO_POINTS.items() if name in operands}
    desc = ConvDescriptor(
        x.shape,
        w.shape,
        **geometry_of(x.shape, w.shape, attributes_of(node), transposed=node.op_type == "ConvTranspose"),
        dtype=x.dtype,
        filter_dtype=w.dtype,
        output_dtype=operands["y_zero_point"].dtype if "output" in points else None,
        bias="bias" in operands,
        bias_dtype="int32" if node.op_type == "QLinearConv" else None,
        scaled=node.op_type == "QLinearConv",
        zero_points=[role for role, value in points.items() if value is None or value.any()],
    )
    if (desc.dtype in ("int8", "uint8")) != (node.op_type in ("ConvInteger", "QLinearConv")):
        raise DescriptorError(f"{node.op_type} does not take an input of type {desc.dtype}; see its specification")
    return desc


def geometry_of(
    input_shape: tuple[int, ...], filter_shape: tuple[int, ...], attributes: Mapping[str, Any], transposed: bool
) -> dict[str, Any]:
    """A node's attributes, as keywords of a `ConvDescriptor`."""
    if tuple(attributes.get("kernel_shape", filter_shape[2:])) != filter_shape[2:]:
        raise DescriptorError(
            f"kernel_shape={attributes['kernel_shape']} contradicts the filter's shape {filter_shape}"
        )
    keywords = {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "groups": attributes.get("group", 1),
        "transposed": transposed,
        "output_padding": attributes.get("output_padding", 0),
    }
    same = ConvDescriptor(input_shape, filter_shape, padding="same", **keywords)  # always leaves an output
    return keywords | {"padding": _padding(same, attributes)}


def _padding(same: ConvDescriptor, attributes: Mapping[str, Any]) -> Any:
    """`same` is the node with padding="same"."""
    auto = one_of(attributes.get("auto_pad") or "NOTSET", "auto_pad", ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"))
    rank = len(same.stride)
    totals = [sum(pads) for pads in same.padding]
    if same.transposed and "output_shape" in attributes:
        wanted = attributes["output_shape"]
        if len(wanted) not in (rank, rank + 2):
            raise DescriptorError(f"output_shape={wanted} does not fit {rank} spatial axes; give a size for each")
        totals = [t + have - want for t, have, want in zip(totals, same.output_shape[2:], wanted[-rank:], strict=True)]
    elif auto == "VALID":
        return 0
    elif auto == "NOTSET":
        pads = attributes.get("pads", [0] * 2 * rank)
        if len(pads) != 2 * rank:
            raise DescriptorError(f"pads={pads} does not fit {rank} spatial axes; give all the starts, then the ends")
        return list(zip(pads[:rank], pads[rank:], strict=True))
    # A transposed output that is larger than its products reach grows at the high end.
    odd_one_low = 0 if auto == "SAME_UPPER" else 1
    lows = [larger(total + odd_one_low, 0) // 2 for total in totals]
    return [(low, total - low) for low, total in zip(lows, totals, strict=True)]


def _values(node: Any, inputs: Mapping[str, Any] | Sequence[Any]) -> dict[str, Array]:
    names = input_names(node)
    if not isinstance(inputs, Mapping):
        has_gaps = len(inputs) == len(node.input)  # for the optional inputs that the node leaves out
        inputs = dict(zip(node.input if has_gaps else names.values(), inputs, strict=False))
    if missing := [name for name in names.values() if inputs.get(name) is None]:
        raise BindError(f"inputs lacks {', '.join(missing)}; give an array for each of {', '.join(names.values())}")
    given = {name: inputs[source] for name, source in names.items()}
    return {
        name: onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
        for name, value in given.items()
    }


def _spread(values: Mapping[str, Array], name: str, channels: int) -> Array:
    """One number, or for the filter one for each output channel."""
    count = channels if name.startswith("w") else 1
    if values[name].size not in (1, count):
        choice = f" or {count}, one for each output channel" if count > 1 else ""
        raise BindError(f"{name} has shape {values[name].shape}; give one number{choice}")
    return np.broadcast_to(values[name].ravel(), count)
