"""A chain of post-ops in a routine, forwards and backwards."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.ir.recorder import Traced
from convplan.codegen.maths.postops import POST_OPS
from convplan.problem.descriptor import PostOps


class Gradients(NamedTuple):
    of_value: Traced
    of_residual: Traced | None


def forward(post_ops: PostOps, value: Traced, residual: Traced | None) -> Traced:
    for name, *numbers in post_ops:
        value = value.apply(name, *_residual_for(name, residual), numbers=numbers)
    return value


def backward(post_ops: PostOps, value: Traced, residual: Traced | None, gradient: Traced) -> Gradients:
    """`gradient` is that of the chain's result. The values within the chain are computed again."""
    of_residual = None
    for place in reversed(range(len(post_ops))):
        name, *numbers = post_ops[place]
        operands = [forward(post_ops[:place], value, residual), *_residual_for(name, residual)]
        if POST_OPS[name].uses_residual:
            share = gradient.apply(f"{name} residual gradient", *operands)
            of_residual = of_residual + share if of_residual else share
        gradient = gradient.apply(f"{name} gradient", *operands, numbers=numbers)
    return Gradients(gradient, of_residual)


def _residual_for(name: str, residual: Traced | None) -> list[Traced]:
    return [residual] if residual and POST_OPS[name].uses_residual else []
