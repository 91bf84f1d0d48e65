"""Finds the nodes on which ONNX Runtime departs from the specification, and so from convplan.

ONNX Runtime never stands in for such a model while it compiles, or the results would change between calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from convplan.layouts.errors import ConvPlanError
from convplan.onnx.reading.branches import BRANCHES, branch_of
from convplan.onnx.reading.dataflow import Dataflow, Op, is_convolution
from convplan.onnx.reading.tensors import attributes_of

_POOLS = ("MaxPool", "AveragePool", "LpPool", "com.microsoft.QLinearAveragePool")
_NEAR_ONE = 1.5  # with a scale from 1 to below this, a short axis keeps its size


def first_departure(model: Dataflow) -> str | None:
    """The name of a node that the two would compute differently, if there is one."""
    return next(_departures(model), None)


def _departures(model: Dataflow) -> Iterator[str]:
    for op in model.placed:
        if _departs(model, op):
            yield op.name
        for holds in BRANCHES if op.kind == "If" else ():
            inputs = {name: onnx.ValueInfoProto(name=name) for name in model.roots(op)}
            with contextlib.suppress(ConvPlanError):  # such a branch never runs on convplan
                yield from _departures(branch_of(model, op, holds, inputs))


def _departs(model: Dataflow, op: Op) -> bool:
    if op.kind == "Cast":
        reads_float32 = any(each.kind == "Cast" for name in op.outputs for each in model.users[name])
        return attributes_of(op.proto).get("to") == onnx.TensorProto.FLOAT16 and reads_float32
    if op.kind == "Resize":
        placing = attributes_of(op.proto).get("coordinate_transformation_mode", "")
        scales = model.constants.get(op.inputs[2]) if len(op.inputs) > 2 else None
        is_near_one = scales is not None and ((scales > 1) & (scales < _NEAR_ONE)).any()
        return bool(str(placing).startswith("tf_") or is_near_one)
    if op.kind in _POOLS or is_convolution(op.proto):
        return _places_windows_otherwise(model, op, attributes_of(op.proto))
    return False


def _places_windows_otherwise(model: Dataflow, op: Op, attributes: Mapping[str, Any]) -> bool:
    padding, rounds_up = str(attributes.get("auto_pad", "")), attributes.get("ceil_mode")
    if rounds_up and (padding == "VALID" or ("QLinear" in op.kind and attributes.get("count_include_pad"))):
        return True
    if not padding.startswith("SAME"):
        return False
    if op.kind in _POOLS and any(each > 1 for each in attributes.get("dilations", ())):
        return True
    filters = [model.constants[name] for name in op.inputs[1:] if name in model.constants]
    kernel = attributes.get("kernel_shape") or max((each.shape[2:] for each in filters), key=len, default=())
    # The two agree unless the padding could fall below -1, or below 0 in a transposed layer.
    slack = 0 if op.kind == "ConvTranspose" else 1
    return any(stride > taps + slack for stride, taps in zip(attributes.get("strides", ()), kernel, strict=False))
