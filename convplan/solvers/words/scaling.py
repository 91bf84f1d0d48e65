"""Scales the terms of a sum to 16-bit integers, as a pass runs.

One operand's terms get an L2 norm just under 2^15, and the other's just under 2^16. By Cauchy and Schwarz their dot
product then fits 32 bits, for any data. The norms are kept, and turn the integer sum into a float again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from convplan.codegen.ir.access import Access, Guard, Range, Store, variables, whole
from convplan.codegen.ir.index import Index, Term, assign, ceil_div
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.statements import ENERGY_FLOOR, INT16_PAIR, Map, Scaling
from convplan.codegen.targets.atoms import Atom, word_atom
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import FLOAT32, FLOAT64, INT16, Element
from convplan.problem.contraction import Contraction

MOST_TERMS = 1024  # in one sum. Rounding adds at most the square root of this to a norm
BLOCK = 16  # channels that are scaled in one step
SMALL_NORM, LARGE_NORM = 32730.0, 65460.0
HEADROOM = 32.0  # a stored norm is divided by this, the square root of `MOST_TERMS`, so that it cannot overflow
UNIT = HEADROOM**2 / (SMALL_NORM * LARGE_NORM)  # turns a sum times its two stored norms into its value
# Outside these limits, a sum of squares may have overflowed or lost terms, and is taken again in float64.
_LEAST_NORM, _MOST_NORM = 2.0**-45, 2.0**55
_ERROR_PER_ROOT = 1e-5  # the relative error of a direct sum, over the square root of its terms
_MOST_ERROR = 6e-4  # twice that of TF32
_CHAINS = 4  # of additions that run side by side

Place: TypeAlias = Mapping[Term, Index]


def objection(problem: Contraction, target: CpuTarget) -> str | None:
    """What rules out every solver of a contraction in this package."""
    return problem.why_not_rounded("high") or objection_to_target(target)


def objection_to_target(target: CpuTarget) -> str | None:
    return None if word_atom(target) else "the target has no dot product of 16-bit integers"


def atom_of(target: CpuTarget) -> Atom:
    atom = word_atom(target)
    assert atom
    return atom


def most_terms(amplification: float) -> int:
    """The most terms that may share a scale, if a Winograd transform then magnifies their rounding this much."""
    return min(math.floor((_MOST_ERROR / _ERROR_PER_ROOT / amplification) ** 2), MOST_TERMS)


def as_vectors(copy: Map, lane: Index) -> tuple[list[Map], Access]:
    """How to read the source of a copy to float32: in place if that takes only plain loads, or else after the copy."""
    assert copy.source
    is_plain = copy.source.offset.stride(lane) == 1 and not copy.store.steps
    return ([], copy.source) if is_plain else ([copy], copy.store.to)


def as_words(floats: Access, name: str) -> Access:
    """The same place in a buffer of int16."""
    return floats._replace(buffer=replace(floats.buffer, name=name, element=INT16))


def scale_rows(
    rows: Sequence[Range], blocks: Range, lane: Index, source: Access, balance: Access | None, to: Access, norms: Access
) -> Routine:
    """Scale `source`, times any `balance`, over the lanes of all `blocks`, for each row. Their number is constant."""
    code = Recorder(lane)

    def term(place: Place, element: Element) -> Recorded:
        value = code.load(source.where(place), element)
        return value * code.load(balance.where(place), element) if balance else value

    def write(place: Place, value: Recorded, factor: Recorded) -> None:
        code.write(Store(to.where(place)), code.compute("int16", [value, factor], INT16))

    for row in _places(code, rows):
        places = [{**row, **each} for each in _places(code, [blocks], unroll=MOST_TERMS)]
        values = [term(place, FLOAT32) for place in places]
        floor = code.constant(ENERGY_FLOOR, FLOAT32)
        chains = [functools.reduce(_plus_square, values[i::_CHAINS], floor) for i in range(min(_CHAINS, len(values)))]
        norm = functools.reduce(Recorded.__add__, chains).across().apply("sqrt")
        is_usual = is_usual_norm(norm)
        for _ in code.when_all(is_usual):
            code.write(Store(norms.where(row)), norm * (1 / HEADROOM))
            for place, value in zip(places, values, strict=True):
                write(place, value, norm.like(SMALL_NORM) / norm)
        for _ in code.when_all(is_usual, holds=False):
            squares = code.cell(code.constant(0, FLOAT64))
            for each in _places(code, [blocks]):
                squares.value = _plus_square(squares.value, term({**row, **each}, FLOAT64))
            wide = squares.value.across().apply("sqrt")
            code.write(Store(norms.where(row)), _stored(wide))
            for each in _places(code, [blocks]):
                value = term({**row, **each}, FLOAT64) * _ratio(SMALL_NORM, wide)
                write({**row, **each}, value.to(FLOAT32), code.constant(1, FLOAT32))
    return code.routine


class Columns(NamedTuple):
    """Sums that run down each lane, and how to scale them."""

    each: Sequence[Range]  # a sum for each of these points
    terms: Sequence[Range]
    member: Index  # a term's place in its pair
    lane: Index
    norm: float  # that of the integers
    unit: float = 1  # multiplies the norm that is stored


def in_pairs(source: Access, terms: Range) -> tuple[Range, Index, Access]:
    """The range of the pairs of `terms`, a term's place in its pair, and `source` in those. Zero completes the last."""
    pairs, member = whole(f"pair of {terms.variable}", ceil_div(terms.count, 2)), whole("member", 2).variable
    term = 2 * pairs.variable + member
    return pairs, member, source.given(terms.variable, terms.start + term).guarded(Guard(term, terms.count))


