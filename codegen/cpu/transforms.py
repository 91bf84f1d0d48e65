"""Emits a `Transform`: one pass for each axis, through the stack, so the code stays small at any rank."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.epilogue import Placed, finish_each, rounded
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.ir.access import Access, Range, Store
from convplan.codegen.ir.index import Index, Int, assign, ravel
from convplan.codegen.ir.statements import ENERGY_FLOOR, Matrix, Mixing, Transform
from convplan.codegen.maths.casts import storage_kind


def emit_transform(memory: Vectors, op: Transform) -> None:
    axes = [axis for axis in op.axes if axis.matrix != ((1,),)]
    kind, lanes = storage_kind(op.element), lane_count(op.lane)
    vectors = math.prod(max(len(axis.matrix), len(axis.matrix[0])) for axis in axes)
    # The passes between the first read and the last write alternate between two blocks on the stack.
    stacks = [memory.fn.stack(vectors * lanes * op.element.size) for _ in range(min(len(axes) - 1, 2))]

    def slot(stack: LlvmValue, spans: Sequence[Range], own: Index, i: Int) -> LlvmValue:
        """A pointer into a block of shape `spans`, at `i` along `own`."""
        place = ravel([span.local for span in spans], [span.count for span in spans]).given(own, i)
        return stack.at(memory.value((place - place.constant) * lanes), kind).at(place.constant * lanes, kind)

    def fetch_ahead(access: Access, distance: int) -> None:
        if distance:
            memory.prefetch(access._replace(offset=access.offset + distance), op.lane)

    def read(own: Index, i: int) -> LlvmValue:
        source = op.source.given(own, i)
        fetch_ahead(source, op.prefetch)
        value = memory.read(source, op.lane, op.element)
        if op.prologue:
            value = rounded(memory, Store(source, op.prologue).given(own, i), op.lane, value, op.element)
        if op.zero_point:
            value = value - memory.read(op.zero_point.guarded(*source.guards), op.lane, op.element)
        return _scaled(value, op.source_factor)

    def write(outputs: Range, results: Sequence[LlvmValue]) -> None:
        places = [assign([(outputs.variable, outputs.start + i)]) for i in range(len(results))]
        for place in places:
            fetch_ahead(op.store.to.where(place), op.prefetch_store)
        placed = [(place, _scaled(value, op.result_factor)) for place, value in zip(places, results, strict=True)]
        finish_each(memory, op.store, op.lane, _with_addend(memory, op, placed), op.element)

    def read_line(number: int) -> list[LlvmValue]:
        """Read one line of the block along an axis, as the passes before this one have left it."""
        matrix, inputs, _ = axes[number]
        done, waiting = _other_axes(axes, number)
        if not done:
            return [read(inputs.variable, i) for i in range(len(matrix[0]))]
        block, shape = stacks[(number - 1) % 2], [*done, inputs, *waiting]
        return [slot(block, shape, inputs.variable, i).load(kind, lanes) for i in range(len(matrix[0]))]

    def multiply(number: int, values: list[LlvmValue]) -> list[LlvmValue]:
        matrix, _, outputs = axes[number]
        if outputs.count == len(matrix):
            return _product(matrix, values)
        return [_row_product(memory, matrix, outputs.start, values)]

    def line(number: int, energy: list[LlvmValue]) -> list[LlvmValue]:
        """Multiply one line and pass it on. If `energy` holds a sum, the squares of the line are added to it."""
        outputs, (done, waiting) = axes[number].outputs, _other_axes(axes, number)
        if op.addend and not waiting:
            zeros = [zero] * outputs.count.constant
            has_source = memory.is_set(op.addend.has_source)
            write(outputs, memory.fn.either(has_source, lambda: multiply(number, read_line(number)), lambda: zeros))
            return energy
        values = read_line(number)
        energy = [so_far + _sum_of_squares(values) for so_far in energy]
        results = multiply(number, values)
        if waiting:
            stack, shape = stacks[number % 2], [*done, outputs, *waiting]
            for i, value in enumerate(results):
                slot(stack, shape, outputs.variable, outputs.start + i).store(value)
        else:
            write(outputs, results)
        return energy

    zero = memory.fn.constant(kind, 0, lanes)
    for number in range(len(axes)):
        done, waiting = _other_axes(axes, number)
        with memory.fn.when(memory.is_set(op.addend.has_source)) if op.addend and waiting else nullcontext():
            if op.energy and number == 0:
                (energy,) = memory.carry(waiting, [zero], partial(line, number))
                memory.store(op.energy, op.lane, energy)
            else:
                memory.carry([*done, *waiting], [], partial(line, number))


def _other_axes(axes: Sequence[Mixing], number: int) -> tuple[list[Range], list[Range]]:
    """The loops of the pass along one axis: the outputs of the axes before it, and the inputs of those after it."""
    return [axis.outputs for axis in axes[:number]], [axis.inputs for axis in axes[number + 1 :]]


def _scaled(value: LlvmValue, factor: float) -> LlvmValue:
    return value if factor == 1 else value * factor


def _sum_of_squares(values: Sequence[LlvmValue]) -> LlvmValue:
    total = values[0].constant(ENERGY_FLOOR)
    for value in values:
        total = value.fma(value, total)
    return total


def _with_addend(memory: Vectors, op: Transform, results: Placed) -> Placed:
    addend = op.addend
    if not addend:
        return results

    def added() -> list[LlvmValue]:
        return [value + memory.load(addend.values.where(place), op.lane) for place, value in results]

    places, values = zip(*results, strict=True)
    return list(zip(places, memory.fn.either(memory.is_set(addend.has_values), added, lambda: values), strict=True))


def _row_product(memory: Vectors, matrix: Matrix, row: Index, values: Sequence[LlvmValue]) -> LlvmValue:
    """The product of `values` with one row of `matrix`, which is chosen at run time and read from a table."""
    total = None
    for column, value in zip(zip(*matrix, strict=True), values, strict=True):
        with memory.fn.hoisted(memory.depth(row)):
            table = memory.fn.table(struct.unpack(f"{len(column)}q", struct.pack(f"{len(column)}d", *column)))
            weight = table.at(memory.value(row), "f64").load("f64").to(value.kind).splat(value.lanes)
        total = value.fma(weight, total) if total else value * weight
    assert total
    return total


def _product(matrix: Matrix, values: list[LlvmValue]) -> list[LlvmValue]:
    """`matrix` times `values`. Neighbouring columns or rows that differ only in signs share their work."""
    rows = [list(row) for row in matrix]
    values = list(values)
    # Given the sum and the difference of two such columns' values, each row needs only one of them.
    for j in _mirrored(list(zip(*rows, strict=True))):
        values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
        for row in rows:
            row[j : j + 2] = (row[j] + row[j + 1]) / 2, (row[j] - row[j + 1]) / 2
    results: list[LlvmValue] = []
    mirrored = _mirrored(rows)
    for i, row in enumerate(rows):
        if i in mirrored:
            results += _mirrored_dots(row, rows[i + 1], values)
        elif i - 1 not in mirrored:
            results.append(_dot(row, values))
    return results


def _mirrored(lines: Sequence[Sequence[float]]) -> list[int]:
    """The first of each pair of neighbours that agree in some entries and are opposite in the rest."""
    found: list[int] = []
    for i, pair in enumerate(itertools.pairwise(lines)):
        entries = [(a, b) for a, b in zip(*pair, strict=True) if a or b]
        same = sum(a == b for a, b in entries)
        opposite = sum(a == -b for a, b in entries)
        if same and opposite and same + opposite == len(entries) and i - 1 not in found:
            found.append(i)
    return found


def _mirrored_dots(first: Sequence[float], second: Sequence[float], values: Sequence[LlvmValue]) -> list[LlvmValue]:
    """Two mirrored rows times `values`: the part on which they agree, plus and minus the rest."""
    same = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
    opposite = [(a - b) / 2 for a, b in zip(first, second, strict=True)]
    # With one weight taken out as a factor, its multiplication joins the last addition.
    scale = next(weight for weight in reversed(opposite) if weight) if values[0].is_float else 1
    even = _dot(same, values)
    odd = _dot([weight / scale for weight in opposite], values)
    return [_add(even, odd, scale), _add(even, odd, -scale)]


def _dot(weights: Sequence[float], values: Sequence[LlvmValue]) -> LlvmValue:
    terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
    terms.sort(key=lambda term: term[0] != 1)  # starting from a weight of one saves a multiplication
    weight, first = terms[0]
    total = first if weight == 1 else first * weight
    for weight, value in terms[1:]:
        total = _add(total, value, weight)
    return total


def _add(total: LlvmValue, value: LlvmValue, weight: float) -> LlvmValue:
    if weight == 1:
        return total + value
    if weight == -1:
        return total - value
    return value.fma(weight, total)
