"""Checks of what callers pass. Each returns the plain value, or raises an error that names the argument."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

from convplan.layouts.errors import DescriptorError, shown

MAX_EXTENT = 2**40
_LONGEST_RANGE = 1000  # a longer `range` is refused: it is free to make, but walking it could take for ever


def whole_number(value: Any, argument: str, least: int = -MAX_EXTENT, most: int = MAX_EXTENT) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        raise DescriptorError(f"{argument} has {shown(value)}; use an integer from {least} to {most}")
    return number


def is_number(value: Any) -> bool:
    """Whether `value` is a real number that a float can hold. Infinities count, and NaN does not."""
    try:
        return isinstance(value, numbers.Real) and not math.isnan(value)
    except OverflowError:
        return False


def is_sequence(value: Any) -> bool:
    """Whether `value` lists several values, as a tuple or an array does and a string does not."""
    if isinstance(value, range):
        return not value[_LONGEST_RANGE:]  # `len` would overflow on a huge one
    if isinstance(value, str | bytes | type):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def sizes(shape: Any) -> tuple[int, ...]:
    if not is_sequence(shape):
        raise DescriptorError(f"shape={shown(shape)} must be a sequence of sizes")
    return tuple(whole_number(size, "shape", 0) for size in shape)


def per_axis(value: Any, argument: str, rank: int, least: int, most: int = MAX_EXTENT) -> tuple[int, ...]:
    """An integer for each spatial axis, given either one for all axes or a sequence."""
    values = value if is_sequence(value) else [value] * rank
    if len(values) != rank:
        raise DescriptorError(
            f"{argument}={shown(value)} has {len(values)} entries; give an int, or {rank}: one per axis"
        )
    return tuple(whole_number(item, argument, least, most) for item in values)


def flag(value: Any, argument: str) -> bool:
    if is_sequence(value) or value not in (False, True):
        raise DescriptorError(f"{argument} must be True or False, not {type(value).__name__} {shown(value)}")
    return bool(value)


def one_of(value: Any, argument: str, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise DescriptorError(f"{argument}={shown(value)} is not known; use one of {', '.join(allowed)}")
    return value


def some_of(values: Any, argument: str, allowed: Sequence[str]) -> tuple[str, ...]:
    """The chosen names, in the order of `allowed`, given either one name or a collection."""
    listed = values if is_sequence(values) or isinstance(values, set | frozenset) else [values]
    chosen = {one_of(value, argument, allowed) for value in listed}
    return tuple(name for name in allowed if name in chosen)
