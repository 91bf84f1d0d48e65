"""Loads and stores a vector through any access: broadcast, contiguous, masked, shuffled or lane by lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from convplan.codegen.casts import cast, storage_kind
from convplan.codegen.cpu.addresses import Addresses
from convplan.codegen.cpu.builder import Value
from convplan.codegen.index import Index, Int, assign, index
from convplan.codegen.program import Access, Guard, doubtful
from convplan.layouts.elements import Element

_ZEROS = (0,) * 64  # what a load reads where its guard fails; as long as the widest vector


def lane_count(lane: Index) -> int:
    return lane.high + 1


def split_guards(guards: Sequence[Guard], lane: Index) -> tuple[tuple[Guard, ...], tuple[Guard, ...]]:
    """(those that are the same in every lane, the others)"""
    return tuple(g for g in guards if not g.position.uses(lane)), tuple(g for g in guards if g.position.uses(lane))


def at_ends(guards: Sequence[Guard], lane: Index) -> tuple[Guard, ...] | None:
    """Guards that hold only if the given ones hold in every lane. None if the two end lanes cannot tell."""
    if any(guard.position.stride(lane) is None for guard in guards):
        return None
    ends = [assign([(lane, end)]) for end in (0, lane.high)]
    return doubtful(list(dict.fromkeys(Guard(g.position.substitute(end), g.size) for g in guards for end in ends)))


def concatenate(vectors: Sequence[Value]) -> Value:
    """A power of two of equally long vectors, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def across_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce a vector to one lane, halving it in a fixed order."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value


