"""Finds the convolutions of a whole model."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from convplan.layouts.errors import DescriptorError, shown
from convplan.onnx.layers.inference import operand_of
from convplan.onnx.layers.node import describe, input_names
from convplan.onnx.layers.qdq import NotEightBit, quantised_layer
from convplan.onnx.layers.shapes import Visit, infer_shapes
from convplan.onnx.layers.stand_ins import stand_in
from convplan.onnx.reading.control_flow import nodes_within
from convplan.onnx.reading.dataflow import is_convolution
from convplan.onnx.reading.loading import read_model
from convplan.onnx.reading.source import file_of
from convplan.onnx.reading.tensors import Cause, operator_of
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import BYTES


class _LeftOut(Exception):
    """A convolution that cannot be described. The message says why."""


def convolutions(model: Any, sizes: Mapping[str, int] | None = None) -> list[tuple[str, ConvDescriptor]]:
    """The name and descriptor of each convolution in a .onnx file or a ModelProto, in the graph's order.

    `sizes` gives values to the model's open axes. An input's first axis defaults to 1. A warning names each
    convolution that is left out, and the axes that it needs.
    """
    if not isinstance(sizes or {}, Mapping):
        raise DescriptorError(f"sizes={shown(sizes)} must map the names of axes to their sizes")
    found, left_out, left_float = [], defaultdict(list), defaultdict(list)
    for visit in infer_shapes(_loaded(model), sizes or {}, file_of(model)):
        if not _is_any_convolution(visit.op.proto):
            continue
        name = visit.op.name
        try:
            desc = _described(visit)
        except (_LeftOut, DescriptorError) as error:
            is_nested = len(visit.scope.maps) > 1  # a branch may be meant for other sizes, so it is only left out
            if isinstance(error, DescriptorError) and not is_nested:
                raise DescriptorError(f"node {name}: {error}") from None
            left_out[str(error)].append(name)
            continue
        try:
            desc = desc if desc.dtype in BYTES else quantised_layer(desc, *visit)
        except NotEightBit as reason:
            left_float[str(reason)].append(name)
        found.append((name, desc))
    if left_out:
        problem = _listed("are left out", left_out)
        if not found:
            raise DescriptorError(problem)
        warnings.warn(problem, stacklevel=2)
    if left_float:
        warnings.warn(_listed("are quantised, but are read as float layers", left_float), stacklevel=2)
    return found


def _loaded(source: Any) -> Any:
    model = read_model(source)
    if any(_is_any_convolution(node) for function in model.functions for node in nodes_within(function)):
        names = ", ".join(function.name for function in model.functions)
        raise DescriptorError(f"the functions {names} cannot be inlined; export them with the model's opsets")
    return model


def _is_any_convolution(node: Any) -> bool:
    """Whether the node is a convolution of any kind. Kinds that convplan does not read are named in a warning."""
    return bool(re.search("Conv(?!er)", node.op_type))


def _described(visit: Visit) -> ConvDescriptor:
    node, inputs = visit.op.proto, visit.inputs
    causes = frozenset[Cause]().union(*(each.causes for each in inputs if each and each.sizes is None))
    if standard := stand_in(node, inputs):
        node, inputs = standard.node, standard.inputs
    if not is_convolution(node):
        raise _LeftOut(f"convplan does not read {operator_of(node)} nodes; export the model with standard operators")
    tensors = dict(zip(node.input, inputs, strict=True))
    operands = {}
    for role, source in input_names(node).items():
        tensor = tensors[source]
        if tensor is None or tensor.dtype is None or (role in ("x", "w") and tensor.sizes is None):
            raise _LeftOut(_advice(causes))
        operands[role] = operand_of(source, tensor)
    return describe(node, operands)


def _advice(causes: Collection[Cause]) -> str:
    parts = [cause.text for cause in sorted(causes) if cause.text]
    if axes := [axis for cause in causes for axis in cause.axes]:
        parts.append(f"give sizes to its axes {', '.join(sorted(axes))}")
    return "; ".join(parts) or "the type of an input is not known; check the model with onnx.checker"


def _listed(fate: str, names_by_reason: Mapping[str, list[str]]) -> str:
    count = sum(map(len, names_by_reason.values()))
    lines = [f"{count} of the model's convolutions {fate}:"]
    for reason, names in names_by_reason.items():
        lines += [f"- {reason}. This concerns {', '.join(names)}"]
    return "\n".join(lines)
