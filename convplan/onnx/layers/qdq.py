"""Recognises a float convolution between DequantizeLinear and QuantizeLinear nodes as the 8-bit layer it stands for."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

from convplan.onnx.layers.shapes import Shapes
from convplan.onnx.reading.dataflow import DEQUANTISING, MEASURING, QUANTISING
from convplan.onnx.reading.tensors import Step, Tensor, attributes_of, operator_of
from convplan.problem.conv_descriptor import ConvDescriptor

_INTEGERS, _FLOATS = ("int8", "uint8"), ("float8_e4m3fn", "float8_e5m2")
_GEOMETRY = ("input_shape", "filter_shape", "stride", "dilation", "padding", "groups", "transposed", "output_padding")
# These only move elements, so it makes no difference on which side of them a tensor is quantised.
_MOVES = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
_ANY_AXIS = -1


class NotEightBit(Exception):
    """Both operands are quantised, but in a way that no layer computes."""


class _Quantised(NamedTuple):
    dtype: str
    has_zero_point: bool
    axis: int | None  # along which the scale changes, if it does; _ANY_AXIS if that is not one whole axis


class Qdq:
    def __init__(self, shapes: Shapes) -> None:
        self._results = set(shapes.outputs)
        self._makers: dict[Tensor, Step] = {}
        self._readers: dict[Tensor | None, list[Step]] = defaultdict(list)
        for step in shapes.steps:
            self._makers.update(dict.fromkeys(step.outputs, step))
            for tensor in step.inputs:
                self._readers[tensor].append(step)

    def layer(self, step: Step, desc: ConvDescriptor) -> ConvDescriptor:
        """`desc` is the step's float layer. It stays one unless both its input and its filter are quantised."""
        x, w = self._source(step.inputs[0]), self._source(step.inputs[1])
        if x is None or w is None:
            return desc
        family = _INTEGERS if x.dtype in _INTEGERS else _FLOATS
        if x.dtype not in family or w.dtype not in family:
            raise NotEightBit(f"no layer multiplies {x.dtype} by {w.dtype}")
        output_axes = [1 if desc.transposed else 0]
        if desc.filter_shape[0] == desc.groups:  # each group has one input channel
            output_axes.append(0)
        if x.axis is not None or w.axis not in (None, *output_axes):
            raise NotEightBit("their scales change within a sum")
        y = self._destination(step.outputs[0])
        if y is None or y.dtype not in family or y.axis is not None:
            y = _Quantised("float32", False, None)
        sides = {"input": x, "filter": w, "output": y}
        bias = self._source(step.inputs[2]) if desc.bias else None
        has_float_bias = family == _FLOATS or (desc.bias and (bias is None or bias.dtype != "int32"))
        return ConvDescriptor(
            **{name: getattr(desc, name) for name in _GEOMETRY},
            dtype=x.dtype,
            filter_dtype=w.dtype,
            output_dtype=y.dtype,
            bias=desc.bias,
            bias_dtype="float32" if has_float_bias else "int32",
            scaled=True,
            zero_points=[role for role, side in sides.items() if side.has_zero_point and family == _INTEGERS],
        )

    def _source(self, tensor: Tensor | None) -> _Quantised | None:
        """How the tensor was stored, if it comes from a DequantizeLinear."""
        moves = []
        step = self._makers.get(tensor) if tensor else None
        while step and operator_of(step.node) in _MOVES and step.inputs[0]:
            moves.append(step)
            step = self._makers.get(step.inputs[0])
        if not step or operator_of(step.node) not in DEQUANTISING or not step.inputs[0]:
            return None
        found = _quantised(step, step.inputs[0])
        for move in reversed(moves):
            found = found._replace(axis=_moved(found.axis, move))
        return found

    def _destination(self, tensor: Tensor) -> _Quantised | None:
        """How the tensor is stored, if only QuantizeLinear nodes read it, and they agree."""
        found = set()
        waiting = [tensor]
        while waiting:
            tensor = waiting.pop()
            if tensor in self._results:
                return None
            for step in self._readers[tensor]:
                if operator_of(step.node) in _MOVES:
                    waiting.append(step.outputs[0])
                elif operator_of(step.node) in QUANTISING and step.inputs[0] is tensor:
                    found.add(_quantised(step, step.outputs[0]))
                elif operator_of(step.node) not in MEASURING:
                    return None
        return found.pop() if len(found) == 1 else None


def _quantised(step: Step, stored: Tensor) -> _Quantised:
    _, scale, zero_point = [*step.inputs, None, None][:3]
    attributes: dict[str, Any] = attributes_of(step.node)
    if scale is None or scale.sizes is None or attributes.get("block_size"):
        axis = _ANY_AXIS
    elif math.prod(scale.sizes) == 1:
        axis = None
    else:
        axis = attributes.get("axis", 1) % len(stored.shape) if stored.shape else _ANY_AXIS
    has_zero_point = zero_point is not None and (zero_point.value is None or bool(zero_point.value.any()))
    return _Quantised(str(stored.dtype), has_zero_point, axis)


def _moved(axis: int | None, move: Step) -> int | None:
    """Where an axis is after a node that only moves elements."""
    if axis in (None, _ANY_AXIS):
        return axis
    before, after = move.inputs[0] and move.inputs[0].sizes, move.outputs[0].sizes
    if not before or not after:
        return _ANY_AXIS
    if move.node.op_type == "Transpose":
        return list(attributes_of(move.node).get("perm", reversed(range(len(before))))).index(axis)
    for number, size in enumerate(after):
        if size == before[axis] and math.prod(after[:number]) == math.prod(before[:axis]):
            return number
    return _ANY_AXIS
