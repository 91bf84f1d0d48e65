"""Convolutions and matrix products."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx

from convplan.frontend import logic, products
from convplan.frontend.attention import attention
from convplan.frontend.elementwise import scaled
from convplan.frontend.operands import is_constant, require, require_fixed, require_wide
from convplan.network.building.graph import Value
from convplan.onnx.reading.geometry import algorithm_of, geometry_of
from convplan.onnx.translating.site import OnnxSite, translates
from convplan.problem.conv_descriptor import ConvDescriptor

_ATTRIBUTES = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides", "output_padding", "output_shape"}


@translates("Conv", "ConvTranspose")
def convolution(site: OnnxSite, x: Any, w: Any, bias: Any = None, **attributes: Any) -> Value:
    geometry = convolution_geometry(site, x, w, attributes)
    algorithm = algorithm_of(ConvDescriptor(x.shape, w.shape, **geometry), site.algorithm)
    return products.convolution(site, x, w, bias, algorithm, **geometry)


def convolution_geometry(site: OnnxSite, x: Any, w: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    require(attributes.keys() <= _ATTRIBUTES and len(x.shape) > 2, "with spatial axes and ONNX's own attributes")
    require_fixed(x.shape[1], *w.shape)
    return geometry_of(x.shape, w.shape, attributes, transposed=site.op.kind == "ConvTranspose")


@translates("Gemm")
def gemm(
    site: OnnxSite,
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    require(len(b.shape) == 2, "where its second factor is a matrix")
    rank, w = len(a.shape), b if transB else products.transposed(site, b)
    x = site.permuted(a, (*range(rank - 2), rank - 1, rank - 2)) if transA and rank > 1 else a
    if c is not None and alpha == beta == 1 and c.shape == w.shape[:1]:
        return _linear(site, x, w, c)
    y = scaled(site, _linear(site, x, w, None), alpha)
    if c is None or beta == 0:
        return y
    if beta != 1 and is_constant(c):
        c = np.asarray(site.constant(c) * beta)
    elif beta != 1:
        c = scaled(site, site.reshaped(c, c.shape or (1,)), beta)
    return site.binary("add", y, c)


@translates("MatMul")
def matmul(site: OnnxSite, a: Any, b: Any) -> Any:
    if len(b.shape) > 2 and len(a.shape) == 1:
        return site.reshaped(
            products.batched_product(site, site.reshaped(a, (1, *a.shape)), b), (*b.shape[:-2], b.shape[-1])
        )
    if len(b.shape) > 2 or (len(b.shape) == 2 <= len(a.shape) and not is_constant(b)):
        return products.batched_product(site, a, b)
    w = products.transposed(site, b) if len(b.shape) == 2 else site.reshaped(b, (1, *b.shape))
    result = _linear(site, a, w, None)
    return result if len(b.shape) == 2 else site.reshaped(result, a.shape[:-1])


@translates("Einsum")
def _einsum(site: OnnxSite, *operands: Any, equation: str) -> Any:
    return products.einsum(site, equation, *operands)


@translates("Attention")
def _attention(
    site: OnnxSite,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *caches: Any,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = onnx.TensorProto.FLOAT,
) -> Any:
    """`qk_matmul_output_mode` concerns only an output that convplan does not make."""
    require_wide(query)  # in bfloat16 the specification rounds every step, which one fused layer does not
    require(all(each is None for each in caches), "without a cache of keys and values")
    require(not softcap and softmax_precision == onnx.TensorProto.FLOAT, "without softcap or softmax_precision")
    require(mask is None or mask.shape[-1:] == key.shape[-2:-1], "where the mask covers every key")
    if mask is not None and mask.dtype == bool:
        mask = logic.only_where(site, mask, False, np.array(-np.inf))
    is_joined = len(query.shape) == 3
    if is_joined:
        heads = q_num_heads, kv_num_heads, kv_num_heads
        query, key, value = map(functools.partial(_in_heads, site), (query, key, value), heads)
    result = attention(site, query, key, value, mask, scale=scale, causal=bool(is_causal))
    if is_joined:
        batch, count, length, channels = result.shape
        return site.reshaped(site.permuted(result, (0, 2, 1, 3)), (batch, length, count * channels))
    return result


def _in_heads(site: OnnxSite, x: Any, heads: int) -> Any:
    require(heads > 0, "with q_num_heads and kv_num_heads")
    return site.permuted(site.reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _linear(site: OnnxSite, x: Any, w: Any, bias: Any) -> Value:
    require(is_constant(w) or not site.can_hand_back, "with constant weights")
    return products.linear(site, x, w, bias, site.algorithm)
