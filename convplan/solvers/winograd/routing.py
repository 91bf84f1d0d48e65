"""Flags in scratch that record what the screens find, and send each tile to the Winograd or the direct kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convplan.codegen.ir.access import Access, Home, Range, Store
from convplan.codegen.ir.index import Index, index
from convplan.codegen.ir.recorder import Recorder
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.statements import WORD, Either, Statement
from convplan.codegen.ir.views import packed


class Findings(NamedTuple):
    """The flags that the screen of one activation sets for a block of tiles."""

    unsafe: Access  # a word for each tile
    has_unsafe: Access
    goes_on: Access  # if this is zero, so many were unsafe that the rest were not even transformed

    @classmethod
    def of(cls, name: str, tiles: Range, home: Home = "private", blocks: Sequence[Range] = ()) -> Findings:
        unsafe = packed(f"unsafe_{name}_tiles", WORD, home, [*blocks, tiles])
        return cls(unsafe, *(packed(f"{name}_{each}", WORD, home, blocks) for each in ("has_unsafe", "goes_on")))


class Routing(NamedTuple):
    """The flags that say which kernel takes each tile of a block."""

    direct_tiles: Range
    has_direct: Access
    has_winograd: Access

    @classmethod
    def of(cls, tiles: Range) -> Routing:
        is_direct = packed("direct_tiles", WORD, "private", [tiles])
        return cls(tiles._replace(only_where=is_direct), word("has_direct"), word("has_winograd"))

    def decide(self, findings: Sequence[Findings], veto: Access | None = None, vetoes: Sequence[Range] = ()) -> Routine:
        """Set the flags. The direct kernel takes the unsafe tiles, or all if a screen gave up or a `veto` is set."""
        code = Recorder(index(0))
        takes_all = code.cell(code.constant(0, WORD))
        if veto:
            for _ in points(code, vetoes):
                takes_all.value |= code.load(veto, WORD)
        takes_some = takes_all.value
        for each in findings:
            takes_all.value |= code.load(each.goes_on, WORD) - 1
            takes_some |= code.load(each.has_unsafe, WORD)
        code.write(Store(self.has_direct), takes_some)
        code.write(Store(self.has_winograd), takes_all.value.eq(0).select(takes_some.like(1), 0))
        tiles = self.direct_tiles
        assert tiles.only_where
        for _ in code.when_all(takes_some.eq(0), holds=False):
            for _ in points(code, [tiles._replace(only_where=None)]):
                is_direct = takes_all.value
                for each in findings:
                    is_direct |= code.load(each.unsafe, WORD)
                code.write(Store(tiles.only_where), is_direct)
        return code.routine


def word(name: str) -> Access:
    return packed(name, WORD, "private", [])


def if_set(flag: Access, body: Sequence[Statement], otherwise: Sequence[Statement] = ()) -> Either:
    return Either([], flag, index(0), otherwise, body)


def set_word(flag: Access, number: int) -> Routine:
    code = Recorder(index(0))
    write_word(code, flag, number)
    return code.routine


def write_word(code: Recorder, flag: Access, number: int) -> None:
    code.write(Store(flag), code.constant(number, WORD))


def points(code: Recorder, spans: Sequence[Range]) -> Iterator[list[Index]]:
    """Loops that bind the variables of `spans`, even where they run once."""
    return code.nest(spans, unroll=0)
