"""Recognises a float convolution between DequantizeLinear and QuantizeLinear nodes (QDQ) as an 8-bit layer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from convplan.frontend.operands import Quantised
from convplan.frontend.products import has_one_scale_per_sum
from convplan.onnx.layers.node import may_be_nonzero
from convplan.onnx.reading.dataflow import DEQUANTISING, MEASURING, QUANTISING, RESHAPING, Op, Wiring
from convplan.onnx.reading.tensors import TensorInfo, attributes_of
from convplan.problem.conv_descriptor import ConvDescriptor, geometry_of
from convplan.problem.descriptor import BYTES

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")

# These operators only move elements, so it makes no difference on which side of them a tensor is quantised.
_MOVES = (*RESHAPING, "Transpose")


class NotEightBit(Exception):
    """Both operands are quantised, but in a way that no layer computes."""


def with_quantisation(op: Op, inputs: Sequence[TensorInfo | None], outputs: list[TensorInfo]) -> list[TensorInfo]:
    """The node's outputs, marked as quantised if the node is a DequantizeLinear or moves the result of one."""
    if op.kind in DEQUANTISING and inputs[0]:
        return [replace(outputs[0], quantised=_quantised(op, inputs[0], *inputs[1:]))]
    if op.kind not in _MOVES or not (inputs[0] and (x := inputs[0].quantised) and (sizes := outputs[0].sizes)):
        return outputs
    # Move a broadcast view of the scales. Its strides then show along which axes they change.
    view = np.broadcast_to(x.scale, x.shape)
    view = view.transpose(attributes_of(op.proto).get("perm")) if op.kind == "Transpose" else view.reshape(sizes)
    scale = view[tuple(slice(None if stride else 1) for stride in view.strides)]
    return [replace(outputs[0], quantised=Quantised(TensorInfo.of(x.stored.element, sizes), scale, x.zero_point))]


def _quantised(
    op: Op, stored: TensorInfo, scale: TensorInfo | None = None, zero_point: TensorInfo | None = None
) -> Quantised | None:
    """How a tensor is quantised. A descriptor needs only the scales' shape, and whether there is a zero point."""
    if stored.sizes is None or scale is None:
        return None
    attributes, rank, counts = attributes_of(op.proto), len(stored.sizes), scale.sizes
    if counts is not None and not attributes.get("block_size"):
        counts = tuple(math.prod(counts) if axis == attributes.get("axis", 1) % rank else 1 for axis in range(rank))
    shape = [size if count > 1 else 1 for size, count in zip(stored.sizes, counts or stored.sizes, strict=False)]
    has_zero_point = zero_point is not None and may_be_nonzero(zero_point.value)
    return Quantised(stored, np.empty(shape, bool), np.array(has_zero_point))


def quantised_layer(desc: ConvDescriptor, op: Op, wiring: Wiring, scope: Mapping[str, TensorInfo]) -> ConvDescriptor:
    """The 8-bit layer if the node's input and filter are both quantised, and otherwise its float layer `desc`."""
    x, w, *bias = (scope[name].quantised for name in op.inputs[: 2 + desc.bias])
    if x is None or w is None:
        return desc
    x_type, w_type = str(x.stored.dtype), str(w.stored.dtype)
    family = BYTES if x_type in BYTES else _FLOAT8
    if x_type not in family or w_type not in family:
        raise NotEightBit(f"no layer multiplies {x_type} by {w_type}")
    if not has_one_scale_per_sum(x, w, desc):
        raise NotEightBit("their scales change within a sum")
    forms = _stored_forms(op.outputs[0], wiring, scope)
    output_dtype, y_point = forms.pop() if len(forms) == 1 else ("float32", False)
    points = {"input": x.zero_point, "filter": w.zero_point, "output": y_point and output_dtype in family}
    has_whole_bias = all(each and each.stored.dtype == np.int32 for each in bias)
    return ConvDescriptor(
        **geometry_of(desc),
        dtype=x_type,
        filter_dtype=w_type,
        output_dtype=output_dtype if output_dtype in family else "float32",
        bias=desc.bias,
        bias_dtype="int32" if family == BYTES and has_whole_bias else "float32",
        scaled=True,
        zero_points=[role for role, is_there in points.items() if is_there and family == BYTES],
    )


def _stored_forms(tensor: str, wiring: Wiring, scope: Mapping[str, TensorInfo]) -> set[tuple[str, bool]]:
    """The type that each reader quantises the tensor to, and whether with a zero point. Empty if any needs floats."""
    forms, waiting = set(), [tensor]
    for name in waiting:  # the list grows as the loop runs
        if name in wiring.results:
            return set()
        for op in wiring.readers[name]:
            if op.kind in _MOVES:
                waiting += [each for each in op.outputs[:1] if each not in waiting]
            elif op.kind in QUANTISING and op.inputs[0] == name:
                y = _quantised(op, scope[op.outputs[0]], *map(scope.get, op.inputs[1:3]))
                if y is None or y.scale.size > 1:
                    return set()
                forms.add((str(y.stored.dtype), bool(y.zero_point)))
            elif op.kind not in MEASURING:
                return set()
    return forms
