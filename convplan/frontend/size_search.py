"""Finds the widest ranges of sizes that a node of a model accepts.

Every open axis starts as a `Size` of its own, with a range far beyond ordinary use. When a node refuses that,
`narrowed` fixes all the node's sizes at their typical values, and frees them again one by one, as far as it can. So
each limit that remains is one that the node needs: a least size, a multiple, or two sizes that must agree.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from convplan.codegen.ir.sizes import REACH, SizeRange, ranges_in, substituted, typical, varies
from convplan.layouts.checks import MAX_EXTENT

Replacements: TypeAlias = Mapping[str, int]  # for each named size: a number, a narrower `Size`, or a formula of others
_Ties: TypeAlias = Iterator[dict[str, int]]

_MOST_IMAGES = 1 << 10
_MOST_SAMPLES = 1 << 22  # along the last axis of a signal
_MOST_PIXELS = 1 << 14  # along one side of an image
_MOST_VOXELS = 1 << 10
_MOST_MULTIPLE = 1 << 12
_MOST_GROUPS = 16  # of sizes that are tried as equal to one formula


def open_range(name: str, value: int, axis: int, rank: int, multiple_of: int = 1) -> SizeRange:
    """The range that an open axis starts with. `value` is its typical size."""
    if axis == 0 and rank > 1:
        most = _MOST_IMAGES
    elif axis == rank - 1 and rank <= 3:
        most = _MOST_SAMPLES
    else:
        most = _MOST_PIXELS if rank <= 4 else _MOST_VOXELS
    most = min(max(most, value * REACH), MAX_EXTENT)
    return SizeRange(name, multiple_of, most - most % multiple_of, value, multiple_of)


def widest_sizes(full: Sequence[SizeRange], is_valid: Callable[[dict[str, int]], bool]) -> dict[str, int]:
    """A `Size` for each of these open ranges, for a front end that can tell whether given numbers are valid.

    The typical sizes are rounded, so that programs which start at similar sizes share their kernels in the cache.
    """
    least = {each.name: each.typical for each in full}
    for each in full:
        lower = range(each.typical, 0, -each.multiple_of)
        least[each.name] = _farthest(lower, functools.partial(_is_valid_with, is_valid, least, each.name))
    shrunk = ({each.name: _lowered(each, 1 << bits).most for each in full} for bits in range(MAX_EXTENT.bit_length()))
    most = next(filter(is_valid, shrunk), {each.name: 2 * each.typical for each in full})
    found = [each._replace(least=least[each.name], most=most[each.name]) for each in full]
    return {each.name: each._replace(typical=_rounded(each)).size for each in found}


def _is_valid_with(is_valid: Callable[[dict[str, int]], bool], sizes: Mapping[str, int], name: str, size: int) -> bool:
    return is_valid({**sizes, name: size})


def _lowered(full: SizeRange, factor: int) -> SizeRange:
    """The range with a lower upper end, which stays above the typical size."""
    end = full.most // factor // full.multiple_of * full.multiple_of
    return full._replace(most=min(max(end, 2 * full.typical), full.most))


def _rounded(size: SizeRange) -> int:
    power_of_two: int = 2 ** round(math.log2(size.typical // size.multiple_of))
    return min(max(power_of_two * size.multiple_of, size.least), size.most)


def narrowed(
    shapes: Sequence[tuple[int, ...]], accepts: Callable[[Replacements], bool], changing: Collection[str] = ()
) -> Replacements:
    """Replace the sizes in a node's `shapes`, so that it `accepts` them. It must accept their typical values.

    A size that could not even be halved or doubled stays fixed, which is faster, unless it is known to be `changing`.
    """
    search = _Search(shapes, accepts)
    if not search.shrink_together():
        for ties_to in (search.equals_of, search.formulas_of):
            for full in search.full:
                search.free(full, ties_to, full.name in changing)
    return search.replacements(search.ranges, search.ties)


def loosened(full: SizeRange, accepts: Callable[[SizeRange], bool], however_narrow: bool = False) -> SizeRange | None:
    """The widest part of `full` around its typical size that `accepts` takes, or None."""
    if accepts(full):
        return full
    value, step = full.typical, full.multiple_of
    seeds = [
        full._replace(least=value, most=2 * value, multiple_of=value),
        full._replace(least=max(value // step // 2, 1) * step, most=value),
    ]
    if however_narrow:
        gaps = [each for each in range(min(value, _MOST_MULTIPLE) // step * step, 0, -step) if value % each == 0]
        seeds += [full._replace(least=value, most=value + gap, multiple_of=gap) for gap in gaps]
        seeds += [full._replace(least=value - gap, most=value, multiple_of=gap) for gap in gaps]
    within = (each for each in seeds if full.least <= each.least < each.most <= full.most)
    seed = next(filter(accepts, within), None)
    if seed is None:
        return None
    steps = [each for each in range(step, min(seed.multiple_of, _MOST_MULTIPLE), step) if seed.multiple_of % each == 0]
    finest = next(filter(accepts, [seed._replace(multiple_of=each) for each in steps]), seed)
    higher = range(finest.most, full.most + 1, finest.multiple_of)
    tall = finest._replace(most=_farthest(higher, lambda most: accepts(finest._replace(most=most))))
    lower = range(finest.least, full.least - 1, -finest.multiple_of)
    return tall._replace(least=_farthest(lower, lambda least: accepts(tall._replace(least=least))))


def _farthest(options: range, accepts: Callable[[int], bool]) -> int:
    """The last option that is accepted. The first is, and none after one that is not."""
    if len(options) == 1 or accepts(options[-1]):
        return options[-1]
    return options[bisect.bisect_left(options, True, 1, len(options) - 1, key=lambda each: not accepts(each)) - 1]


class _Search:
    """A size is free if it is in `ranges`, follows others if it is in `ties`, and is otherwise fixed."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], accepts: Callable[[Replacements], bool]) -> None:
        self._accepts = accepts
        # Each formula, with its axis counted from the back, as broadcasting counts.
        self._axes = {each: axis for shape in shapes for axis, each in enumerate(reversed(shape)) if varies(each)}
        self.full = ranges_in(tuple(shapes))
        self.ranges: dict[str, SizeRange] = {}
        self.ties: dict[str, int] = {}

    def replacements(self, ranges: Mapping[str, SizeRange], ties: Mapping[str, int]) -> Replacements:
        own = {each.name: ranges[each.name].size if each.name in ranges else each.typical for each in self.full}
        return own | {name: substituted(formula, own) for name, formula in ties.items()}

    def shrink_together(self) -> bool:
        """Lower all the upper ends alike, if only their product is too large. One by one, the first would take all."""

        def shrunk(factor: int) -> dict[str, SizeRange]:
            return {each.name: _lowered(each, factor) for each in self.full}

        if len(self.full) < 2 or not self._holds(shrunk(MAX_EXTENT)):
            return False
        if not all(self._holds({each.name: each}) for each in self.full):
            return False
        self.ranges = next(filter(self._holds, (shrunk(1 << bits) for bits in range(1, MAX_EXTENT.bit_length()))))
        return True

    def free(self, full: SizeRange, ties_to: Callable[[SizeRange], _Ties], is_changing: bool) -> None:
        """Free one size, alone or with others that must follow it."""
        if full.name in self.ties or full.name in self.ranges:
            return
        # A size of 1 broadcasts. So a second one that is left fixed would pass here, and fail once both have grown.
        options = [*ties_to(full), {}] if full.typical == 1 else [{}, *ties_to(full)]
        for however_narrow in (False, True) if is_changing else (False,):
            for ties in options:
                found = loosened(full, functools.partial(self._holds_one, ties), however_narrow)
                if found:
                    self.ranges[full.name] = found
                    self.ties |= ties
                    return

    def _holds_one(self, ties: Mapping[str, int], size: SizeRange) -> bool:
        return self._holds({size.name: size}, ties)

    def _holds(self, ranges: Mapping[str, SizeRange], ties: Mapping[str, int] | None = None) -> bool:
        return self._accepts(self.replacements({**self.ranges, **ranges}, {**self.ties, **(ties or {})}))

    def equals_of(self, full: SizeRange) -> _Ties:
        """Guess which of the fixed sizes stay equal to this one, from their typical values."""
        return self._tied_to(full.size)

    def formulas_of(self, full: SizeRange) -> _Ties:
        """Guess which of the fixed sizes are formulas of this one, as a U-Net's level is of the level below."""
        formulas = [each for each in self._axes if full in ranges_in(each)]
        formulas += [full.size * each.size for each in self.full if each != full]
        formulas += [full.size * (each.typical // full.typical) for each in self.full if each.typical > full.typical]
        for formula in dict.fromkeys(formulas):
            yield from self._tied_to(formula) if formula != full.size else ()

    def _tied_to(self, formula: int) -> _Ties:
        taken = {*self.ranges, *self.ties, *(each.name for each in ranges_in(formula))}
        equal = [each for each in self.full if each.typical == typical(formula) and each.name not in taken]
        aligned = [each for each in equal if self._axes.get(each.size) == self._axes.get(formula)]
        for group in itertools.islice(_groups(aligned, equal), _MOST_GROUPS):
            yield {each.name: formula for each in group}


def _groups(aligned: list[SizeRange], equal: list[SizeRange]) -> Iterator[Sequence[SizeRange]]:
    """Subsets of some equal sizes. Those that lie on one axis are the likeliest, and then the smallest."""
    if aligned:
        yield aligned
    for count in range(1, len(equal) + 1):
        yield from (group for group in itertools.combinations(equal, count) if list(group) != aligned)
