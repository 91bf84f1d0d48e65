"""Sizes that are given at run time.

A `Size` stands wherever an `int` does in a shape, a stride or a count. Arithmetic on it gives another. `==` asks
whether two are written alike, and so equal in every run. `<` and its kin raise if the answer depends on the run, so no
code relies on the typical size by accident: it must ask for `typical`, `may_be` or `is_sure`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from convplan.codegen.ir.index import ARITHMETIC, Index, Term, index, maximum, minimum, shared_term, without_remainders
from convplan.codegen.ir.size_words import in_words
from convplan.layouts.checks import MAX_EXTENT, whole_number
from convplan.layouts.errors import BindError, DescriptorError, UnsupportedError, shown
from convplan.layouts.stored import stored

T = TypeVar("T")
if TYPE_CHECKING:
    _IntToTypeCheckers = int
else:  # a real `int` would pass its typical value to `range` and NumPy unnoticed
    _IntToTypeCheckers = object

REACH = 8  # a plan is good for sizes up to this many times smaller or larger than its own
_MOST_REMEMBERED = 4096  # results of each function. A model's layers repeat the same few formulas many times


@stored("Size range")
class SizeRange(NamedTuple):
    """The values that one named size may take. It is the label of that size's `Term`."""

    name: str
    least: int
    most: int
    typical: int
    multiple_of: int

    def __str__(self) -> str:
        multiples = f" in multiples of {self.multiple_of}" if self.multiple_of > 1 else ""
        return f"{self.name} from {self.least} to {self.most}{multiples}"

    def holds(self, value: int) -> bool:
        return self.least <= value <= self.most and value % self.multiple_of == 0

    @property
    def parameter(self) -> Index:
        """The value that a kernel is passed. It counts the multiples, so that dividing by them is exact."""
        return Index({Term("size", (), self.least // self.multiple_of, self.most // self.multiple_of, self): 1})

    @property
    def size(self) -> int:
        """The `Size` that has this range."""
        return _size_with(self)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _size_with(values: SizeRange) -> int:
    return size_of(values.parameter * values.multiple_of)


def _operator(function: Callable[[Index, Index], Index]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator's method and its reflected method. With a kernel's `Index`, the result is an `Index` too."""

    @functools.lru_cache(maxsize=_MOST_REMEMBERED)
    def result(first: Any, second: Any, *identities: int) -> Any:
        # `x - x % 2` becomes `2 * (x // 2)`, which can be divided again.
        return size_of(without_remainders(function(index(first), index(second)), lambda each: len(each.terms)))

    def method(first: Any, second: Any) -> Any:
        """Results are remembered by identity. Equal sizes may order their terms apart, which cache keys would show."""
        if not (isinstance(first, _WHOLE) and isinstance(second, _WHOLE)):
            return NotImplemented
        return result(first, second, type(first) is Size and id(first), type(second) is Size and id(second))

    return method, lambda second, first: method(first, second)


def _product(first: Index, second: Index) -> Index:
    """A product of sizes stays one term, with its factors in a fixed order. That keeps its bounds tight."""
    if not (first.terms and second.terms):
        return first * second
    (first_weight, first_factors), (second_weight, second_factors) = _factored(first), _factored(second)
    total, *others = sorted(first_factors + second_factors, key=repr)
    for factor in others:
        corners = [a * b for a in bounds(total) for b in bounds(factor)]
        total = Index({Term("mul", (total, factor), min(corners), max(corners)): 1})
    return total * (first_weight * second_weight)


def _division(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """The quotient and the remainder."""
    if bounds(divisor)[0] < 1:
        raise DescriptorError(f"a Size cannot be divided by {in_words(divisor)}; a divisor must always be positive")
    if divisor.terms and (lift := -bounds(dividend)[0]) > 0:  # a kernel divides only what is not negative
        quotient, remainder = divmod(dividend + divisor * lift, divisor)
        return quotient - lift, remainder
    if divisor.terms and dividend.terms:
        (weight, factors), (divisors_weight, divisors_factors) = _factored(dividend), _factored(divisor)
        if weight % divisors_weight == 0 and not Counter(divisors_factors) - Counter(factors):
            left = (Counter(factors) - Counter(divisors_factors)).elements()
            return functools.reduce(_product, left, index(weight // divisors_weight)), index(0)
    return divmod(dividend, divisor)


def _factored(expression: Index) -> tuple[int, list[Index]]:
    """A number and the factors that it multiplies."""
    common = math.gcd(expression.constant, *expression.terms.values())
    return common, _factors(expression // common)


def _factors(expression: Index) -> list[Index]:
    if not expression.constant and list(expression.terms.values()) == [1] and expression.term.operation == "mul":
        return [factor for operand in expression.term.operands for factor in _factors(operand)]
    return [expression]


@stored("Size")
class Size(_IntToTypeCheckers):
    """A size that may change between runs, from `least` to `most`. Plans are made for `typical`."""

    __slots__ = ("_expression",)
    _expression: Index

    def __init__(self, name: str, least: int, most: int, *, typical: int | None = None, multiple_of: int = 1) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise DescriptorError(f"name={shown(name)} cannot be a keyword of resize; use one such as 'height'")
        step = whole_number(multiple_of, "multiple_of", 1)
        least = whole_number(least, "least", 1, MAX_EXTENT - 1)
        most = whole_number(most, "most", least + 1)
        if typical is None:
            typical = max(math.isqrt(least * most) // step * step, least)
        typical = whole_number(typical, "typical", least, most)
        for argument, value in (("least", least), ("most", most), ("typical", typical)):
            if value % step:
                raise DescriptorError(f"{argument}={value} is no multiple of {step}; change it, or multiple_of")
        self._expression = SizeRange(name, least, most, typical, step).parameter * step

    __add__, __radd__ = _operator(Index.__add__)
    __sub__, __rsub__ = _operator(Index.__sub__)
    __mul__, __rmul__ = _operator(_product)
    __floordiv__, __rfloordiv__ = _operator(lambda a, b: _division(a, b)[0])
    __mod__, __rmod__ = _operator(lambda a, b: _division(a, b)[1])

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __eq__(self, other: object) -> bool:
        return self._expression == (other._expression if isinstance(other, Size) else other)

    def __hash__(self) -> int:
        return hash(self._expression)

    def __lt__(self, other: Any) -> Any:
        return _is_above_zero(other - self, self, "<", other)

    def __le__(self, other: Any) -> Any:
        return _is_above_zero(other - self + 1, self, "<=", other)

    def __gt__(self, other: Any) -> Any:
        return _is_above_zero(self - other, self, ">", other)

    def __ge__(self, other: Any) -> Any:
        return _is_above_zero(self - other + 1, self, ">=", other)

    def __repr__(self) -> str:
        return in_words(self._expression)

    def _state(self) -> dict[str, Any]:
        return {"formula": _formula(self._expression)}

    @classmethod
    def _from_state(cls, formula: tuple[Any, ...]) -> Any:
        total, *terms = formula
        for weight, operation, operands in terms:
            if operation == "size":
                value = SizeRange(*operands).size // operands[-1]
            else:
                value = _ON_SIZES[operation](*map(cls._from_state, operands))
            total += weight * value
        return total


_WHOLE = (int, Size)


class _Undecided(NamedTuple):
    """A comparison that holds for some sizes and fails for others."""

    parts: tuple[Any, ...]

    def __bool__(self) -> bool:
        ranges = ", ".join(map(str, ranges_in(self.parts)))
        raise UnsupportedError(
            f"whether {' '.join(map(str, self.parts))} must be known in advance, and is not for {ranges}; "
            "narrow the range, or use fixed sizes"
        )


def _is_above_zero(gap: int, *parts: Any) -> Any:
    low, high = bounds(gap)
    return low > 0 if low > 0 or high <= 0 else _Undecided(parts)


def may_be(comparison: object) -> bool:
    """Whether a comparison can hold at some size."""
    return comparison is not False


def is_sure(comparison: object) -> bool:
    """Whether a comparison holds at every size."""
    return comparison is True


def varies(*values: object) -> bool:
    return any(isinstance(value, Size) for value in values)


def smaller(a: int, b: int) -> int:
    if is_sure(a <= b) or is_sure(b <= a):
        return a if is_sure(a <= b) else b
    return size_of(minimum(a, b))


def larger(a: int, b: int) -> int:
    if is_sure(a <= b) or is_sure(b <= a):
        return b if is_sure(a <= b) else a
    return size_of(maximum(a, b))


_ON_SIZES = {**ARITHMETIC, "min": smaller, "max": larger}


def substituted(value: int | Index, replacements: Mapping[str, int]) -> int:
    """`value` with numbers or other formulas in the place of some named sizes."""
    if isinstance(value, int):
        return value
    expression = index(value)
    total = expression.constant
    for term, weight in expression.terms.items():
        if term.operation == "size":
            found = replacements.get(term.label.name, term.label.size) // term.label.multiple_of
        else:
            found = _ON_SIZES[term.operation](*(substituted(each, replacements) for each in term.operands))
        total += weight * found
    return total


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def renamed(expression: Index, old: str, new: str) -> Index:
    """The same formula, in which one size has another name."""
    terms = {}
    for term, weight in expression.terms.items():
        label = term.label._replace(name=new) if term.operation == "size" and term.label.name == old else term.label
        operands = tuple(renamed(each, old, new) for each in term.operands)
        terms[shared_term(term.operation, operands, term.low, term.high, label)] = weight
    return Index(terms, expression.constant)


def whole_ratio(multiple: int, size: int) -> int | None:
    """`multiple / size`, if that is the same whole number in every run."""
    ratio = typical(multiple) // (typical(size) or 1)
    return ratio if ratio * size == multiple else None


def size_of(expression: Index) -> int:
    """An `int` or a `Size`, for an index that depends on nothing but sizes."""
    if not expression.terms:
        return expression.constant
    size = object.__new__(Size)
    size._expression = expression
    return size


def bounds(value: int | Index) -> tuple[int, int]:
    """A lower and an upper bound of `value`. They need not be tight."""
    expression = index(value)
    return _bounds_by_terms(expression) if len(expression.terms) < 2 else _bounds_of_sum(expression)


def _bounds_by_terms(expression: Index) -> tuple[int, int]:
    low = high = expression.constant
    for term, weight in expression.terms.items():
        ends = [weight * end for end in _bounds_of_term(term)]
        low, high = low + min(ends), high + max(ends)
    return low, high


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _bounds_of_term(term: Term) -> tuple[int, int]:
    """A term's own bounds can be looser than its operands' `bounds` imply. A positive size must stay positive."""
    is_quotient = term.operation == "div" and bounds(term.operands[1])[0] > 0
    if not is_quotient and term.operation not in ("min", "max"):
        return term.low, term.high
    first, second = map(bounds, term.operands)
    corners = [ARITHMETIC[term.operation](a, b) for a in first for b in second]
    return max(min(corners), term.low), min(max(corners), term.high)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _bounds_of_sum(expression: Index) -> tuple[int, int]:
    # With `x // d` written as `(x - x % d) / d`, the size cancels from a difference such as `2 * (x // 2) - x`.
    quotients = [term for term in expression.terms if term.operation == "div" and not term.operands[1].terms]
    scale = math.lcm(*(term.operands[1].constant for term in quotients))
    scaled = expression * scale
    for term in quotients:
        dividend, divisor = term.operands
        weight = expression.terms[term] * scale
        scaled += (dividend - dividend % divisor) * (weight // divisor.constant) - Index({term: weight})
    low, high = _bounds_by_terms(expression)
    return max(-(-scaled.low // scale), low), min(scaled.high // scale, high)


class Sizes:
    """Evaluates formulas at given values of the named sizes. A size without a value takes its typical one."""

    def __init__(self, given: Mapping[str, int] | None = None) -> None:
        self.given = given or {}
        self._known: dict[Term, int] = {}

    @classmethod
    def checked(cls, ranges: Sequence[SizeRange], given: Mapping[str, Any]) -> Sizes:
        by_name, values = {each.name: each for each in ranges}, {}
        for name, value in given.items():
            if name not in by_name:
                known = f"use {', '.join(by_name)}" if ranges else "put a convplan.Size in the shapes"
                raise BindError(f"{shown(name)} is not a size that can change here; {known}")
            try:
                values[name] = whole_number(value, name)
            except DescriptorError:
                values[name] = 0
            if not by_name[name].holds(values[name]):
                raise BindError(f"{name}={shown(value)} is not allowed; this was planned for {by_name[name]}")
        return cls(values)

    def of(self, value: int | Index, variables: Mapping[Term, int] | None = None) -> int:
        """The number that `value` comes to. `variables` has the values of the kernel variables that it uses."""
        if isinstance(value, int):
            return value
        expression = index(value)
        total = expression.constant
        for term, weight in expression.terms.items():
            found = self._known.get(term)
            total += weight * (self._of_term(term, variables) if found is None else found)
        return total

    def all_of(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple([self.of(value) for value in values])

    def fixed(self, value: T) -> T:
        """A copy of tuples, dicts and dataclasses with a number in the place of each `Size`."""
        return with_sizes(value, self.of)

    def _of_term(self, term: Term, variables: Mapping[Term, int] | None) -> int:
        if term.operation == "size":
            name, _, _, usual, step = term.label
            found: int = self.given.get(name, usual) // step
        elif term.operation == "variable":
            assert variables
            return variables[term]
        elif term.operation == "lookup":
            found = term.label[self.of(term.operands[0], variables)]
        else:
            found = ARITHMETIC[term.operation](*[self.of(operand, variables) for operand in term.operands])
        if not term.variables:
            self._known[term] = found
        return found


def with_sizes(value: T, change: Callable[[int], int]) -> T:
    """A copy of tuples, dicts and dataclasses in which each `Size` has been changed."""
    if isinstance(value, Size):
        return change(value)  # type: ignore[return-value]
    if not _ranges_within(value):
        return value
    parts: Any = [with_sizes(part, change) for part in _parts(value)]
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts)
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))  # type: ignore[return-value]
    copy = object.__new__(type(value))
    vars(copy).update(zip(type(value).__dataclass_fields__, parts, strict=True))  # type: ignore[attr-defined]
    return copy


def typical(value: int | Index) -> int:
    """The value at the typical sizes. Use it only for decisions that affect nothing but speed."""
    return value if isinstance(value, int) else Sizes().of(value)


def ranges_in(value: object) -> list[SizeRange]:
    """The ranges of all sizes inside tuples, dicts and dataclasses, in the order of their names."""
    found = sorted(set(_ranges_within(value)))
    for first, second in itertools.pairwise(found):
        if first.name == second.name:
            raise DescriptorError(f"two different sizes are called {first.name!r}; share one Size, or rename the other")
    return found


def at_some_sizes(value: object) -> str:
    """The end of an error message about `value`, which names its ranges if it has any."""
    ranges = ranges_in(value)
    return f" (for {' and '.join(map(str, ranges))}, all of which must be valid)" if ranges else ""


def _ranges_within(value: object) -> Iterable[SizeRange]:
    if isinstance(value, SizeRange):
        return [value]
    if isinstance(value, Size | Index):
        return _ranges_of(index(value))
    return [each for part in _parts(value) if not isinstance(part, int | str) for each in _ranges_within(part)]


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _ranges_of(expression: Index) -> frozenset[SizeRange]:
    parts = tuple(term.label if term.operation == "size" else term.operands for term in expression.terms)
    return frozenset(_ranges_within(parts))


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple):
        return value
    if isinstance(value, dict):
        return list(value.values())
    return [getattr(value, each.name) for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else ()


def _formula(expression: Index) -> tuple[Any, ...]:
    """An expression as plain tuples, which a later version can read whatever becomes of `Index`."""
    terms = [
        (weight, term.operation, tuple(term.label) if term.operation == "size" else tuple(map(_formula, term.operands)))
        for term, weight in expression.terms.items()
    ]
    return expression.constant, *terms
