"""Loads and stores a vector through any access: broadcast, contiguous, masked, shuffled or lane by lane."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from convplan.codegen.cpu.addresses import Addresses
from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.shuffles import concatenate
from convplan.codegen.ir.access import Access, Guard, doubtful
from convplan.codegen.ir.index import Index, Int, ceil_div, index, power_of_two_at_least, power_of_two_at_most
from convplan.codegen.maths.casts import cast, storage_kind
from convplan.layouts.elements import Element

_ZEROS = (0,) * 64  # what a load reads where its guard fails; room for a shuffled load of 16 doubles
_LEAST_STREAMED_BYTES = 16  # no narrower vector can bypass the caches
_PREFETCH_CODES = (0, 2, 1)  # the arguments of llvm.prefetch: for reading, into L2, data


def lane_count(lane: Index) -> int:
    return lane.high + 1


def split_guards(guards: Sequence[Guard], lane: Index) -> tuple[tuple[Guard, ...], tuple[Guard, ...]]:
    """The guards that are the same in every lane, and the others."""
    uniform = tuple(guard for guard in guards if not guard.position.uses(lane))
    varying = tuple(guard for guard in guards if guard.position.uses(lane))
    return uniform, varying


def at_ends(guards: Sequence[Guard], lane: Index) -> tuple[Guard, ...] | None:
    """Guards that hold only if the given ones hold in every lane. None if the two end lanes cannot tell."""
    if any(guard.position.stride(lane) is None for guard in guards):
        return None
    ends = []
    for guard in guards:
        ends += [guard.given(lane, 0), guard.given(lane, lane.high)]
    return doubtful(list(dict.fromkeys(ends)))


class Vectors(Addresses):
    """Vector loads and stores. In each method, `lane` is the unbound variable that runs along the vector."""

    def cast(self, value: LlvmValue, source: Element, destination: Element) -> LlvmValue:
        return cast(value, source, destination, self.target.converts_half)

    def read(self, access: Access, lane: Index, element: Element) -> LlvmValue:
        """Load, and convert to `element`."""
        return self.cast(self.load(access, lane), access.buffer.element, element)

    def load(self, access: Access, lane: Index) -> LlvmValue:
        uniform, varying = split_guards(access.guards, lane)
        if not varying:
            return self._load_all(access, lane)
        if access.offset == 0:  # a single number, such as a zero point, is there whatever the guards say
            return self.mask(access.guards, lane).select(self._load_all(access._replace(guards=()), lane), 0)
        can_mask = access.offset.stride(lane) == 1 and self._has_masks(access.buffer.element)
        load_some = self._load_masked if can_mask else self._gather
        ends = at_ends(varying, lane)
        if ends is None or (can_mask and not self._mask_is_wasteful(varying, lane)):
            return load_some(access, lane)
        unmasked = access._replace(guards=uniform)
        (value,) = self.fn.either(
            self.holds(ends), lambda: [self._load_all(unmasked, lane)], lambda: [load_some(access, lane)]
        )
        return value

    def store(self, access: Access, lane: Index, value: LlvmValue, streams: bool = False) -> None:
        """Store every lane that its guards allow. The caller has tested the guards that all lanes share."""
        _, varying = split_guards(access.guards, lane)
        access = access._replace(guards=varying)
        ends = at_ends(varying, lane)
        is_contiguous = not lane.terms or access.offset.stride(lane) == 1
        if ends is None or not is_contiguous:
            self._scatter(access, lane, value)
        elif varying:  # a masked store is many times slower than a plain one on AMD's AVX2
            store_some = self._store_masked if self._has_masks(access.buffer.element) else self._scatter
            self.fn.either(
                self.holds(ends),
                lambda: self._first(access, lane).store(value),
                lambda: store_some(access, lane, value),
            )
        elif streams and value.lanes * access.buffer.element.size >= _LEAST_STREAMED_BYTES:
            self._stream(access, lane, value)
        else:
            self._first(access, lane).store(value)

    def prefetch(self, access: Access, lane: Index, skip: Int = 0) -> None:
        """Prefetch into L2 the line `skip` bytes past the first lane. It may lie outside the buffer."""
        pointer = self._first(access, lane).at(self.value(skip))
        codes = [self.fn.constant("i32", code) for code in _PREFETCH_CODES]
        self.fn.call("llvm.prefetch.p0", "void", 0, pointer, *codes)

    def touch(self, access: Access) -> None:
        """Read a byte for the sake of its cache line. A processor drops most of a long burst of prefetches."""
        self.fn.emit("i8", 0, f"load volatile i8, {self._first(access, index(0))}")

    def mask(self, guards: Sequence[Guard], lane: Index) -> LlvmValue:
        """A vector that says, lane by lane, whether all of `guards` hold."""
        return reduce(LlvmValue.__and__, (self._mask(guard, lane) for guard in guards))

    def _mask(self, guard: Guard, lane: Index) -> LlvmValue:
        lanes = lane_count(lane)
        stride = guard.position.stride(lane)
        per_lane = [guard.given(lane, i) for i in range(lanes)]
        with self.fn.hoisted(self.depth(index(guard.size), *(each.position for each in per_lane))):
            if stride == 0:
                return self.holds([guard]).splat(lanes)
            if stride is None:
                mask = self.fn.constant("i1", 0, lanes)
                for i, each in enumerate(per_lane):
                    mask = mask.insert(i, self.holds([each]))
                return mask
            # Measured from the first lane the positions are constants, so only the limits are computed.
            reach = abs(stride) * lanes
            steps = self.fn.vector("i32" if reach < 2**30 else "i64", [stride * i for i in range(lanes)])

            def bound(limit: Index) -> LlvmValue:  # clamped so that it fits the narrow lanes
                value = self.value(limit - per_lane[0].position)
                return value.intrinsic("smax", -reach).intrinsic("smin", reach).to(steps.kind).splat(lanes)

            mask = steps < bound(index(guard.size))
            return mask if guard.position.low >= 0 else mask & (steps >= bound(index(0)))

    def _mask_is_wasteful(self, guards: Sequence[Guard], lane: Index) -> bool:
        """Whether the innermost loop would make a new mask for each of many vectors, most of which need none."""
        for guard in guards:
            first = guard.given(lane, 0).position
            is_many_vectors = first.high - first.low > 3 * lane.high
            if self.depth(first) == len(self.fn.scopes) - 1 and is_many_vectors:
                return True
        return False

    def _has_masks(self, element: Element) -> bool:
        return "avx512bw" in self.target.features or ("avx2" in self.target.features and element.size >= 4)

    def _first(self, access: Access, lane: Index) -> LlvmValue:
        """A pointer to the first lane."""
        return self.pointer(Access(access.buffer, access.offset.given(lane, 0)))

    def _or_zeros(self, access: Access) -> LlvmValue:
        """A pointer to `access` or, where its guards fail, to zeros. That needs no branch."""
        pointer = self.pointer(access)
        return self.holds(access.guards).select(pointer, self.fn.table(_ZEROS)) if access.guards else pointer

    def _load_all(self, access: Access, lane: Index) -> LlvmValue:
        """Load through an access whose guards are the same in every lane."""
        kind, lanes = storage_kind(access.buffer.element), lane_count(lane)
        stride = access.offset.stride(lane)
        if stride == 0:
            return self._or_zeros(access).load(kind).splat(lanes)
        first = access.given(lane, 0)
        if stride == 1:
            return self._or_zeros(first).load(kind, lanes)
        gaps = [access.offset.given(lane, i) - first.offset for i in range(lanes)]
        is_between_ends = all(not gap.terms and 0 <= gap.constant <= gaps[-1].constant for gap in gaps)
        if is_between_ends and access.is_compact(lane):
            return self._load_shuffled(first, [gap.constant for gap in gaps])
        return self._gather(access, lane)

    def _load_shuffled(self, first: Access, gaps: Sequence[int]) -> LlvmValue:
        """The elements at `gaps` from `first`, picked from whole vectors. The last ones overlap, to stay in bounds."""
        kind = storage_kind(first.buffer.element)
        extent = max(gaps) + 1
        width = min(len(gaps), power_of_two_at_most(extent))
        count = power_of_two_at_least(ceil_div(extent, width))
        starts = [min(piece * width, extent - width) for piece in range(count)]
        pointer = self._or_zeros(first)
        pieces = concatenate([pointer.at(start, kind).load(kind, width) for start in starts])
        picks = []
        for gap in gaps:
            piece = gap // width
            picks.append(piece * width + gap - starts[piece])
        return pieces.shuffle(picks)

    def _load_masked(self, access: Access, lane: Index) -> LlvmValue:
        zero = self.fn.constant(storage_kind(access.buffer.element), 0, lane_count(lane))
        pointer = self._first(access, lane)
        mask = self.mask(access.guards, lane)
        return self.fn.call(f"llvm.masked.load.{zero.suffix}.p0", zero.kind, zero.lanes, pointer, mask, zero)

    def _gather(self, access: Access, lane: Index) -> LlvmValue:
        vector = self.fn.constant(storage_kind(access.buffer.element), 0, lane_count(lane))
        for i in range(vector.lanes):
            vector = vector.insert(i, self._or_zeros(access.given(lane, i)).load(vector.kind))
        return vector

    def _store_masked(self, access: Access, lane: Index, value: LlvmValue) -> None:
        pointer = self._first(access, lane)
        mask = self.mask(access.guards, lane)
        self.fn.call(f"llvm.masked.store.{value.suffix}.p0", "void", 0, value, pointer, mask)

    def _stream(self, access: Access, lane: Index, value: LlvmValue) -> None:
        """Store past the caches, if the address turns out to be aligned."""
        size = value.lanes * access.buffer.element.size
        pointer = self._first(access, lane)
        address = self.fn.emit("i64", 0, f"ptrtoint {pointer} to i64")
        is_aligned = (address & (size - 1)).eq(0)
        past_caches = f"store {value}, {pointer}, align {size}, !nontemporal !{{i32 1}}"
        self.fn.either(is_aligned, lambda: self.fn.do(past_caches), lambda: pointer.store(value))

    def _scatter(self, access: Access, lane: Index, value: LlvmValue) -> None:
        nowhere = self.fn.stack(8)  # takes the lanes whose guards fail
        for i in range(value.lanes):
            one = access.given(lane, i)
            pointer = self.pointer(one)
            if one.guards:
                pointer = self.holds(one.guards).select(pointer, nowhere)
            pointer.store(value.extract(i))
