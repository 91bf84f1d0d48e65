"""Turns symbolic indices into IR. No optimiser runs, so this shares common parts and lifts them out of loops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

from convplan.codegen.cpu.builder import LlvmFunction, LlvmLoop, LlvmValue
from convplan.codegen.ir.access import Access, Buffer, Guard, Range
from convplan.codegen.ir.index import Index, Int, Term, index, variable
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.targets.cpu import CpuTarget

_NEVER = 2**30  # deeper than any scope
_PAGE = 4096
_ARM_REACH_BEHIND = 256  # bytes that an Arm load can address behind its base register; ahead it reaches a page


class Addresses:
    """Gives values to indices and pointers to accesses.

    The depth of a scope is how many loops and branches are open around it. Each part of an index is computed once, in
    the scope of its deepest variable.
    """

    def __init__(self, fn: LlvmFunction, target: CpuTarget, base: Callable[[Buffer], LlvmValue]) -> None:
        """`base` emits the pointer to the start of a buffer."""
        self.fn = fn
        self.target = target
        self._base = base
        self._bindings: dict[Term, tuple[LlvmValue, int]] = {}  # with the depth of the scope that defines each
        self._numbers = itertools.count()
        self._shared_below = _NEVER  # the depth at which `sharing_offsets` was entered

    def bind(self, name: Index, value: LlvmValue) -> None:
        """Give the variable `name` a value, and forget what was computed from its last one."""
        if not name.terms:
            return
        if name.term in self._bindings:
            for scope in self.fn.scopes:
                scope.known = {key: known for key, known in scope.known.items() if not key[1].uses(name)}
        self._bindings[name.term] = value, len(self.fn.scopes) - 1

    def fresh(self, low: int, high: int, value: LlvmValue | None = None) -> Index:
        """A new variable with these bounds."""
        name = variable(f"#{next(self._numbers)}", high - low + 1, low)
        if value:
            self.bind(name, value)
        return name

    def counter(self, count: Int) -> Range:
        """A range over a new variable, from 0 to `count - 1`."""
        count = index(count)
        return Range(self.fresh(0, count.high - 1), count)

    @contextmanager
    def over(self, span: Range, carried: Sequence[LlvmValue] = ()) -> Iterator[LlvmLoop]:
        """A loop over `span`, with its variable bound. A single iteration needs no loop."""
        if span.count == 1:
            self.bind(span.variable, self.value(span.start))
            yield LlvmLoop(self.value(0), list(carried))
            return
        start = self.value(span.start)
        with self.fn.loop(self.value(span.count), carried, runs=span.count.low > 0, usual=span.count.high) as loop:
            self.bind(span.variable, loop.index if span.start == 0 else loop.index + start)
            yield loop

    @contextmanager
    def nest(self, spans: Sequence[Range]) -> Iterator[None]:
        with ExitStack() as loops:
            for span in spans:
                loops.enter_context(self.over(span))
                if span.only_where:
                    loops.enter_context(self.fn.when(self.is_set(span.only_where)))
                    self._bind_here(span.variable)
            yield

    @contextmanager
    def sharing_offsets(self) -> Iterator[None]:
        """Within this context, what inner loops add to an address is one integer, which several pointers can share."""
        self._shared_below = len(self.fn.scopes) - 1
        yield
        self._shared_below = _NEVER

    def carry(
        self, spans: Sequence[Range], carried: list[LlvmValue], body: Callable[[list[LlvmValue]], list[LlvmValue]]
    ) -> list[LlvmValue]:
        """Carry values through a loop nest. `body` is given those of one iteration and returns those of the next."""
        if not spans:
            return body(carried)
        span, *inner = spans

        def in_branch() -> list[LlvmValue]:
            self._bind_here(span.variable)
            return self.carry(inner, loop.values, body)

        with self.over(span, carried) as loop:
            if span.only_where:
                loop.values = self.fn.either(self.is_set(span.only_where), in_branch, lambda: loop.values)
            else:
                loop.values = self.carry(inner, loop.values, body)
        return loop.values

    def is_set(self, word: Access) -> LlvmValue:
        return self.pointer(word).load("i64").ne(0)

    def value(self, expression: Int) -> LlvmValue:
        expression = index(expression)
        if not expression.terms:
            return self.fn.constant("i64", expression.constant)
        total = None
        for depth, so_far, group in self._by_depth(expression):
            total = self._once("sum", so_far, depth, partial(self._add, total, group))
        assert total
        if expression.constant:
            return self._once("sum", expression, depth, partial(total.__add__, expression.constant))
        return total

    def pointer(self, access: Access) -> LlvmValue:
        """The address of `access`, advanced in each loop that it depends on. Its guards are not tested."""
        buffer, start = access.buffer, self._starting_offset(access)
        moving = Index(access.offset.terms, start)  # the part that unrolled steps have in common
        purpose = f"{buffer.name}, shared below {self._shared_below}"
        pointer = self._once(purpose, moving, self.depth(moving), partial(self._moved_pointer, buffer, moving))
        return pointer.at(access.offset.constant - start, storage_kind(buffer.element))

    def _bind_here(self, name: Index) -> None:
        """Keeps what follows from `name` inside the branch that is open, so that the other side does not pay for it."""
        self.bind(name, self.value(name))

    def _moved_pointer(self, buffer: Buffer, offset: Index) -> LlvmValue:
        kind, start = storage_kind(buffer.element), offset.constant
        outer = Index(
            {term: weight for term, weight in offset.terms.items() if self._depth(term) <= self._shared_below}
        )
        inner = Index(offset.terms) - outer
        moves = list(self._by_depth(outer))
        if inner.terms:
            moves.append((self.depth(inner), outer + inner, inner))

        pointer = self._once(buffer.name, index(start), 0, lambda: self._base(buffer).at(start, kind))
        for depth, so_far, group in moves:
            pointer = self._once(buffer.name, so_far + start, depth, partial(self._move, pointer, group, kind))
        return pointer

    def holds(self, guards: Sequence[Guard]) -> LlvmValue:
        """Whether all of `guards` hold."""
        if not guards:
            return self.fn.constant("i1", 1)
        return reduce(LlvmValue.__and__, map(self._holds, guards))

    def depth(self, *expressions: Index) -> int:
        """The outermost scope in which all of `expressions` can be computed."""
        deepest = 0
        for expression in expressions:
            for term in expression.terms:
                deepest = max(deepest, self._depth(term))
        return deepest

    def _starting_offset(self, access: Access) -> int:
        """The part of a constant offset that goes into the pointer, so that the rest fits in the instruction."""
        constant, size = access.offset.constant, access.buffer.element.size
        if self.target.is_arm and constant * size < -_ARM_REACH_BEHIND:
            return constant - constant % (_PAGE // size)
        return 0

    def _holds(self, guard: Guard) -> LlvmValue:
        position, size = guard.position, index(guard.size)
        with self.fn.hoisted(self.depth(position, size)):
            value, limit = self.value(position), self.value(size)
            if size.low >= 0:
                return value.below(limit)
            if position.low >= 0:
                return value < limit
            return (value < limit) & (value >= 0)

    def _depth(self, term: Term) -> int:
        if term.operation == "variable":
            return self._bindings[term][1]
        return max((self._bindings[name][1] for name in term.variables), default=0)

    def _by_depth(self, expression: Index) -> Iterator[tuple[int, Index, Index]]:
        """Yields (depth, all terms up to that depth, the terms of that depth), outermost first."""
        so_far = index(0)
        for depth, terms in itertools.groupby(sorted(expression.terms, key=self._depth), self._depth):
            group = Index({term: expression.terms[term] for term in terms})
            so_far += group
            yield depth, so_far, group

    def _once(self, purpose: str, expression: Index, depth: int, emit: Callable[[], LlvmValue]) -> LlvmValue:
        """Call `emit` in the scope at `depth`, unless that scope has the value for this purpose and expression."""
        known = self.fn.scopes[depth].known
        value = known.get((purpose, expression))
        if value is None:
            with self.fn.hoisted(depth):
                value = known[purpose, expression] = emit()
        return value

    def _move(self, pointer: LlvmValue, group: Index, kind: str) -> LlvmValue:
        return pointer.at(self.value(group), kind)

    def _add(self, total: LlvmValue | None, group: Index) -> LlvmValue:
        for term, weight in group.terms.items():
            value = self._once("term", Index({term: 1}), self._depth(term), partial(self._term, term))
            if weight != 1:
                value = value * weight
            total = total + value if total else value
        assert total
        return total

    def _term(self, term: Term) -> LlvmValue:
        if term.is_given:
            value, _ = self._bindings[term]
            return value
        if term.operation == "lookup":
            return self.fn.table(term.label).at(self.value(term.operands[0]), "i64").load("i64")
        left, right = term.operands
        a, b = self.value(left), self.value(right)
        if term.operation == "mul":
            return a * b
        if term.operation in ("min", "max"):
            return a.intrinsic("s" + term.operation, b)
        if left.low >= 0:
            return a % b if term.operation == "mod" else a / b
        quotient = a.floor_divided(b)
        return a - quotient * b if term.operation == "mod" else quotient
