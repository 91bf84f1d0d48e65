"""Keeps what a front end has compiled for ranges of sizes, and finds the range that fits a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

from convplan.codegen.ir.sizes import Sizes, ranges_in

T = TypeVar("T")
Lengths: TypeAlias = Mapping[Any, int]  # by axis. A front end labels the axes as it likes, such as ("input", 2)

MOST_RANGES = 8  # in one cache. Each range holds machine code, and a network also holds a copy of its constant weights
MOST_SIZES = 16  # for which a region keeps its memory plan


class Pattern:
    """The lengths that compiled code accepts on each axis: one number, a formula of `Size`s, or with None, any."""

    def __init__(self, lengths: Mapping[Any, int | None]) -> None:
        self._axes = lengths.keys()
        # Each named size takes its value from an axis that is exactly that size. The other axes must then agree.
        axes = {length: axis for axis, length in lengths.items()}
        self._sources = {axes[each.size]: each for each in ranges_in(dict(lengths))}
        self._others = {axis: each for axis, each in lengths.items() if each is not None and axis not in self._sources}

    def sizes_for(self, lengths: Lengths) -> Sizes | None:
        if lengths.keys() != self._axes or not all(each.holds(lengths[axis]) for axis, each in self._sources.items()):
            return None
        sizes = Sizes({each.name: lengths[axis] for axis, each in self._sources.items()})
        return sizes if all(sizes.of(each) == lengths[axis] for axis, each in self._others.items()) else None


class RangeCache(Generic[T]):
    """Compiled layers or networks, each for a range of sizes. If two threads add one range, that costs only time.

    Once the cache is full, a call that fits no range takes the front end's fallback, for the reason that `overflow`
    gives. Only if there is no fallback is its range added, in place of the oldest.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[Pattern, T]] = []

    def find(self, lengths: Lengths, suits: Callable[[T], bool] | None = None) -> tuple[T, Sizes] | None:
        """Return the oldest entry that fits, so that a size keeps its rounding, and the sizes to run it at."""
        for pattern, compiled in self.entries:
            if (sizes := pattern.sizes_for(lengths)) and (suits is None or suits(compiled)):
                return compiled, sizes
        return None

    def overflow(self) -> str | None:
        """Say why a call that fits no range should fall back, or return None while there is room."""
        is_full = len(self.entries) >= MOST_RANGES
        return f"these sizes lie outside the {MOST_RANGES} ranges that it has networks for" if is_full else None

    def add(self, lengths: Mapping[Any, int | None], compiled: T) -> None:
        """Keep `compiled` for the calls that fit `lengths`, in which a `Size` stands for its whole range."""
        self.entries = [*self.entries[1 - MOST_RANGES :], (Pattern(lengths), compiled)]


def with_latest(known: Mapping[Any, T], key: Any, value: T, most: int = MOST_SIZES) -> dict[Any, T]:
    """Add an item and keep the latest `most`, in a new dict so that other threads can go on reading the old one."""
    return {**dict(list(known.items())[1 - most :]), key: value}
