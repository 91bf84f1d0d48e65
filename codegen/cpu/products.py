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
from convplan.codegen.program import Access, Contract, Tile
from convplan.layouts.elements import BFLOAT16, Element


class Product(NamedTuple):
    cell: int  # which accumulator gains it
    a: Access
    b: Access


def zero_total(memory: Vectors, tile: Tile) -> Value:
    lanes = tile.atom.depth if tile.atom.sums_across_lanes else lane_count(tile.lane.variable)
    return memory.fn.constant(storage_kind(tile.atom.total), 0, lanes)


def zero_operand(memory: Vectors, op: Contract, count: int) -> Value:
    """`count` elements of `a` that stand for zero."""
    atom = op.tile.atom
    if not op.zero_point:
        return memory.fn.constant(storage_kind(atom.a), 0, count)
    return memory.read(op.zero_point, memory.fresh(0, count - 1), atom.a)


def sums_of_zero(memory: Vectors, op: Contract) -> list[Value]:
    """What a row gets if its `a` stands for zero throughout, and so what every row has too much."""
    tile, atom, zero = op.tile, op.tile.atom, zero_total(memory, op.tile)
    a = _flipped(atom, zero_operand(memory, op, zero.lanes * atom.depth))
    vectors = [op.b.where(assign([(tile.vector.variable, j)])) for j in range(tile.vector.count.constant)]

    def step(totals: list[Value]) -> list[Value]:
        operands = (_operand(memory, tile, b, atom.b) for b in vectors)
        return [_apply(memory, atom, total, a, b) for total, b in zip(totals, operands, strict=True)]

    return memory.carry(op.sums, [zero] * len(vectors), step)


def accumulate(memory: Vectors, tile: Tile, products: Sequence[Product], totals: Sequence[Value]) -> list[Value]:
    """Add the products in the order given, loading each operand once."""
    atom, totals = tile.atom, list(totals)
    assert is_available(atom, memory.target)  # LLVM would abort the process
    left = functools.cache(_LeftOperands(memory, tile, products).load)
    right = functools.cache(lambda b: _operand(memory, tile, b, atom.b))
    for a, row in itertools.groupby(products, lambda product: product.a):
        waiting = []  # where the addition is separate, a row's products come first: that packs the ports best
        for cell, _, b in row:
            result = _apply(memory, atom, totals[cell], left(a), right(b))
            if atom.accumulates:
                totals[cell] = result
            else:
                waiting.append((cell, result))
        for cell, result in waiting:
            totals[cell] = _in_order(memory, totals[cell] + result)
    return totals


class _LeftOperands:
    """Loads `a`. For an indexed atom, the neighbours that a row takes in turn come into one register together."""

    def __init__(self, memory: Vectors, tile: Tile, products: Sequence[Product]) -> None:
        self.memory, self.tile, self.atom = memory, tile, tile.atom
        self._word = self.atom.depth * self.atom.a.size  # bytes that all lanes share
        self._runs: dict[Access, tuple[Access, ...]] = {}
        self._register = functools.cache(self._load_run)
        if self.atom.indexed and self._can_index(products):
            for cell in dict.fromkeys(product.cell for product in products):
                self._find_runs([product.a for product in products if product.cell == cell])

    def load(self, a: Access) -> Value:
        if a not in self._runs:
            return _flipped(self.atom, _operand(self.memory, self.tile, a, self.atom.a))
        run, lanes = self._runs[a], lane_count(self.tile.lane.variable)
        words = self._register(run).shuffle([run.index(a)] * lanes)
        return words.bitcast(storage_kind(self.atom.a), lanes * self.atom.depth)

    def _can_index(self, products: Sequence[Product]) -> bool:
        lane = self.tile.lane.variable
        return all(not a.guards and a.buffer.element == self.atom.a and not a.offset.uses(lane) for _, a, _ in products)

    def _find_runs(self, row: list[Access]) -> None:
        while row:
            count = self.atom.vector_bytes // self._word
            while [a.offset - row[0].offset for a in row[:count]] != [i * self.atom.depth for i in range(count)]:
                count //= 2
            self._runs |= dict.fromkeys(row[:count], tuple(row[:count]))
            row = row[count:]

    def _load_run(self, run: tuple[Access, ...]) -> Value:
        atom, kind = self.atom, storage_kind(self.atom.a) if self.atom.depth == 1 else f"i{8 * self._word}"
        words = _resized(self.memory.pointer(run[0]).load(kind, len(run)), atom.vector_bytes // self._word)
        if atom.flips:
            words = _flipped(atom, words.bitcast("i8", atom.vector_bytes)).bitcast(kind, words.lanes)
        # Without this LLVM would broadcast each from memory. Only the low 16 registers can be indexed by halfword.
        return _in_order(self.memory, words, "x" if self._word == 2 else "")


def _flipped(atom: Atom, a: Value) -> Value:
    return a ^ 0x80 if atom.flips else a


def _operand(memory: Vectors, tile: Tile, access: Access, element: Element) -> Value:
    depth, lane, stored = tile.atom.depth, tile.lane.variable, access.buffer.element
    if depth == 1:
        return memory.read(access, lane, element)
    assert not access.guards and access.offset.stride(lane) in (0, depth)
    pointer, kind, lanes = memory.pointer(access.where(assign([(lane, 0)]))), storage_kind(stored), lane_count(lane)
    if access.offset.uses(lane) or tile.atom.sums_across_lanes:
        return memory.cast(pointer.load(kind, lanes * depth), stored, element)
    word = pointer.load(f"i{8 * depth * stored.size}")
    return memory.cast(word.splat(lanes).bitcast(kind, lanes * depth), stored, element)


def _apply(memory: Vectors, atom: Atom, total: Value, a: Value, b: Value) -> Value:
    """The new total or, for an atom that does not accumulate, what to add to it."""
    if not atom.intrinsic:
        a, b = memory.cast(a, atom.a, atom.total), memory.cast(b, atom.b, atom.total)
        return _in_order(memory, a.fma(b, total) if atom.accumulates else a * b)
    lanes = atom.vector_bytes // atom.total.size
    a, b = (b, a) if atom.indexed and atom.commutes else (a, b)  # LLVM indexes only the last operand
    operands = [_resized(v.bitcast("bf16") if atom.a == BFLOAT16 else v, lanes * atom.depth) for v in (a, b)]
    addend = [_resized(total, lanes)] if atom.accumulates else []
    result = memory.fn.call("llvm." + atom.intrinsic, total.kind, lanes, *addend, *operands)
    return _in_order(memory, _resized(result, total.lanes))


def _resized(value: Value, lanes: int) -> Value:
    return value if value.lanes == lanes else value.shuffle([min(i, value.lanes) for i in range(lanes)])


def _in_order(memory: Vectors, total: Value, register: str = "") -> Value:
    """Emits nothing, but keeps LLVM from regrouping or reordering the sums, which would spill the tile."""
    if not memory.target.has_register(total.lanes * bits_of(total.kind) // 8):
        return total  # LLVM would abort the process
    register = register or ("v" if memory.target.is_x86 else "w")
    return memory.fn.emit(total.kind, total.lanes, f'call {total.type} asm sideeffect "", "={register},0"({total})')
