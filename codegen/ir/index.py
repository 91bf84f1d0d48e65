"""Symbolic integers for loop bounds and addresses.

An `Index` is a constant plus a weighted sum of terms, and knows its bounds. Keeping that form flat is what lets an
emitter see that lanes are contiguous, that two addresses differ by a constant or that a bounds check always holds.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

Int: TypeAlias = "Index | int"


class Term:
    """A variable, a run-time size, or an operation that is not linear: div, mod, mul, min, max or lookup.

    Its value lies between `low` and `high`, inclusive. `label` is a variable's name, a size's range or a lookup's
    table. A size keeps its value throughout a run, so it counts among no term's `variables`. A variable that counts up
    to such a size has that as its only operand.
    """

    __slots__ = ("_hash", "high", "key", "label", "low", "operands", "operation", "variables")

    def __init__(self, operation: str, operands: tuple[Index, ...], low: int, high: int, label: Any = "") -> None:
        self.operation = operation
        self.operands = operands
        self.low, self.high = low, high
        self.label = label
        self.key = (operation, operands, label, low, high)
        self._hash = hash(self.key)
        inner: frozenset[Term] = frozenset().union(*(operand.variables for operand in operands))
        self.variables = frozenset([self]) if operation == "variable" else inner

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Hashes differ between processes, so it is made anew.
        return shared_term, (self.operation, self.operands, self.low, self.high, self.label)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._hash == other._hash and self.key == other.key

    def __repr__(self) -> str:
        return str(self.label) if self.is_given else f"{self.operation}({', '.join(map(repr, self.operands))})"

    @property
    def is_given(self) -> bool:
        """Whether its value comes from outside, and is not computed."""
        return self.operation in ("variable", "size")

    def substitute(self, values: Mapping[Term, Index]) -> Index:
        if self.is_given:
            return values[self]
        operands = [operand.substitute(values) for operand in self.operands]
        if self.operation == "lookup":
            return lookup(self.label, operands[0])
        return _OPERATIONS[self.operation](*operands)


@functools.lru_cache(maxsize=4096)
def shared_term(*arguments: Any) -> Term:
    """A `Term` that is read from the cache. Equal ones are one object, so no dict need compare their operands."""
    return Term(*arguments)


class Index:
    """`constant` plus each of `terms` times its weight, which is never zero. Treat it as immutable."""

    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, terms: dict[Term, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant
        self._hash = 0  # computed on first use
        low = high = constant
        for term, weight in terms.items():
            if weight > 0:
                low += weight * term.low
                high += weight * term.high
            else:
                low += weight * term.high
                high += weight * term.low
        self.low, self.high = low, high

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.terms, self.constant)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return not self.terms and self.constant == other
        if not isinstance(other, Index):
            return NotImplemented  # a `Size` knows the answer
        return self.constant == other.constant and self.terms == other.terms

    def __repr__(self) -> str:
        terms = [f"{weight}*{term}" for term, weight in self.terms.items()]
        return " + ".join([*terms, str(self.constant)])

    @property
    def variables(self) -> frozenset[Term]:
        return frozenset().union(*(term.variables for term in self.terms))

    @property
    def term(self) -> Term:
        """The only term of an index that is a plain variable."""
        (term,) = self.terms
        return term

    @property
    def greatest(self) -> Index:
        """The index with each variable that counts up to a run-time size at its last value."""
        found = self
        for term, weight in self.terms.items():
            if term.operation == "variable" and term.operands and weight > 0:
                found += (term.operands[0] - 1 - Index({term: 1})) * weight
        return found

    def __add__(self, other: Int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return self._plus(index(other), 1)

    def _plus(self, other: Index, factor: int) -> Index:
        terms = self.terms.copy()
        _add_terms(terms, other, factor)
        return Index(terms, self.constant + other.constant * factor)

    def __mul__(self, other: Int) -> Index:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else Index({})
            return Index({term: weight * other for term, weight in self.terms.items()}, self.constant * other)
        other = index(other)
        if not other.terms:
            return self * other.constant
        product = self * other.constant + Index(other.terms) * self.constant
        for a, weight in self.terms.items():
            for b, factor in other.terms.items():
                corners = (a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)
                product += _term("mul", (Index({a: 1}), Index({b: 1})), min(corners), max(corners)) * (weight * factor)
        return product

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Int) -> Index:
        return self + -other if isinstance(other, int) else self._plus(index(other), -1)

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __rfloordiv__(self, other: int) -> Index:
        return index(other) // self

    def __floordiv__(self, other: Int) -> Index:
        return divmod(self, other)[0]

    def __mod__(self, other: Int) -> Index:
        return divmod(self, other)[1]

    def __divmod__(self, other: Int) -> tuple[Index, Index]:
        """Rounds down, as Python does. With a run-time divisor, only the remainder may have a negative dividend."""
        other = index(other)
        if other.terms:
            if self == other:
                return index(1), index(0)
            least, most = max(self.low, 0) // max(other.high, 1), self.high // max(other.low, 1)
            return _term("div", (self, other), least, most), _term("mod", (self, other), 0, other.high - 1)
        divisor = other.constant or 1  # a count of blocks can be zero where there is nothing to run
        whole, rest = self._multiples(divisor)
        least, most = rest.low // divisor, rest.high // divisor
        if least == most:  # the bounds settle the quotient
            return whole + least, rest - least * divisor
        # Try to divide in two stages. For example (4 * i + j) // 8 is i // 2 if j lies in 0..3.
        common_factors = {math.gcd(weight, divisor) for weight in rest.terms.values()} - {1}
        for factor in sorted(common_factors, reverse=True):
            coarse, fine = rest._multiples(factor)
            if fine.low >= 0 and fine.high < factor:  # `fine` never carries into the quotient
                quotient, remainder = divmod(coarse, divisor // factor)
                return whole + quotient, remainder * factor + fine
        remainder = _term("mod", (rest, other), 0, divisor - 1)
        if not rest.variables and list(rest.terms.values()) == [1] and rest.term.operation == "div":
            # A size that is halved twice is divided once, so that equal sizes are written alike.
            dividend, first = rest.term.operands
            if not first.terms:
                return whole + (dividend + first * rest.constant) // (first * divisor), remainder
        return whole + _term("div", (rest, other), least, most), remainder

    def _multiples(self, divisor: int) -> tuple[Index, Index]:
        """(whole, rest) such that this is `whole * divisor + rest`, with as many terms as possible in `whole`."""
        whole = {term: weight // divisor for term, weight in self.terms.items() if weight % divisor == 0}
        rest = {term: weight for term, weight in self.terms.items() if weight % divisor}
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    def substitute(self, values: Mapping[Term, Index]) -> Index:
        terms, changed = {}, []
        for term, weight in self.terms.items():
            if term.variables.isdisjoint(values):
                terms[term] = weight
            else:
                changed.append((term.substitute(values), weight))
        if not changed:
            return self
        constant = self.constant
        for value, weight in changed:
            _add_terms(terms, value, weight)
            constant += value.constant * weight
        return Index(terms, constant)

    def given(self, variable: Index, value: Int) -> Index:
        """This index with `value` in place of one variable."""
        return self.substitute({variable.term: index(value)}) if variable.terms else self

    def uses(self, *variables: Index) -> bool:
        """Whether this index depends on any of `variables`."""
        wanted = {term for variable in variables for term in variable.terms}
        return any(not term.variables.isdisjoint(wanted) for term in self.terms)

    def stride(self, variable: Index) -> int | None:
        """What one step of `variable` adds, or None if that is not a constant."""
        if not variable.terms:
            return 0
        wanted = variable.term
        if any(not term.is_given and wanted in term.variables for term in self.terms):
            return None
        return self.terms.get(wanted, 0)


def _add_terms(terms: dict[Term, int], other: Index, factor: int) -> None:
    for term, weight in other.terms.items():
        total = terms.get(term, 0) + weight * factor
        if total:
            terms[term] = total
        else:
            del terms[term]


Whole = TypeVar("Whole", int, Index)


def index(value: Int) -> Index:
    if isinstance(value, int):
        return Index({}, value)
    return value if isinstance(value, Index) else value._expression  # of a `Size`


def _term(operation: str, operands: tuple[Index, ...], low: int, high: int, label: Any = "") -> Index:
    return index(low) if low == high else Index({Term(operation, operands, low, high, label): 1})


def variable(name: str, count: Int, start: int = 0) -> Index:
    """An unknown among the `count` integers from `start`. With only one to choose from, it is that constant."""
    count = index(count)
    limit = (count + start,) if count.terms and not count.variables else ()
    return _term("variable", limit, start, start + max(count.high, 1) - 1, name)


def last_value(name: Index) -> Index:
    """The last value that a variable takes in this run."""
    return name.greatest if name.term.operands else index(name.high)


def possible_values(expression: Index, most_cases: int) -> set[int] | None:
    """Every value of an index. None if it uses a run-time size, or has more than `most_cases` cases to try."""
    names = list(expression.variables)
    if math.prod(name.high - name.low + 1 for name in names) > most_cases:
        return None
    found = set()
    for setting in itertools.product(*(range(name.low, name.high + 1) for name in names)):
        value = expression.substitute(dict(zip(names, map(index, setting), strict=True)))
        if value.terms:
            return None
        found.add(value.constant)
    return found


def assign(pairs: Iterable[tuple[Index, Int]]) -> dict[Term, Index]:
    """The argument of `substitute` that gives each variable a value."""
    return {name.term: index(value) for name, value in pairs if name.terms}


def minimum(a: Int, b: Int) -> Index:
    a, b = index(a), index(b)
    gap = a - b
    if gap.high <= 0:
        return a
    if gap.low >= 0:
        return b
    return _term("min", (a, b), min(a.low, b.low), min(a.high, b.high))


def maximum(a: Int, b: Int) -> Index:
    a, b = index(a), index(b)
    gap = a - b
    if gap.high <= 0:
        return b
    if gap.low >= 0:
        return a
    return _term("max", (a, b), max(a.low, b.low), max(a.high, b.high))


def clamp(value: Int, low: Int, high: Int) -> Index:
    return minimum(maximum(value, low), high)


def lookup(table: Sequence[int], position: Index) -> Index:
    """`table[position]`, as arithmetic where the entries are evenly spaced."""
    table = tuple(table)
    if not all(isinstance(entry, int) for entry in table):  # each run-time size in it gets a table of its weights
        entries = [index(entry) for entry in table]
        found = lookup([entry.constant for entry in entries], position)
        for term in dict.fromkeys(term for entry in entries for term in entry.terms):
            found += lookup([entry.terms.get(term, 0) for entry in entries], position) * Index({term: 1})
        return found
    step = table[1] - table[0] if len(table) > 1 else 0
    if all(entry == table[0] + i * step for i, entry in enumerate(table)):
        return position * step + table[0]
    if not position.terms:
        return index(table[position.constant])
    return _term("lookup", (position,), min(table), max(table), table)


def unravel(position: Index, counts: Sequence[Int]) -> list[Index]:
    """The digits of `position`, outermost first. The outermost is capped, so that its bounds are tight."""
    digits = []
    for count in reversed(counts[1:]):
        position, digit = divmod(position, count)
        digits.append(digit)
    outermost = index(counts[0])
    return [minimum(position, max(outermost.high, 1) - 1), *reversed(digits)]


def ravel(digits: Sequence[Int], counts: Sequence[Int]) -> Index:
    """The position that has these digits, outermost first."""
    position = index(0)
    for digit, count in zip(digits, counts, strict=True):
        position = position * count + digit
    return position


def recombined(expression: Index) -> Index:
    """`expression` with each `(x // d) * d + x % d` put together again as `x`."""
    for term, weight in expression.terms.items():
        if term.operation == "mod" and not term.operands[1].terms:
            dividend, divisor = term.operands
            quotient = dividend // divisor
            if {expression.terms.get(each) for each in quotient.terms} == {weight * divisor.constant}:
                parts = quotient * divisor + Index({term: 1})
                return recombined(expression + (dividend - parts) * weight)
    return expression


def without_remainders(expression: Index, cost: Callable[[Index], int]) -> Index:
    """`expression` with each `x % d` written as `x - x // d * d`, where that lowers its `cost`."""
    for term, weight in expression.terms.items():
        if term.operation == "mod" and not term.operands[1].terms:
            dividend, divisor = term.operands
            other = expression + (dividend - dividend // divisor * divisor - Index({term: 1})) * weight
            if cost(other) < cost(expression):
                return without_remainders(other, cost)
    return expression


def blocked_offset(position: Index, stride: Int, blocks: Sequence[tuple[int, int]]) -> Index:
    """Where `position` lies, given the (extent, stride) of its inner digits and the `stride` of what is left."""
    offset = index(0)
    for extent, inner_stride in reversed(blocks):
        position, digit = divmod(position, extent)
        offset += digit * inner_stride
    return offset + position * stride


def product(factors: Iterable[Int]) -> Index:
    return math.prod(factors, start=index(1))  # type: ignore[return-value]


def ceil_div(a: Whole, b: int) -> Whole:
    return (a + (b - 1)) // b


def round_up(a: Whole, multiple: int) -> Whole:
    return ceil_div(a, multiple) * multiple


def power_of_two_at_least(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def power_of_two_at_most(number: int) -> int:
    """The largest power of two that is at most the number, or 1 for a number below 1."""
    return 1 << (max(number, 1).bit_length() - 1)


# What each operation does to numbers, and to indices.
ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "div": operator.floordiv,
    "mod": operator.mod,
    "mul": operator.mul,
    "min": min,
    "max": max,
}
_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {**ARITHMETIC, "min": minimum, "max": maximum}
