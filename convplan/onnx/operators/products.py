"""Convolutions and matrix products, in floats or on the bytes of quantised operands."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from convplan.network.building.graph import Value
from convplan.onnx.layers.node import geometry_of
from convplan.onnx.translating.operands import Quantised, require, require_fixed
from convplan.onnx.translating.site import Site, broadcast_shape, translates
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.locality import algorithm_for_model

_ATTRIBUTES = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides", "output_padding", "output_shape"}


@translates("Conv", "ConvTranspose")
def convolution(site: Site, x: Any, w: Any, bias: Any = None, **attributes: Any) -> Value:
    return _product(site, x, w, bias, convolution_geometry(site, x, w, attributes))


def convolution_geometry(site: Site, x: Any, w: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    require(attributes.keys() <= _ATTRIBUTES and len(x.shape) > 2, "with spatial axes and ONNX's own attributes")
    require_fixed(x.shape[1], *w.shape)
    return geometry_of(x.shape, w.shape, attributes, transposed=site.op.kind == "ConvTranspose")


@translates("Gemm")
def gemm(
    site: Site, a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    require(len(b.shape) == 2, "where its second factor is a matrix")
    rank, w = len(a.shape), b if transB else _transposed(site, b)
    x = site.permuted(a, (*range(rank - 2), rank - 1, rank - 2)) if transA and rank > 1 else a
    if c is not None and alpha == beta == 1 and c.shape == w.shape[:1]:
        return _linear(site, x, w, c)
    y = _linear(site, x, w, None)
    y = y if alpha == 1 else site.binary("mul", y, alpha)
    if c is None or beta == 0:
        return y
    if beta != 1:
        c = (
            np.asarray(site.constant(c) * beta)
            if site.is_constant(c)
            else site.binary("mul", site.reshaped(c, c.shape or (1,)), beta)
        )
    return site.binary("add", y, c)


@translates("MatMul")
def matmul(site: Site, a: Any, b: Any) -> Any:
    if len(b.shape) > 2:
        return _stacked_products(site, a, b)
    w = _transposed(site, b) if len(b.shape) == 2 else site.reshaped(b, (1, *b.shape))
    return site.reshaped(_linear(site, a, w, None), (*a.shape[:-1], *b.shape[1:]))


def _stacked_products(site: Site, a: Any, b: Any) -> Any:
    """Each pair of matrices is a group of a convolution whose pixels are the rows."""
    require(not site.can_hand_back, "with one matrix of weights")
    rows, (inner, columns) = a.shape[-2:-1], b.shape[-2:]
    stack = broadcast_shape(a.shape[:-2], b.shape[:-2])
    require_fixed(*stack, inner, columns)
    groups, length = math.prod(stack), math.prod(rows)
    x = site.permuted(site.reshaped(site.expanded(a, (*stack, *rows, inner)), (groups, length, inner)), (0, 2, 1))
    w = site.permuted(site.reshaped(site.expanded(b, (*stack, inner, columns)), (groups, inner, columns)), (0, 2, 1))
    x, w = site.reshaped(x, (1, groups * inner, length)), site.reshaped(w, (groups * columns, inner, 1))
    y = site.reshaped(_product(site, x, w, None, {"groups": groups}), (groups, columns, length))
    return site.reshaped(site.permuted(y, (0, 2, 1)), (*stack, *rows, columns))


def _transposed(site: Site, w: Any) -> Any:
    if isinstance(w, Quantised) and site.is_constant(w):
        return Quantised(*(np.atleast_2d(each).T for each in (w.stored, w.scale, w.zero_point)))
    return w.T if site.is_constant(w) else site.permuted(w, (1, 0))


def _linear(site: Site, x: Any, w: Any, bias: Any) -> Value:
    require(site.is_constant(w) or not site.can_hand_back, "with constant weights")
    require_fixed(x.shape[-1], *w.shape)
    rows = site.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return site.graph.reshape(_product(site, rows, w, bias, {}), (*x.shape[:-1], w.shape[0]))


def _product(site: Site, x: Any, w: Any, bias: Any, geometry: dict[str, Any]) -> Value:
    desc = ConvDescriptor(x.shape, w.shape, **geometry)
    if _can_use_bytes(site, x, w, bias, desc):
        return _product_of_bytes(site, x, w, bias, geometry, desc.output_shape[1])
    operands = {"input": site.floats(x), "filter": site.floats(w)}
    if bias is not None:
        operands["bias"] = site.floats(bias)
        geometry = {**geometry, "bias": True, "bias_dtype": operands["bias"].dtype}
    algorithm = site.algorithm
    if algorithm == "auto":
        algorithm = algorithm_for_model(w.shape[2:], desc.padding, desc.dilation)
    desc = ConvDescriptor(x.shape, w.shape, dtype=operands["input"].dtype, **geometry)
    return site.add(desc, algorithm=algorithm, **operands)


def _can_use_bytes(site: Site, x: Any, w: Any, bias: Any, desc: ConvDescriptor) -> bool:
    """No scale may change within a sum."""
    if not (isinstance(x, Quantised) and isinstance(w, Quantised) and x.is_plain and w.is_bytes):
        return False
    output_axis = int(desc.transposed and desc.filter_shape[0] > desc.groups)
    is_by_output = w.scale.size == desc.output_shape[1] and w.scale.shape[output_axis : output_axis + 1] == (
        w.scale.size,
    )
    return (w.scale.size == 1 or is_by_output) and (bias is None or site.is_constant(bias))


def _product_of_bytes(
    site: Site, x: Quantised, w: Quantised, bias: Any, geometry: dict[str, Any], channels: int
) -> Value:
    """It writes float32, until the network joins the QuantizeLinear after it."""
    scale = np.broadcast_to(x.scale.item() * w.scale.ravel(), channels)
    operands, keywords = integer_operands(site, x, w, channels)
    if (
        isinstance(bias, Quantised)
        and bias.stored.dtype == np.int32
        and not bias.zero_point.any()
        and (bias.scale == scale).all()
    ):
        operands["bias"], keywords["bias_dtype"] = bias.stored, "int32"
    elif bias is not None:
        operands["bias"] = site.constant(bias)
    desc = ConvDescriptor(
        x.shape, w.shape, output_dtype="float32", scaled=True, bias=bias is not None, **geometry, **keywords
    )
    return site.add(desc, scale=scale, **operands)


def integer_operands(site: Site, x: Quantised, w: Quantised, channels: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The bytes and the zero points, and the descriptor's keywords for them."""
    points = {"input": x.zero_point.reshape(1), "filter": np.broadcast_to(w.zero_point.ravel(), channels)}
    points = {role: each for role, each in points.items() if each.any()}
    operands: dict[str, Any] = {f"{role}_zero_point": each for role, each in points.items()}
    operands |= {"input": site.tensor(x.stored), "filter": site.tensor(w.stored)}
    return operands, {"dtype": x.stored.dtype, "filter_dtype": w.stored.dtype, "zero_points": list(points)}
