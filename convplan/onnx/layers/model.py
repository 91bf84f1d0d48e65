"""Finds the convolutions of a whole model."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from convplan.layouts.errors import DescriptorError, shown
from convplan.onnx.layers.node import Operand, describe, input_names, is_convolution
from convplan.onnx.layers.qdq import NotEightBit, Qdq
from convplan.onnx.layers.shapes import infer_shapes
from convplan.onnx.layers.stand_ins import stand_in
from convplan.onnx.reading.control_flow import nodes_within
from convplan.onnx.reading.loading import read_model
from convplan.onnx.reading.tensors import Cause, Step, name_of, operator_of
from convplan.problem.conv_descriptor import ConvDescriptor


class _LeftOut(Exception):
    """A convolution that cannot be described. The message says why."""


def convolutions(model: Any, sizes: Mapping[str, int] | None = None) -> list[tuple[str, ConvDescriptor]]:
    """The name and descriptor of each convolution in a .onnx file or a ModelProto, in the graph's order.

    `sizes` gives values to the model's open axes. An input's first axis without one is 1. A warning names each
    convolution that is left out, and the axes that it needs.
    """
    if not isinstance(sizes or {}, Mapping):
        raise DescriptorError(f"sizes={shown(sizes)} must map the names of axes to their sizes")
    folder = os.path.dirname(os.path.abspath(model)) if isinstance(model, str | os.PathLike) else None
    shapes = infer_shapes(_loaded(model), sizes or {}, folder)
    qdq = Qdq(shapes)
    found = []
    left_out, left_float = defaultdict(list), defaultdict(list)
    for step in shapes.steps:
        if not _is_any_convolution(step.node):
            continue
        name = name_of(step.node)
        try:
            desc = _described(step)
        except _LeftOut as reason:
            left_out[str(reason)].append(name)
            continue
        except DescriptorError as error:
            if not step.is_nested:
                raise DescriptorError(f"node {name}: {error}") from None
            left_out[str(error)].append(name)  # its branch may be meant for other sizes
            continue
        try:
            found.append((name, qdq.layer(step, desc) if desc.dtype not in ("int8", "uint8") else desc))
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
    if any(_holds_convolution(function) for function in model.functions):
        names = ", ".join(function.name for function in model.functions)
        raise DescriptorError(f"the functions {names} cannot be inlined; export them with the model's opsets")
    return model


def _is_any_convolution(node: Any) -> bool:
    """Also those that convplan does not read, which must be named."""
    return bool(re.search("Conv(?!er)", node.op_type))


def _holds_convolution(graph: Any) -> bool:
    return any(map(_is_any_convolution, nodes_within(graph)))


def _described(step: Step) -> ConvDescriptor:
    node, inputs = step.node, step.inputs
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
        operands[role] = Operand(tensor.sizes or (), tensor.dtype, tensor.value)
    return describe(node, operands)


def _advice(causes: Collection[Cause]) -> str:
    parts = [cause.text for cause in sorted(causes) if cause.text]
    axes: list[str] = []
    for cause in causes:
        axes += cause.axes
    if axes:
        parts.append(f"give sizes to its axes {', '.join(sorted(axes))}")
    return "; ".join(parts) or "the type of an input is not known; check the model with onnx.checker"


def _listed(fate: str, names_by_reason: Mapping[str, list[str]]) -> str:
    count = sum(map(len, names_by_reason.values()))
    lines = [f"{count} of the model's convolutions {fate}:"]
    for reason, names in names_by_reason.items():
        lines += [f"- {reason}. This concerns {', '.join(names)}"]
    return "\n".join(lines)
