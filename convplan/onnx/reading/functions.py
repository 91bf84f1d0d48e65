"""Writes out a model's local functions where they are called."""

from __future__ import annotations

from typing import Any

import onnx
import onnx.inliner

from convplan.onnx.layers.inference import INVALID
from convplan.onnx.reading.control_flow import nodes_within


def written_out(source: Any) -> Any:
    """A copy of a model that has passed `check_limits`. Calls remain only to functions of another opset that onnx
    cannot convert.

    The onnx package forgets the defaults of attributes. So callers go first, and each call is given its defaults.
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
    except INVALID:  # converting needs the types of all that a call reads
        return onnx.inliner.inline_local_functions(model)


def functions_of(model: Any) -> dict[tuple[str, str, str], Any]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def callee(node: Any) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload
