"""The element-wise operations that can end a layer, on f32 or f64 values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from convplan.codegen.maths import elementary, gradients
from convplan.codegen.maths.arithmetic import N
from convplan.codegen.maths.casts import at_least, clamp, rint


@dataclass(frozen=True)
class PostOp:
    function: Callable[..., Any]
    gradient: Callable[..., Any]
    residual_gradient: Callable[..., Any] | None = None
    parameters: tuple[str, ...] = ()  # the names of its numbers
    light: bool = False  # a few instructions, so it can be unrolled over a whole register tile
    uses_kept: bool = False  # its second operand is the value at the latest "keep", in the place of the residual

    @property
    def uses_residual(self) -> bool:
        return self.residual_gradient is not None and not self.uses_kept

    @property
    def is_clamp(self) -> bool:
        return self.function is clamp

    def apply(self, value: N, *operands: N | float) -> N:
        """Apply the post-op. `operands` is its second operand if it has one, and otherwise its numbers."""
        result: N = self.function(value, *operands)
        return result


def _relu(x: N) -> N:
    return at_least(x, 0.0)


def _leaky_relu(x: N, slope: N | float) -> N:
    return (x < 0.0).select(x * slope, x)


def _elu(x: N, alpha: float) -> N:
    return (x < 0.0).select(elementary.expm1_of_negative(x) * alpha, x)


def _hardsigmoid(x: N) -> N:
    # Six times the rounded sixth is exactly 1 in both precisions.
    return clamp(x + 3.0, 0.0, 6.0) * (1 / 6)


def _hardswish(x: N) -> N:
    return x * _hardsigmoid(x)


def _maximum(x: N, residual: N) -> N:
    """The maximum, or NaN if either operand is NaN."""
    return x.ne(x).select(x, (x > residual).select(x, residual))


def _minimum(x: N, residual: N) -> N:
    """The minimum, or NaN if either operand is NaN."""
    return x.ne(x).select(x, (x < residual).select(x, residual))


def _comparison(holds: Callable[[Any, Any], Any]) -> PostOp:
    """A post-op that gives 1 or 0."""
    return PostOp(lambda x, y: holds(x, y).select(x.constant(1.0), 0.0), gradients.none, gradients.none, light=True)


def _select(x: N, residual: N) -> N:
    """The other value is minus zero, since adding that changes no number."""
    return x.ne(0.0).select(residual, -0.0)


POST_OPS: dict[str, PostOp] = {
    "relu": PostOp(_relu, gradients.relu, light=True),
    "clamp": PostOp(clamp, gradients.clamp, parameters=("lo", "hi"), light=True),
    "hardtanh": PostOp(clamp, gradients.hardtanh, parameters=("lo", "hi"), light=True),  # no slope at its bounds
    "leaky_relu": PostOp(_leaky_relu, gradients.leaky_relu, parameters=("slope",), light=True),
    "elu": PostOp(_elu, gradients.elu, parameters=("alpha",)),
    "gelu": PostOp(elementary.gelu, gradients.gelu),
    "gelu_coarse": PostOp(elementary.gelu_coarse, gradients.gelu),
    "gelu_tanh": PostOp(elementary.gelu_tanh, gradients.gelu_tanh),
    "erf": PostOp(elementary.erf, gradients.erf),
    "silu": PostOp(elementary.silu, gradients.silu),
    "sigmoid": PostOp(elementary.sigmoid, gradients.sigmoid),
    "softplus": PostOp(elementary.softplus, gradients.softplus),
    "tanh": PostOp(elementary.tanh, gradients.tanh),
    "hardsigmoid": PostOp(_hardsigmoid, gradients.hardsigmoid, light=True),
    "hardswish": PostOp(_hardswish, gradients.hardswish, light=True),
    "abs": PostOp(abs, gradients.absolute, light=True),
    "neg": PostOp(operator.neg, gradients.negated, light=True),
    "round": PostOp(rint, gradients.none, light=True),
    "square": PostOp(lambda x: x * x, gradients.square, light=True),
    "sqrt": PostOp(lambda x: x.sqrt(), gradients.sqrt, light=True),
    "rsqrt": PostOp(lambda x: x.constant(1.0) / x.sqrt(), gradients.rsqrt, light=True),
    "exp": PostOp(elementary.exp, gradients.exp),
    "log": PostOp(elementary.log, gradients.log),
    "sin": PostOp(elementary.sin, gradients.sin),
    "cos": PostOp(elementary.cos, gradients.cos),
    "add": PostOp(operator.add, gradients.unchanged, gradients.unchanged, light=True),
    "sub": PostOp(operator.sub, gradients.unchanged, gradients.negated, light=True),
    "mul": PostOp(operator.mul, gradients.times_residual, gradients.times_value, light=True),
    "div": PostOp(operator.truediv, gradients.of_dividend, gradients.of_divisor, light=True),
    "prelu": PostOp(_leaky_relu, gradients.leaky_relu, gradients.of_slope, light=True),
    "max": PostOp(_maximum, gradients.unless_less, gradients.unless_greater, light=True),
    "min": PostOp(_minimum, gradients.unless_greater, gradients.unless_less, light=True),
    "equal_to": _comparison(lambda x, y: x.eq(y)),
    "less_than": _comparison(operator.lt),
    "greater_than": _comparison(operator.gt),
    "selects": PostOp(_select, gradients.none, gradients.if_selected, light=True),
    "plus": PostOp(operator.add, gradients.unchanged, parameters=("number",), light=True),
    "times": PostOp(operator.mul, gradients.times_residual, parameters=("number",), light=True),
    "divided_by": PostOp(operator.truediv, gradients.of_dividend, parameters=("number",), light=True),
    "keep": PostOp(lambda x: x, gradients.unchanged, light=True),
    "plus_kept": PostOp(operator.add, gradients.unchanged, gradients.unchanged, light=True, uses_kept=True),
    "times_kept": PostOp(operator.mul, gradients.times_residual, gradients.times_value, light=True, uses_kept=True),
}
