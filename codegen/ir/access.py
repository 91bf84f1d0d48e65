"""Where a statement reads and writes: buffers, loop ranges, guarded accesses, and stores with their steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from convplan.codegen.ir.index import Index, Int, Term, assign, ceil_div, index, minimum, round_up, variable
from convplan.layouts.elements import Element

CACHE_LINE = 64
_COMPACT_VECTORS = 4  # the most vectors that are loaded in order to pick one vector's lanes from them
# Bytes after each thread's copy of a buffer. Without them its prefetcher takes lines that the next thread is writing.
_PRIVATE_GAP = 4096

Home: TypeAlias = Literal["bound", "shared", "private", "prepared"]
Rewrite: TypeAlias = Callable[[Index], Index]


@dataclass(frozen=True)
class Buffer:
    """A named array. `home` says who owns it: the caller, all threads, each thread, or a stage that runs at bind."""

    name: str
    element: Element
    home: Home = "bound"
    size: int = 0  # elements; unknown for bound memory

    @property
    def bytes(self) -> int:
        return round_up(self.size * self.element.size, CACHE_LINE) + (_PRIVATE_GAP if self.home == "private" else 0)


class Range(NamedTuple):
    """A loop: `variable` takes the `count` values from `start`. A count below one means none.

    In a `Loop` or a `Contract` on a CPU, the values at which the flag `only_where` is zero are skipped.
    """

    variable: Index
    count: Index  # type: ignore[assignment]  # hides tuple.count
    start: Index = index(0)
    only_where: Access | None = None

    @property
    def local(self) -> Index:
        """The variable, counted from `start`."""
        return self.variable - self.start

    def where(self, values: Mapping[Term, Index]) -> Range:
        """This range with `values` in place of their variables in its start and count."""
        return self._replace(count=self.count.substitute(values), start=self.start.substitute(values))

    def in_runs(self, name: str, length: int) -> tuple[Range, Range]:
        """Cut this range into runs of `length`. Returns the loop over the runs, and the values of the current run."""
        runs = whole(name, ceil_div(self.count, length))
        first = runs.variable * length
        return runs, self._replace(count=minimum(length, self.count - first), start=self.start + first)

    def bounds_any(self, spans: Sequence[Range]) -> bool:
        """Whether the start or the count of any of `spans` depends on this range's variable."""
        return any(span.start.uses(self.variable) or span.count.uses(self.variable) for span in spans)


def whole(name: str, count: Int) -> Range:
    """A range over a new variable that takes the values from 0 to `count - 1`."""
    return Range(variable(name, count), index(count))


ONCE = whole("once", 1)


def variables(spans: Sequence[Range]) -> list[Index]:
    return [span.variable for span in spans]


def block(name: str, total: Int, size: int, position: Index) -> Range:
    """The block at `position` when `total` values are cut into blocks of `size`."""
    count = index(1) if size == 1 else minimum(size, total - position * size)
    return Range(variable(name, total), count, position * size)


def in_blocks(name: str, total: Int, size: int) -> tuple[Range, Range]:
    """Cut `total` values into blocks of `size`. Returns the loop over the blocks, and the values of the current one."""
    blocks = whole(f"block of {name}", ceil_div(index(total), size))
    return blocks, block(name, total, size, blocks.variable)


def share(name: str, total: Int, parts: Range) -> Range:
    """The values in the current part, when `total` values are cut into `parts` nearly equal stretches."""
    if parts.count == total:
        return Range(variable(name, total), index(1), parts.variable)
    first = total * parts.variable // parts.count
    stop = total * (parts.variable + 1) // parts.count
    return Range(variable(name, total), stop - first, first)


class Guard(NamedTuple):
    """A bounds check: 0 <= position < size."""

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
    """An element of a buffer. Where a guard fails, memory is not touched: a load gives zero and a store is dropped."""

    buffer: Buffer
    offset: Index
    guards: tuple[Guard, ...] = ()

    def guarded(self, *guards: Guard) -> Access:
        return self._replace(guards=self.guards + doubtful(guards))

    def is_compact(self, lane: Index) -> bool:
        """Whether the end lanes are a constant distance apart, so short that a few loads and a shuffle read all."""
        distance = self.offset.given(lane, lane.high) - self.offset.given(lane, 0)
        return not distance.terms and 0 <= distance.constant < _COMPACT_VECTORS * (lane.high + 1)

    def rewrite(self, rewrite: Rewrite) -> Access:
        return Access(self.buffer, rewrite(self.offset), self.guards and _rewrite_guards(self.guards, rewrite))

    def where(self, values: Mapping[Term, Index]) -> Access:
        """This access with `values` in place of their variables. Guards that become certain are dropped."""
        return self.rewrite(lambda expression: expression.substitute(values))

    def given(self, name: Index, value: Int) -> Access:
        """This access with `value` in place of one variable."""
        return self.where(assign([(name, value)]))


def present(*accesses: Access | None) -> list[Access]:
    return [access for access in accesses if access]


class Step(NamedTuple):
    """An operation on a value on its way to memory. `name` is one of:

    - a post-op, whose second operand is `numbers`, or else `(operand - zero_point) * scale`;
    - `mask`, which gives zero where `operand` is at most zero;
    - `cast`, to `element`;
    - `divide_exactly`, by the one entry of `numbers`. The value is a multiple of it, but may have wrapped around;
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


# Turns -0 into 0, so that a sum's bits do not show whether zeros were added to it.
UNSIGNED_ZERO = Step("add", numbers=(0.0,))


def add_earlier(sums: Access, loop: Range) -> Step:
    """The step that adds what earlier iterations of `loop` left in `sums`. In the first iteration it adds nothing."""
    return Step("add", sums.guarded(Guard(loop.local - 1, loop.count)))


class Store(NamedTuple):
    """A write: apply `steps`, round to the destination's type and store. Where `live` fails, write zero instead."""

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
