"""The small IR between solvers and emitters: stages of loops, maps, contractions and transforms over named buffers.

test_statements.py and test_skipping.py, in tests/codegen/, have a short example of each statement.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from convplan.codegen.ir.index import (
    Index,
    Int,
    Term,
    assign,
    index,
    minimum,
    product,
    ravel,
    round_up,
    unravel,
    variable,
)
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.checks import MAX_EXTENT
from convplan.layouts.elements import Element
from convplan.layouts.memo import cached_property

if TYPE_CHECKING:
    from convplan.codegen.ir.routine import Routine

CACHE_LINE = 64
MAX_ROWS = 4096  # of one Contract, whose table of row addresses lives on the stack
WORD, WORD_BITS = Element("uint64", 8, signed=False), 64  # what a `Mark` writes
ENERGY_FLOOR = 2.0**-126  # sums of squares start here, so that none is subnormal, which would be slow
_COMPACT_VECTORS = 4  # the most that are loaded in order to pick one vector's lanes from them

# What every stage is told at run time. The batch is not compiled in, so a new batch size can reuse code.
ITEM = variable("item", 2**56)
THREAD = variable("thread", 2**16)
FIRST_IMAGE = variable("first image", MAX_EXTENT)
IMAGES = variable("images", MAX_EXTENT + 1)

# Bytes after each thread's copy of a buffer. Without them its prefetcher takes lines that the next thread is writing.
_PRIVATE_GAP = 4096

Home: TypeAlias = Literal["bound", "shared", "private", "prepared"]
# When a stage runs: as memory is bound, at the start of a run, for each round of images, or at the end of a run.
When: TypeAlias = Literal["bind", "start", "round", "end"]
Matrix: TypeAlias = tuple[tuple[float, ...], ...]
Rewrite: TypeAlias = Callable[[Index], Index]


@dataclass(frozen=True)
class Buffer:
    """Memory that the caller binds, scratch (shared, or private to each thread), or prepared once at bind time."""

    name: str
    element: Element
    home: Home = "bound"
    size: int = 0  # elements; unknown for bound memory

    @property
    def bytes(self) -> int:
        return round_up(self.size * self.element.size, CACHE_LINE) + (_PRIVATE_GAP if self.home == "private" else 0)


class Range(NamedTuple):
    """`variable` takes the `count` values from `start`. A count below one means none.

    In a `Loop` or a `Contract` on a CPU, it can leave out the values at which the word `only_where` is zero.
    """

    variable: Index
    count: Index  # type: ignore[assignment]  # hides tuple.count
    start: Index = index(0)
    only_where: Access | None = None

    @property
    def local(self) -> Index:
        """The variable, counted from `start`."""
        return self.variable - self.start

    def bounds_any(self, spans: Sequence[Range]) -> bool:
        """Whether the start or the count of any of `spans` depends on this range's variable."""
        return any(span.start.uses(self.variable) or span.count.uses(self.variable) for span in spans)


def whole(name: str, count: Int) -> Range:
    """A new variable that takes the values from 0 to `count - 1`."""
    return Range(variable(name, count), index(count))


def variables(spans: Sequence[Range]) -> list[Index]:
    return [span.variable for span in spans]


def block(name: str, total: Int, size: int, position: Index) -> Range:
    """The block at `position` when `total` values are cut into blocks of `size`."""
    count = index(1) if size == 1 else minimum(size, total - position * size)
    return Range(variable(name, total), count, position * size)


def share(name: str, total: Int, parts: Range) -> Range:
    """One of `parts` nearly equal stretches of `total` values."""
    if parts.count == total:
        return Range(variable(name, total), index(1), parts.variable)
    first = total * parts.variable // parts.count
    stop = total * (parts.variable + 1) // parts.count
    return Range(variable(name, total), stop - first, first)


class Guard(NamedTuple):
    """0 <= position < size"""

    position: Index
    size: Int

    @property
    def is_certain(self) -> bool:
        return self.position.low >= 0 and (self.size - self.position.greatest).low > 0

    def rewrite(self, rewrite: Rewrite) -> Guard:
        return Guard(rewrite(self.position), rewrite(self.size) if isinstance(self.size, Index) else self.size)

    def given(self, name: Index, value: Int) -> Guard:
        return self.rewrite(lambda expression: expression.given(name, value))


