"""Activations and arithmetic. Those that are not a single post-op are composed here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convplan.frontend.operands import require
from convplan.frontend.site import Site
from convplan.network.building.arithmetic import working_type
from convplan.network.building.graph import Value

_POWERS = {1: (), 2: ("square",), 4: ("square", "square"), 0.5: ("sqrt",), -0.5: ("rsqrt",)}


def unary(post_op: str) -> Callable[[Site, Any], Value]:
    """The operator that is this post-op, such as "relu"."""
    return lambda site, x: site.elementwise(x, post_op)


def binary(post_op: str) -> Callable[[Site, Any, Any], Value]:
    """The operator that is this post-op of two operands, such as "add"."""
    return lambda site, first, second: site.binary(post_op, first, second)


def scaled(site: Site, x: Any, factor: float) -> Any:
    return x if factor == 1 else site.binary("mul", x, factor)


def reciprocal(site: Site, x: Any) -> Value:
    return site.binary("div", 1, x)


def power(site: Site, x: Any, exponent: float) -> Value:
    if exponent == 3:
        return site.binary("mul", site.elementwise(x, "square"), x)
    require(exponent in _POWERS, "with an exponent of 1 to 4, or for roots")
    return site.elementwise(x, *_POWERS[exponent])


def clamp(site: Site, x: Any, low: float | None = None, high: float | None = None, *, post_op: str = "clamp") -> Value:
    """If the bounds cross, `high` wins. With "hardtanh" as `post_op`, no gradient passes at the bounds."""
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return site.elementwise(x, (post_op, min(low, high), high))


def elu(site: Site, x: Any, alpha: float = 1, scale: float = 1) -> Any:
    return scaled(site, site.elementwise(x, ("elu", alpha)), scale)


def celu(site: Site, x: Any, alpha: float = 1) -> Any:
    require(alpha > 0, "with a positive alpha")
    return elu(site, site.binary("div", x, alpha), scale=alpha)


def hard_sigmoid(site: Site, x: Any, slope: float, offset: float) -> Value:
    return clamp(site, site.binary("add", scaled(site, x, slope), offset), 0, 1)


def gelu(site: Site, x: Any, *, approximate: str = "none") -> Value:
    return site.elementwise(x, {"none": "gelu_coarse", "tanh": "gelu_tanh"}[approximate])


def swish(site: Site, x: Any, *, alpha: float = 1) -> Value:
    if alpha == 1:
        return site.elementwise(x, "silu")
    return site.binary("mul", site.elementwise(scaled(site, x, alpha), "sigmoid"), x)


def mish(site: Site, x: Any) -> Value:
    return site.binary("mul", site.elementwise(x, "softplus", "tanh"), x)


def softsign(site: Site, x: Any) -> Value:
    return site.binary("div", x, site.binary("add", site.elementwise(x, "abs"), 1))


def softplus(site: Site, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` exceeds `threshold`."""
    is_smooth = threshold > -math.log(np.finfo(working_type(x)).eps)  # the two forms then differ by less than rounding
    if is_smooth and beta == 1:
        return site.elementwise(x, "softplus")
    z = scaled(site, site.cast(x, working_type(x)), beta)
    if is_smooth:
        y = site.elementwise(z, "softplus")
    else:  # each form is clamped, so that it is finite where the mask turns it off
        is_linear = site.binary("greater_than", z, threshold)
        linear = site.elementwise(z, ("clamp", threshold, math.inf), "mul", residual=is_linear)
        curved = site.elementwise(z, ("clamp", -math.inf, threshold), "softplus")
        y = site.binary("add", linear, site.binary("mul", curved, site.binary("sub", 1, is_linear)))
    return site.cast(y if beta == 1 else site.binary("div", y, beta), str(x.dtype))
