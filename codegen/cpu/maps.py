"""Emits a `Map`: vector copies, sums and in-register transposes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from convplan.codegen.casts import storage_kind
from convplan.codegen.cpu.builder import Value
from convplan.codegen.cpu.epilogue import finish, is_light, rounded
from convplan.codegen.cpu.vectors import Vectors, at_ends, concatenate, lane_count, split_guards
from convplan.codegen.index import Index, assign, ceil_div, index, maximum, minimum
from convplan.codegen.postops import POST_OPS
from convplan.codegen.program import Access, Guard, Map, Range, Store
from convplan.layouts.layout import default_block

_MAX_LANES = 16
_MAX_UNROLLED = 4


class _Split(NamedTuple):
    """A range cut into vectors."""

    span: Range
    outer: Range
    lane: Index
    overlaps: bool = False  # the last vector steps back to end with the range, and so needs no mask

    @property
    def local(self) -> Index:
        first, lanes = self.outer.variable * lane_count(self.lane), lane_count(self.lane)
        return (minimum(first, maximum(self.span.count - lanes, 0)) if self.overlaps else first) + self.lane


def emit_map(memory: Vectors, op: Map) -> None:
    size = max(op.element.size, op.store.to.buffer.element.size)
    most = min(memory.target.vector_bytes // size, _MAX_LANES)
    # Lanes that are read together must share the bounds of their sums.
    readable = [s for s in op.ranges if not any(e.uses(s.variable) for r in op.sums for e in (r.start, r.count))]
    group, writing = _interleaved(memory, op, most) if len(readable) == len(op.ranges) else (None, None)
    spans, readable = ([span for span in each if span is not group] for each in (op.ranges, readable))
    writing = writing or _contiguous(memory, op.store.to, spans, most)
    reading = None
    if op.source and not (writing and _is_dense(_apply_to(op.source, writing), writing.lane)):
        others = [span for span in readable if not writing or span is not writing.span]
        strides = (1, 2, 4) if writing else (1,)
        reading = _contiguous(memory, op.source, others, lane_count(writing.lane) if writing else most, strides)
    if not (writing and reading and lane_count(reading.lane) >= 4):
        if not writing or writing.span not in readable:
            writing = reading or _split(memory, max(readable, key=lambda span: span.count.high), most)
        reading = None
    if reading:
        writing = _split(memory, writing.span, lane_count(reading.lane))
    for split in filter(None, (writing, reading)):
        op = _apply(op, split._replace(overlaps=_may_overlap(op, split.span)))
    members = [op] if group is None else [_fix(op, group.variable, i) for i in range(group.count.constant)]
    _walk(memory, [span for span in op.ranges if span is not group], members, writing.lane, reading and reading.lane)


def _walk(memory: Vectors, spans: list[Range], members: list[Map], lane: Index, across: Index | None) -> None:
    last, op = spans[-1], members[0]
    plain = not across and not op.sums and is_light(op.store, lane)
    unrolled = plain and not last.count.terms and last.count.constant <= _MAX_UNROLLED
    with memory.nest(spans[:-1] if unrolled else spans):
        if across:
            _transpose_block(memory, members, lane, across)
            return
        for i in range(last.count.constant if unrolled else 1):
            each = [_fix(member, last.variable, last.start + i) for member in members] if unrolled else members
            _write(memory, each, lane, [_read(memory, member, lane) for member in each])


def _split(memory: Vectors, span: Range, most: int) -> _Split:
    lanes = default_block(span.count.high, most)
    count = ceil_div(span.count, lanes)
    return _Split(span, Range(memory.fresh(0, count.high - 1), count), memory.fresh(0, lanes - 1))


def _contiguous(
    memory: Vectors, access: Access, spans: Sequence[Range], most: int, strides: Sequence[int] = (1,)
) -> _Split | None:
    """The widest way to cut one of `spans` so that neighbouring lanes are one of `strides` apart."""
    spans = [span for span in reversed(spans) if span.count.high > 1 and access.offset.uses(span.variable)]
    while most > 1:
        splits = [_split(memory, span, most) for span in spans]
        fitting = [split for split in splits if _apply_to(access, split).offset.stride(split.lane) in strides]
        if fitting:
            return max(fitting, key=lambda split: split.lane.high)
        most //= 2
    return None


def _interleaved(memory: Vectors, op: Map, most: int) -> tuple[Range | None, _Split | None]:
    """If the destination keeps pairs or quads together: the range within them, and the range across them."""
    to, group = op.store.to, op.ranges[-1]
    if group.count in (2, 4) and group.start == 0 and to.offset.stride(group.variable) == 1 and not to.guards:
        split = _contiguous(memory, to, op.ranges[:-1], most, (group.count.constant,))
        if split and not _apply(op, split).store.to.guards:
            return group, split
    return None, None


def _is_dense(source: Access, lane: Index) -> bool:
    return source.is_compact(lane) and source.offset.stride(lane) != 4  # 4 apart, a transpose takes fewer shuffles


def _may_overlap(op: Map, span: Range) -> bool:
    """Whether doing some points twice is harmless, and a vector may start at any of them."""
    even = all(access.offset.stride(span.variable) is not None for access in op.accesses)
    return even and not any(step.operand for step in op.store.steps)


def _apply_to(access: Access, split: _Split) -> Access:
    moved = access.where(assign([(split.span.variable, split.span.start + split.local)]))
    return moved.guarded(Guard(split.local, split.span.count))


def _apply(op: Map, split: _Split) -> Map:
    fixed = _fix(op, split.span.variable, split.span.start + split.local)
    inside = Guard(split.local, split.span.count)
    return replace(
        fixed,
        ranges=[split.outer if span is split.span else span for span in op.ranges],
        source=fixed.source and fixed.source.guarded(inside),
        store=fixed.store.with_accesses(lambda access: access.guarded(inside)),
    )


def _fix(op: Map, name: Index, value: Index | int) -> Map:
    values = assign([(name, value)])
    sums = [Range(span.variable, span.count.substitute(values), span.start.substitute(values)) for span in op.sums]
    return replace(op, source=op.source and op.source.where(values), store=op.store.where(values), sums=sums)


def _read(memory: Vectors, op: Map, lane: Index) -> Value:
    source, zero = op.source, memory.fn.constant(storage_kind(op.element), 0, lane_count(lane))
    if source and op.prefetch:
        memory.prefetch(source._replace(offset=source.offset + op.prefetch), lane)
    if not source or not op.sums:
        return memory.read(source, lane, op.element) if source else zero
    combine = POST_OPS[op.combine].apply
    return memory.carry(op.sums, [zero], lambda total: [combine(total[0], memory.read(source, lane, op.element))])[0]


def _write(memory: Vectors, members: list[Map], lane: Index, values: Sequence[Value]) -> None:
    op = members[0]
    if len(members) == 1:
        finish(memory, op.store, lane, values[0], op.element)
        return
    parts = [rounded(memory, m.store, lane, value, op.element) for m, value in zip(members, values, strict=True)]
    lanes = lane_count(lane)
    woven = concatenate(parts).shuffle([part * lanes + i for i in range(lanes) for part in range(len(parts))])
    first = Store(op.store.to.where(assign([(lane, 0)])))
    finish(memory, first, index(0), woven, first.to.buffer.element)


def _transpose_block(memory: Vectors, members: list[Map], lane: Index, across: Index) -> None:
    """Read vectors that run along `across` and write vectors that run along `lane`."""
    lanes, op = lane_count(lane), members[0]

    def unrolled(members: list[Map]) -> None:
        blocks = [_transposed([_read(memory, _fix(m, lane, i), across) for i in range(lanes)]) for m in members]
        for i, values in enumerate(zip(*blocks, strict=True)):
            _write(memory, [_fix(member, across, i) for member in members], lane, values)

    def rolled() -> None:
        kind, size = storage_kind(op.element), lanes * op.element.size
        blocks = [memory.fn.stack(lanes * size) for _ in members]
        row = Range(memory.fresh(0, lanes - 1), index(lanes))
        with memory.over(row) as loop:
            for member, block in zip(members, blocks, strict=True):
                block.at(loop.index * size).store(_read(memory, _fix(member, lane, row.variable), across))
        for block in blocks:
            for i, value in enumerate(_transposed([block.at(i * size).load(kind, lanes) for i in range(lanes)])):
                block.at(i * size).store(value)
        with memory.over(row) as loop:
            values = [block.at(loop.index * size).load(kind, lanes) for block in blocks]
            _write(memory, [_fix(member, across, row.variable) for member in members], lane, values)

    # Most blocks need no mask. Test their corners once, and leave the rest to compact loops.
    masks: list[Guard] = []

    def unmasked(along: Index) -> Callable[[Access], Access]:
        def strip(access: Access) -> Access:
            uniform, varying = split_guards(access.guards, along)
            masks.extend(varying)
            return access._replace(guards=uniform)

        return strip

    inner = [
        replace(m, source=m.source and unmasked(across)(m.source), store=m.store.with_accesses(unmasked(lane)))
        for m in members
    ]
    edges = at_ends(masks, lane)
    corners = None if edges is None else at_ends(edges, across)
    if corners is None or op.sums or not is_light(inner[0].store, lane):
        rolled()
    elif corners:
        certain = [_without(member, masks) for member in inner]
        memory.fn.either(memory.holds(corners), lambda: unrolled(certain), rolled)
    else:
        unrolled(inner)


def _without(op: Map, guards: Sequence[Guard]) -> Map:
    def strip(access: Access) -> Access:
        return access._replace(guards=tuple(guard for guard in access.guards if guard not in guards))

    return replace(op, source=op.source and strip(op.source), store=op.store.with_accesses(strip))


def _transposed(rows: list[Value]) -> list[Value]:
    """A square block, transposed within each 4 by 4 tile, where x86 shuffles are cheapest, then between tiles."""
    count = len(rows)
    halves = [[q + half + i // 2 + count * (i % 2) for q in range(0, count, 4) for i in range(4)] for half in (0, 2)]
    for _ in range(2):
        rows = [rows[q + i].shuffle(h, rows[q + i + 2]) for q in range(0, count, 4) for i in (0, 1) for h in halves]
    bit = 4
    while bit < count:
        low = [count + i - bit if i & bit else i for i in range(count)]
        high = [count + i if i & bit else i + bit for i in range(count)]
        rows = [rows[i & ~bit].shuffle(high if i & bit else low, rows[i | bit]) for i in range(count)]
        bit *= 2
    return rows
