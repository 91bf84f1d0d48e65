"""Emits a `Map` along one long range, whose points may each hold a few elements, as the pixels of an RGB image do.

Too few for a square transpose, those **members** are shuffled apart after one wide load, or together before one wide
store. LLVM knows both forms, and on Arm makes them `ld3`, `st4` and the like. No vector needs a mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.epilogue import finish, rounded
from convplan.codegen.cpu.shuffles import interleave
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.ir.access import ONCE, Access, Guard, Range, Store
from convplan.codegen.ir.index import Index, ceil_div, index, minimum, power_of_two_at_most
from convplan.codegen.ir.statements import Map
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.maths.steps import STATISTICS, apply_steps
from convplan.layouts.elements import Element
from convplan.layouts.layout import CHANNEL_BLOCK

_SHORTEST = 1 << 16  # the range must be able to be this long. A solver's cache blocks gain nothing here
_FEW_MEMBERS = 4
_NARROWEST_BYTES = 16


class Weave(NamedTuple):
    span: Range  # the long range
    group: Range  # counts the members
    sources: Sequence[Access | None]  # each member's, or None for an unused lane
    stores: Sequence[Store]
    pitch: int  # from one point to the next in the source
    gaps: Sequence[int] | None  # if the source interleaves the members: their distances from the first
    is_stored_together: bool

    @property
    def reads_ahead(self) -> bool:
        """Whether a wide load passes its last member. The range's last point, which may end the buffer, cannot."""
        return self.gaps is not None and max(self.gaps) - min(self.gaps) + 1 < abs(self.pitch)


def weave_of(op: Map) -> Weave | None:
    """How `op` is woven, or None if it is better emitted in another way."""
    source, to = op.source, op.store.to
    if not source or op.sums or op.store.streams:
        return None
    group = next((span for span in reversed(op.ranges) if _holds_members(span, source, to)), ONCE)
    span = next((span for span in reversed(op.ranges) if span is not group), ONCE)
    if span.count.high < _SHORTEST or not _may_repeat_points(op, span) or span.bounds_any(op.ranges):
        return None
    members = range(group.count.constant)
    pitch, stored_pitch = source.offset.stride(span.variable), to.offset.stride(span.variable)
    is_stored_together = stored_pitch == len(members) > 1 and to.offset.stride(group.variable) == 1 and not to.guards
    if not pitch or abs(pitch) > CHANNEL_BLOCK or not (stored_pitch == 1 or is_stored_together):
        return None
    sources = [None if _is_never(each.guards) else each for each in (source.given(group.variable, i) for i in members)]
    stores = [op.store.given(group.variable, i) for i in members]
    used = [each for each in sources if each]
    if len(used) >= 2 * _FEW_MEMBERS and len(members) == power_of_two_at_most(len(used)):
        return None  # whole vectors, or square transposes, do that in fewer shuffles
    weave = Weave(span, group, sources, stores, pitch, None, is_stored_together)
    if pitch == 1:
        return weave
    gaps = [each.offset - used[0].offset for each in used]
    if (
        not used
        or any(each.guards for each in used)
        or any(gap.terms or abs(gap.constant) >= abs(pitch) for gap in gaps)
    ):
        return None
    weave = weave._replace(gaps=[gap.constant for gap in gaps])
    return None if weave.reads_ahead and pitch < 0 else weave


def _holds_members(span: Range, *accesses: Access) -> bool:
    is_short = not span.count.terms and 1 < span.count.constant <= CHANNEL_BLOCK and span.start == 0
    return is_short and any(access.offset.stride(span.variable) in (1, -1) for access in accesses)


def _may_repeat_points(op: Map, span: Range) -> bool:
    """Whether all points of `span` are treated alike, and doing one twice is harmless."""
    assert op.source
    operands = op.store.accesses[1:]
    guards = [*op.store.live, *(guard for access in op.accesses for guard in access.guards)]
    return not (
        any(access.buffer == op.store.to.buffer for access in (op.source, *operands))
        or any(step.name in STATISTICS for step in op.store.steps)
        or any(access.offset.uses(span.variable) for access in operands)
        or any(guard.position.uses(span.variable) or index(guard.size).uses(span.variable) for guard in guards)
    )


def _is_never(guards: Sequence[Guard]) -> bool:
    return any((guard.position - guard.size).low >= 0 for guard in guards)


