"""Attention, as an operator of its own and as models spell it out: two products with a softmax between them.

Each node of the long form is translated as usual. The second product then finds the others through their origins and
adds one layer for them all. The network drops the layers that nothing reads any more.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.frontend import logic
from convplan.frontend.operands import require, require_fixed
from convplan.frontend.origins import origin_of
from convplan.frontend.site import Site
from convplan.network.building.arithmetic import with_rank
from convplan.problem.companions.attention import MAX_HEAD, AttentionDescriptor

_MOST_STEPS = 12  # between the first product and the softmax


def attention(site: Site, query: Any, key: Any, value: Any, mask: Any = None, **keywords: Any) -> Any:
    """The operands are (batch, heads, length, channels). The keywords are those of an `AttentionDescriptor`."""
    require(all(len(each.shape) == 4 for each in (query, key, value)), "on (batch, heads, length, channels)")
    require_fixed(*(each.shape[axis] for each in (query, key, value) for axis in (1, 3)))
    require(key.shape[3] == query.shape[3] and key.shape[1] == value.shape[1], "where the heads' sizes agree")
    batch, heads, length, _ = query.shape
    given = {"input": query, "key": key, "value": value}
    operands = {role: _with_heads_joined(site, site.floats(each)) for role, each in given.items()}
    shapes, dtype = [each.shape for each in operands.values()], operands["input"].dtype
    if mask is not None:
        operands["mask"] = site.floats(site.cast(site.reshaped(mask, with_rank(mask.shape, 4)), dtype))
        keywords["mask_shape"] = operands["mask"].shape
    joined = site.add(AttentionDescriptor(*shapes, heads=heads, dtype=dtype, **keywords), **operands)
    return site.permuted(site.reshaped(joined, (batch, heads, value.shape[3], length)), (0, 1, 3, 2))


def _with_heads_joined(site: Site, x: Any) -> Any:
    batch, heads, length, channels = x.shape
    return site.reshaped(site.permuted(x, (0, 1, 3, 2)), (batch, heads * channels, length))


class _Scores(NamedTuple):
    """`scale * query @ key`, plus each of `masks`, or else replaced by the one mask where that is not zero."""

    query: Any
    key: Any  # transposed
    scale: float
    masks: tuple[Any, ...]
    stack: tuple[int, ...]  # the axes before the last two, as the masks see them
    mask_replaces: bool = False


def spelt_out(site: Site, weights: Any, values: Any) -> Any:
    """`weights @ values` as one layer if the weights are a softmax of scores, or else None. Their stacks are equal."""
    operator, operands, _ = origin_of(_before_restacking(weights))
    if nan_to_zero := operator == "NaN to zero":
        operator, operands, _ = origin_of(_before_restacking(operands[0]))
    scores = _scores(site, operands[0], _MOST_STEPS) if operator == "softmax of rows" else None
    if not scores or site.is_trained or not math.isfinite(scores.scale):
        return None
    head_sizes = scores.query.shape[-1], values.shape[-1]
    if varies(*head_sizes) or max(head_sizes) > MAX_HEAD:
        return None
    first_head = len(scores.stack) - bool(scores.stack and not varies(scores.stack[-1]))

    def in_heads(x: Any, stack: tuple[int, ...] = scores.stack) -> Any:
        return site.reshaped(x, (math.prod(stack[:first_head]), math.prod(stack[first_head:]), *x.shape[-2:]))

    mask = None
    if scores.masks:
        mask = functools.reduce(functools.partial(site.binary, "add"), scores.masks)
        shape = with_rank(mask.shape, len(scores.stack) + 2)
        if set(shape[:first_head]) - {1}:  # the layer's batch is one axis, which is whole or broadcast
            shape = (*scores.stack[:first_head], *shape[first_head:])
        mask = in_heads(site.expanded(mask, shape), shape[:-2])
    query, key = in_heads(scores.query), site.permuted(in_heads(scores.key), (0, 1, 3, 2))
    keywords = {"scale": scores.scale, "mask_replaces": scores.mask_replaces, "nan_to_zero": nan_to_zero}
    result = attention(site, query, key, in_heads(values), mask, all_masked="nan", **keywords)
    return site.reshaped(result, (*weights.shape[:-1], values.shape[-1]))


def _scores(site: Site, x: Any, steps: int) -> _Scores | None:
    x = _before_restacking(x)
    operator, operands, _ = origin_of(x)
    if operator == "product":
        (query, first), (key, second) = map(_unscaled, operands)
        return _Scores(query, key, first * second, (), query.shape[:-2])
    if not steps:
        return None
    if (scaling := _scaling(x)) and (found := _scores(site, scaling[0], steps - 1)) and not found.masks:
        return found._replace(scale=found.scale * scaling[1])
    if operator == "add":
        for inner, mask in (operands, operands[::-1]):
            is_whole = getattr(inner, "shape", None) == x.shape and getattr(mask, "shape", ())
            found = _scores(site, inner, steps - 1) if is_whole else None
            if found and not found.mask_replaces and (not found.masks or found.stack == x.shape[:-2]):
                return found._replace(masks=(*found.masks, mask), stack=x.shape[:-2])
    if operator == "filled":
        inner, condition, fills_if, number = operands
        if condition.shape and (found := _scores(site, inner, steps - 1)) and not found.masks:
            mask = logic.only_where(site, condition, fills_if, number)
            return found._replace(masks=(mask,), stack=x.shape[:-2], mask_replaces=True)
    return None


def _unscaled(x: Any) -> tuple[Any, float]:
    """A tensor and a number whose product is `x`, perhaps with its stack in other axes."""
    x = _before_restacking(x)
    return _scaling(x) or (x, 1.0)


def _scaling(x: Any) -> tuple[Any, float] | None:
    """The tensor and the factor, if `x` is a tensor times a number or divided by one."""
    operator, operands, _ = origin_of(x)
    for tensor, number in {"mul": (operands, operands[::-1]), "div": (operands,)}.get(operator, ()):
        is_number = isinstance(number, np.ndarray) and number.size == 1 and number.item() != 0
        if is_number and tensor.shape == x.shape:
            return tensor, float(number.item()) ** (1 if operator == "mul" else -1)
    return None


def _before_restacking(x: Any) -> Any:
    """`x` before any reshapes that left its matrices as they were."""
    while (origin := origin_of(x)).operator == "reshape" and origin.operands[0].shape[-2:] == x.shape[-2:]:
        (x,) = origin.operands
    return x
