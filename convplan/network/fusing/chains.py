"""Rewrites an elementwise layer so that it reads no residual. Any number of such layers can then become one chain."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from convplan.codegen.maths.postops import POST_OPS
from convplan.network.building.arithmetic import WITH_NUMBER, with_one_number
from convplan.network.building.nodes import Node, Variable
from convplan.problem.descriptor import MAX_POST_OPS, PostOps

_WITH_KEPT = {"add": "plus_kept", "mul": "times_kept"}


def number_in(variable: Variable) -> float | None:
    """The one number that a constant repeats. None if there is none, or if a post-op could not hold it."""
    data = variable.data
    if (
        data is None
        or not data.size
        or any(size > 1 and stride for size, stride in zip(data.shape, data.strides, strict=True))
    ):
        return None
    number = float(data.flat[:1].astype(variable.element.dtype).item())
    return number if np.isfinite(number) and (number or not np.signbit(number)) else None


def with_number(node: Node) -> Node:
    """If the residual is one constant number, write that into the post-ops."""
    residual = node.reads.get("residual")
    if not residual or (number := number_in(residual)) is None or not _can_drop_residual(node, WITH_NUMBER):
        return node
    if residual.element.name == "float64" != node.input.element.name:
        return node
    post_ops = [
        with_one_number(name, number) if name in WITH_NUMBER else (name, *numbers) for name, *numbers in node.post_ops
    ]
    return _without_residual(node, tuple(each for each in post_ops if each not in (("times", 1), ("divided_by", 1))))


def with_kept_input(node: Node) -> Node | None:
    """If the residual is the input itself, as in `x * sigmoid(x)`, keep that in a register instead."""
    if node.reads.get("residual") is not node.input or not _can_drop_residual(node, _WITH_KEPT):
        return None
    if ("keep",) in node.post_ops or len(node.post_ops) == MAX_POST_OPS:
        return None
    post_ops = [(_WITH_KEPT.get(name, name), *numbers) for name, *numbers in node.post_ops]
    return _without_residual(node, (("keep",), *post_ops))


def joined_post_ops(first: PostOps, second: PostOps) -> PostOps:
    """One chain after another. A division is slow, so a product that follows it takes its place."""
    if first and second and (first[-1][0], second[0][0]) == ("divided_by", "times") and first[-1][1]:
        factor, limits = second[0][1] / first[-1][1], np.finfo(np.float32)
        if float(limits.smallest_normal) < abs(factor) < float(limits.max):
            return (*first[:-1], ("times", factor), *second[1:])
    return first + second


def _can_drop_residual(node: Node, others: dict[str, str]) -> bool:
    desc = node.elementwise
    if not desc or desc.tensor_scales or desc.zero_points:
        return False
    is_float = node.input.element.is_float and node.reads["residual"].element.is_float
    return is_float and all(name in others for name, *_ in node.post_ops if POST_OPS[name].uses_residual)


def _without_residual(node: Node, post_ops: PostOps) -> Node:
    desc = node.layer.changed(post_ops=post_ops, residual_shape=None, residual_dtype=None, residual_layout=None)
    return replace(node, op=desc, reads={role: each for role, each in node.reads.items() if role != "residual"})
