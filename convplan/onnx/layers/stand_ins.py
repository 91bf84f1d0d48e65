"""Stand-ins for ONNX Runtime's own operators: for each, a standard operator whose output has the same shape.

ONNX Runtime's quantiser and optimiser write such operators into models, and onnx's shape inference does not know them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx

from convplan.onnx.reading.tensors import Shape, TensorInfo, attributes_of, operator_of

OPSET = 22  # the opset of the stand-ins


class _Rule(NamedTuple):
    operator: str
    inputs: tuple[int, ...] | slice = (0,)  # which of the node's inputs the standard operator takes
    typed_like: int = 0  # the input whose type the output has. If that input is omitted, the type is `otherwise`
    otherwise: int = onnx.TensorProto.FLOAT
    channels_last: bool = False  # the default, which an attribute of that name overrides
    outputs: int = 1  # how many of the first outputs the two share


_ELEMENTWISE = ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "Gelu", "FastGelu", "BiasGelu", "QuickGelu")
_NORMS = ("GroupNorm", "SkipGroupNorm", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "BiasSoftmax")
_MICROSOFT = {
    **dict.fromkeys((*_ELEMENTWISE, *_NORMS, "BiasAdd"), _Rule("Identity")),
    "QuantizeLinear": _Rule("Identity", typed_like=2, otherwise=onnx.TensorProto.UINT8),
    "DequantizeLinear": _Rule("Identity", typed_like=1),
    "QLinearAdd": _Rule("Add", (0, 3)),
    "QLinearMul": _Rule("Mul", (0, 3)),
    "QLinearWhere": _Rule("Where", (0, 1, 4), typed_like=1),
    "QLinearConcat": _Rule("Concat", slice(2, None, 3), typed_like=1),
    "QLinearAveragePool": _Rule("AveragePool"),
    "QLinearGlobalAveragePool": _Rule("GlobalAveragePool"),
    "NhwcMaxPool": _Rule("MaxPool", channels_last=True),
    "QGemm": _Rule("Gemm", (0, 3), typed_like=8),
    "FusedGemm": _Rule("Gemm", (0, 1)),
    "MatMulIntegerToFloat": _Rule("MatMul", (0, 1), typed_like=2),
    "DynamicQuantizeMatMul": _Rule("MatMul", (0, 1)),
    "DynamicQuantizeLSTM": _Rule("LSTM", slice(3), outputs=3),
    "FusedMatMul": _Rule("MatMul", (0, 1)),
    "FusedConv": _Rule("Conv", slice(3)),
    "QLinearConv": _Rule("QLinearConv", slice(9), typed_like=7),
}
_RULES = {f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()}
# The onnx package infers nothing for these, or ONNX Runtime has put them in the standard domain.
for _name in ("GroupNormalization", "LayerNormalization", "MeanVarianceNormalization", "SimplifiedLayerNormalization"):
    _RULES[_name] = _Rule("Identity")


class StandIn(NamedTuple):
    node: Any
    inputs: list[TensorInfo | None]
    element: int
    channels_last: bool

    def output(self, inferred: TensorInfo) -> TensorInfo:
        """The original node's output, given the stand-in's."""
        shape = inferred.shape
        if shape and self.channels_last:
            shape = (shape[0], *shape[2:], *shape[1:2])
        return TensorInfo.of(self.element, shape)


def stand_in(node: Any, inputs: Sequence[TensorInfo | None]) -> StandIn | None:
    rule = _RULES.get(operator_of(node))
    if rule is None or not inputs:
        return None
    places = range(len(inputs))[rule.inputs] if isinstance(rule.inputs, slice) else rule.inputs
    if max(places, default=len(inputs)) >= len(inputs):
        return None
    # Inputs are named by position, since one tensor may be read twice and be reordered only once.
    names = [f"input {place}" if node.input[place] else "" for place in places]
    standard = onnx.helper.make_node(rule.operator, names, node.output[: rule.outputs], node.name)
    known = onnx.defs.get_schema(rule.operator, OPSET).attributes
    standard.attribute.extend(each for each in node.attribute if each.name in known)

    attributes = attributes_of(node)
    channels_last = rule.operator != "Identity" and bool(attributes.get("channels_last", rule.channels_last))
    taken = [inputs[place] for place in places]
    if channels_last:
        taken[0] = _reordered(taken[0], lambda shape: (shape[0], shape[-1], *shape[1:-1]))
    if node.op_type == "FusedMatMul":
        for place, side in enumerate("AB"):
            if attributes.get(f"transBatch{side}"):
                taken[place] = _reordered(taken[place], lambda shape: (*shape[1:-1], shape[0], shape[-1]))
            if attributes.get(f"trans{side}"):
                taken[place] = _reordered(taken[place], lambda shape: (*shape[:-2], shape[-1], shape[-2]))
    example = inputs[rule.typed_like] if rule.typed_like < len(inputs) else None
    return StandIn(standard, taken, example.element if example else rule.otherwise, channels_last)


def _reordered(tensor: TensorInfo | None, order: Callable[[Shape], Shape]) -> TensorInfo | None:
    if tensor is None or tensor.shape is None or len(tensor.shape) < 2:
        return tensor
    return TensorInfo.of(tensor.element, order(tensor.shape))
