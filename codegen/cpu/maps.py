"""Emits a `Map`: vector copies, sums and in-register transposes.

One range is cut into vectors, if possible the one along which the destination is contiguous. If the source is
contiguous along another, that is cut too, and square blocks are transposed between reading and writing.
`weaves.py` takes the maps whose long range has only a few elements at each point.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.epilogue import finish, is_light, rounded
from convplan.codegen.cpu.shuffles import SMALLEST_TRANSPOSE, interleave, transpose
from convplan.codegen.cpu.vectors import Vectors, at_ends, lane_count, split_guards
from convplan.codegen.cpu.weaves import emit_weave, weave_of
from convplan.codegen.ir.access import Access, Guard, Range, Store
from convplan.codegen.ir.index import Index, assign, ceil_div, index, maximum, minimum
from convplan.codegen.ir.statements import Map
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.layout import default_block

_MAX_LANES = 16
_MAX_UNROLLED = 4  # iterations of the innermost loop


class VectorSplit(NamedTuple):
    """A range cut into vectors."""

    span: Range
    outer: Range  # counts the vectors
    lane: Index
    overlaps: bool = False  # the last vector steps back to end with the range, and so needs no mask

    @property
    def local(self) -> Index:
        """The lane's distance from the start of `span`."""
        lanes = lane_count(self.lane)
        first = self.outer.variable * lanes
        if self.overlaps:
            first = minimum(first, maximum(self.span.count - lanes, 0))
        return first + self.lane

    def applied_to(self, access: Access) -> Access:
        """`access` in terms of the vector and the lane, guarded against the lanes past the end of `span`."""
        moved = access.given(self.span.variable, self.span.start + self.local)
        return moved.guarded(Guard(self.local, self.span.count))


class _Vectorisation(NamedTuple):
    writing: VectorSplit
    reading: VectorSplit | None  # if vectors are read along another range, and transposed
    group: Range | None  # if the destination interleaves two or four vectors: the range that counts them


def emit_map(memory: Vectors, op: Map) -> None:
    if weave := weave_of(op):
        emit_weave(memory, op, weave)
        return
    writing, reading, group = _vectorisation(memory, op)
    for split in (writing, reading):
        if split:
            op = _apply(op, split._replace(overlaps=_may_overlap(op, split.span)))
    # One map for each of the vectors that are interleaved.
    members = [op] if group is None else [_fix(op, group.variable, i) for i in range(group.count.constant)]
    spans = _except(op.ranges, group)
    if reading:
        with memory.nest(spans):
            _transpose_block(memory, members, writing.lane, reading.lane)
    else:
        _copy_vectors(memory, spans, members, writing.lane)


