"""Emits a `Transform`: one pass for each axis, through the stack, so the code stays small at any rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from convplan.codegen.casts import storage_kind
from convplan.codegen.cpu.builder import Value
from convplan.codegen.cpu.epilogue import finish
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.index import Index, assign, ravel
from convplan.codegen.program import Matrix, Range, Transform


def emit_transform(memory: Vectors, op: Transform) -> None:
    axes = [axis for axis in op.axes if axis.matrix != ((1,),)]
    kind, lanes = storage_kind(op.element), lane_count(op.lane)
    vectors = math.prod(max(len(axis.matrix), len(axis.matrix[0])) for axis in axes)
    stacks = [memory.fn.stack(vectors * lanes * op.element.size) for _ in range(min(len(axes) - 1, 2))]

    def slot(stack: Value, spans: Sequence[Range], own: Index, i: int) -> Value:
        place = ravel([span.variable for span in spans], [span.count for span in spans]).substitute(assign([(own, i)]))
        return stack.at(memory.value((place - place.constant) * lanes), kind).at(place.constant * lanes, kind)

    def read(own: Index, i: int) -> Value:
        source = op.source.where(assign([(own, i)]))
        value = memory.read(source, op.lane, op.element)
        return (
            value - memory.read(op.zero_point.guarded(*source.guards), op.lane, op.element) if op.zero_point else value
        )

    for number, (matrix, inputs, outputs) in enumerate(axes):
        done, waiting = [axis.outputs for axis in axes[:number]], [axis.inputs for axis in axes[number + 1 :]]
        with memory.nest([*done, *waiting]):
            values = [
                slot(stacks[(number - 1) % 2], [*done, inputs, *waiting], inputs.variable, i).load(kind, lanes)
                if done
                else read(inputs.variable, i)
                for i in range(len(matrix[0]))
            ]
            for i, value in enumerate(_product(matrix, values)):
                if waiting:
                    slot(stacks[number % 2], [*done, outputs, *waiting], outputs.variable, i).store(value)
                else:
                    finish(memory, op.store.where(assign([(outputs.variable, i)])), op.lane, value, op.element)


def _product(matrix: Matrix, values: list[Value]) -> list[Value]:
    """Neighbouring columns or rows that differ only in signs share their work."""
    rows, values = [list(row) for row in matrix], list(values)
    for j in _mirrored(list(zip(*rows, strict=True))):
        values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
        for row in rows:
            row[j : j + 2] = (row[j] + row[j + 1]) / 2, (row[j] - row[j + 1]) / 2
    results: list[Value] = []
    mirrored = _mirrored(rows)
    while (i := len(results)) < len(rows):
        if i not in mirrored:
            results.append(_dot(rows[i], values))
            continue
        same, opposite = ([(a + sign * b) / 2 for a, b in zip(*rows[i : i + 2], strict=True)] for sign in (1, -1))
        scale = next(weight for weight in reversed(opposite) if weight) if values[0].is_float else 1
        even, odd = _dot(same, values), _dot([weight / scale for weight in opposite], values)
        results += [_add(even, odd, scale), _add(even, odd, -scale)]
    return results


def _mirrored(lines: Sequence[Sequence[float]]) -> list[int]:
    """The first of each pair of neighbours that agree in some entries and are opposite in the rest."""
    found: list[int] = []
    for i, pair in enumerate(itertools.pairwise(lines)):
        entries = [(a, b) for a, b in zip(*pair, strict=True) if a or b]
        if all(abs(a) == abs(b) for a, b in entries) and len({a == b for a, b in entries}) == 2 and i - 1 not in found:
            found.append(i)
    return found


def _dot(weights: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(((w, v) for w, v in zip(weights, values, strict=True) if w), key=lambda term: term[0] != 1)
    (weight, total), *rest = terms
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = _add(total, value, weight)
    return total


def _add(total: Value, value: Value, weight: float) -> Value:
    return total + value if weight == 1 else total - value if weight == -1 else value.fma(weight, total)
