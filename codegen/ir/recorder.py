"""Writes a `Routine` as Python runs: arithmetic on `Recorded` values becomes instructions, and `for` becomes a loop.

    total = code.cell(code.constant(0, FLOAT32))
    for i in code.loop(whole("i", 100)):
        total.value += code.load(view.at(i, code.lane), FLOAT32)

The recorder reuses common subexpressions, and hoists whatever does not depend on a loop out of that loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from convplan.codegen.ir import routine
from convplan.codegen.ir.access import Access, Guard, Range, Store, doubtful
from convplan.codegen.ir.index import Index, Int, index, variable
from convplan.codegen.ir.routine import Instruction, Routine
from convplan.layouts.elements import Element

TRUTH = Element("bool", 1, signed=False)  # the type of a comparison


@dataclass(frozen=True, eq=False)
class Recorded:
    """A value of the routine that is being recorded. Python numbers take the other operand's type."""

    code: Recorder
    number: int
    element: Element
    depth: int  # the depth of the scope that defines it

    def __add__(self, other: Recorded | float) -> Recorded:
        return self.apply("add", other)

    def __sub__(self, other: Recorded | float) -> Recorded:
        return self.apply("sub", other)

    def __mul__(self, other: Recorded | float) -> Recorded:
        return self.apply("mul", other)

    def __truediv__(self, other: Recorded | float) -> Recorded:
        return self.apply("div", other)

    def __neg__(self) -> Recorded:
        return self.apply("neg")

    def __lt__(self, other: Recorded | float) -> Recorded:
        return self.code.compute("less", [self, self.like(other)], TRUTH)

    def __or__(self, other: Recorded) -> Recorded:
        return self.apply("or", other)

    def eq(self, other: Recorded | float) -> Recorded:
        return self.code.compute("equal", [self, self.like(other)], TRUTH)

    def is_nan(self) -> Recorded:
        return self.code.compute("unequal", [self, self], TRUTH)

    def fma(self, factor: Recorded | float, addend: Recorded | float) -> Recorded:
        return self.apply("fma", factor, addend)

    def select(self, if_true: Recorded, if_false: Recorded | float) -> Recorded:
        return self.code.compute("select", [self, if_true, if_true.like(if_false)], if_true.element)

    def apply(self, operation: str, *others: Recorded | float, numbers: Sequence[float] = ()) -> Recorded:
        """Apply one of `routine.OPERATIONS`, such as a post-op, to this value and `others`."""
        return self.code.compute(operation, [self, *map(self.like, others)], self.element, numbers)

    def to(self, element: Element) -> Recorded:
        if element == self.element:
            return self
        return self.code.once(element, self.depth, routine.Cast, self.number, self.element, element)

    def across(self, operation: str = "add") -> Recorded:
        """The reduction of all lanes to one, by `operation`."""
        return self.code.once(self.element, self.depth, routine.Across, self.number, operation)

    def where(self, guards: Sequence[Guard], otherwise: float = 0) -> Recorded:
        """This value in the lanes where `guards` hold, and `otherwise` in the rest."""
        guards = doubtful(guards)
        return self.code.holds(guards).select(self, otherwise) if guards else self

    def like(self, other: Recorded | float) -> Recorded:
        return other if isinstance(other, Recorded) else self.code.constant(other, self.element)


class Cell:
    """A value that can be assigned again, within loops and branches."""

    def __init__(self, first: Recorded) -> None:
        self._code = first.code
        self._kept = self._code.here(first.element, routine.Assign, first.number)

    @property
    def value(self) -> Recorded:
        return self._code.here(self._kept.element, routine.Assign, self._kept.number)

    @value.setter
    def value(self, new: Recorded) -> None:
        self._code.append(routine.Assign(self._kept.number, new.number))


@dataclass
class _RecordedScope:
    variables: list[Index]  # the variables that the scope binds
    is_branch: bool = False  # loads must stay inside, because only there are they known to be in bounds
    body: list[Instruction] = field(default_factory=list)
    known: dict[Hashable, Recorded] = field(default_factory=dict)