def doubtful(guards: Sequence[Guard]) -> tuple[Guard, ...]:
    """The guards that can fail, and so need a test at run time."""
    return tuple(guard for guard in guards if not guard.is_certain)


def _rewrite_guards(guards: Sequence[Guard], rewrite: Rewrite) -> tuple[Guard, ...]:
    return doubtful([guard.rewrite(rewrite) for guard in guards])


class Access(NamedTuple):
    """One element of a buffer. Where a guard fails, memory is not touched: a load gives zero and a store is dropped."""

    buffer: Buffer
    offset: Index
    guards: tuple[Guard, ...] = ()

    def guarded(self, *guards: Guard) -> Access:
        return self._replace(guards=self.guards + doubtful(guards))

    def is_compact(self, lane: Index) -> bool:
        """Whether the end lanes are a constant distance apart, so short that a few vectors and a shuffle read all."""
        distance = self.offset.given(lane, lane.high) - self.offset.given(lane, 0)
        return not distance.terms and 0 <= distance.constant < _COMPACT_VECTORS * (lane.high + 1)

    def rewrite(self, rewrite: Rewrite) -> Access:
        return Access(self.buffer, rewrite(self.offset), self.guards and _rewrite_guards(self.guards, rewrite))

    def where(self, values: Mapping[Term, Index]) -> Access:
        """This access with `values` in place of their variables. Guards that become certain are dropped."""
        return self.rewrite(lambda expression: expression.substitute(values))

    def given(self, name: Index, value: Int) -> Access:
        """`where`, for one variable."""
        return self.where(assign([(name, value)]))


def present(*accesses: Access | None) -> list[Access]:
    return [access for access in accesses if access]


class Step(NamedTuple):
    """One operation on a value on its way to memory. `name` is one of:

    - a post-op, which takes `numbers`, or else `operand` less `zero_point` times `scale`;
    - `mask`, which gives zero where `operand` is at most zero;
    - `cast`, to `element`;
    - `divide_exactly`, by the one number, of which the value is a multiple that may have wrapped around;
    - `sum`, `sum_of_squares` or `magnitude`, which update that statistic in `operand` and leave the value alone.
    """

    name: str
    operand: Access | None = None
    zero_point: Access | None = None
    numbers: tuple[float, ...] = ()
    element: Element | None = None
    scale: Access | None = None

    @property
    def accesses(self) -> list[Access]:
        return present(self.operand, self.zero_point, self.scale)


class Store(NamedTuple):
    """Apply `steps`, round to the destination's type and write. Where `live` fails, write zero instead."""

    to: Access
    steps: tuple[Step, ...] = ()
    live: tuple[Guard, ...] = ()
    streams: bool = False  # bypass the caches where alignment allows

    def after(self, *steps: Step) -> Store:
        """This store with `steps` in front of its own."""
        return self._replace(steps=steps + self.steps)

    def with_accesses(self, change: Callable[[Access], Access]) -> Store:
        """This store with `change` applied to its destination and to the operands of its steps."""
        steps = []
        for step in self.steps:
            given = step.operand, step.zero_point, step.scale
            operand, zero_point, scale = (change(access) if access else None for access in given)
            steps.append(step._replace(operand=operand, zero_point=zero_point, scale=scale))
        return self._replace(to=change(self.to), steps=tuple(steps))

    def rewrite(self, rewrite: Rewrite) -> Store:
        changed = self.with_accesses(lambda access: access.rewrite(rewrite))
        return changed._replace(live=_rewrite_guards(self.live, rewrite))

    def where(self, values: Mapping[Term, Index]) -> Store:
        return self.rewrite(lambda expression: expression.substitute(values))

    def given(self, name: Index, value: Int) -> Store:
        return self.where(assign([(name, value)]))

    @property
    def accesses(self) -> list[Access]:
        accesses = [self.to]
        for step in self.steps:
            accesses += step.accesses
        return accesses


