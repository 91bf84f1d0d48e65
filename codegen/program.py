"""The small IR between solvers and emitters: stages of loops, maps, contractions and transforms over named buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from convplan.codegen.atoms import Atom
from convplan.codegen.index import Index, Int, Term, assign, index, minimum, product, round_up, unravel, variable
from convplan.layouts.checks import MAX_EXTENT
from convplan.layouts.elements import Element
from convplan.layouts.memo import cached_property

CACHE_LINE = 64
MAX_ROWS = 4096  # of one Contract, whose table of row addresses lives on the stack

# What every stage is told at run time. The batch is not compiled in, so a new batch size can reuse code.
ITEM = variable("item", 2**56)
THREAD = variable("thread", 2**16)
FIRST_IMAGE = variable("first image", MAX_EXTENT)
IMAGES = variable("images", MAX_EXTENT + 1)

Home: TypeAlias = Literal["bound", "shared", "private", "prepared"]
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
        return round_up(self.size * self.element.size, CACHE_LINE)


class Range(NamedTuple):
    """`variable` takes the `count` values from `start`. A count below one means none."""

    variable: Index
    count: Index  # type: ignore[assignment]  # hides tuple.count
    start: Index = index(0)

    @property
    def local(self) -> Index:
        return self.variable - self.start


def whole(name: str, count: Int) -> Range:
    return Range(variable(name, index(count).high), index(count))


def block(name: str, total: Int, size: int, position: Index) -> Range:
    """The block at `position` when `total` values are cut into blocks of `size`."""
    count = index(1) if size == 1 else minimum(size, total - position * size)
    return Range(variable(name, index(total).high), count, position * size)


def share(name: str, total: Int, parts: Range) -> Range:
    """One of `parts` nearly equal stretches of `total` values."""
    first, stop = (total * part // parts.count for part in (parts.variable, parts.variable + 1))
    return Range(variable(name, index(total).high), stop - first, first)


class Guard(NamedTuple):
    """0 <= position < size"""

    position: Index
    size: Int

    @property
    def is_certain(self) -> bool:
        return self.position.low >= 0 and (self.size - self.position).low > 0


def doubtful(guards: Sequence[Guard]) -> tuple[Guard, ...]:
    return tuple(guard for guard in guards if not guard.is_certain)


def _rewrite_guards(guards: Sequence[Guard], rewrite: Rewrite) -> tuple[Guard, ...]:
    return doubtful([Guard(rewrite(guard.position), guard.size) for guard in guards])


class Access(NamedTuple):
    """One element of a buffer. Where a guard fails, memory is not touched: a load gives zero and a store is dropped."""

    buffer: Buffer
    offset: Index
    guards: tuple[Guard, ...] = ()

    def guarded(self, *guards: Guard) -> Access:
        return self._replace(guards=self.guards + doubtful(guards))

    def is_compact(self, lane: Index) -> bool:
        """Whether the lanes lie so close, and always alike, that a few whole vectors and a shuffle read them."""
        first, last = (self.offset.substitute(assign([(lane, end)])) for end in (0, lane.high))
        return not (last - first).terms and 0 <= (last - first).constant < 4 * (lane.high + 1)

    def rewrite(self, rewrite: Rewrite) -> Access:
        return Access(self.buffer, rewrite(self.offset), _rewrite_guards(self.guards, rewrite))

    def where(self, values: Mapping[Term, Index]) -> Access:
        return self.rewrite(lambda expression: expression.substitute(values))


class Step(NamedTuple):
    """One operation on a value on its way to memory.

    `name` is a post-op, which takes `numbers`, or `operand` less `zero_point`; `cast` (to `element`); `rint`;
    `divide_exactly` (a wrapped multiple of the number); or a statistic that is gathered in `operand` and leaves the
    value alone: `sum`, `sum_of_squares`, `magnitude`.
    """

    name: str
    operand: Access | None = None
    zero_point: Access | None = None
    numbers: tuple[float, ...] = ()
    element: Element | None = None


class Store(NamedTuple):
    """Apply `steps`, round to the destination's type and write. Where `live` fails, write zero instead."""

    to: Access
    steps: tuple[Step, ...] = ()
    live: tuple[Guard, ...] = ()
    streams: bool = False  # bypass the caches where alignment allows

    def after(self, *steps: Step) -> Store:
        return self._replace(steps=steps + self.steps)

    def with_accesses(self, change: Callable[[Access], Access]) -> Store:
        steps = (
            step._replace(
                operand=step.operand and change(step.operand), zero_point=step.zero_point and change(step.zero_point)
            )
            for step in self.steps
        )
        return self._replace(to=change(self.to), steps=tuple(steps))

    def rewrite(self, rewrite: Rewrite) -> Store:
        changed = self.with_accesses(lambda access: access.rewrite(rewrite))
        return changed._replace(live=_rewrite_guards(self.live, rewrite))

    def where(self, values: Mapping[Term, Index]) -> Store:
        return self.rewrite(lambda expression: expression.substitute(values))

    @property
    def accesses(self) -> list[Access]:
        return [self.to, *(access for step in self.steps for access in (step.operand, step.zero_point) if access)]


