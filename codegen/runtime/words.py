"""An array of 64-bit words, and the list of operations that fills it in from a few that are given.

Every argument, count and address of a compiled model is such a word. So a model is only data, and one small loop
evaluates the formulas of any.
"""

from __future__ import annotations

from collections.abc import Sequence

from convplan.codegen.cpu.builder import LlvmFunction, LlvmValue
from convplan.codegen.ir.index import Index, Int, Term, index, variable

_OPERATIONS = ("add", "mul", "min", "max", "div", "mod")
OPERATION_WORDS = 4  # its code, then the places of its result and its two operands
WORD_BYTES = 8


class Words:
    def __init__(self) -> None:
        self.initial: list[int | str] = []  # a string is the name of a function
        self.operations: list[int] = []
        self._places: dict[Index | Term, int] = {}
        self.sizes: dict[str, Index] = {}  # the value of each named size

    def given(self, initial: int | str = 0) -> Index:
        """A variable for a new word, which no operation changes."""
        found = variable(f"word {len(self.initial)}", 2**62)
        self._places[found.term] = self._new(initial)
        return found

    def place(self, value: Int) -> int:
        """The number of a word that has this value."""
        value = index(value)
        if value not in self._places:
            parts = [self._weighted(term, weight) for term, weight in value.terms.items()]
            if value.constant or not parts:
                parts.append(self.place(value.constant) if parts else self._new(value.constant))
            total, *others = parts
            for other in others:
                total = self._computed("add", total, other)
            self._places[value] = total
        return self._places[value]

    def named(self, value: Int) -> Index:
        """The value itself if it is a number, and otherwise a variable for its word."""
        if not index(value).terms:
            return index(value)
        found = variable(f"word {self.place(value)}", 2**62)
        self._places[found.term] = self.place(value)
        return found

    def row(self, values: Sequence[Int]) -> int:
        """The number of the first of some words in a row that have these values."""
        zero, formulas = self.place(0), [index(each) for each in values]
        sources = [self.place(each) if each.terms else None for each in formulas]
        first = len(self.initial)
        for formula, source in zip(formulas, sources, strict=True):
            if source is None:
                self._new(formula.constant)
            else:
                self._computed("add", source, zero)
        return first

    def emit_start(self, words: LlvmValue) -> None:
        """Give the words their initial values. Nothing may be added to them afterwards."""
        fn = words.fn
        fn.call("memcpy", "ptr", 0, words, fn.table(tuple(self.initial)), fn.constant("i64", self.bytes))

    def emit_evaluation(self, words: LlvmValue) -> None:
        fn, count = words.fn, len(self.operations) // OPERATION_WORDS
        fn.call("evaluate", "void", 0, words, fn.table((*self.operations, 0)), fn.constant("i64", count))

    @property
    def bytes(self) -> int:
        return WORD_BYTES * len(self.initial)

    def _weighted(self, term: Term, weight: int) -> int:
        if term not in self._places:
            if term.operation == "size":
                self._places[term] = self.place(self.sizes[term.label.name] // term.label.multiple_of)
            else:
                self._places[term] = self._computed(term.operation, *map(self.place, term.operands))
        return self._places[term] if weight == 1 else self._computed("mul", self._places[term], self.place(weight))

    def _computed(self, operation: str, first: int, second: int) -> int:
        self.operations += [_OPERATIONS.index(operation), self._new(0), first, second]
        return len(self.initial) - 1

    def _new(self, initial: int | str) -> int:
        self.initial.append(initial)
        return len(self.initial) - 1


def emit_evaluate(fn: LlvmFunction) -> None:
    """evaluate(words, operations, count)"""
    words, operations, count = fn.arguments
    with fn.loop(count) as each:
        code, *places = (operations.at(each.index * OPERATION_WORDS + i, "i64").load("i64") for i in range(4))
        result, first, second = (words.at(place, "i64") for place in places)
        a, b = first.load("i64"), second.load("i64")

        def divided() -> list[LlvmValue]:
            quotient = a.floor_divided(b.intrinsic("smax", 1))
            return [code.eq(_OPERATIONS.index("div")).select(quotient, a - quotient * b)]

        def others() -> list[LlvmValue]:
            value = a + b
            for name, other in {"mul": a * b, "min": a.intrinsic("smin", b), "max": a.intrinsic("smax", b)}.items():
                value = code.eq(_OPERATIONS.index(name)).select(other, value)
            return [value]

        result.store(fn.either(code >= _OPERATIONS.index("div"), divided, others)[0])
