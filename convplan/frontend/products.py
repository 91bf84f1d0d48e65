"""Convolutions and matrix products, in floats or, for quantised operands, in 8 bits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convplan.frontend import attention
from convplan.frontend.operands import Quantised, is_constant, require, require_fixed
from convplan.frontend.origins import made_by
from convplan.frontend.site import Site
from convplan.network.building.arithmetic import with_rank
from convplan.network.building.graph import Value
from convplan.problem.companions.product import ProductDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor


def convolution(site: Site, x: Any, w: Any, bias: Any = None, algorithm: str = "auto", **geometry: Any) -> Value:
    """`geometry` has a `ConvDescriptor`'s stride, padding, groups and so on."""
    if isinstance(x, Quantised) and isinstance(w, Quantised) and x.is_plain and w.is_bytes:
        desc = ConvDescriptor(x.shape, w.shape, **geometry)
        if has_one_scale_per_sum(x, w, desc) and (bias is None or is_constant(bias)):
            return _scaled_integer_convolution(site, x, w, bias, geometry, desc.output_shape[1])
    operands = {"input": site.floats(x), "filter": site.floats(w)}
    if bias is not None:
        operands["bias"] = site.floats(bias)
        geometry |= {"bias": True, "bias_dtype": operands["bias"].dtype}
    desc = ConvDescriptor(x.shape, w.shape, dtype=operands["input"].dtype, **geometry)
    return site.add(desc, algorithm=algorithm, **operands)


def linear(site: Site, x: Any, w: Any, bias: Any = None, algorithm: str = "auto") -> Value:
    """A linear layer on the last axis of `x`. `w` has a row for each output."""
    require_fixed(x.shape[-1], *w.shape)
    rows = site.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    result = convolution(site, rows, w, bias, algorithm)
    return made_by(site.graph.reshape(result, (*x.shape[:-1], w.shape[0])), "rows", result)


def transposed(site: Site, w: Any) -> Any:
    """The transpose of a matrix. A constant stays constant, and keeps its quantisation."""
    if isinstance(w, Quantised) and is_constant(w):
        return Quantised(*(np.atleast_2d(each).T for each in (w.stored, w.scale, w.zero_point)))
    return w.T if is_constant(w) else site.permuted(w, (1, 0))


def batched_product(site: Site, a: Any, b: Any) -> Any:
    """`a @ b` for stacks of matrices, which are broadcast."""
    if a.shape[:-2] == b.shape[:-2] and (fused := attention.spelt_out(site, a, b)):
        return fused
    rank = max(len(a.shape), len(b.shape))
    first, second = (site.reshaped(site.floats(each), with_rank(each.shape, rank)) for each in (a, b))
    result = site.add(ProductDescriptor(first.shape, second.shape, dtype=first.dtype), input=first, other=second)
    return made_by(result, "product", a, b) if a.shape[:-2] == b.shape[:-2] else result


def einsum(site: Site, equation: str, *operands: Any) -> Any:
    """An equation such as "bhlk,bhtk->bhlt", as one product of stacks of matrices."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    require(
        arrow and len(operands) == terms.count(",") + 1 == 2 and "." not in terms, "with two operands, -> and no ..."
    )
    first, second = terms.split(",")
    sizes = dict(zip(first + second, (*operands[0].shape, *operands[1].shape), strict=True))
    fits = all(tuple(map(sizes.get, term)) == each.shape for term, each in zip((first, second), operands, strict=True))
    is_plain = all(len(set(term)) == len(term) for term in (first, second, result))
    require(fits and is_plain and set(first) ^ set(second) <= set(result) <= sizes.keys(), "as a product of matrices")
    stack = [each for each in result if each in first and each in second]
    rows, columns = ([each for each in result if each not in other] for other in (second, first))
    summed = [each for each in first if each not in result]

    def in_order(x: Any, letters: Sequence[str], wanted: Sequence[str]) -> Any:
        return x if list(letters) == list(wanted) else site.permuted(x, [letters.index(each) for each in wanted])

    def as_matrices(x: Any, letters: str, *sides: list[str]) -> Any:
        shape = [*map(sizes.__getitem__, stack), *(math.prod(map(sizes.__getitem__, side)) for side in sides)]
        return site.reshaped(in_order(x, letters, [*stack, *sides[0], *sides[1]]), shape)

    a, b = as_matrices(operands[0], first, rows, summed), as_matrices(operands[1], second, summed, columns)
    letters = [*stack, *rows, *columns]
    return in_order(site.reshaped(batched_product(site, a, b), [sizes[each] for each in letters]), letters, result)


def has_one_scale_per_sum(x: Quantised, w: Quantised, desc: ConvDescriptor) -> bool:
    """Whether the layer can add up stored numbers and scale afterwards. Only output channels may differ in scale."""
    output_axis = int(desc.transposed and desc.filter_shape[0] > desc.groups)
    is_by_output = w.scale.size == desc.output_shape[1] and w.scale.size in w.scale.shape[output_axis:][:1]
    return x.scale.size == 1 and (w.scale.size == 1 or is_by_output)


def _scaled_integer_convolution(
    site: Site, x: Quantised, w: Quantised, bias: Any, geometry: Mapping[str, Any], channels: int
) -> Value:
    """An 8-bit layer that writes float32. The network later fuses it with any quantisation of its result."""
    scale = np.broadcast_to(x.scale.item() * w.scale.ravel(), channels)
    operands, keywords = integer_operands(site, x, w, channels)
    is_whole = isinstance(bias, Quantised) and bias.stored.dtype == np.int32 and not bias.zero_point.any()
    if is_whole and (bias.scale == scale).all():
        operands["bias"], keywords["bias_dtype"] = bias.stored, "int32"
    elif bias is not None:
        operands["bias"] = site.constant(bias)
    keywords |= {"output_dtype": "float32", "scaled": True, "bias": bias is not None}
    return site.add(ConvDescriptor(x.shape, w.shape, **geometry, **keywords), scale=scale, **operands)


def integer_operands(site: Site, x: Quantised, w: Quantised, channels: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stored bytes and zero points as a layer's operands, and the descriptor keywords that declare them."""
    points = {"input": x.zero_point.reshape(1), "filter": np.broadcast_to(w.zero_point.ravel(), channels)}
    points = {role: each for role, each in points.items() if each.any()}
    operands: dict[str, Any] = {f"{role}_zero_point": each for role, each in points.items()}
    operands |= {"input": site.tensor(x.stored), "filter": site.tensor(w.stored)}
    return operands, {"dtype": x.stored.dtype, "filter_dtype": w.stored.dtype, "zero_points": list(points)}
