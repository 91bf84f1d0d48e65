"""Comparisons, logic and selection. In a network a tensor of booleans is a `Truth`, which holds ones and zeros."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from convplan.frontend.operands import FLOATS, Truth, require
from convplan.frontend.origins import made_by
from convplan.frontend.site import Site
from convplan.memory.arrays import Array
from convplan.network.building.arithmetic import broadcast_shape
from convplan.network.building.graph import Value

_NOT = "neg", ("plus", 1)  # the post-ops that swap ones and zeros


def _compared(post_op: str, site: Site, first: Any, second: Any) -> Truth:
    require(str(first.dtype) in FLOATS and str(first.dtype) == str(second.dtype), "on floats")
    return Truth(site.cast(site.binary(post_op, first, second), "float32"))


def _combined(post_op: str, site: Site, first: Any, second: Any) -> Truth:
    return Truth(site.binary(post_op, site.ones_and_zeros(first), site.ones_and_zeros(second)))


def _or_equal(post_op: str, site: Site, first: Any, second: Any) -> Truth:
    return either(site, _compared(post_op, site, first, second), equal(site, first, second))


both = functools.partial(_combined, "min")
either = functools.partial(_combined, "max")
less = functools.partial(_compared, "less_than")
greater = functools.partial(_compared, "greater_than")
at_most = functools.partial(_or_equal, "less_than")
at_least = functools.partial(_or_equal, "greater_than")


def negated(site: Site, x: Any) -> Truth:
    return Truth(site.elementwise(site.ones_and_zeros(x), *_NOT))


def equal(site: Site, first: Any, second: Any) -> Truth:
    return (_combined if first.dtype == bool else _compared)("equal_to", site, first, second)


def not_equal(site: Site, first: Any, second: Any) -> Truth:
    return negated(site, equal(site, first, second))


def only_one(site: Site, first: Any, second: Any) -> Truth:
    return negated(site, _combined("equal_to", site, first, second))


def is_nan(site: Site, x: Any) -> Truth:
    return not_equal(site, x, x)._replace(is_nan_of=x)


def where(site: Site, condition: Any, if_true: Any, if_false: Any) -> Value:
    require(str(if_true.dtype) in FLOATS and str(if_true.dtype) == str(if_false.dtype), "on floats")
    shape = functools.reduce(broadcast_shape, (each.shape for each in (condition, if_true, if_false)))
    holds = site.expanded(site.cast(site.ones_and_zeros(condition), site.floats(if_true).dtype), shape)
    first = site.elementwise(holds, "selects", residual=if_true)
    result = site.binary("add", first, site.elementwise(holds, *_NOT, "selects", residual=if_false))
    is_zero = isinstance(if_true, np.ndarray) and if_true.size == 1 and not if_true.any()
    if is_zero and isinstance(condition, Truth) and condition.is_nan_of is if_false and shape == if_false.shape:
        return made_by(result, "NaN to zero", if_false)
    for fills_if, number, other in ((True, if_true, if_false), (False, if_false, if_true)):
        is_number = isinstance(number, np.ndarray) and number.size == 1 and number.dtype != np.float64
        if is_number and number.any() and other.shape == shape:
            return made_by(result, "filled", other, condition, fills_if, number.reshape(()))
    return result


def as_bytes(site: Site, x: Any) -> Value:
    """Booleans as they lie in an array."""
    return site.tensor(site.cast(site.ones_and_zeros(x), "uint8"))


def only_where(site: Site, condition: Any, holds: bool, number: Array) -> Value:
    """A float32 mask for attention: `number` where the condition is as `holds` says, and otherwise zero."""
    ones = site.floats(site.ones_and_zeros(condition))
    return site.elementwise(ones, *() if holds else _NOT, "selects", residual=number.astype(np.float32))
