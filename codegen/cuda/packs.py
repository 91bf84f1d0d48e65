"""Loads and stores a thread's lanes through any access, in pieces as wide as its addresses allow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.writer import Writer
from convplan.codegen.ir.access import Access, Buffer
from convplan.codegen.ir.index import Index, Int, index, variable
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.targets.gpu import lanes_for
from convplan.layouts.elements import Element


class Pack(NamedTuple):
    """A C variable with one element for each lane."""

    name: str
    element: Element


def pack_type(element: Element, lanes: int) -> str:
    return f"Pack<{storage_kind(element)}, {lanes}>"


class Packs(Writer):
    """A writer of loads and stores, which resolves the accesses that it is given. `lane` is an unbound variable."""

    def __init__(self, tables: dict[tuple[int, ...], str], pointers: Mapping[Buffer, str], aligned: bool) -> None:
        super().__init__(tables)
        self.pointers = dict(pointers)
        self._aligned = aligned

    def width(self, access: Access, along: Index, most: int) -> int:
        """The most neighbours along a variable that are always adjacent, aligned, and all present or all absent."""
        if access.buffer.home == "bound" and not self._aligned:
            return 1
        width = min(most, lanes_for(access.buffer.element))
        while width > 1 and not self._moves_whole(self.resolve_access(access), along, width):
            width //= 2
        return width

    def pack(self, element: Element, lane: Index) -> Pack:
        """Declare a pack of zeros."""
        return Pack(self.declare(pack_type(element, lane.high + 1)), element)

    def pointer(self, access: Access) -> str:
        return f"{self.pointers[access.buffer]} + {self.integer(access.offset)}"

    def load(self, access: Access, lane: Index, reuses: bool = True) -> Pack:
        """Load a pack. With `reuses`, an equal load in scope serves instead, so the memory must not have changed."""
        access, element = self.resolve_access(access), access.buffer.element
        if not reuses or (access, lane) not in self.known:
            name = self.pack(element, lane).name
            with self._pieces(access, lane) as (piece, first, width):
                value = f"load_if<{pack_type(element, width)}>({self.holds(piece.guards)}, {self.pointer(piece)})"
                self.line(f"put({name}, {first}, {value});")
            self.known[access, lane] = name
        return Pack(self.known[access, lane], element)

    def store(self, access: Access, lane: Index, pack: Pack) -> None:
        with self._pieces(self.resolve_access(access), lane) as (piece, first, width):
            with self.when(self.holds(piece.guards)):
                self.line(f"store({self.pointer(piece)}, get<{width}>({pack.name}, {first}));")

    def read(self, access: Access, lane: Index, element: Element, zero_point: Access | None = None) -> Pack:
        """Load, convert to `element` and subtract the zero point. Lanes whose guards fail stay zero."""
        loaded = self.load(access, lane)
        zero = self.load(zero_point.guarded(*access.guards), lane) if zero_point else None
        if loaded.element == element and not zero:
            return loaded
        if (loaded, zero, element) not in self.known:
            result = self.pack(element, lane)
            with self.each(lane) as i:
                value = self.get(loaded, i, element)
                if zero:
                    value = value - self.get(zero, i, element)
                self.set(result, i, value)
            self.known[loaded, zero, element] = result.name
        return Pack(self.known[loaded, zero, element], element)

    @contextmanager
    def each(self, lane: Index) -> Iterator[Index]:
        """An unrolled loop over the lanes."""
        with self.scope(""), self.loop(lane.high + 1, unroll=lane.high + 1) as i:
            yield i

    def get(self, pack: Pack, i: Int, element: Element | None = None) -> Scalar:
        value = Scalar(self, storage_kind(pack.element), f"{pack.name}.at[{self.integer(i)}]")
        return value.cast(pack.element, element or pack.element)

    def set(self, pack: Pack, i: Int, value: Scalar) -> None:
        self.line(f"{pack.name}.at[{self.integer(i)}] = {value};")

    @contextmanager
    def _pieces(self, access: Access, lane: Index) -> Iterator[tuple[Access, str, int]]:
        """A loop over the pieces of an access. Gives each one's place, its first lane and its width."""
        width = self.width(access, lane, lane.high + 1)
        pieces = (lane.high + 1) // width
        with self.loop(pieces, unroll=pieces) as number:
            yield access.given(lane, number * width), self.integer(number * width), width

    @staticmethod
    def _moves_whole(access: Access, along: Index, width: int) -> bool:
        """Whether each piece of `width` neighbours is adjacent and aligned, and no guard cuts through it."""
        piece = variable("piece", (along.high + 1) // width)
        within = variable("within", width)
        access = access.given(along, piece * width + within)
        boundaries = [access.offset - within]
        for guard in access.guards:
            if guard.position.uses(within):
                boundaries += [guard.position - within, index(guard.size)]
        return all(_is_multiple(each, width) and not each.uses(within) for each in boundaries)


def _is_multiple(value: Index, factor: int) -> bool:
    return all(number % factor == 0 for number in (value.constant, *value.terms.values()))
