"""The element-wise operations that can follow a convolution, on f32 or f64 values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from convplan.codegen import elementary
from convplan.codegen.arithmetic import Number
from convplan.codegen.casts import at_least, clamp

N = TypeVar("N", bound=Number)


@dataclass(frozen=True)
class PostOp:
    function: Callable[..., Any]
    parameters: tuple[str, ...] = ()  # the names of its numbers
    uses_residual: bool = False
    light: bool = False  # a few instructions, so it can be unrolled over a whole register tile

    def apply(self, value: N, *operands: N | float) -> N:
        """`operands` is the residual if this operation uses it, and otherwise its numbers."""
        result: N = self.function(value, *operands)
        return result


def _relu(x: N) -> N:
    return at_least(x, 0.0)


def _leaky_relu(x: N, slope: float) -> N:
    return (x < 0.0).select(x * slope, x)


def _elu(x: N, alpha: float) -> N:
    return (x < 0.0).select(elementary.expm1_of_negative(x) * alpha, x)


def _hardswish(x: N) -> N:
    # Six times the rounded sixth is exactly 1 in both precisions, so large values pass unchanged.
    return x * (clamp(x + 3.0, 0.0, 6.0) * (1 / 6))


def _maximum(x: N, residual: N) -> N:
    """NaN if either is NaN."""
    return x.ne(x).select(x, (x > residual).select(x, residual))


def _minimum(x: N, residual: N) -> N:
    """NaN if either is NaN."""
    return x.ne(x).select(x, (x < residual).select(x, residual))


POST_OPS: dict[str, PostOp] = {
    "relu": PostOp(_relu, light=True),
    "clamp": PostOp(clamp, ("lo", "hi"), light=True),
    "leaky_relu": PostOp(_leaky_relu, ("slope",), light=True),
    "elu": PostOp(_elu, ("alpha",)),
    "gelu": PostOp(elementary.gelu),
    "gelu_tanh": PostOp(elementary.gelu_tanh),
    "silu": PostOp(elementary.silu),
    "sigmoid": PostOp(elementary.sigmoid),
    "tanh": PostOp(elementary.tanh),
    "hardswish": PostOp(_hardswish, light=True),
    "abs": PostOp(abs, light=True),
    "neg": PostOp(operator.neg, light=True),
    "square": PostOp(lambda x: x * x, light=True),
    "sqrt": PostOp(lambda x: x.sqrt(), light=True),
    "rsqrt": PostOp(lambda x: x.constant(1.0) / x.sqrt(), light=True),
    "exp": PostOp(elementary.exp),
    "log": PostOp(elementary.log),
    "sin": PostOp(elementary.sin),
    "cos": PostOp(elementary.cos),
    "add": PostOp(operator.add, uses_residual=True, light=True),
    "sub": PostOp(operator.sub, uses_residual=True, light=True),
    "mul": PostOp(operator.mul, uses_residual=True, light=True),
    "div": PostOp(operator.truediv, uses_residual=True, light=True),
    "max": PostOp(_maximum, uses_residual=True, light=True),
    "min": PostOp(_minimum, uses_residual=True, light=True),
}
