"""QuantizeLinear, DequantizeLinear, and the 8-bit operators, each of which is a float operator between those two."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from convplan.frontend.moves import concat
from convplan.frontend.operands import Quantised, require
from convplan.frontend.products import integer_operands
from convplan.frontend.site import quantisation
from convplan.memory.arrays import Array
from convplan.network.building.graph import Value
from convplan.onnx.operators import norms, products
from convplan.onnx.reading.dataflow import DEQUANTISING, QUANTISING
from convplan.onnx.reading.evaluation import quantisation_along
from convplan.onnx.translating.site import TRANSLATIONS, OnnxSite, translates
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import BYTES

# The operators that have a QLinear form in ONNX Runtime, and how many tensors each reads.
_QLINEAR_OPERANDS = {"Add": 2, "Mul": 2} | dict.fromkeys(
    ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "Softmax"), 1
)


@translates(*DEQUANTISING)
def _dequantise(
    site: OnnxSite,
    x: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Quantised:
    scales, points = _parameters(site, x, scale, zero_point, x.dtype, axis, block_size)
    require(output_dtype in (0, onnx.helper.np_dtype_to_tensor_dtype(scales.dtype)), "to the type of its scale")
    if str(points.dtype) != str(x.dtype):
        raise ValueError(f"its input has type {x.dtype} and its zero point {points.dtype}")
    return Quantised(x, scales, points)


@translates(*QUANTISING)
def _quantise(
    site: OnnxSite,
    x: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Any:
    """`saturate` concerns only 8-bit floats."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(output_dtype or onnx.TensorProto.UINT8)
    scales, points = _parameters(site, x, scale, zero_point, dtype, axis, block_size)
    require(points.dtype.name in BYTES and str(x.dtype) == scales.dtype.name == "float32", "from float32 to bytes")
    if isinstance(x, Quantised) and x.is_stored_as(scales, points):
        return x.stored
    if scales.size == 1:
        return site.elementwise(x, dtype=points.dtype.name, **quantisation("output", scales, points))
    whole = site.elementwise(site.binary("div", x, scales), "round")
    return site.elementwise(site.binary("add", whole, points.astype(np.float32)), dtype=points.dtype.name)


def _parameters(
    site: OnnxSite, x: Any, scale: Any, zero_point: Any, dtype: Any, axis: int, block_size: int
) -> tuple[Array, Array]:
    """The scale and the zero point, in shapes that broadcast against `x`."""
    scales = site.constant(scale)
    points = np.zeros(scales.shape, dtype) if zero_point is None else site.constant(zero_point)
    return quantisation_along(x.shape, scales, points, axis, block_size)


@translates("Concat")
def _concat(site: OnnxSite, *members: Any, axis: int) -> Any:
    """If the result is quantised next, quantise the members instead, so that they are joined in 8 bits."""
    readers = site.model.readers[site.op.outputs[0]]
    is_quantised_next = len(readers) == 1 and readers[0].kind in QUANTISING and len(readers[0].inputs) == 3
    if is_quantised_next and site.op.outputs[0] not in site.model.results:
        scale, zero_point = map(site.model.constants.get, readers[0].inputs[1:])
        if scale is not None and zero_point is not None and scale.size == 1 and zero_point.dtype.name in BYTES:
            stored = [_quantise(site, each, scale, zero_point) for each in members]
            return _dequantise(site, concat(site, stored, axis), scale, zero_point)
    return concat(site, members, axis)


@translates("com.microsoft.QLinearConcat")
def _quantised_concat(site: OnnxSite, scale: Any, zero_point: Any, *operands: Any, axis: int) -> Any:
    members = [_dequantise(site, *operands[start : start + 3]) for start in range(0, len(operands), 3)]
    return concat(site, [_quantise(site, each, scale, zero_point) for each in members], axis)


@translates("QLinearConv")
def _quantised_convolution(site: OnnxSite, *operands: Any, **attributes: Any) -> Any:
    x, w = _dequantise(site, *operands[:3]), _dequantise(site, *operands[3:6], axis=0)
    bias = _bias(site, x, w, *operands[8:])
    return _quantise(site, products.convolution(site, x, w, bias, **attributes), *operands[6:8])


@translates("QLinearMatMul")
def _quantised_matmul(site: OnnxSite, *operands: Any) -> Any:
    a, b = _dequantise(site, *operands[:3], axis=-2), _dequantise(site, *operands[3:6], axis=-1)
    return _quantise(site, products.matmul(site, a, b), *operands[6:])


@translates("com.microsoft.QGemm")
def _quantised_gemm(site: OnnxSite, *operands: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Any:
    a, b = _dequantise(site, *operands[:3]), _dequantise(site, *operands[3:6], axis=1 - transB)
    bias = _bias(site, a, b, *operands[6:7])
    y = products.gemm(site, a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _quantise(site, y, *operands[7:]) if any(each is not None for each in operands[7:]) else y


def _bias(site: OnnxSite, x: Quantised, w: Quantised, bias: Any = None) -> Quantised | None:
    """An int32 bias, whose scale is that of the products that it is added to."""
    return None if bias is None else Quantised(site.constant(bias), x.scale * w.scale.ravel(), np.zeros((), np.int32))


@translates("ConvInteger")
def _integer_convolution(
    site: OnnxSite, x: Any, w: Any, x_point: Any = None, w_point: Any = None, **attributes: Any
) -> Value:
    one, geometry = np.ones((), np.float32), products.convolution_geometry(site, x, w, attributes)
    factors = _dequantise(site, x, one, x_point), _dequantise(site, w, one, w_point, axis=0)
    operands, keywords = integer_operands(site, *factors, channels=w.shape[0])
    return site.add(ConvDescriptor(x.shape, w.shape, **geometry, **keywords), **operands)


@translates(*(f"com.microsoft.QLinear{kind}" for kind in _QLINEAR_OPERANDS))
def _in_bytes(site: OnnxSite, *operands: Any, channels_last: int = 0, **attributes: Any) -> Any:
    """ONNX Runtime's 8-bit form of a float operator. Each tensor is followed by its scale and zero point."""
    require(not channels_last, "with its channels first")
    kind = site.op.kind.removeprefix("com.microsoft.QLinear")
    count = _QLINEAR_OPERANDS[kind]
    tensors = [_dequantise(site, *operands[3 * place : 3 * place + 3]) for place in range(count)]
    if kind == "Softmax":  # its `opset` attribute says which version of Softmax it means
        result = norms.softmax(site, tensors[0], attributes.pop("axis", -1), **attributes)
    else:
        result = TRANSLATIONS[kind](site, *tensors, **attributes)
    dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(operands[0].dtype))
    return _quantise(site, result, *operands[3 * count :], output_dtype=dtype)
