"""Finds the convolutions of a whole model, and their shapes."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from convplan.descriptor import ConvDescriptor
from convplan.layouts.checks import whole_number
from convplan.layouts.errors import DescriptorError
from convplan.onnx.node import Operand, describe, input_names, is_convolution


def convolutions(model: Any, sizes: Mapping[str, int] | None = None) -> list[tuple[str, ConvDescriptor]]:
    """The name and descriptor of each convolution in a .onnx file or a ModelProto, in the graph's order.

    `sizes` gives values to the named axes of the model's inputs. A first axis without one is 1.
    """
    model = _loaded(model)
    unsized = _fix_sizes(model.graph, sizes or {})
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise DescriptorError(f"this is not a valid ONNX model: {error}") from None
    found, unknown = [], []
    for node, operands in _nodes(graph, {}):
        name = node.name or "/".join(node.output)
        if any(each.dtype is None for each in operands.values()) or not (operands["x"].shape and operands["w"].shape):
            unknown.append(name)
            continue
        try:
            found.append((name, describe(node, operands)))
        except DescriptorError as error:
            raise DescriptorError(f"node {name}: {error}") from None
    if unknown:
        fix = f"give sizes to its axes {', '.join(unsized)}" if unsized else "export it with constant shapes"
        problem = f"the model does not fix the shapes of {len(unknown)} convolutions, such as {unknown[0]}; {fix}"
        if not found:
            raise DescriptorError(problem)
        warnings.warn(problem, stacklevel=2)
    return found


def _loaded(source: Any) -> Any:
    """A model that may be changed. Weights in other files are not read."""
    model = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    elif not isinstance(source, str | os.PathLike):
        raise DescriptorError(f"model is a {type(source).__name__}; pass the path of a .onnx file, or a ModelProto")
    else:
        try:
            model = onnx.load(source, format="protobuf", load_external_data=False)
        except (OSError, DecodeError) as error:
            raise DescriptorError(f"cannot read {source} as an ONNX model: {error}") from None
    if not model.HasField("graph"):
        raise DescriptorError("this is not an ONNX model: it has no graph")
    return model


def _fix_sizes(graph: Any, sizes: Mapping[str, int]) -> list[str]:
    """Returns the axes of the inputs that are left without a size."""
    axes = [
        (axis.dim_param or f"{value.name}[{number}]", number, axis)
        for value in graph.input
        for number, axis in enumerate(value.type.tensor_type.shape.dim)
        if axis.dim_value <= 0
    ]
    names = list(dict.fromkeys(name for name, _, _ in axes))
    if strangers := sizes.keys() - names:
        raise DescriptorError(f"sizes has {sorted(strangers)}; the model's open axes are {names}")
    chosen = {name: 1 for name, number, _ in axes if not number}
    chosen |= {name: whole_number(size, f"sizes[{name!r}]", 1) for name, size in sizes.items()}
    for name, _, axis in axes:
        if name in chosen:
            axis.dim_value = chosen[name]
    return [name for name in names if name not in chosen]


def _nodes(graph: Any, outer: Mapping[str, Operand]) -> Iterator[tuple[Any, dict[str, Operand]]]:
    """Each convolution, those of branches and loops too, with what is known of its inputs."""
    known = dict(outer)
    for value in (*graph.input, *graph.value_info, *graph.output):
        shape = tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
        known[value.name] = Operand(
            shape if min(shape, default=0) > 0 else (), _dtype(value.type.tensor_type.elem_type)
        )
    for tensor in graph.initializer:
        is_at_hand = len(tensor.dims) <= 1 and not onnx.external_data_helper.uses_external_data(tensor)
        value = onnx.numpy_helper.to_array(tensor) if is_at_hand else None
        known[tensor.name] = Operand(tuple(tensor.dims), _dtype(tensor.data_type), value)
    for node in graph.node:
        if is_convolution(node):
            yield node, {name: known.get(source, Operand((), None)) for name, source in input_names(node).items()}
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g, known)


def _dtype(code: int) -> Any:
    with contextlib.suppress(KeyError):
        return onnx.helper.tensor_dtype_to_np_dtype(code)
