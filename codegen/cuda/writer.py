"""Writes the C text of one kernel: scopes, loops and index arithmetic."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from convplan.codegen.ir.access import Access, Guard, Range, doubtful
from convplan.codegen.ir.index import Index, Int, Term, assign, index, variable, without_remainders


class Writer:
    """The lines of one kernel, and the names of what they have worked out.

    To resolve an index is to replace the program's variables by indices over C variables. Those have tight bounds,
    which decide between 32-bit and 64-bit arithmetic.
    """

    def __init__(self, tables: dict[tuple[int, ...], str]) -> None:
        self.lines: list[str] = []
        self.known: ChainMap[Hashable, str] = ChainMap()  # the names of what is already worked out in this scope
        self.size_names: dict[Term, str] = {}  # the C expression for each run-time size
        self._values: dict[Term, Index] = {}
        self._tables = tables
        self._numbers = itertools.count(1)

    def line(self, text: str) -> None:
        depth = 0 if text.startswith("#") else len(self.known.maps)
        self.lines.append("    " * depth + text)

    def declare(self, kind: str, value: str = "{}", prefix: str = "v") -> str:
        name = self.name(prefix)
        self.line(f"{kind} {name} = {value};")
        return name

    def define(self, kind: str, expression: str) -> str:
        """A name for an expression whose value does not change within the scope."""
        if (kind, expression) not in self.known:
            self.known[kind, expression] = self.declare(f"const {kind}", expression)
        return self.known[kind, expression]

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    @contextmanager
    def scope(self, header: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.line(closing)

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        with self.scope(f"if ({condition})") if condition != "true" else nullcontext():
            yield

    @contextmanager
    def loop(self, count: Int, unroll: int | None = None, first: Int = 0, step: int = 1) -> Iterator[Index]:
        """Emit a `for` loop, and yield its variable. With `unroll=None` the compiler decides whether to unroll it."""
        count = index(count)
        name = self.name("n")
        if count == 1 and first == 0:
            yield index(0)
            return
        kind = kind_of(count + step)
        start, stop = self.integer(first), self.integer(count)
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        with self.scope(f"for ({kind} {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield variable(name, count)

    @contextmanager
    def nest(self, spans: Sequence[Range]) -> Iterator[None]:
        with ExitStack() as loops:
            for span in spans:
                self.enter(span, loops.enter_context(self.loop(self.resolve(span.count))))
            yield

    def fresh(self, count: Int, expression: str) -> Index:
        """A variable whose value, below `count`, is a C expression."""
        if index(count).high <= 1:
            return index(0)
        name = self.declare(f"const {kind_of(index(count))}", expression, prefix="n")
        return variable(name, count)

    def bind(self, name: Index, value: Int) -> None:
        self._values |= assign([(name, value)])

    def enter(self, span: Range, position: Int) -> None:
        """Bind the variable of `span` to its value at `position`, counted from its start."""
        self.bind(span.variable, self.resolve(span.start) + position)

    def resolve(self, value: Int) -> Index:
        # Where a tensor is dense, a flat position need not be divided into coordinates.
        return without_remainders(index(value).substitute(self._values), _divisions)

    def resolve_guards(self, guards: Sequence[Guard]) -> tuple[Guard, ...]:
        return doubtful([Guard(self.resolve(guard.position), self.resolve(guard.size)) for guard in guards])

    def resolve_access(self, access: Access) -> Access:
        return Access(access.buffer, self.resolve(access.offset), self.resolve_guards(access.guards))

    def holds(self, guards: Sequence[Guard]) -> str:
        """The C condition for resolved guards."""
        tests = []
        for position, size in doubtful(guards):
            value, limit = self.integer(position), self.integer(size)
            if position.low < 0:
                tests.append(f"{value} >= 0")
            if (size - position.greatest).low <= 0:
                tests.append(f"{value} < {limit}")
        return self.define("bool", " && ".join(tests)) if tests else "true"

    def integer(self, value: Int) -> str:
        """The C expression for a resolved index."""
        value = index(value)
        kind = kind_of(value)
        if not value.terms:
            return f"{value.constant}LL" if kind == "i64" else str(value.constant)
        if value.constant == 0 and list(value.terms.values()) == [1]:
            return self._term(value.term)
        parts = []
        for term, weight in value.terms.items():
            part = f"{kind}({self._term(term)})"
            parts.append(part if weight == 1 else f"{part} * {weight}")
        if value.constant:
            parts.append(str(value.constant))
        return self.define(kind, " + ".join(parts))

    def _term(self, term: Term) -> str:
        if term.is_given:
            return self.size_names.get(term) or str(term.label)
        kind = _wider(kind_of(Index({term: 1})), *map(kind_of, term.operands))
        if term.operation == "lookup":
            table = self._tables.setdefault(term.label, f"table{len(self._tables)}")
            return self.define(kind, f"{table}[{self.integer(term.operands[0])}]")
        left, right = term.operands
        if term.operation in ("div", "mod"):
            return self.define(kind, self._division(term.operation, left, right, kind))
        a, b = self.integer(left), self.integer(right)
        if term.operation == "mul":
            return self.define(kind, f"{kind}({a}) * {b}")
        comparison = "<" if term.operation == "min" else ">"
        return self.define(kind, f"{a} {comparison} {b} ? {a} : {b}")

    def _division(self, operation: str, dividend: Index, divisor: Index, kind: str) -> str:
        """C for a division that rounds down. C's rounds to zero, so a negative dividend is first raised by divisors."""
        raised = max(-(dividend.low // max(divisor.low, 1)), 0)
        dividend += divisor * raised
        unsigned = "u64" if _wider(kind, kind_of(dividend)) == "i64" else "u32"
        a = f"{unsigned}({self.integer(dividend)})"
        b = f"{unsigned}({self.integer(divisor)})"
        if operation == "mod":
            return f"{a} % {b}"
        return f"{a} / {b} - {raised}" if raised else f"{a} / {b}"


def boolean(value: bool) -> str:
    return "true" if value else "false"


def _divisions(value: Index) -> int:
    return sum(term.operation in ("div", "mod") for term in value.terms)


def kind_of(value: Index) -> str:
    """The integer type in which no partial sum of `value` overflows."""
    reach = abs(value.constant)
    for term, weight in value.terms.items():
        reach += abs(weight) * max(abs(term.low), abs(term.high))
    return "i32" if reach < 2**31 else "i64"


def _wider(*kinds: str) -> str:
    return "i64" if "i64" in kinds else "i32"
