"""ATen's comparisons, logic and selection, as operators of `frontend/logic.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from convplan.frontend import logic
from convplan.frontend.operands import FLOATS, Truth, require, require_wide
from convplan.frontend.site import Site
from convplan.layouts.elements import element
from convplan.network.building.graph import Value

aten = torch.ops.aten


def number_like(dtype: str, number: float) -> Any:
    require(dtype in FLOATS, "on floats")
    with np.errstate(over="ignore"):
        rounded = np.asarray(float(number), element(dtype).dtype)
    require(np.isfinite(rounded) or not math.isfinite(number), "with a number that its type can hold")
    return rounded


def _compared(comparison: Callable[..., Truth], site: Site, x: Any, other: Any) -> Truth:
    if isinstance(other, int | float):
        x = site.ones_and_zeros(x) if isinstance(x, Truth) else x
        require_wide(x)  # PyTorch's versions differ in how they round the number to a narrow type
        other = number_like(str(x.dtype), other)
    return comparison(site, x, other)


def _masked_fill(site: Site, x: Value, mask: Truth, fill: Any) -> Value:
    return logic.where(site, mask, number_like(str(x.dtype), fill) if isinstance(fill, int | float) else fill, x)


_COMPARISONS: dict[str, Callable[..., Truth]] = {
    "eq": logic.equal,
    "ne": logic.not_equal,
    "lt": logic.less,
    "le": logic.at_most,
    "gt": logic.greater,
    "ge": logic.at_least,
}
SELECTIONS = {
    aten.where.self: logic.where,
    aten.masked_fill.Scalar: _masked_fill,
    aten.masked_fill.Tensor: _masked_fill,
}
LOGIC: dict[Any, Callable[..., Any]] = {aten.isnan.default: logic.is_nan, **SELECTIONS}
for _name, _comparison in _COMPARISONS.items():
    LOGIC |= dict.fromkeys(
        (getattr(aten, _name).Scalar, getattr(aten, _name).Tensor), functools.partial(_compared, _comparison)
    )
for _name, _function in {"and": logic.both, "or": logic.either, "xor": logic.only_one}.items():
    LOGIC |= dict.fromkeys(
        (getattr(aten, f"logical_{_name}").default, getattr(aten, f"bitwise_{_name}").Tensor), _function
    )
LOGIC |= dict.fromkeys((aten.logical_not.default, aten.bitwise_not.default), logic.negated)
