"""Normalisation and softmax."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.frontend.operands import checked_axis, is_constant, require_fixed, require_wide
from convplan.frontend.origins import made_by
from convplan.frontend.pools import reduced
from convplan.frontend.site import Site
from convplan.network.building.arithmetic import working_type
from convplan.network.building.graph import Value
from convplan.problem.companions.norm import NormDescriptor
from convplan.problem.companions.softmax import SoftmaxDescriptor


def norm(site: Site, x: Any, vectors: Mapping[str, Any], **keywords: Any) -> Value:
    """A `NormDescriptor` with these keywords. `vectors` are its per-channel operands by role; None omits one."""
    require_fixed(*x.shape[1:2])
    values = site.floats(x)
    operands: dict[str, Any] = {"scale": np.ones(x.shape[1]), "bias": np.zeros(x.shape[1])}
    for role, vector in vectors.items():
        if is_constant(vector):
            operands[role] = site.constant(vector).ravel()
        elif vector is not None:
            operands[role] = site.reshaped(site.floats(site.cast(vector, working_type(x))), x.shape[1:2])
    return site.add(NormDescriptor(x.shape, dtype=values.dtype, **keywords), input=values, **operands)


def layer_norm(site: Site, x: Any, axis: int, scale: Any, bias: Any, **keywords: Any) -> Any:
    """Normalise over `axis` and all later axes together. `scale` and `bias` are broadcast, and may be None."""
    fits_layer = all(each is None or each.shape == x.shape[axis:] for each in (scale, bias))
    rows = site.to_channels(site.reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), axis)
    y = norm(site, rows, {"scale": scale, "bias": bias} if fits_layer else {}, **keywords)
    y = site.reshaped(site.from_channels(y, axis), x.shape)
    for name, operand in {"mul": scale, "add": bias}.items():
        if operand is not None and not fits_layer:
            y = site.binary(name, y, operand)
    return y


def softmax(site: Site, x: Any, axis: int, log: bool = False) -> Any:
    axis = checked_axis(axis, len(x.shape))
    result = _softmax(site, site.floats(x), axis, log)
    return made_by(result, "softmax of rows", x) if axis == len(x.shape) - 1 and not log else result


def _softmax(site: Site, x: Value, axis: int, log: bool) -> Any:
    if not varies(x.shape[axis]):
        values = site.to_channels(x, axis)
        desc = SoftmaxDescriptor(values.shape, log=log, dtype=values.dtype)
        return site.from_channels(site.add(desc, input=values), axis)
    # The softmax layer works along the channels, whose number is compiled in. Reductions take any length.
    require_wide(x)
    shifted = site.binary("sub", x, reduced(site, x, [axis], "max"))
    powers = site.elementwise(shifted, "exp")
    total = reduced(site, powers, [axis], "sum")
    return site.binary("sub", shifted, site.elementwise(total, "log")) if log else site.binary("div", powers, total)