def emit_weave(memory: Vectors, op: Map, weave: Weave) -> None:
    """Use the widest vectors that fit, of which the last steps back to end with the range. Then do what is left."""
    span = weave.span
    count = span.count - int(weave.reads_ahead)

    def in_vectors(lanes: int) -> list[LlvmValue]:
        copy = _copier(memory, op, weave, lanes)
        vectors = memory.counter(ceil_div(count, lanes))
        with memory.over(vectors):
            copy(span.start + minimum(vectors.variable * lanes, count - lanes))
        return [memory.value(count)]

    def in_first_that_fits(widths: Sequence[int]) -> list[LlvmValue]:
        if not widths:
            return [memory.value(0)]
        fits = memory.value(count) >= widths[0]
        return memory.fn.either(fits, lambda: in_vectors(widths[0]), lambda: in_first_that_fits(widths[1:]))

    widest = _lanes(memory, op, weave)
    with memory.nest([each for each in op.ranges if each is not span and each is not weave.group]):
        (done,) = in_first_that_fits([lanes for lanes in (widest, widest // 4, widest // 16) if lanes > 1])
        first = memory.fresh(0, span.count.high, done)
        rest = memory.counter(span.count - first)
        with memory.over(rest):
            alone = weave._replace(gaps=None, is_stored_together=False)
            _copy_members(memory, op, alone, index(0), span.start + first + rest.variable)


def _lanes(memory: Vectors, op: Map, weave: Weave) -> int:
    """A register of each member in the widest type, but at least 16 bytes in the narrowest.

    LLVM orders the parts of a longer access at random, which halves the speed from memory.
    """
    assert op.source
    sizes = op.source.buffer.element.size, op.element.size, op.store.to.buffer.element.size
    register = memory.target.vector_bytes
    if max(len(weave.stores), abs(weave.pitch)) > _FEW_MEMBERS and (weave.is_stored_together or min(sizes) < 4):
        register //= 2  # the shuffles between so many whole registers are slower, and take long to compile
    return max(register // max(sizes), _NARROWEST_BYTES // min(sizes))


def _copier(memory: Vectors, op: Map, weave: Weave, lanes: int) -> Callable[[Index], None]:
    """A function that copies one vector of points, from the given one on. What all vectors share is emitted now."""
    lane = memory.fresh(0, lanes - 1)
    live = [guard for store in weave.stores for guard in store.live]
    if weave.gaps is None or not weave.is_stored_together or not all(_is_never([guard]) for guard in live):
        return functools.partial(_copy_members, memory, op, weave, lane)
    ahead_of_loop = len(memory.fn.scopes) - 1

    @functools.cache
    def operand(access: Access, element: Element) -> LlvmValue:
        with memory.fn.hoisted(ahead_of_loop):
            members = [access.given(weave.group.variable, i) for i in range(len(weave.stores))]
            return interleave([memory.read(each, lane, element) for each in members])

    def copy(first: Index) -> None:
        """Both sides interleave the members, so one shuffle brings them into the order in which they are stored."""
        assert op.source
        wide, picks = _load_together(memory, weave, lane, first)
        zero = wide.constant(0)
        in_order = [each[i] if each else wide.lanes for i in range(lanes) for each in picks]
        value = memory.cast(wide.shuffle(in_order, zero), op.source.buffer.element, op.element)
        bits = apply_steps(op.store, value, op.element, memory.cast, operand, record=None)
        if live:
            bits = memory.fn.vector("i1", [not store.live for store in weave.stores] * lanes).select(bits, 0)
        _store_together(memory, weave, first, bits)

    return copy


def _copy_members(memory: Vectors, op: Map, weave: Weave, lane: Index, first: Index) -> None:
    """Copy the points from `first` on, with one vector for each member."""
    assert op.source
    points, element = (weave.span.variable, first + lane), op.source.buffer.element
    zero = memory.fn.constant(storage_kind(element), 0, lane_count(lane))
    if weave.gaps is None:
        loaded = [memory.load(each.given(*points), lane) if each else zero for each in weave.sources]
    else:
        wide, picks = _load_together(memory, weave, lane, first)
        loaded = [wide.shuffle(each) if each else zero for each in picks]
    values = [memory.cast(each, element, op.element) for each in loaded]
    members = [(store.given(*points), value) for store, value in zip(weave.stores, values, strict=True)]
    if weave.is_stored_together:
        parts = [rounded(memory, store, lane, value, op.element) for store, value in members]
        _store_together(memory, weave, first, interleave(parts))
    else:
        for store, value in members:
            finish(memory, store, lane, value, op.element)


def _load_together(memory: Vectors, weave: Weave, lane: Index, first: Index) -> tuple[LlvmValue, list[list[int]]]:
    """All the elements of a vector of points, and which of them each member has. An unused lane has none."""
    assert weave.gaps is not None
    lanes, pitch, gaps = lane_count(lane), weave.pitch, iter(weave.gaps)
    lowest = min(weave.gaps) + min(pitch * lane.high, 0)
    start = next(filter(None, weave.sources)).given(weave.span.variable, first)
    kind = storage_kind(start.buffer.element)
    wide = memory.pointer(start).at(lowest, kind).load(kind, lanes * abs(pitch))
    firsts = [next(gaps) - lowest if each else None for each in weave.sources]
    return wide, [[] if at is None else [at + pitch * i for i in range(lanes)] for at in firsts]


def _store_together(memory: Vectors, weave: Weave, first: Index, bits: LlvmValue) -> None:
    memory.pointer(weave.stores[0].to.given(weave.span.variable, first)).store(bits)
