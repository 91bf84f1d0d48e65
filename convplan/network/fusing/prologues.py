"""Fuses into a convolution what comes before it: a batch norm or a per-channel gate, and activations."""

from __future__ import annotations

import math
from dataclasses import fields, replace

from convplan.codegen.ir.sizes import typical
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Node, Variable
from convplan.network.fusing.affine import Affine
from convplan.problem.descriptor import PostOps
from convplan.problem.prologue import ConvWithPrologue, Prologue, keeps_zero

_FEWEST_CHANNELS = 16  # narrower layers have solvers of their own, which take no prologue
_MOST_PADDED = 1.75  # times the input. The copy includes the padding, which a layer that reads in place skips


def with_prologue(before: Node, conv: Node, builder: Builder) -> Node | None:
    """The fused node, or None. `conv` is the only reader of the output of `before`."""
    desc = conv.layer.descriptor
    if before.rearrangement or not desc.stride or min(desc.input_shape[1], desc.output_shape[1]) < _FEWEST_CHANNELS:
        return None
    padded = math.prod(size + sum(pads) for size, pads in zip(desc.input_shape[2:], desc.padding, strict=True))
    if typical(padded) > _MOST_PADDED * typical(math.prod(desc.input_shape[2:])):
        return None
    types = {desc.dtype, *(each.element.name for each in before.reads.values())}
    if types not in ({"float32"}, {"float64"}):
        return None
    parts = _operands_and_activations(before, builder)
    if parts is None:
        return None
    operands, activations = parts
    shape = operands["input_scale"].shape if operands else (1, desc.input_shape[1])
    prologue = Prologue(tuple(operands), (shape[0], shape[1]), activations)
    joined = ConvWithPrologue(prologue=prologue, **{each.name: getattr(desc, each.name) for each in fields(desc)})
    reads = {**conv.reads, **operands, "input": before.input}
    return replace(conv, op=joined, reads=reads, names=before.names + conv.names, multiplies=conv.input)


def _operands_and_activations(node: Node, builder: Builder) -> tuple[dict[str, Variable], PostOps] | None:
    post_ops = node.post_ops
    if node.norm and node.norm.statistics == "running" and all(map(keeps_zero, post_ops)):
        affine = Affine(node.input.shape[1], node.input.element, {}, builder)
        affine.normalise(node)
        return {f"input_{role}": affine.rows[role] for role in ("scale", "bias")}, post_ops
    if not node.elementwise or node.layer.tensor_scales:
        return None
    if all(map(keeps_zero, post_ops)):
        return {}, post_ops
    if post_ops[0] == ("mul",) and all(map(keeps_zero, post_ops[1:])):
        gate = node.reads["residual"]
        if gate.shape[1] == node.input.shape[1] and math.prod(gate.shape[2:]) == 1:
            return {"input_scale": builder.reshape(gate, gate.shape[:2])}, post_ops[1:]
    return None
