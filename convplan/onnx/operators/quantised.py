"""QuantizeLinear and DequantizeLinear, and the operators that stand for a float one between the two."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from convplan.memory.arrays import Array
from convplan.network.building.graph import Value
from convplan.onnx.operators import elementwise, moves, norms, pools, products
from convplan.onnx.reading.dataflow import DEQUANTISING, QUANTISING
from convplan.onnx.translating.operands import Quantised, quantisation_along, require
from convplan.onnx.translating.site import TRANSLATIONS, Site, quantisation, translates
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import BYTES


@translates(*DEQUANTISING)
def _dequantise(
    site: Site, x: Any, scale: Any, zero_point: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Quantised:
    scales, points = _parameters(site, x, scale, zero_point, x.dtype, axis, block_size)
    require(output_dtype in (0, onnx.helper.np_dtype_to_tensor_dtype(scales.dtype)), "to the type of its scale")
    if str(points.dtype) != str(x.dtype):
        raise ValueError(f"its input has type {x.dtype} and its zero point {points.dtype}")
    return Quantised(x, scales, points)


@translates(*QUANTISING)
def _quantise(
    site: Site,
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
        return site.each(x, dtype=points.dtype.name, **quantisation("output", scales, points))
    whole = site.each(site.binary("div", x, scales), "round")
    return site.each(site.binary("add", whole, points.astype(np.float32)), dtype=points.dtype.name)


def _parameters(
    site: Site, x: Any, scale: Any, zero_point: Any, dtype: Any, axis: int, block_size: int
) -> tuple[Array, Array]:
    """The scale and the zero point, in shapes that broadcast against `x`."""
    scales = site.constant(scale)
    points = np.zeros(scales.shape, dtype) if zero_point is None else site.constant(zero_point)
    return quantisation_along(x.shape, scales, points, axis, block_size)


@translates("Concat")
def _concat(site: Site, *members: Any, axis: int) -> Any:
    """Quantised members are stored as the result will be, so that they can be joined in 8 bits."""
    readers = site.model.readers[site.op.outputs[0]]
    is_quantised_next = len(readers) == 1 and readers[0].kind in QUANTISING and len(readers[0].inputs) == 3
    if is_quantised_next and site.op.outputs[0] not in site.model.results:
        scale, zero_point = map(site.model.constants.get, readers[0].inputs[1:])
        if scale is not None and zero_point is not None and scale.size == 1 and zero_point.dtype.name in BYTES:
            stored = [_quantise(site, each, scale, zero_point) for each in members]
            return _dequantise(site, moves.concat(site, *stored, axis=axis), scale, zero_point)
    return moves.concat(site, *members, axis=axis)


@translates("com.microsoft.QLinearConcat")
def _quantised_concat(site: Site, scale: Any, zero_point: Any, *operands: Any, axis: int) -> Any:
    members = [_dequantise(site, *operands[start : start + 3]) for start in range(0, len(operands), 3)]
    return moves.concat(site, *(_quantise(site, each, scale, zero_point) for each in members), axis=axis)


@translates("QLinearConv")
def _quantised_convolution(site: Site, *operands: Any, **attributes: Any) -> Any:
    x, w = _dequantise(site, *operands[:3]), _dequantise(site, *operands[3:6], axis=0)
    bias = _bias(site, x, w, *operands[8:])
    return _quantise(site, products.convolution(site, x, w, bias, **attributes), *operands[6:8])


@translates("QLinearMatMul")
def _quantised_matmul(site: Site, *operands: Any) -> Any:
    a, b = _dequantise(site, *operands[:3], axis=-2), _dequantise(site, *operands[3:6], axis=-1)
    return _quantise(site, products.matmul(site, a, b), *operands[6:])


@translates("com.microsoft.QGemm")
def _quantised_gemm(site: Site, *operands: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Any:
    a, b = _dequantise(site, *operands[:3]), _dequantise(site, *operands[3:6], axis=1 - transB)
    bias = _bias(site, a, b, *operands[6:7])
    y = products.gemm(site, a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _quantise(site, y, *operands[7:]) if any(each is not None for each in operands[7:]) else y


def _bias(site: Site, x: Quantised, w: Quantised, bias: Any = None) -> Quantised | None:
    """It is in the units of the sums."""
    return None if bias is None else Quantised(site.constant(bias), x.scale * w.scale.ravel(), np.zeros((), np.int32))


@translates("ConvInteger")
def _integer_convolution(
    site: Site, x: Any, w: Any, x_point: Any = None, w_point: Any = None, **attributes: Any
) -> Value:
    one, geometry = np.ones((), np.float32), products.convolution_geometry(site, x, w, attributes)
    factors = _dequantise(site, x, one, x_point), _dequantise(site, w, one, w_point, axis=0)
    operands, keywords = products.integer_operands(site, *factors, channels=w.shape[0])
    return site.add(ConvDescriptor(x.shape, w.shape, **geometry, **keywords), **operands)


def _in_bytes(function: Callable[..., Any], count: int, site: Site, *operands: Any, **attributes: Any) -> Any:
    """ONNX Runtime's QLinear form of a function of `count` tensors. Each is followed by its scale and zero point."""
    require(not attributes.pop("channels_last", 0), "with its channels first")
    tensors = [_dequantise(site, *operands[3 * place : 3 * place + 3]) for place in range(count)]
    dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(operands[0].dtype))
    return _quantise(site, function(site, *tensors, **attributes), *operands[3 * count :], output_dtype=dtype)


_IN_BYTES: dict[str, tuple[Callable[..., Any], int]] = {
    "Add": (TRANSLATIONS["Add"], 2),
    "Mul": (TRANSLATIONS["Mul"], 2),
    "Sigmoid": (TRANSLATIONS["Sigmoid"], 1),
    "LeakyRelu": (elementwise.leaky_relu, 1),
    "AveragePool": (pools.average_pool, 1),
    "GlobalAveragePool": (pools.global_average_pool, 1),
    "Softmax": (lambda site, x, opset, axis=-1: norms.softmax(site, x, axis, opset), 1),
}
for _kind, (_function, _count) in _IN_BYTES.items():
    TRANSLATIONS[f"com.microsoft.QLinear{_kind}"] = functools.partial(_in_bytes, _function, _count)