class Vectors(Addresses):
    def cast(self, value: Value, source: Element, destination: Element) -> Value:
        return cast(value, source, destination, self.target.converts_half)

    def read(self, access: Access, lane: Index, element: Element) -> Value:
        return self.cast(self.load(access, lane), access.buffer.element, element)

    def load(self, access: Access, lane: Index) -> Value:
        kind, lanes = storage_kind(access.buffer.element), lane_count(lane)
        uniform, varying = split_guards(access.guards, lane)
        if not varying:
            return self._load_all(access, lane)
        contiguous, ends = access.offset.stride(lane) == 1, at_ends(varying, lane)

        def some() -> list[Value]:
            if not contiguous or not self._has_masks(access.buffer.element):
                return [self._gather(access, lane)]
            zero = self.fn.constant(kind, 0, lanes)
            pointer, mask = self._first(access, lane), self.mask(access.guards, lane)
            return [self.fn.call(f"llvm.masked.load.{zero.suffix}.p0", kind, lanes, pointer, mask, zero)]

        if ends is None or (contiguous and self._has_masks(access.buffer.element) and not self._sweeps(varying, lane)):
            return some()[0]
        unmasked = access._replace(guards=uniform)
        return self.fn.either(self.holds(ends), lambda: [self._load_all(unmasked, lane)], some)[0]

    def store(self, access: Access, lane: Index, value: Value, streams: bool = False) -> None:
        """Store every lane that its guards allow. The caller has tested the guards that all lanes share."""
        varying = split_guards(access.guards, lane)[1]
        ends = at_ends(varying, lane)

        def some() -> None:
            if self._has_masks(access.buffer.element):
                pointer, mask = self._first(access, lane), self.mask(varying, lane)
                self.fn.call(f"llvm.masked.store.{value.suffix}.p0", "void", 0, value, pointer, mask)
            else:
                self._scatter(access._replace(guards=varying), lane, value)

        if lane.terms and (access.offset.stride(lane) != 1 or ends is None):
            self._scatter(access._replace(guards=varying), lane, value)
        elif varying:  # a masked store is many times slower than a plain one on AMD's AVX2
            self.fn.either(self.holds(ends or ()), lambda: self._first(access, lane).store(value), some)
        elif streams and (size := value.lanes * access.buffer.element.size) >= 16:
            pointer = self._first(access, lane)
            aligned = (self.fn.emit("i64", 0, f"ptrtoint {pointer} to i64") & (size - 1)).eq(0)
            past_caches = f"store {value}, {pointer}, align {size}, !nontemporal !{{i32 1}}"
            self.fn.either(aligned, lambda: self.fn.do(past_caches), lambda: pointer.store(value))
        else:
            self._first(access, lane).store(value)

    def prefetch(self, access: Access, lane: Index, skip: Int = 0) -> None:
        """Fetch into L2 the line `skip` bytes past the first lane. It need not exist."""
        pointer = self._first(access, lane).at(self.value(skip))
        self.fn.call("llvm.prefetch.p0", "void", 0, pointer, *(self.fn.constant("i32", code) for code in (0, 2, 1)))

    def mask(self, guards: Sequence[Guard], lane: Index) -> Value:
        return reduce(Value.__and__, (self._mask(guard, lane) for guard in guards))

    def _mask(self, guard: Guard, lane: Index) -> Value:
        lanes, stride = lane_count(lane), guard.position.stride(lane)
        each = [Guard(guard.position.substitute(assign([(lane, i)])), guard.size) for i in range(lanes)]
        with self.fn.hoisted(self.depth(index(guard.size), *(g.position for g in each))):
            if stride == 0:
                return self.holds([guard]).splat(lanes)
            if stride is None:
                mask = self.fn.constant("i1", 0, lanes)
                return reduce(lambda mask, i: mask.insert(i, self.holds([each[i]])), range(lanes), mask)
            reach = abs(stride) * lanes
            steps = self.fn.vector("i32" if reach < 2**30 else "i64", [stride * i for i in range(lanes)])

            def bound(limit: Index) -> Value:  # clamped so that it fits the narrow lanes
                value = self.value(limit - each[0].position)
                return value.intrinsic("smax", -reach).intrinsic("smin", reach).to(steps.kind).splat(lanes)

            mask = steps < bound(index(guard.size))
            return mask if guard.position.low >= 0 else mask & (steps >= bound(index(0)))

    def _sweeps(self, guards: Sequence[Guard], lane: Index) -> bool:
        """Whether the innermost loop would make a new mask for each of many vectors, most of which need none."""
        ends = [guard.position.substitute(assign([(lane, 0)])) for guard in guards]
        return any(self.depth(end) == len(self.fn.scopes) - 1 and end.high - end.low > 3 * lane.high for end in ends)

    def _has_masks(self, element: Element) -> bool:
        return "avx512bw" in self.target.features or ("avx2" in self.target.features and element.size >= 4)

    def _first(self, access: Access, lane: Index) -> Value:
        return self.pointer(Access(access.buffer, access.offset.substitute(assign([(lane, 0)]))))

    def _or_zeros(self, access: Access) -> Value:
        pointer = self.pointer(access)
        return self.holds(access.guards).select(pointer, self.fn.table(_ZEROS)) if access.guards else pointer

    def _load_all(self, access: Access, lane: Index) -> Value:
        kind, lanes, stride = storage_kind(access.buffer.element), lane_count(lane), access.offset.stride(lane)
        if stride == 0:
            return self._or_zeros(access).load(kind).splat(lanes)
        first = access.where(assign([(lane, 0)]))
        if stride == 1:
            return self._or_zeros(first).load(kind, lanes)
        gaps = [access.offset.substitute(assign([(lane, i)])) - first.offset for i in range(lanes)]
        span = max(gap.constant for gap in gaps) + 1
        if not access.is_compact(lane) or any(gap.terms or not 0 <= gap.constant <= gaps[-1].constant for gap in gaps):
            return self._gather(access, lane)
        # Cover the span with whole vectors, the last ones overlapping, so that nothing outside it is read.
        width, pointer = min(lanes, 1 << (span.bit_length() - 1)), self._or_zeros(first)
        starts = [min(i * width, span - width) for i in range(1 << ((span - 1) // width).bit_length())]
        pieces = concatenate([pointer.at(start, kind).load(kind, width) for start in starts])
        return pieces.shuffle([(i := gap.constant // width) * width + gap.constant - starts[i] for gap in gaps])

    def _gather(self, access: Access, lane: Index) -> Value:
        vector = self.fn.constant(storage_kind(access.buffer.element), 0, lane_count(lane))
        for i in range(vector.lanes):
            vector = vector.insert(i, self._or_zeros(access.where(assign([(lane, i)]))).load(vector.kind))
        return vector

    def _scatter(self, access: Access, lane: Index, value: Value) -> None:
        nowhere = self.fn.stack(8)
        for i in range(value.lanes):
            one = access.where(assign([(lane, i)]))
            pointer = self.pointer(one)
            (self.holds(one.guards).select(pointer, nowhere) if one.guards else pointer).store(value.extract(i))
