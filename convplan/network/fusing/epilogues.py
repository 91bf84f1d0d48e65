"""What a layer takes over from the node after it: per-channel sums and products, batch norms, and post-ops.

A rule that joins takes the layer and the only node that reads its output, and returns both as one node, or None.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import typical
from convplan.layouts.elements import ELEMENTS, FLOAT64
from convplan.memory.arrays import Array
from convplan.network.building.builder import Builder, constant
from convplan.network.building.nodes import Node, Variable
from convplan.network.fusing.affine import Affine
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.norm import CHANNEL_KINDS, NormDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import FLOATS, MAX_POST_OPS, uses_residual
from convplan.problem.roles import total_element

_WIDE = ("float32", "float64")
_FEWEST_VALUES = 8192  # of a channel. With fewer, a norm finds them in L2 the second time


def with_post_ops(layer: Node, after: Node) -> Node | None:
    """`after` is an elementwise layer."""
    return _joined(layer, after) if isinstance(after.op, ElementwiseDescriptor) else None


def with_affine(conv: Node, after: Node, builder: Builder) -> Node | None:
    """`after` is a batch norm with running statistics, or begins with a sum or product for each channel."""
    if not isinstance(conv.op, ConvDescriptor) or conv.op.post_ops or not _keeps_floats(conv.op, after.op):
        return None
    is_norm = isinstance(after.op, NormDescriptor) and after.op.statistics == "running"
    if not (is_norm or (isinstance(after.op, ElementwiseDescriptor) and _begins_per_channel(after))):
        return None
    affine = Affine(conv.output.shape[1], total_element(ELEMENTS[conv.op.dtype]), conv.reads, builder)
    if is_norm:
        affine.normalise(after)
    else:
        (first,), *rest = after.op.post_ops
        affine.apply(first, after.reads["residual"])
        remainder = ElementwiseDescriptor(after.input.shape, rest, dtype=after.op.dtype)
        after = replace(after, op=remainder, reads={"input": after.input})
    return _joined(_with_vectors(conv, affine, builder), after)


def with_statistics(conv: Node, norm: Node) -> tuple[Node, Node] | None:
    """Both, with the convolution summing what the norm would otherwise read its input twice for."""
    desc = conv.op
    if not isinstance(desc, ConvDescriptor) or not isinstance(norm.op, NormDescriptor) or desc.stats:
        return None
    if "output" in desc.tensor_scales:  # the sums are taken before that divides
        return None
    # The sums are float64, which only for float32 has bits to spare for a large mean.
    if norm.op.statistics != "input" or norm.op.kind not in CHANNEL_KINDS or desc.output_dtype != "float32":
        return None
    images, _, *pixels = desc.output_shape
    values = math.prod(pixels) * (images if norm.op.kind == "batch" else 1)
    could_use_winograd = math.prod(desc.filter_shape[2:]) > 1 and desc.input_shape[1] > desc.groups
    if typical(values) < _FEWEST_VALUES or could_use_winograd:  # which keeps no statistics, and gains more
        return None
    sums = Variable((2, *desc.output_shape[:2]), FLOAT64)
    conv = replace(conv, op=replace(desc, stats=("batch",)), writes={**conv.writes, "batch_stats": sums})
    return conv, replace(norm, op=replace(norm.op, statistics="batch_stats"), reads={**norm.reads, "batch_stats": sums})


def with_scaled_filter(conv: Node) -> Node:
    """A constant scale goes into a constant filter, unless that is so narrow that it would lose bits."""
    desc, reads = conv.op, dict(conv.reads)
    if "scale" not in reads or desc.dtype not in _WIDE or desc.filter_dtype != desc.dtype:
        return conv
    weights, scale = reads["filter"].data, reads.pop("scale").data
    if weights is None or scale is None:
        return conv
    if conv.algorithm == "direct" or _is_whole(weights):  # in both cases the sums are meant to be exact
        return conv
    by_group = weights.reshape(desc.groups, -1, *weights.shape[1:])
    per_channel = (desc.groups, 1, -1) if desc.transposed else (desc.groups, -1, 1)
    factors = scale.reshape(*per_channel, *[1] * len(desc.stride)).astype(desc.filter_dtype)
    with np.errstate(all="ignore"):
        scaled = (by_group.astype(desc.filter_dtype, copy=False) * factors).reshape(weights.shape)
    if not np.isfinite(scaled).all():
        return conv
    reads["filter"] = constant(scaled, reads["filter"].element)
    return replace(conv, op=replace(desc, scaled=False), reads=reads)


def _is_whole(weights: Array) -> bool:
    return all((each == np.rint(each)).all() for each in weights)  # channel by channel, to stop at the first fraction


def _joined(layer: Node, after: Node) -> Node | None:
    """`layer`, followed by the post-ops of `after`."""
    desc, residual = layer.op, after.reads.get("residual")
    if not isinstance(desc, ConvDescriptor | NormDescriptor | ElementwiseDescriptor):
        return None
    if not _keeps_floats(desc, after.op) or len(desc.post_ops + after.op.post_ops) > MAX_POST_OPS:
        return None
    changes: dict[str, Any] = {"post_ops": desc.post_ops + after.op.post_ops}
    reads = dict(layer.reads)
    if residual:
        if reads.setdefault("residual", residual) is not residual or residual.element != after.output.element:
            return None
        if isinstance(desc, ElementwiseDescriptor):
            changes["residual_shape"] = residual.shape
        elif residual.shape != after.output.shape:
            return None
    writes = {**layer.writes, "output": after.output}
    return replace(layer, op=replace(desc, **changes), reads=reads, writes=writes, names=layer.names + after.names)


def _keeps_floats(layer: Any, after: Any) -> bool:
    """Whether both work on plain floats, and the second writes the type that it reads."""
    if any(getattr(each, "tensor_scales", ()) for each in (layer, after)):
        return False
    return layer.dtype in FLOATS and after.dtype in FLOATS and after.dtype == after.output_dtype


def _begins_per_channel(node: Node) -> bool:
    residual, post_ops = node.reads.get("residual"), node.op.post_ops
    if not residual or post_ops[0][0] not in ("add", "sub", "mul") or uses_residual(post_ops[1:]):
        return False
    if residual.data is not None and not np.isfinite(residual.data).all():  # a product would not distribute
        return False
    batch, channels, *pixels = residual.shape
    has_all_channels = channels == node.input.shape[1] or residual.is_constant
    is_narrower = residual.shape != node.input.shape or residual.is_constant  # else it is a plain residual
    return {batch, *pixels} == {1} and has_all_channels and is_narrower and residual.element == node.input.element


def _with_vectors(conv: Node, affine: Affine, builder: Builder) -> Node:
    vectors = {role: builder.reshape(row, row.shape[1:]) for role, row in affine.rows.items()}
    dtype = total_element(ELEMENTS[conv.op.dtype]).name
    desc = replace(conv.op, scaled="scale" in vectors, bias="bias" in vectors, bias_dtype=dtype)
    return replace(conv, op=desc, reads={**conv.reads, **vectors})