@dataclass(frozen=True)
class Map:
    """For every point of `ranges`: read `source` as `element`, combine it over `sums`, and store it.

    Without a source the value is zero. The emitter finds the ranges to vectorise and to transpose.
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
        return [*filter(None, [self.source]), *self.store.accesses]


class Tile(NamedTuple):
    """A block of accumulators: `height` rows by one vector for each value of `vector`."""

    atom: Atom
    height: int
    vector: Range
    lane: Range


@dataclass(frozen=True)
class Contract:
    """For every row, column, vector and lane: store the sum of `a * b` over `sums`. A batch-reduce GEMM.

    The points of `rows` are taken as one flat list and cut into tiles. An operand that does not depend on the lane is
    broadcast. For an atom of depth d, `a` and `b` name the first of d neighbouring elements.

    A matrix atom takes the whole of the last of `sums` at once, along which `a` is contiguous and `b` evenly spaced.
    It reads the atom's number of rows of `a`, `row_stride` apart, from any row on, so its buffer needs room for that.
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
    zero_point: Access | None = None  # taken from each element of `a`; for atoms that multiply bytes

    @property
    def accesses(self) -> list[Access]:
        stores = [*self.store.accesses, *(self.unfinished.accesses if self.unfinished else ())]
        return [self.a, self.b, *filter(None, [self.zero_point]), *stores]


def row_stride(a: Access, rows: Sequence[Range]) -> int:
    """How many elements lie between neighbours along the innermost of `rows` that has any."""
    return next((a.offset.stride(span.variable) or 0 for span in reversed(rows) if span.count.high > 1), 0)


class Mixing(NamedTuple):
    """For each value of `outputs`, the sum over `inputs` weighted by that row of `matrix`."""

    matrix: Matrix
    inputs: Range
    outputs: Range


@dataclass(frozen=True)
class Transform:
    """Read a small block of vectors as `element`, multiply it by a matrix along each of its axes, and store it."""

    axes: Sequence[Mixing]
    lane: Index
    source: Access
    store: Store
    element: Element
    zero_point: Access | None = None  # taken from each element that is read

    @property
    def accesses(self) -> list[Access]:
        return [self.source, *filter(None, [self.zero_point]), *self.store.accesses]


@dataclass(frozen=True)
class Loop:
    ranges: Sequence[Range]
    body: Sequence[Statement]

    @property
    def accesses(self) -> list[Access]:
        return [access for statement in self.body for access in statement.accesses]


Statement: TypeAlias = Loop | Map | Contract | Transform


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
        accesses = (access for stage in self.stages for statement in stage.body for access in statement.accesses)
        return tuple(dict.fromkeys(access.buffer for access in accesses))

    @property
    def symbols(self) -> list[str]:
        """What each stage's function is called."""
        return [f"{stage.name}{number}" for number, stage in enumerate(self.stages)]

    def around(self, before: Sequence[Stage] = (), after: Sequence[Stage] = ()) -> Program:
        return replace(self, stages=[*before, *self.stages, *after])

    def schedule(self, batch: int, at_bind: bool = False) -> Iterator[tuple[int, int, int]]:
        """(stage number, first image, images) for each step of one run."""
        rounds = [("round", n, min(self.images_per_round, batch - n)) for n in range(0, batch, self.images_per_round)]
        for when, first, images in [("bind", 0, 0)] if at_bind else [("start", 0, batch), *rounds, ("end", 0, batch)]:
            yield from ((number, first, images) for number, stage in enumerate(self.stages) if stage.when == when)
