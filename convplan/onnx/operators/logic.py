"""Comparisons, logic and Where. In a network a tensor of booleans is a `Truth`, which holds ones and zeros."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from convplan.frontend.operands import FLOATS, broadcast_shape, require
from convplan.frontend.origins import made_by
from convplan.network.building.graph import Value
from convplan.onnx.translating.operands import Truth
from convplan.onnx.translating.site import TRANSLATIONS, OnnxSite, translates

NOT = "neg", ("plus", 1)  # the post-ops that swap ones and zeros


def _compared(post_op: str, site: OnnxSite, first: Any, second: Any) -> Truth:
    require(str(first.dtype) in FLOATS and str(first.dtype) == str(second.dtype), "on floats")
    return Truth(site.cast(site.binary(post_op, first, second), "float32"))


def _combined(post_op: str, site: OnnxSite, first: Any, second: Any) -> Truth:
    return Truth(site.binary(post_op, site.ones_and_zeros(first), site.ones_and_zeros(second)))


def _or_equal(post_op: str, site: OnnxSite, first: Any, second: Any) -> Truth:
    return _combined("max", site, _compared(post_op, site, first, second), _compared("equal_to", site, first, second))


@translates("Not")
def negated(site: OnnxSite, x: Any) -> Truth:
    return Truth(site.elementwise(site.ones_and_zeros(x), *NOT))


@translates("Equal")
def equal(site: OnnxSite, first: Any, second: Any) -> Truth:
    return (_combined if first.dtype == bool else _compared)("equal_to", site, first, second)


@translates("IsNaN")
def _is_nan(site: OnnxSite, x: Any) -> Truth:
    return negated(site, equal(site, x, x))._replace(is_nan_of=x)


@translates("Where")
def _where(site: OnnxSite, condition: Any, if_true: Any, if_false: Any) -> Value:
    require(str(if_true.dtype) in FLOATS and str(if_true.dtype) == str(if_false.dtype), "on floats")
    shape = functools.reduce(broadcast_shape, (each.shape for each in (condition, if_true, if_false)))
    holds = site.expanded(site.cast(site.ones_and_zeros(condition), site.floats(if_true).dtype), shape)
    first = site.elementwise(holds, "selects", residual=if_true)
    result = site.binary("add", first, site.elementwise(holds, *NOT, "selects", residual=if_false))
    is_zero = isinstance(if_true, np.ndarray) and if_true.size == 1 and not if_true.any()
    if is_zero and isinstance(condition, Truth) and condition.is_nan_of is if_false and shape == if_false.shape:
        return made_by(result, "NaN to zero", if_false)
    return result


TRANSLATIONS |= {
    "And": functools.partial(_combined, "min"),
    "Or": functools.partial(_combined, "max"),
    "Xor": lambda site, first, second: negated(site, equal(site, first, second)),
    "Less": functools.partial(_compared, "less_than"),
    "Greater": functools.partial(_compared, "greater_than"),
    "LessOrEqual": functools.partial(_or_equal, "less_than"),
    "GreaterOrEqual": functools.partial(_or_equal, "greater_than"),
}
