"""The statements that a stage is made of: loops, maps, contractions and transforms. Solvers write them for emitters.

test_statements.py and test_skipping.py, in tests/codegen/, have a short example of each statement.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from convplan.codegen.ir.access import Access, Range, Step, Store, present
from convplan.codegen.ir.index import Index, Int, Term, assign, index, ravel, unravel
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.elements import Element

if TYPE_CHECKING:
    from convplan.codegen.ir.routine import Routine

MAX_ROWS = 4096  # the most rows of one Contract, whose table of row addresses lives on the stack
WORD, WORD_BITS = Element("uint64", 8, signed=False), 64  # what a `Mark` writes
INT16_PAIR = Element("int16 pair", 4)  # the two neighbours that an atom of depth 2 takes, as one element
ENERGY_FLOOR = 2.0**-126  # sums of squares start here, so that none is subnormal, which would be slow

Matrix: TypeAlias = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Map:
    """A copy or a reduction: at every point of `ranges`, read `source` as `element`, combine it over `sums`, store.

    Combining starts from zero, which is also the value without a source. The emitter finds the ranges to vectorise and
    to transpose.
    """

    ranges: Sequence[Range]
    source: Access | None
    store: Store
    element: Element
    sums: Sequence[Range] = ()
    combine: str = "add"
    prefetch: Int = 0  # if not zero, the source is also fetched this many elements ahead

    @property
    def accesses(self) -> list[Access]:
        return present(self.source) + self.store.accesses


class Tile(NamedTuple):
    """A block of accumulators: `height` rows by one vector for each value of `vector`."""

    atom: Atom
    height: int
    vector: Range
    lane: Range


class Fetch(NamedTuple):
    """Cache lines to fetch, one for each point of `lines`. As a statement, it reads them all at once.

    A `Contract` prefetches them, so there they may lie outside the buffer. Several of its executions may share the
    prefetching: this one is number `turn` of `turns`.
    """

    lines: Sequence[Range]
    access: Access
    turn: Index = index(0)
    turns: int = 1

    @property
    def accesses(self) -> list[Access]:
        return [self.access]

    def after(self, loops: Sequence[Range]) -> Fetch:
        """The lines that the next iteration of these nested loops needs."""
        counts = [span.count for span in loops]
        digits = unravel(ravel([span.local for span in loops], counts) + 1, counts)
        return self.where(
            assign((span.variable, span.start + digit) for span, digit in zip(loops, digits, strict=True))
        )

    def where(self, values: Mapping[Term, Index]) -> Fetch:
        lines = [span._replace(start=span.start.substitute(values)) for span in self.lines]
        return self._replace(lines=lines, access=Access(self.access.buffer, self.access.offset.substitute(values)))


class Scaling(NamedTuple):
    """Turns a `Contract`'s integer sums into floats: `sum * before * b * a * after`, added up over `loops`."""

    a: Access  # for each row
    b: Access  # for each lane
    loops: Sequence[Range] = ()  # outside the contraction's `sums`
    before: float = 1
    after: float = 1


@dataclass(frozen=True)
class Contract:
    """A batch-reduce GEMM: for every row, column, vector and lane, store the sum of `a * b` over `sums`.

    The points of `rows` are taken as one flat list and cut into tiles. An operand that does not depend on the lane is
    broadcast. For an atom of depth d, `a` and `b` name the first of d neighbouring elements.

    A matrix atom takes the whole of the last of `sums` at once, along which `a` is contiguous and `b` evenly spaced.
    It reads the atom's number of rows of `a`, `row_stride` apart, from any row on, so its buffer needs room for that.

    With `nonzeros`, a row takes only those points of `sums` that have a bit in its word, as a `Mark` of `a` wrote it.
    Its tile is then one or two rows high.
    """

    tile: Tile
    rows: Sequence[Range]
    columns: Range
    sums: Sequence[Range]
    a: Access
    b: Access
    store: Store
    unfinished: Store | None = None  # takes the place of `store` while `remaining` is above zero
    remaining: Index = field(default=index(0))
    prefetch: int = 0  # if not zero, the next column's `b` is this many elements on, and is fetched meanwhile
    zero_point: Access | None = None  # subtracted from each element of `a`; for atoms that multiply bytes
    b_zero_point: Access | None = None  # likewise for each lane of `b`; it takes one more accumulator in each row
    nonzeros: Access | None = None
    meanwhile: Sequence[Fetch] = ()  # fetched while the products keep the processor busy
    is_rare: bool = False  # it seldom runs, so it gets one height of tile and little unrolling, which compile sooner
    scaling: Scaling | None = None

    def right_factors(self) -> list[Access | None]:
        """The factor of `a` for each accumulator of a row. None stands for ones, which give the sum of `a` itself."""
        vector = self.tile.vector
        vectors: list[Access | None] = [self.b.given(vector.variable, j) for j in range(vector.count.constant)]
        return [*vectors, None] if self.b_zero_point else vectors

    @property
    def accesses(self) -> list[Access]:
        accesses = present(self.a, self.b, self.zero_point, self.b_zero_point, self.nonzeros) + self.store.accesses
        accesses += [fetch.access for fetch in self.meanwhile]
        accesses += present(*(span.only_where for span in (*self.rows, *self.sums)))
        if self.scaling:
            accesses += [self.scaling.a, self.scaling.b]
        if self.unfinished:
            accesses += self.unfinished.accesses
        return accesses


