"""Inlines a model's local functions."""

from __future__ import annotations

from typing import Any

import onnx
import onnx.inliner

from convplan.onnx.reading.control_flow import nodes_within
from convplan.onnx.reading.tensors import INVALID


def with_functions_inlined(source: Any) -> Any:
    """A copy of the model with its functions inlined. The model must have passed `check_limits`.

    A call remains only if its function has another opset, which onnx cannot convert. The onnx inliner forgets the
    defaults of attributes, so the outermost functions are inlined first, after each call has been given its defaults.
    """
    model = onnx.ModelProto()
    model.CopyFrom(source)
    functions = functions_of(source)
    waiting = dict(functions)
    while waiting:
        called = {callee(node) for each in waiting.values() for node in nodes_within(each)}
        outermost = {key: waiting.pop(key) for key in list(waiting) if key not in called}
        for node in nodes_within(model.graph):
            if function := outermost.get(callee(node)):
                given = {each.name for each in node.attribute}
                node.attribute.extend(each for each in function.attribute_proto if each.name not in given)
        model = _inlined(model, list(outermost.values()))
    del model.functions[:]
    if any(callee(node) in functions for node in nodes_within(model.graph)):
        model.functions.extend(source.functions)
    return model


def _inlined(model: Any, functions: list[Any]) -> Any:
    del model.functions[:]
    model.functions.extend(functions)
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except INVALID:  # converting the opset needs the types of all of a call's inputs
        return onnx.inliner.inline_local_functions(model)


def functions_of(model: Any) -> dict[tuple[str, str, str], Any]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def callee(node: Any) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload
