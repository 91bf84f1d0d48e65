"""Writes the C text of one kernel: scopes, loops and index arithmetic."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from convplan.codegen.index import Index, Int, Term, assign, index, variable
from convplan.codegen.program import Access, Guard, Range, doubtful


class Writer:
    """Variables of the program are replaced by indices over C variables, whose tight bounds choose 32 or 64 bits."""

    def __init__(self, tables: dict[tuple[int, ...], str]) -> None:
        self.lines: list[str] = []
        self.known: ChainMap[Hashable, str] = ChainMap()  # the names of what is already worked out in this scope
        self._values: dict[Term, Index] = {}
        self._tables, self._names = tables, 0

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else "    " * len(self.known.maps) + text)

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
        self._names += 1
        return f"{prefix}{self._names}"

    @contextmanager
    def scope(self, header: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.line(closing)

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        with self.scope(f"if ({condition})") if condition != "true" else ExitStack():
            yield

    @contextmanager
    def loop(self, count: Int, unroll: int | None = None, first: Int = 0, step: int = 1) -> Iterator[Index]:
        """`unroll=None` leaves that to the compiler."""
        count, name = index(count), self.name("n")
        if count == 1 and first == 0:
            yield index(0)
            return
        kind, start, stop = kind_of(count + step), self.integer(first), self.integer(count)
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        with self.scope(f"for ({kind} {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield variable(name, count.high)

    @contextmanager
    def nest(self, spans: Sequence[Range]) -> Iterator[None]:
        with ExitStack() as loops:
            for span in spans:
                self.enter(span, loops.enter_context(self.loop(self.resolve(span.count))))
            yield

    def fresh(self, count: int, expression: str) -> Index:
        """A variable whose value, below `count`, is a C expression."""
        return (
            variable(self.declare(f"const {kind_of(index(count))}", expression, "n"), count) if count > 1 else index(0)
        )

    def bind(self, name: Index, value: Int) -> None:
        self._values |= assign([(name, value)])

    def enter(self, span: Range, position: Int) -> None:
        self.bind(span.variable, self.resolve(span.start) + position)

    def resolve(self, value: Int) -> Index:
        return _rejoined(index(value).substitute(self._values))

    def resolve_guards(self, guards: Sequence[Guard]) -> tuple[Guard, ...]:
        return doubtful([Guard(self.resolve(guard.position), self.resolve(guard.size)) for guard in guards])

    def resolve_access(self, access: Access) -> Access:
        return Access(access.buffer, self.resolve(access.offset), self.resolve_guards(access.guards))

    def holds(self, guards: Sequence[Guard]) -> str:
        """The C condition for resolved guards."""
        tests = []
        for position, size in doubtful(guards):
            tests += [f"{self.integer(position)} >= 0"] * (position.low < 0)
            tests += [f"{self.integer(position)} < {self.integer(size)}"] * ((size - position).low <= 0)
        return self.define("bool", " && ".join(tests)) if tests else "true"

    def integer(self, value: Int) -> str:
        """The C expression for a resolved index."""
        value = index(value)
        kind = kind_of(value)
        if not value.terms:
            return f"{value.constant}{'LL' * (kind == 'i64')}"
        if value.constant == 0 and list(value.terms.values()) == [1]:
            return self._term(value.term)
        parts = [f"{kind}({self._term(term)})" + f" * {weight}" * (weight != 1) for term, weight in value.terms.items()]
        return self.define(kind, " + ".join(parts + [str(value.constant)] * bool(value.constant)))

    def _term(self, term: Term) -> str:
        if not term.operands:
            return str(term.label)
        kind = max(map(kind_of, [Index({term: 1}), *term.operands]))
        if isinstance(term.label, tuple):
            table = self._tables.setdefault(term.label, f"table{len(self._tables)}")
            return self.define(kind, f"{table}[{self.integer(term.operands[0])}]")
        left, right = term.operands
        if term.operation == "mul":
            return self.define(kind, f"{kind}({self.integer(left)}) * {self.integer(right)}")
        if term.operation in ("min", "max"):
            a, b = self.integer(left), self.integer(right)
            return self.define(kind, f"{a} {'<' if term.operation == 'min' else '>'} {b} ? {a} : {b}")
        # Division rounds down, so a dividend that may be negative is first raised by whole divisors.
        raised = 0 if right.terms else max(-(left.low // right.constant), 0)
        left += right * raised
        unsigned = "u" + max(kind, kind_of(left))[1:]
        a, b = f"{unsigned}({self.integer(left)})", f"{unsigned}({self.integer(right)})"
        return self.define(
            kind, f"{a} % {b}" if term.operation == "mod" else f"{a} / {b}" + f" - {raised}" * (raised > 0)
        )


def _rejoined(value: Index) -> Index:
    """`x // d * d + x % d` as `x`: where a tensor is dense, a flat position need not be divided into coordinates."""
    for term, weight in value.terms.items():
        if term.operation == "mod" and not term.operands[1].terms:
            number, divisor = term.operands
            shorter = value + (number - number // divisor * divisor - Index({term: 1})) * weight
            if _divisions(shorter) < _divisions(value):
                return _rejoined(shorter)
    return value


def _divisions(value: Index) -> int:
    return sum(term.operation in ("div", "mod") for term in value.terms)


def kind_of(value: Index) -> str:
    """The integer type in which no partial sum of `value` overflows."""
    reach = abs(value.constant) + sum(abs(w) * max(abs(t.low), abs(t.high)) for t, w in value.terms.items())
    return "i32" if reach < 2**31 else "i64"
