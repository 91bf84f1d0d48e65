"""A chain of post-ops in a routine, forwards and backwards."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.ir.recorder import Recorded
from convplan.codegen.maths.postops import POST_OPS
from convplan.problem.descriptor import PostOps


class PostOpGradients(NamedTuple):
    of_value: Recorded
    of_residual: Recorded | None


def forward(post_ops: PostOps, value: Recorded, residual: Recorded | None) -> Recorded:
    return _traced(post_ops, value, residual)[0]


def backward(post_ops: PostOps, value: Recorded, residual: Recorded | None, gradient: Recorded) -> PostOpGradients:
    """The gradients through a chain, given `gradient`, that of its result. Values within the chain are recomputed."""
    of_residual = of_kept = None
    for (name, *numbers), operands in zip(post_ops[::-1], _traced(post_ops, value, residual)[1][::-1], strict=True):
        if POST_OPS[name].uses_residual:
            of_residual = _sum(of_residual, gradient.apply(f"{name} residual gradient", *operands))
        elif POST_OPS[name].uses_kept:
            of_kept = _sum(of_kept, gradient.apply(f"{name} residual gradient", *operands))
        elif name == "keep":
            gradient, of_kept = _sum(of_kept, gradient), None
        gradient = gradient.apply(f"{name} gradient", *operands, numbers=numbers)
    return PostOpGradients(gradient, of_residual)


def _traced(post_ops: PostOps, value: Recorded, residual: Recorded | None) -> tuple[Recorded, list[list[Recorded]]]:
    """The result of a chain, and the operands of each of its post-ops."""
    kept, operands = value, []
    for name, *numbers in post_ops:
        kept = value if name == "keep" else kept
        second = kept if POST_OPS[name].uses_kept else residual if POST_OPS[name].uses_residual else None
        operands.append([value, second] if second else [value])
        value = value.apply(name, *operands[-1][1:], numbers=numbers)
    return value, operands


def _sum(total: Recorded | None, term: Recorded) -> Recorded:
    return total + term if total else term
