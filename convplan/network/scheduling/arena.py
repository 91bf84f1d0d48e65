"""Packs temporary blocks into one arena, so that blocks which are never alive together share memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.sizes import Sizes, larger, typical, varies
from convplan.network.scheduling.places import Block, Place
from convplan.network.scheduling.steps import NetworkStep

_LAYOUTS_KEPT, _MOST_LAYOUTS_KEPT = 24, 96  # the narrow and the wide beam of the search
_BLOCKS_BACK = 32


class Use(NamedTuple):
    """A range of a block's bytes, and the first and last steps that use it."""

    start: int
    stop: int
    first: int
    last: int


# The uses that are not over, and for each such layout the offsets so far as a linked list, latest first.
_Layouts: TypeAlias = dict[tuple[Use, ...], Any]


class Arena(NamedTuple):
    offsets: dict[Block, int]
    size: int
    most_alive: int  # bytes at any one step, which no arena could be smaller than. At the typical sizes

    @property
    def typical_size(self) -> int:
        return Sizes().all_of([*self.offsets.values(), self.size])[-1]  # from the lowest up, to keep recursion shallow


def temporary_blocks(steps: Iterable[NetworkStep]) -> list[Block]:
    places = (place for step in steps for place in step.places.values())
    return list(dict.fromkeys(place.block for place in places if place.block.is_temporary))


def replacements(steps: Sequence[NetworkStep], kept: Iterable[Block]) -> dict[Block, Block]:
    """Map each result that can overwrite a dead operand to that operand's block. Blocks in `kept` are spared."""
    first: dict[Block, NetworkStep] = {}
    last: dict[Block, NetworkStep | None] = {}
    for step in steps:
        for place in step.places.values():
            first.setdefault(place.block, step)
            last[place.block] = step
    last |= dict.fromkeys(kept)
    replaced: dict[Block, Block] = {}
    for step in steps:
        for role, result in step.writes.items():
            for other in step.may_replace.get(role, ()):
                operand = step.reads.get(other)
                is_handed_over = operand and last[operand.block] is step and first[result.block] is step
                if operand and is_handed_over and operand.block.is_temporary and _can_replace(step, role, operand):
                    replaced[result.block] = replaced.get(operand.block, operand.block)
                    break
    return replaced