def row_stride(a: Access, rows: Sequence[Range]) -> int:
    """The stride of `a` along the innermost of `rows` that has several values. Zero if there is no constant one."""
    for span in reversed(rows):
        if span.count.high > 1:
            return a.offset.stride(span.variable) or 0
    return 0


class Mixing(NamedTuple):
    """A matrix along one axis: each value of `outputs` is the sum over `inputs`, weighted by that row of `matrix`.

    `outputs` is all the rows, or else one that is chosen at run time.
    """

    matrix: Matrix
    inputs: Range
    outputs: Range


class Addend(NamedTuple):
    """Values that may be added to the results of a `Transform` before they are stored. Two flags decide at run time."""

    values: Access
    has_values: Access
    has_source: Access  # if this is zero, the values are the whole results


@dataclass(frozen=True)
class Transform:
    """Read a small block of vectors as `element`, multiply it by a matrix along each of its axes, and store it."""

    axes: Sequence[Mixing]
    lane: Index
    source: Access
    store: Store
    element: Element
    zero_point: Access | None = None  # subtracted from each element that is read
    prefetch: int = 0  # if not zero, the source is also fetched this many elements ahead
    prefetch_store: int = 0  # the same for the destination
    prologue: tuple[Step, ...] = ()  # each element goes through these as it is read
    source_factor: float = 1  # multiplies each element that is read
    result_factor: float = 1  # multiplies each result
    energy: Access | None = None  # receives each lane's sum of the squares that were read, on top of `ENERGY_FLOOR`s
    addend: Addend | None = None

    @property
    def accesses(self) -> list[Access]:
        optional = present(self.zero_point, self.energy, *(self.addend or ()))
        return Store(self.source, self.prologue).accesses + optional + self.store.accesses


@dataclass(frozen=True)
class Loop:
    """Run `body` for every point of `ranges`, the last one innermost."""

    ranges: Sequence[Range]
    body: Sequence[Statement]

    @property
    def accesses(self) -> list[Access]:
        flags = present(*(span.only_where for span in self.ranges))
        return flags + [access for statement in self.body for access in statement.accesses]


@dataclass(frozen=True)
class Mark:
    """Write a word for every point of `ranges`, with a bit for each point of `bits` at which `source` is not zero.

    Bits are numbered as if each range had its greatest length. A bit stands for `depth` neighbouring elements.
    """

    ranges: Sequence[Range]
    bits: Sequence[Range]
    source: Access
    to: Access
    depth: int = 1

    @property
    def accesses(self) -> list[Access]:
        return [self.source, self.to]


@dataclass(frozen=True)
class Dots:
    """Add the dot product of `a` and `b` to `to`, for every row and each point of `bits` that the row's word marks.

    A dot product runs over the `held` vectors, which keep the row's `a` in registers.
    """

    atom: Atom
    rows: Sequence[Range]
    bits: Sequence[Range]
    held: Range
    lane: Index
    a: Access
    b: Access
    word: Access
    to: Access

    @property
    def accesses(self) -> list[Access]:
        return [self.a, self.b, self.word, self.to]


@dataclass(frozen=True)
class Either:
    """Run `few` if the words at all points of `ranges` have at most `most` bits set between them, and else `many`."""

    ranges: Sequence[Range]
    word: Access
    most: Index
    few: Sequence[Statement]
    many: Sequence[Statement]

    @property
    def accesses(self) -> list[Access]:
        return [self.word, *Loop((), [*self.few, *self.many]).accesses]


Statement: TypeAlias = "Loop | Map | Contract | Transform | Mark | Dots | Either | Routine | Fetch"
