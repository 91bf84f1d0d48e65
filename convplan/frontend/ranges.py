"""Keeps what a front end has compiled for ranges of sizes, and finds the range that fits a call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

from convplan.codegen.ir.sizes import REACH, Sizes, ranges_in

T = TypeVar("T")
Lengths: TypeAlias = Mapping[Any, int]  # by axis. A front end labels the axes as it likes, such as ("input", 2)

MOST_RANGES = 8  # in one cache. Each range holds machine code, and a network also holds a copy of its constant weights
MOST_SIZES = 16  # for which a region keeps its memory plan
# Work is counted in arithmetic operations of one layer. It is not timed, so a program gives the same bits on every run.
WORK_FOR_A_PLAN = 5 * 10**10
GPU_SPEEDUP = 100  # a GPU does this many times as much in the time that compiling takes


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

    def distance(self, lengths: Lengths) -> float:
        return distance((each.typical, lengths[axis]) for axis, each in self._sources.items())


def distance(pairs: Iterable[tuple[int, int]]) -> float:
    """The largest factor between the two lengths of a pair. A plan suits sizes up to `REACH` away from its own."""
    return max((max(pair) / max(min(pair), 1) for pair in pairs), default=1)


class RangeCache(Generic[T]):
    """Compiled layers or networks, each for a range of sizes. If two threads add one range, that costs only time.

    Once the cache is full, a call that fits no range takes the front end's fallback, for the reason that `overflow`
    gives. Only if there is no fallback is its range added, in place of the oldest.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[Pattern, T]] = []
        self._far_work = 0

    def find(self, lengths: Lengths, work: Callable[[T], int]) -> tuple[T, Sizes] | None:
        """Return an entry that fits and the sizes to run it at, or None if the caller should add one.

        The oldest entry whose plans suit the sizes is taken, so that a size keeps its rounding. Failing that the
        nearest serves, until such calls have done enough `work` to pay for plans of their own.
        """
        fitting = [
            (max(pattern.distance(lengths), REACH), compiled, sizes)
            for pattern, compiled in self.entries
            if (sizes := pattern.sizes_for(lengths))
        ]
        if not fitting:
            return None
        away, compiled, sizes = min(fitting, key=lambda each: each[0])
        if away > REACH and not self.overflow():
            self._far_work += sizes.of(work(compiled))
            if self._far_work > WORK_FOR_A_PLAN:
                return None
        return compiled, sizes

    def overflow(self) -> str | None:
        """Say why a call that fits no range should fall back, or return None while there is room."""
        is_full = len(self.entries) >= MOST_RANGES
        return f"these sizes lie outside the {MOST_RANGES} ranges that it has networks for" if is_full else None

    def add(self, lengths: Mapping[Any, int | None], compiled: T) -> Pattern:
        """Keep `compiled` for the calls that fit `lengths`, in which a `Size` stands for its whole range."""
        pattern = Pattern(lengths)
        self.entries, self._far_work = [*self.entries[1 - MOST_RANGES :], (pattern, compiled)], 0
        return pattern


def with_latest(known: Mapping[Any, T], key: Any, value: T, most: int = MOST_SIZES) -> dict[Any, T]:
    """Add an item and keep the latest `most`, in a new dict so that other threads can go on reading the old one."""
    return {**dict(list(known.items())[1 - most :]), key: value}