def scale_columns(columns: Columns, source: Access, to: Access, norms: Access, factor: Access | None = None) -> Routine:
    """Scale `source`, times any `factor`, and write it in pairs."""
    code = Recorder(columns.lane)

    def term(place: Place, element: Element) -> Recorded:
        value = code.load(source.where(place), element)
        return value * code.load(factor.where(place), element) if factor else value

    def pairs(outer: Place, element: Element) -> Iterator[tuple[Place, list[Recorded]]]:
        for inner in _places(code, columns.terms):
            both = [{**outer, **inner, **assign([(columns.member, i)])} for i in range(2)]
            yield both[0], [term(place, element) for place in both]

    def measured(outer: Place, element: Element) -> tuple[Recorded, Recorded]:
        """The norm, raised where need be so that no term exceeds 16 bits, and the largest magnitude."""
        floor = code.constant(ENERGY_FLOOR if element == FLOAT32 else 0, element)
        squares, largest = [code.cell(floor) for _ in range(2)], code.cell(code.constant(0, element))
        for _, values in pairs(outer, element):
            for cell, value in zip(squares, values, strict=True):
                cell.value = _plus_square(cell.value, value)
            first, second = (value.apply("abs") for value in values)
            largest.value = first.apply("greater", second).apply("greater", largest.value)
        norm, peak = (squares[0].value + squares[1].value).apply("sqrt"), largest.value
        return norm.apply("max", peak * (columns.norm / SMALL_NORM)), peak

    def write(place: Place, values: Sequence[Recorded], ratio: Recorded) -> None:
        code.write(Store(to.where(place)), code.compute("int16 pair", [*values, ratio], INT16_PAIR))

    for outer in _places(code, columns.each):
        norm, peak = measured(outer, FLOAT32)
        is_zero = (peak + norm * 0).eq(0)  # the product keeps a NaN
        is_usual = is_usual_norm(norm) | is_zero
        for _ in code.when_all(is_usual):
            code.write(Store(norms.where(outer)), is_zero.select(peak, norm * (columns.unit / HEADROOM)))
            for place, values in pairs(outer, FLOAT32):
                write(place, values, norm.like(columns.norm) / norm)
        for _ in code.when_all(is_usual, holds=False):
            wide, _ = measured(outer, FLOAT64)
            code.write(Store(norms.where(outer)), _stored(wide * columns.unit))
            for place, values in pairs(outer, FLOAT64):
                scaled = [(value * _ratio(columns.norm, wide)).to(FLOAT32) for value in values]
                write(place, scaled, code.constant(1, FLOAT32))
    return code.routine


def scaling_of_columns(of_rows: Access, of_lanes: Access) -> Scaling:
    """Undoes `scale_columns` of both operands. In this order, nothing overflows unless the result does."""
    return Scaling(of_rows, of_lanes, before=1 / (SMALL_NORM * LARGE_NORM), after=HEADROOM**2)


def _places(code: Recorder, spans: Sequence[Range], unroll: int = 1) -> Iterator[Place]:
    for point in code.nest(spans, unroll):
        yield assign(zip(variables(spans), point, strict=True))


def _plus_square(total: Recorded, value: Recorded) -> Recorded:
    return value.fma(value, total)


def is_usual_norm(norm: Recorded) -> Recorded:
    return norm.apply("clamp", numbers=(_LEAST_NORM, _MOST_NORM)).eq(norm)


def _ratio(wanted: float, norm: Recorded) -> Recorded:
    return norm.eq(0).select(norm, norm.like(wanted) / norm)


def _stored(norm: Recorded) -> Recorded:
    """An infinite norm becomes NaN, since the integers no longer tell the signs of its results."""
    value = (norm * (1 / HEADROOM)).to(FLOAT32)
    return value.eq(math.inf).select(value.like(math.nan), value)
