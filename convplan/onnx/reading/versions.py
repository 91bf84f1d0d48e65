"""The versions of ONNX's operators whose meaning convplan has been checked against."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import onnx

_STANDARD = range(6, 30)
_MICROSOFT = 1  # the only opset of ONNX Runtime's own operators


def why_unchecked(node: Any, opsets: Mapping[str, int]) -> str | None:
    """Why this version of a known operator must be neither translated nor folded, or None if it may be."""
    if node.domain not in ("", "ai.onnx"):
        is_checked = opsets.get(node.domain, _MICROSOFT) == _MICROSOFT
        return None if is_checked else f"convplan has it only in opset {_MICROSOFT} of {node.domain}"
    opset = opsets.get("", 0)
    if opset < 7 and {"broadcast", "axis"} <= {each.name for each in node.attribute}:
        return "convplan broadcasts only as opset 7 does; convert the model with onnx.version_converter"
    return _why_unchecked(node.op_type, opset)


@functools.cache
def _why_unchecked(operator: str, opset: int) -> str | None:
    schema = schema_of(operator, opset)
    if schema is None:
        return f"the installed onnx package does not have it in opset {opset}"
    if schema.since_version > _STANDARD[-1]:
        return f"convplan has it only up to opset {_STANDARD[-1]}"
    if opset < _STANDARD[0] and onnx.defs.get_schema(operator, _STANDARD[0]).since_version > opset:
        return f"convplan has it only from opset {_STANDARD[0]}; convert the model with onnx.version_converter"
    return None


def schema_of(operator: str, opset: int) -> Any:
    """The schema of a standard operator, or None if the installed onnx package does not have it."""
    is_known = 0 < opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(operator, opset)
    return onnx.defs.get_schema(operator, opset) if is_known else None