def _vectorisation(memory: Vectors, op: Map) -> _Vectorisation:
    """Choose the ranges to cut into vectors."""
    size = max(op.element.size, op.store.to.buffer.element.size)
    most = min(memory.target.vector_bytes // size, _MAX_LANES)
    # Lanes that are read together must share the bounds of their sums.
    readable = [span for span in op.ranges if not span.bounds_any(op.sums)]

    group, writing = None, None
    if len(readable) == len(op.ranges):
        group, writing = _interleaved(memory, op, most)
        readable = _except(readable, group)
    if not writing:
        writing = _contiguous(memory, op.store.to, op.ranges, most)

    reading = None
    if op.source and not writing:
        reading = _contiguous(memory, op.source, readable, most)
    elif op.source and writing and not _is_dense(writing.applied_to(op.source), writing.lane):
        others = _except(readable, writing.span)
        reading = _contiguous(memory, op.source, others, lane_count(writing.lane), strides=(1, 2, 4))

    if writing and reading and lane_count(reading.lane) >= SMALLEST_TRANSPOSE:
        equally_wide = split_into_vectors(memory, writing.span, lane_count(reading.lane))
        return _Vectorisation(equally_wide, reading, group)
    if writing and writing.span in readable:
        return _Vectorisation(writing, None, group)
    if reading:
        return _Vectorisation(reading, None, group)
    longest = max(readable, key=lambda span: span.count.high)
    return _Vectorisation(split_into_vectors(memory, longest, most), None, group)


def _except(spans: Sequence[Range], left_out: Range | None) -> list[Range]:
    return [span for span in spans if span is not left_out]


def _copy_vectors(memory: Vectors, spans: list[Range], members: list[Map], lane: Index) -> None:
    def copy(members: list[Map]) -> None:
        _write(memory, members, lane, [_read(memory, member, lane) for member in members])

    op, innermost = members[0], spans[-1]
    is_short = not innermost.count.terms and innermost.count.constant <= _MAX_UNROLLED
    if is_short and not op.sums and is_light(op.store, lane):
        with memory.nest(spans[:-1]):
            for i in range(innermost.count.constant):
                copy([_fix(member, innermost.variable, innermost.start + i) for member in members])
    else:
        with memory.nest(spans):
            copy(members)


def split_into_vectors(memory: Vectors, span: Range, most: int) -> VectorSplit:
    """Cut `span` into vectors of at most `most` lanes."""
    lanes = default_block(span.count.high, most)
    return VectorSplit(span, memory.counter(ceil_div(span.count, lanes)), memory.fresh(0, lanes - 1))


def _contiguous(
    memory: Vectors, access: Access, spans: Sequence[Range], most: int, strides: Sequence[int] = (1,)
) -> VectorSplit | None:
    """The widest way to cut one of `spans` so that neighbouring lanes are one of `strides` apart."""
    spans = [span for span in reversed(spans) if span.count.high > 1 and access.offset.uses(span.variable)]
    while most > 1:
        splits = [split_into_vectors(memory, span, most) for span in spans]
        fitting = [split for split in splits if split.applied_to(access).offset.stride(split.lane) in strides]
        if fitting:
            return max(fitting, key=lambda split: split.lane.high)
        most //= 2
    return None


def _interleaved(memory: Vectors, op: Map, most: int) -> tuple[Range | None, VectorSplit | None]:
    """Detect a destination that interleaves pairs or quads. Returns the range within them, and the split across."""
    to, group = op.store.to, op.ranges[-1]
    if group.count in (2, 4) and group.start == 0 and to.offset.stride(group.variable) == 1 and not to.guards:
        split = _contiguous(memory, to, op.ranges[:-1], most, (group.count.constant,))
        if split and not _apply(op, split._replace(overlaps=_may_overlap(op, split.span))).store.to.guards:
            return group, split
    return None, None


def _is_dense(source: Access, lane: Index) -> bool:
    """Whether reading these lanes in place beats a transpose. At a stride of four, a transpose takes fewer shuffles."""
    return source.is_compact(lane) and source.offset.stride(lane) != 4


def _may_overlap(op: Map, span: Range) -> bool:
    """Whether doing some points twice is harmless, and a vector may start at any of them."""
    steps = [access.offset.given(span.variable, span.variable + 1) - access.offset for access in op.accesses]
    even = not any(step.uses(span.variable) for step in steps)
    operands = [step.operand for step in op.store.steps if step.operand]
    to = op.store.to.buffer
    is_packing = to.home == "private" and op.source is not None and op.source.buffer != to
    are_numbers = all(each.buffer.home == "bound" and not each.offset.terms for each in operands)  # as zero points are
    return even and (not operands or (is_packing and are_numbers))


def _apply(op: Map, split: VectorSplit) -> Map:
    """`op` with the range of `split` replaced by a loop over vectors, and the lanes past its end guarded."""
    fixed = _fix(op, split.span.variable, split.span.start + split.local)
    inside = Guard(split.local, split.span.count)
    ranges = [split.outer if span is split.span else span for span in op.ranges]

    def guarded(access: Access) -> Access:
        """Guard the lanes, unless the access is a single element, such as a scale, which any lane may read."""
        return access.guarded(inside) if access.offset.terms or access == fixed.store.to else access

    return _with_accesses(replace(fixed, ranges=ranges), guarded)


def _fix(op: Map, name: Index, value: Index | int) -> Map:
    """`op` with `value` in place of the variable `name`."""
    values = assign([(name, value)])
    sums = [span.where(values) for span in op.sums]
    source = op.source.where(values) if op.source else None
    return replace(op, source=source, store=op.store.where(values), sums=sums)


def _with_accesses(op: Map, change: Callable[[Access], Access]) -> Map:
    source = change(op.source) if op.source else None
    return replace(op, source=source, store=op.store.with_accesses(change))


def _read(memory: Vectors, op: Map, lane: Index) -> LlvmValue:
    """Load one vector of the source, combined over the sums."""
    source = op.source
    zero = memory.fn.constant(storage_kind(op.element), 0, lane_count(lane))
    if not source:
        return zero
    if op.prefetch:
        memory.prefetch(source._replace(offset=source.offset + op.prefetch), lane)
    if not op.sums:
        return memory.read(source, lane, op.element)

    def combine(totals: list[LlvmValue]) -> list[LlvmValue]:
        return [POST_OPS[op.combine].apply(totals[0], memory.read(source, lane, op.element))]

    return memory.carry(op.sums, [zero], combine)[0]


def _write(memory: Vectors, members: list[Map], lane: Index, values: Sequence[LlvmValue]) -> None:
    """Store one vector for each member. Several are interleaved, and stored as one."""
    op = members[0]
    if len(members) == 1:
        finish(memory, op.store, lane, values[0], op.element)
        return
    parts = [
        rounded(memory, member.store, lane, value, op.element) for member, value in zip(members, values, strict=True)
    ]
    first = op.store.to.given(lane, 0)
    finish(memory, Store(first), index(0), interleave(parts), first.buffer.element)


def _transpose_block(memory: Vectors, members: list[Map], lane: Index, across: Index) -> None:
    """Read vectors that run along `across` and write vectors that run along `lane`.

    Most blocks need no mask. A test of the corners finds those, and they get unrolled code. The rest share a loop.
    """
    masks: list[Guard] = []

    def unmasked(access: Access, along: Index) -> Access:
        uniform, varying = split_guards(access.guards, along)
        masks.extend(varying)
        return access._replace(guards=uniform)

    inner = []
    for member in members:
        source = unmasked(member.source, across) if member.source else None
        store = member.store.with_accesses(partial(unmasked, along=lane))
        inner.append(replace(member, source=source, store=store))
    edges = at_ends(masks, lane)
    corners = None if edges is None else at_ends(edges, across)

    in_loops = partial(_transpose_in_loops, memory, members, lane, across)
    if corners is None or members[0].sums or not is_light(inner[0].store, lane):
        in_loops()
    elif corners:
        certain = [_without(member, masks) for member in inner]
        memory.fn.either(memory.holds(corners), partial(_transpose_unrolled, memory, certain, lane, across), in_loops)
    else:
        _transpose_unrolled(memory, inner, lane, across)


def _transpose_unrolled(memory: Vectors, members: list[Map], lane: Index, across: Index) -> None:
    blocks = []
    for member in members:
        rows = [_read(memory, _fix(member, lane, i), across) for i in range(lane_count(lane))]
        blocks.append(transpose(rows))
    for i, values in enumerate(zip(*blocks, strict=True)):
        _write(memory, [_fix(member, across, i) for member in members], lane, values)


def _transpose_in_loops(memory: Vectors, members: list[Map], lane: Index, across: Index) -> None:
    """Transpose through the stack, so that the code to read a row and the code to write one are emitted once."""
    element, lanes = members[0].element, lane_count(lane)
    kind = storage_kind(element)
    row_bytes = lanes * element.size
    blocks = [memory.fn.stack(lanes * row_bytes) for _ in members]
    row = memory.counter(lanes)
    with memory.over(row) as loop:
        for member, block in zip(members, blocks, strict=True):
            block.at(loop.index * row_bytes).store(_read(memory, _fix(member, lane, row.variable), across))
    for block in blocks:
        rows = [block.at(i * row_bytes).load(kind, lanes) for i in range(lanes)]
        for i, value in enumerate(transpose(rows)):
            block.at(i * row_bytes).store(value)
    with memory.over(row) as loop:
        values = [block.at(loop.index * row_bytes).load(kind, lanes) for block in blocks]
        _write(memory, [_fix(member, across, row.variable) for member in members], lane, values)


def _without(op: Map, guards: Sequence[Guard]) -> Map:
    def strip(access: Access) -> Access:
        return access._replace(guards=tuple(guard for guard in access.guards if guard not in guards))

    return _with_accesses(op, strip)
