"""Remembers which operator made a value, so that a later one can recognise a pattern in either front end."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, TypeVar

from convplan.network.building.graph import Value

T = TypeVar("T")


class Origin(NamedTuple):
    operator: str
    operands: tuple[Any, ...] = ()


_origins: weakref.WeakKeyDictionary[Value, Origin] = weakref.WeakKeyDictionary()


def made_by(result: T, operator: str, *operands: Any) -> T:
    """Return `result`, having noted its origin. Only operands are kept, never the result, so that it can die."""
    if isinstance(result, Value) and not any(result is each for each in operands):
        _origins[result] = Origin(operator, operands)
    return result


def origin_of(x: Any) -> Origin:
    return _origins.get(x, Origin("")) if isinstance(x, Value) else Origin("")
