"""Remembers which operator made a value, so that a later one can recognise a pattern in either front end."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, TypeVar

from convplan.network.building.graph import Value

T = TypeVar("T")
_MOST_DEPTH = 100  # far more than a pattern has. Freeing a longer chain would nest too many calls


class Origin(NamedTuple):
    operator: str
    operands: tuple[Any, ...] = ()
    depth: int = 0  # the origins in the longest chain that ends here


_origins: weakref.WeakKeyDictionary[Value, Origin] = weakref.WeakKeyDictionary()


def made_by(result: T, operator: str, *operands: Any) -> T:
    """Return `result`, having noted its origin. Only operands are kept, never the result, so that it can die."""
    depth = 1 + max(origin_of(each).depth for each in operands)
    if isinstance(result, Value) and depth <= _MOST_DEPTH and not any(result is each for each in operands):
        _origins[result] = Origin(operator, operands, depth)
    return result


def origin_of(x: Any) -> Origin:
    return _origins.get(x, Origin("")) if isinstance(x, Value) else Origin("")
