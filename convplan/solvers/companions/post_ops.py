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
    for name, *numbers in post_ops:
        value = value.apply(name, *_residual_for(name, residual), numbers=numbers)
    return value


def backward(post_ops: PostOps, value: Recorded, residual: Recorded | None, gradient: Recorded) -> PostOpGradients:
    """The gradients through a chain, given `gradient`, that of its result. Values within the chain are recomputed."""
    of_residual = None
    for place in reversed(range(len(post_ops))):
        name, *numbers = post_ops[place]
        operands = [forward(post_ops[:place], value, residual), *_residual_for(name, residual)]
        if POST_OPS[name].uses_residual:
            share = gradient.apply(f"{name} residual gradient", *operands)
            of_residual = of_residual + share if of_residual else share
        gradient = gradient.apply(f"{name} gradient", *operands, numbers=numbers)
    return PostOpGradients(gradient, of_residual)


def _residual_for(name: str, residual: Recorded | None) -> list[Recorded]:
    return [residual] if residual and POST_OPS[name].uses_residual else []
