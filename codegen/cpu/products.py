"""Emits an atom: its operands and its multiply-accumulate."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.atoms import Atom, is_available
from convplan.codegen.casts import storage_kind
from convplan.codegen.cpu.builder import Value, bits_of
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.index import assign
from convplan.codegen.program import Access, Tile
from convplan.layouts.elements import BFLOAT16, Element


class Product(NamedTuple):
    cell: int  # which accumulator gains it
    a: Access
    b: Access


def zero_total(memory: Vectors, tile: Tile) -> Value:
    lanes = tile.atom.depth if tile.atom.folds else lane_count(tile.lane.variable)
    return memory.fn.constant(storage_kind(tile.atom.total), 0, lanes)


def accumulate(memory: Vectors, tile: Tile, products: Sequence[Product], totals: Sequence[Value]) -> list[Value]:
    """Add the products in the order given, loading each operand once."""
    atom, totals, operand = tile.atom, list(totals), functools.cache(functools.partial(_operand, memory, tile))
    assert is_available(atom, memory.target)  # LLVM would abort the process
    for a, row in itertools.groupby(products, lambda product: product.a):
        waiting = []  # where the addition is separate, a row's products come first: that packs the ports best
        for cell, _, b in row:
            result = _apply(memory, atom, totals[cell], operand(a, atom.a), operand(b, atom.b))
            if atom.accumulates:
                totals[cell] = result
            else:
                waiting.append((cell, result))
        for cell, result in waiting:
            totals[cell] = _in_order(memory, totals[cell] + result)
    return totals


def _operand(memory: Vectors, tile: Tile, access: Access, element: Element) -> Value:
    depth, lane, stored = tile.atom.depth, tile.lane.variable, access.buffer.element
    if depth == 1:
        return memory.read(access, lane, element)
    assert not access.guards and access.offset.stride(lane) in (0, depth)
    pointer, kind, lanes = memory.pointer(access.where(assign([(lane, 0)]))), storage_kind(stored), lane_count(lane)
    if access.offset.uses(lane) or tile.atom.folds:
        return memory.cast(pointer.load(kind, lanes * depth), stored, element)
    word = pointer.load(f"i{8 * depth * stored.size}")
    return memory.cast(word.splat(lanes).bitcast(kind, lanes * depth), stored, element)


def _apply(memory: Vectors, atom: Atom, total: Value, a: Value, b: Value) -> Value:
    """The new total or, for an atom that does not accumulate, what to add to it."""
    if atom.intrinsic:
        lanes = atom.vector_bytes // atom.total.size
        operands = [_resized(v.bitcast("bf16") if atom.a == BFLOAT16 else v, lanes * atom.depth) for v in (a, b)]
        addend = [_resized(total, lanes)] if atom.accumulates else []
        result = memory.fn.call("llvm." + atom.intrinsic, total.kind, lanes, *addend, *operands)
        return _in_order(memory, _resized(result, total.lanes))
    depth, result = 1 if atom.folds else atom.depth, total if atom.accumulates else total.constant(0)
    for i in range(depth):
        left, right = (v.shuffle(range(i, v.lanes, depth)) if depth > 1 else v for v in (a, b))
        result = memory.cast(left, atom.a, atom.total).fma(memory.cast(right, atom.b, atom.total), result)
    return _in_order(memory, result)


def _resized(value: Value, lanes: int) -> Value:
    return value if value.lanes == lanes else value.shuffle([min(i, value.lanes) for i in range(lanes)])


def _in_order(memory: Vectors, total: Value) -> Value:
    """Emits nothing, but keeps LLVM from regrouping or reordering the sums, which would spill the tile."""
    if not memory.target.has_register(total.lanes * bits_of(total.kind) // 8):
        return total  # LLVM would abort the process
    register = "v" if memory.target.is_x86 else "w"
    return memory.fn.emit(total.kind, total.lanes, f'call {total.type} asm sideeffect "", "={register},0"({total})')