@dataclass(frozen=True)
class Map:
    """For every point of `ranges`: read `source` as `element`, combine it over `sums`, and store it.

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
    """Cache lines that are needed soon, one for each point of `lines`. They need not exist.

    Several runs of a `Contract` may share the work: this one is `turn` of `turns`.
    """

    lines: Sequence[Range]
    access: Access
    turn: Index = index(0)
    turns: int = 1

    def after(self, loops: Sequence[Range]) -> Fetch:
        """The same lines, one step later in these nested loops."""
        counts = [span.count for span in loops]
        digits = unravel(ravel([span.local for span in loops], counts) + 1, counts)
        return self.where(
            assign((span.variable, span.start + digit) for span, digit in zip(loops, digits, strict=True))
        )

    def where(self, values: Mapping[Term, Index]) -> Fetch:
        lines = [span._replace(start=span.start.substitute(values)) for span in self.lines]
        return self._replace(lines=lines, access=Access(self.access.buffer, self.access.offset.substitute(values)))


@dataclass(frozen=True)
class Contract:
    """For every row, column, vector and lane: store the sum of `a * b` over `sums`. A batch-reduce GEMM.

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

    def right_factors(self) -> list[Access | None]:
        """What each accumulator of a row multiplies `a` by. None stands for ones, which give the sum of `a` itself."""
        vector = self.tile.vector
        vectors: list[Access | None] = [self.b.given(vector.variable, j) for j in range(vector.count.constant)]
        return [*vectors, None] if self.b_zero_point else vectors

    @property
    def accesses(self) -> list[Access]:
        accesses = present(self.a, self.b, self.zero_point, self.b_zero_point, self.nonzeros) + self.store.accesses
        accesses += [fetch.access for fetch in self.meanwhile]
        accesses += present(*(span.only_where for span in (*self.rows, *self.sums)))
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
    """For each value of `outputs`, the sum over `inputs` weighted by that row of `matrix`.

    `outputs` is all the rows, or else one that is chosen at run time.
    """

    matrix: Matrix
    inputs: Range
    outputs: Range


class Addend(NamedTuple):
    """What may join the results of a `Transform` before they are stored. Two words decide that as it runs."""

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
    prefetch_store: int = 0  # and so is the destination
    prologue: tuple[Step, ...] = ()  # each element goes through these as it is read
    source_factor: float = 1  # multiplies each element that is read,
    result_factor: float = 1  # and this each result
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
    """For every point of `ranges`, write a word with a bit for each point of `bits` at which `source` is not zero.

    Bits are numbered as if each range had its greatest length. One stands for `depth` neighbouring elements.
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
    """For every row, and each point of `bits` that its word marks: add the dot product of `a` and `b` to `to`.

    That runs over `held` vectors, in which the row's `a` stays in registers.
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


Statement: TypeAlias = "Loop | Map | Contract | Transform | Mark | Dots | Either | Routine"


@dataclass(frozen=True)
class Stage:
    """Independent work items. Any thread may run any item; all are done before the next stage begins."""

    name: str
    items: Int
    body: Sequence[Statement]
    when: When = "round"


def each_item(name: str, spans: Sequence[Range], body: Sequence[Statement], when: When = "round") -> Stage:
    """A stage with one work item for each point of `spans`."""
    counts = [span.count for span in spans]
    point = [Range(span.variable, index(1), digit) for span, digit in zip(spans, unravel(ITEM, counts), strict=True)]
    return Stage(name, product(counts), [Loop(point, body)], when)


@dataclass(frozen=True)
class Program:
    """Stages in order. The `round` stages see the batch `images_per_round` at a time, which bounds shared scratch."""

    stages: Sequence[Stage]
    images_per_round: int = MAX_EXTENT
    parameters: Sequence[Index] = ()  # variables whose values are given at run time

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """In the order of their first use, which is also that of the kernel's arguments."""
        used: list[Buffer] = []
        for stage in self.stages:
            for statement in stage.body:
                used += [access.buffer for access in statement.accesses]
        return tuple(dict.fromkeys(used))

    @property
    def symbols(self) -> list[str]:
        """What each stage's function is called."""
        return [f"{stage.name}{number}" for number, stage in enumerate(self.stages)]

    def around(self, before: Sequence[Stage] = (), after: Sequence[Stage] = ()) -> Program:
        return replace(self, stages=[*before, *self.stages, *after])

    def schedule(self, batch: int, at_bind: bool = False) -> Iterator[tuple[int, int, int]]:
        """(stage number, first image, images) for each step of one run."""
        if at_bind:
            phases = [("bind", 0, 0)]
        else:
            phases = [("start", 0, batch)]
            for first in range(0, batch, self.images_per_round):
                phases.append(("round", first, min(self.images_per_round, batch - first)))
            phases.append(("end", 0, batch))
        for when, first, images in phases:
            for number, stage in enumerate(self.stages):
                if stage.when == when:
                    yield number, first, images