class Recorder:
    def __init__(self, lane: Index) -> None:
        self.lane = lane
        self._scopes = [_RecordedScope([])]
        self._numbers = itertools.count()

    @property
    def routine(self) -> Routine:
        (outermost,) = self._scopes  # more are left if a `for` was left early
        return Routine(self.lane, outermost.body)

    def constant(self, number: float, element: Element) -> Recorded:
        return self.once(element, 0, routine.Constant, number, element)

    def position(self, position: Int, element: Element) -> Recorded:
        position = index(position)
        if not position.terms:
            return self.constant(position.constant, element)
        return self.once(element, self._depth([position]), routine.Position, position, element)

    def locate(self, value: Recorded, count: int) -> Index:
        """The whole part of `value` as an index. It must be the same in all lanes, at least 0 and below `count`."""
        found = variable(f"located {next(self._numbers)}", count)
        if found.terms:
            self._scopes[value.depth].variables.append(found)
            self._scopes[value.depth].body.append(routine.Locate(found, value.number))
        return found

    def holds(self, guards: Sequence[Guard]) -> Recorded:
        return self.once(TRUTH, self._depth(_indices(guards)), routine.Holds, tuple(guards))

    def load(self, access: Access, element: Element) -> Recorded:
        """Load from memory that this routine has not written. The load may be hoisted, or shared with an equal one."""
        branches = [depth for depth, scope in enumerate(self._scopes) if scope.is_branch]
        depth = max([self._depth([access.offset, *_indices(access.guards)]), *branches])
        return self.once(element, depth, routine.Load, access, element)

    def reload(self, access: Access, element: Element) -> Recorded:
        """Load at this very place, without hoisting or sharing, so that it sees the routine's earlier writes."""
        return self.here(element, routine.Load, access, element)

    def compute(
        self, operation: str, operands: Sequence[Recorded], element: Element, numbers: Sequence[float] = ()
    ) -> Recorded:
        depth = max(each.depth for each in operands)
        names = tuple(each.number for each in operands)
        return self.once(element, depth, routine.Compute, operation, names, tuple(numbers))

    def cell(self, first: Recorded) -> Cell:
        return Cell(first)

    def write(self, store: Store, value: Recorded) -> None:
        self.append(routine.Write(store, value.number, value.element))

    def prefetch(self, access: Access) -> None:
        """Prefetch `access`. Repeated requests for the same place are recorded once."""
        scope, instruction = self._scopes[self._depth([access.offset])], routine.Prefetch(Access(*access[:2]))
        if instruction not in scope.body:
            scope.body.append(instruction)

    def loop(self, span: Range, unroll: int = 1, are_apart: bool = False) -> Iterator[Index]:
        """Record a loop over `span`, yielding its variable. Up to `unroll` points are yielded one by one instead.

        `are_apart` promises that no iteration touches memory that another writes, so that several may run at once.
        """
        if not span.count.terms and span.count.constant <= unroll:
            for i in range(span.count.constant):
                yield span.start + i
        else:
            self._scopes.append(_RecordedScope([span.variable]))
            yield span.variable
            body = self._scopes.pop().body
            self.append(routine.Repeat(span, body, are_apart))

    def nest(self, spans: Sequence[Range], unroll: int = 1, are_apart: bool = False) -> Iterator[list[Index]]:
        """The points of nested loops, the last one innermost."""
        if not spans:
            yield []
            return
        for first in self.loop(spans[0], unroll, are_apart):
            for rest in self.nest(spans[1:], unroll, are_apart):
                yield [first, *rest]

    def cases(self, guards: Sequence[Guard]) -> Iterator[bool]:
        """Record an if-else: yields True for the side where all `guards` hold, then False. All lanes must agree."""
        guards = doubtful(guards)
        if not guards:
            yield True
            return
        yield from self._branch(guards)

    def when_all(self, condition: Recorded, holds: bool = True) -> Iterator[None]:
        """Record an `if`: the body runs if `condition` is true in all lanes or, with `holds=False`, unless it is."""
        for side in self._branch((), condition.number):
            if side == holds:
                yield

    def once(self, element: Element, depth: int, kind: Callable[..., Instruction], *fields: Hashable) -> Recorded:
        """The result of an instruction in the scope at `depth`. If an equal one is already recorded, that is reused."""
        key = (kind, *fields, repr(fields[0]) if kind is routine.Constant else "")  # -0.0 equals 0.0
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        while depth + 1 < len(self._scopes) and self._scopes[depth + 1].is_branch:
            depth += 1  # stay inside the branch, or its other side would pay too
        result = Recorded(self, next(self._numbers), element, depth)
        self._scopes[depth].body.append(kind(result.number, *fields))
        self._scopes[depth].known[key] = result
        return result

    def here(self, element: Element, kind: Callable[..., Instruction], *fields: Hashable) -> Recorded:
        """The result of an instruction that is recorded at this very place."""
        result = Recorded(self, next(self._numbers), element, len(self._scopes) - 1)
        self.append(kind(result.number, *fields))
        return result

    def append(self, instruction: Instruction) -> None:
        self._scopes[-1].body.append(instruction)

    def _branch(self, guards: tuple[Guard, ...], condition: int | None = None) -> Iterator[bool]:
        bodies = []
        for holds in (True, False):
            self._scopes.append(_RecordedScope([], is_branch=True))
            yield holds
            bodies.append(self._scopes.pop().body)
        body, otherwise = bodies
        self.append(routine.Branch(guards, body, otherwise, condition))

    def _depth(self, indices: Sequence[Index]) -> int:
        """The depth of the outermost scope in which all of `indices` are known."""
        depths = [i for i, scope in enumerate(self._scopes) if any(each.uses(*scope.variables) for each in indices)]
        return max(depths, default=0)


def _indices(guards: Sequence[Guard]) -> list[Index]:
    return [index(part) for guard in guards for part in guard]