def updates_in_place(
    steps: Sequence[NetworkStep], states: Collection[Block], kept: Iterable[Block]
) -> dict[Block, Block]:
    """Map the block of each state's next value to the state's own, if the old value is dead when that is written.

    The last step that touches a state is the copy that updates it.
    """
    users: dict[Block, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for block in {place.block for place in step.places.values()}:
            users[block].append(number)
    replaced: dict[Block, Block] = {}
    taken = set(kept)
    for update in steps:
        source, state = update.reads.get("source"), update.writes.get("destination")
        if not (source and state and state.block in states) or source.block in taken:
            continue
        if not (source.block.is_temporary and source.is_whole_block and source.lies_as(state.form)):
            continue
        born, last_read = users[source.block][0], max(users[state.block][:-1], default=-1)
        writer = steps[born]
        overwrites = born == last_read and all(
            _can_replace(writer, role, next(each for each in writer.reads.values() if each.block is state.block))
            for role, result in writer.writes.items()
            if result.block is source.block
        )
        if last_read < born or overwrites:
            replaced[source.block] = state.block
            taken.add(source.block)
    return replaced


def with_blocks(steps: Iterable[NetworkStep], replaced: Mapping[Block, Block]) -> list[NetworkStep]:
    """The steps with their blocks replaced. A copy that is left with nothing to move is dropped."""

    def moved(places: Mapping[str, Place]) -> dict[str, Place]:
        return {role: place._replace(block=replaced.get(place.block, place.block)) for role, place in places.items()}

    steps = [replace(step, reads=moved(step.reads), writes=moved(step.writes)) for step in steps]
    return [step for step in steps if not step.is_idle]


def _can_replace(step: NetworkStep, role: str, operand: Place) -> bool:
    result = step.writes[role]
    if not (result.block.is_temporary and result.is_whole_block and operand.is_whole_block):
        return False
    sharing = [name for name, place in step.reads.items() if place.block is operand.block]
    lie_alike = all(
        step.reads[name].coincides_with(operand) and name in step.may_replace.get(role, ()) for name in sharing
    )
    return lie_alike and operand.lies_as(result.form) and operand.block.size == result.block.size


def side_by_side(blocks: Iterable[Block]) -> Arena:
    """An arena for blocks that are all alive at once."""
    offsets, size = {}, 0
    for block in blocks:
        offsets[block] = size
        size += round_up(block.size, CACHE_LINE)
    return Arena(offsets, size, size)


def by_lifetime(steps: Sequence[NetworkStep], blocks: Iterable[Block]) -> Arena:
    """An arena in which blocks reuse each other's memory. It starts at the peak live size, and grows until all fit."""
    blocks = list(blocks)
    if varies(*(block.size for block in blocks)):
        return _for_any_size(steps, blocks)
    return _fitted(lives(steps, set(blocks), Sizes()), len(steps))


def _for_any_size(steps: Sequence[NetworkStep], blocks: Sequence[Block]) -> Arena:
    """An arena for ranges. Blocks keep their typical order, and each rests on the lower ones that live with it."""
    wanted, uses = set(blocks), dict[Block, Use]()
    for number, step in _timed(steps):
        for block in (place.block for place in step.places.values() if place.block in wanted):
            uses[block] = Use(0, typical(block.size), uses[block].first if block in uses else number, number)
    usual = _fitted({block: [use] for block, use in uses.items()}, len(steps))
    tops = [0] * len(steps)  # for each step, the end of the blocks placed so far
    offsets = {}
    for block in sorted(uses, key=usual.offsets.__getitem__):
        life = slice(uses[block].first, uses[block].last + 1)
        offsets[block] = _highest(tops[life])
        tops[life] = [offsets[block] + round_up(block.size, CACHE_LINE)] * (life.stop - life.start)
    return Arena(offsets, _highest(tops), usual.most_alive)


def _timed(steps: Sequence[NetworkStep]) -> Iterator[tuple[int, NetworkStep]]:
    """Each step with the time at which it runs. Steps that run side by side have one time."""
    time = 0
    for number, step in enumerate(steps):
        time = time if step.joins else number
        yield time, step


def _highest(tops: Sequence[int]) -> int:
    """The maximum, taken in pairs to keep the formula shallow."""
    tops = list(dict.fromkeys(tops))
    middle = len(tops) // 2
    return larger(_highest(tops[:middle]), _highest(tops[middle:])) if middle else tops[0]


def _fitted(uses: Mapping[Block, Sequence[Use]], steps: int) -> Arena:
    changes = [0] * (steps + 1)
    for start, stop, first, last in itertools.chain.from_iterable(uses.values()):
        changes[first] += stop - start
        changes[last + 1] -= stop - start
    most_alive = max(itertools.accumulate(changes))
    offsets, size = _fit(list(uses.values()), most_alive)
    return Arena(dict(zip(uses, offsets, strict=True)), size, most_alive)


def lives(steps: Sequence[NetworkStep], blocks: set[Block], sizes: Sizes) -> dict[Block, list[Use]]:
    """The live ranges of each block. The parts of a concatenation differ: a skip connection's starts much earlier."""
    touches: dict[Block, list[tuple[int, int, int]]] = defaultdict(list)
    for number, step in _timed(steps):
        for place in step.places.values():
            if place.block in blocks:
                touches[place.block].append((sizes.of(place.offset), sizes.of(place.end), number))
    found = {}
    for block, touched in touches.items():
        cuts = sorted({cut for start, stop, _ in touched for cut in (start, stop)})
        numbers = {cut: number for number, cut in enumerate(cuts)}
        first, last = np.full(len(cuts) - 1, len(steps)), np.full(len(cuts) - 1, -1)
        for start, stop, time in touched:
            parts = slice(numbers[start], numbers[stop])
            first[parts], last[parts] = np.minimum(first[parts], time), time
        found[block] = [use for use in map(Use, cuts, cuts[1:], first.tolist(), last.tolist()) if use.last >= 0]
    return found


def _fit(blocks: Sequence[Sequence[Use]], most_alive: int) -> tuple[list[int], int]:
    """The offsets of the blocks, which come in the order of their first use, and the arena's size.

    This is a beam search in which each block goes to one end of a gap. Where no layout has room, it backtracks a
    little: first with a wider beam, and then in a larger arena.
    """
    size = round_up(most_alive, CACHE_LINE)
    history: list[_Layouts] = [{(): None}]  # before each block
    hardest = -1  # the furthest block that has found no room
    while (number := len(history) - 1) < len(blocks):
        kept = _MOST_LAYOUTS_KEPT if number <= hardest else _LAYOUTS_KEPT
        if layouts := _with_block(history[-1], blocks[number], size, kept):
            history.append(layouts)
            continue
        if number <= hardest:
            size = round_up(size + max(most_alive // 20 + 1, (size - most_alive) // 2), CACHE_LINE)
        hardest = max(hardest, number)
        del history[max(number - _BLOCKS_BACK, 0) + 1 :]
    offsets, link = [], next(iter(history[-1].values()))
    while link:
        offset, link = link
        offsets.append(offset)
    return offsets[::-1], size


def _with_block(layouts: _Layouts, own: Sequence[Use], size: int, kept: int) -> _Layouts:
    now = min(use.first for use in own)
    following: _Layouts = {}
    for placed, earlier in layouts.items():
        placed = tuple(use for use in placed if use.last >= now)
        for offset in _ends_of_gaps(own, placed, size):
            moved = [Use(start + offset, stop + offset, first, last) for start, stop, first, last in own]
            following.setdefault(tuple(sorted([*placed, *moved])), (offset, earlier))
    best = sorted(following, key=lambda placed: _fragmentation(placed, size))[:kept]
    return {placed: following[placed] for placed in best}


def _ends_of_gaps(own: Sequence[Use], placed: Sequence[Use], size: int) -> Iterator[int]:
    """The lowest and the highest offset in each stretch where a block meets nothing."""
    forbidden = [  # open intervals
        (other.start - use.stop, other.stop - use.start)
        for use in own
        for other in placed
        if other.first <= use.last and use.first <= other.last
    ]
    lowest, top = 0, size - own[-1].stop
    for low, high in [*sorted(forbidden), (top, top)]:
        if lowest <= (highest := min(low, top) // CACHE_LINE * CACHE_LINE):
            yield from (lowest, highest)
        lowest = max(lowest, round_up(high, CACHE_LINE))


def _fragmentation(placed: Sequence[Use], size: int) -> int:
    """A score that is lower for a few wide gaps than for many narrow ones."""
    stops, starts = [0, *(use.stop for use in placed)], [*(use.start for use in placed), size]
    return -sum(max(start - stop, 0) ** 2 for start, stop in zip(starts, stops, strict=True))
