"""Rules that fuse a node into the layer before it: per-channel sums and products, batch norms, and post-ops.

A rule takes the layer and the only node that reads its output. It returns the fused node, or None.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from convplan.codegen.ir.sizes import typical
from convplan.layouts.elements import FLOAT64
from convplan.memory.arrays import Array
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Node, Variable, derived_filter
from convplan.network.fusing import chains, filters
from convplan.network.fusing.affine import Affine
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.companions.norm import CHANNEL_KINDS
from convplan.problem.descriptor import MAX_POST_OPS, uses_residual
from convplan.problem.roles import total_element

_WIDE = ("float32", "float64")
_FEWEST_VALUES = 8192  # per channel. With fewer, a norm finds them in L2 the second time


def with_post_ops(layer: Node, after: Node) -> Node | None:
    """Fuse an elementwise layer into the layer before it."""
    return _joined(layer, after) if after.elementwise else None


def with_affine(conv: Node, after: Node, builder: Builder) -> Node | None:
    """Fold an inference batch norm, or a per-channel sum or product, into a convolution's scale and bias."""
    if not conv.convolution or conv.post_ops or not _keeps_floats(conv, after):
        return None
    is_norm = after.norm and after.norm.statistics == "running"
    if not (is_norm or (after.elementwise and _begins_per_channel(after))):
        return None
    affine = Affine(conv.output.shape[1], total_element(conv.input.element), conv.reads, builder)
    if is_norm:
        affine.normalise(after)
    else:
        (first,), *rest = after.post_ops
        affine.apply(first, after.reads["residual"])
        remainder = ElementwiseDescriptor(after.input.shape, rest, dtype=after.input.element.name)
        after = replace(after, op=remainder, reads={"input": after.input})
    return _joined(_with_vectors(conv, affine, builder), after)


def with_statistics(conv: Node, norm: Node) -> tuple[Node, Node] | None:
    """Have a convolution sum its output for the norm after it, which then reads its input only once."""
    desc, after = conv.convolution, norm.norm
    if not (desc and after) or desc.stats:
        return None
    if "output" in desc.tensor_scales:  # the sums are taken before that divides
        return None
    # The sums are float64, which only for float32 has bits to spare for a large mean.
    if after.statistics != "input" or after.kind not in CHANNEL_KINDS or desc.output_dtype != "float32":
        return None
    images, _, *pixels = desc.output_shape
    values = math.prod(pixels) * (images if after.kind == "batch" else 1)
    could_use_winograd = math.prod(desc.filter_shape[2:]) > 1 and desc.input_shape[1] > desc.groups
    if typical(values) < _FEWEST_VALUES or could_use_winograd:  # Winograd keeps no statistics, but gains more
        return None
    sums = Variable((2, *desc.output_shape[:2]), FLOAT64)
    conv = replace(conv, op=replace(desc, stats=("batch",)), writes={**conv.writes, "batch_stats": sums})
    return conv, replace(norm, op=replace(after, statistics="batch_stats"), reads={**norm.reads, "batch_stats": sums})


def with_scaled_filter(conv: Node) -> Node:
    """Fold a constant scale into a constant filter, unless the filter's type is so narrow that it would lose bits."""
    desc, reads = conv.layer.descriptor, dict(conv.reads)
    if "scale" not in reads or desc.dtype not in _WIDE or desc.filter_dtype != desc.dtype:
        return conv
    weights, scale = reads["filter"], reads.pop("scale")
    if weights.data is None or scale.data is None:
        return conv
    if conv.algorithm == "direct" or _is_whole(weights.data):  # in both cases the sums are meant to be exact
        return conv
    scaled = derived_filter(
        functools.partial(filters.scaled, desc.groups, desc.transposed, desc.filter_dtype), weights, scale
    )
    if not np.isfinite(np.asarray(scaled.data)).all():
        return conv
    return replace(conv, op=replace(desc, scaled=False), reads={**reads, "filter": scaled})


def _is_whole(weights: Array) -> bool:
    return all((each == np.rint(each)).all() for each in weights)  # channel by channel, to stop at the first fraction


def _joined(node: Node, after: Node) -> Node | None:
    """`node`, followed by the post-ops of `after`."""
    if not _keeps_floats(node, after) or len(node.post_ops + after.post_ops) > MAX_POST_OPS:
        return None
    reads, residual = dict(node.reads), after.reads.get("residual")
    if residual and (
        reads.setdefault("residual", residual) is not residual or residual.element != after.output.element
    ):
        return None
    desc = node.layer.with_post_ops(
        chains.joined_post_ops(node.post_ops, after.post_ops), residual.shape if residual else None
    )
    if desc is None:
        return None
    writes = {**node.writes, "output": after.output}
    return replace(node, op=desc, reads=reads, writes=writes, names=node.names + after.names)


def _keeps_floats(node: Node, after: Node) -> bool:
    """Whether both layers work on unscaled floats, and the second writes the type that it reads."""
    if node.layer.tensor_scales or after.layer.tensor_scales:
        return False
    return node.input.element.is_float and after.input.element.is_float and after.input.element == after.output.element


def _begins_per_channel(node: Node) -> bool:
    residual, post_ops = node.reads.get("residual"), node.post_ops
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
    dtype = total_element(conv.input.element).name
    desc = conv.layer.changed(scaled="scale" in vectors, bias="bias" in vectors, bias_dtype=dtype)
    return replace(conv, op=desc, reads={**conv.reads, **vectors})
