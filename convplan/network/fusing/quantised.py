"""Keeps a quantised network in 8 bits, by fusing requantisation and residual sums into the layers before them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from convplan.layouts.elements import FLOAT32
from convplan.network.building.nodes import Node, Variable, constant, count_readers
from convplan.problem.companions.base import QuantisableDescriptor
from convplan.problem.descriptor import BYTES, MAX_POST_OPS

_RELU = ("relu",)


def with_rounding(node: Node, after: Node) -> Node | None:
    """Fuse an elementwise layer that rounds to 8 bits into the layer before it, which writes plain float32."""
    desc, tail = node.layer.descriptor, after.elementwise
    if not tail or "residual" in after.reads or "input_scale" in after.reads:
        return None
    if desc.output_dtype != "float32" or desc.dtype == "float64" or "output_scale" in node.reads:
        return None
    if tail.output_dtype not in (*BYTES, "float32"):
        return None
    changes: dict[str, Any] = {"output_dtype": tail.output_dtype}
    if node.elementwise or _is_scaled_bytes(node):
        changes["post_ops"] = node.post_ops + tail.post_ops
        if len(changes["post_ops"]) > MAX_POST_OPS or (node.convolution and "residual" in node.reads):
            return None
    elif not isinstance(desc, QuantisableDescriptor) or tail.post_ops or tail.output_dtype not in BYTES:
        return None
    changes |= {
        "tensor_scales": desc.tensor_scales + tail.tensor_scales,
        "zero_points": desc.zero_points + tail.zero_points,
    }
    reads, names = {**after.reads, **node.reads}, node.names + after.names
    return replace(node, op=node.layer.changed(**changes), reads=reads, writes=after.writes, names=names)


def with_one_scale(conv: Node) -> Node:
    """Fold a constant output scale into the accumulator's scale, as ONNX's QLinearConv does."""
    desc, reads = conv.layer.descriptor, dict(conv.reads)
    step = _number(reads.pop("output_scale", None))
    if not (_is_scaled_bytes(conv) and step and step > 0 and set(desc.post_ops) <= {_RELU}):
        return conv
    for role in ("scale", "bias") if desc.bias and desc.bias_dtype != "int32" else ("scale",):
        if (data := reads[role].data) is None:
            return conv
        reads[role] = constant(data.astype(np.float32) / np.float32(step), FLOAT32)
    return replace(conv, op=replace(desc, tensor_scales=()), reads=reads)


def with_sums(nodes: list[Node], results: Collection[Variable]) -> list[Node]:
    """Fuse each sum of two quantised tensors into the convolution that made one of them, keeping its rounding."""
    readers, places = count_readers(nodes, results), {node.output: place for place, node in enumerate(nodes)}
    found: list[Node | None] = list(nodes)
    for place, node in enumerate(nodes):
        if not node.elementwise or node.post_ops not in ((("add",),), (("add",), _RELU)):
            continue
        ways = [
            (role, other)
            for role, other in (("input", "residual"), ("residual", "input"))
            if node.reads[role] in places
        ]
        for role, other in sorted(ways, key=lambda way: -places[node.reads[way[0]]]):
            before = places[node.reads[role]]
            conv = found[before]
            if conv and readers[conv.output] == 1 and (joined := _with_sum(conv, node, role, other)):
                found[before], found[place] = None, joined
                break
    return [node for node in found if node]


def _with_sum(conv: Node, total: Node, role: str, other: str) -> Node | None:
    """Fuse the sum `total`, whose `role` is the convolution's result. Scales become relative to that result's."""
    desc, residual = conv.convolution, total.reads[other]
    if not (desc and _is_scaled_bytes(conv)) or desc.tensor_scales or desc.post_ops or desc.output_dtype not in BYTES:
        return None
    step, *scales = (_number(total.reads.get(f"{each}_scale")) for each in (role, other, "output"))
    written, read = (
        _number(each, absent=0) for each in (conv.reads.get("output_zero_point"), total.reads.get(f"{role}_zero_point"))
    )
    if None in (*scales, written) or written != read or not (step and step > 0):
        return None
    if (
        residual.shape != conv.output.shape
        or total.output.shape != residual.shape
        or total.output.element.name not in BYTES
        or residual.element.name not in (*BYTES, "float32")
    ):
        return None
    reads = {name: each for name, each in conv.reads.items() if name != "output_zero_point"} | {"residual": residual}
    for ours, theirs, scale in zip(("residual", "output"), (other, "output"), scales, strict=True):
        reads[f"{ours}_scale"] = constant([scale / step], FLOAT32)
        if f"{theirs}_zero_point" in total.reads:
            reads[f"{ours}_zero_point"] = total.reads[f"{theirs}_zero_point"]
    limits = np.iinfo(desc.output_dtype)
    desc = conv.layer.changed(
        post_ops=[("clamp", limits.min - written, limits.max - written), "round", *total.post_ops],
        output_dtype=total.output.element.name,
        residual_dtype=residual.element.name,
        tensor_scales=("residual", "output"),
        zero_points=[name.removesuffix("_zero_point") for name in reads if name.endswith("_zero_point")],
    )
    return replace(conv, op=desc, reads=reads, writes=total.writes, names=conv.names + total.names)


def pads_with_zero_point(conv: Node, fill: int) -> bool:
    return bool(_number(conv.reads.get("input_zero_point"), absent=0) == fill)


def _is_scaled_bytes(node: Node) -> bool:
    desc = node.convolution
    return desc is not None and desc.dtype in BYTES and desc.scaled


def _number(variable: Variable | None, absent: int | None = None) -> Any:
    """The value of a constant scalar, or None if it is not constant."""
    if variable is None:
        return absent
    return None if variable.data is None else variable.data.item()
