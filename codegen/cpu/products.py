"""Emits an atom: its operands and its multiply-accumulate."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.cpu.builder import LlvmValue, bits_of
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.ir.access import Access
from convplan.codegen.ir.statements import INT16_PAIR, Contract, Tile
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.targets.atoms import Atom, is_available
from convplan.layouts.elements import BFLOAT16, Element

_SIGN_BIT = 0x80  # the top bit of a byte


class Product(NamedTuple):
    cell: int  # which accumulator gains it
    a: Access
    b: Access | None  # None stands for ones


def zero_total(memory: Vectors, tile: Tile) -> LlvmValue:
    """An accumulator before its first product."""
    lanes = tile.atom.depth if tile.atom.sums_across_lanes else lane_count(tile.lane.variable)
    return memory.fn.constant(storage_kind(tile.atom.total), 0, lanes)


def zero_operand(memory: Vectors, op: Contract, count: int) -> LlvmValue:
    """A vector of `count` elements of `a` that stand for zero: the zero point, if there is one."""
    atom = op.tile.atom
    if not op.zero_point:
        return memory.fn.constant(storage_kind(atom.a), 0, count)
    return memory.read(op.zero_point, memory.fresh(0, count - 1), atom.a)


def sums_of_zero(memory: Vectors, op: Contract) -> list[LlvmValue]:
    """The sums of a row whose `a` stands for zero throughout. A zero point or a flipped sign adds them to every row."""
    tile, atom = op.tile, op.tile.atom
    zero = zero_total(memory, tile)
    a = _flipped(atom, zero_operand(memory, op, zero.lanes * atom.depth))
    vectors = op.right_factors()

    def step(totals: list[LlvmValue]) -> list[LlvmValue]:
        return [
            _apply(memory, atom, total, a, _right_operand(memory, tile, b))
            for total, b in zip(totals, vectors, strict=True)
        ]

    return memory.carry(op.sums, [zero] * len(vectors), step)


def accumulate(
    memory: Vectors, tile: Tile, products: Sequence[Product], totals: Sequence[LlvmValue]
) -> list[LlvmValue]:
    """Add the products in the order given, loading each operand once."""
    atom, totals = tile.atom, list(totals)
    assert is_available(atom, memory.target)  # LLVM would abort the process
    load_a = functools.cache(_LeftOperands(memory, tile, products).load)
    load_b = functools.cache(lambda b: _right_operand(memory, tile, b))
    for a, row in itertools.groupby(products, lambda product: product.a):
        waiting = []  # separate additions follow all the multiplications of a row, which keeps the ports busiest
        for cell, _, b in row:
            result = _apply(memory, atom, totals[cell], load_a(a), load_b(b))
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
        self.memory = memory
        self.tile = tile
        self.atom = tile.atom
        self._word = self.atom.depth * self.atom.a.size  # the bytes of `a` in one product, which all lanes share
        self._runs: dict[Access, tuple[Access, ...]] = {}  # for each word, all the words in its register
        self._register = functools.cache(self._load_run)
        if self.atom.indexed and self._can_index(products):
            for cell in dict.fromkeys(product.cell for product in products):
                self._find_runs([product.a for product in products if product.cell == cell])

    def load(self, a: Access) -> LlvmValue:
        if a not in self._runs:
            return _flipped(self.atom, _operand(self.memory, self.tile, a, self.atom.a))
        run, lanes = self._runs[a], lane_count(self.tile.lane.variable)
        words = self._register(run).shuffle([run.index(a)] * lanes)
        return words.bitcast(storage_kind(self.atom.a), lanes * self.atom.depth)

    def _can_index(self, products: Sequence[Product]) -> bool:
        lane = self.tile.lane.variable
        return all(not a.guards and a.buffer.element == self.atom.a and not a.offset.uses(lane) for _, a, _ in products)

    def _find_runs(self, row: list[Access]) -> None:
        """Cut `row` into the longest runs of adjacent words that fill a register, or a half, a quarter and so on."""
        while row:
            count = self.atom.vector_bytes // self._word
            while not self._starts_with_run(row, count):
                count //= 2
            run, row = tuple(row[:count]), row[count:]
            self._runs |= dict.fromkeys(run, run)

    def _starts_with_run(self, row: list[Access], count: int) -> bool:
        return len(row) >= count and all(row[i].offset - row[0].offset == i * self.atom.depth for i in range(count))

    def _load_run(self, run: tuple[Access, ...]) -> LlvmValue:
        atom = self.atom
        kind = storage_kind(atom.a) if atom.depth == 1 else f"i{8 * self._word}"
        words = _resized(self.memory.pointer(run[0]).load(kind, len(run)), atom.vector_bytes // self._word)
        if atom.flips:
            words = _flipped(atom, words.bitcast("i8", atom.vector_bytes)).bitcast(kind, words.lanes)
        # Only the low 16 registers, which the constraint "x" asks for, can be indexed by halfword.
        constraint = "x" if self._word == 2 else ""
        return _in_order(self.memory, words, constraint)  # or LLVM would broadcast each word from memory


def _flipped(atom: Atom, a: LlvmValue) -> LlvmValue:
    return a ^ _SIGN_BIT if atom.flips else a


def _right_operand(memory: Vectors, tile: Tile, b: Access | None) -> LlvmValue:
    if b is None:
        return memory.fn.constant(storage_kind(tile.atom.b), 1, lane_count(tile.lane.variable) * tile.atom.depth)
    return _operand(memory, tile, b, tile.atom.b)


def _operand(memory: Vectors, tile: Tile, access: Access, element: Element) -> LlvmValue:
    """A vector with the atom's depth of elements in each lane, as `element`."""
    depth, lane = tile.atom.depth, tile.lane.variable
    if depth == 1:
        return memory.read(access, lane, element)
    if access.buffer.element == INT16_PAIR:
        return memory.load(access, lane).bitcast("i16", lane_count(lane) * depth)
    assert not access.guards and access.offset.stride(lane) in (0, depth)
    stored = access.buffer.element
    kind, lanes = storage_kind(stored), lane_count(lane)
    pointer = memory.pointer(access.given(lane, 0))
    if access.offset.uses(lane) or tile.atom.sums_across_lanes:
        vector = pointer.load(kind, lanes * depth)
    else:
        word = pointer.load(f"i{8 * depth * stored.size}")
        vector = word.splat(lanes).bitcast(kind, lanes * depth)
    return memory.cast(vector, stored, element)


def _apply(memory: Vectors, atom: Atom, total: LlvmValue, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """The new total or, for an atom that does not accumulate, what to add to it."""
    if not atom.intrinsic:
        a, b = memory.cast(a, atom.a, atom.total), memory.cast(b, atom.b, atom.total)
        return _in_order(memory, a.fma(b, total) if atom.accumulates else a * b)
    if atom.swaps or (atom.indexed and atom.commutes):  # LLVM indexes only the last operand
        a, b = b, a
    lanes = atom.vector_bytes // atom.total.size
    operands = []
    for factor in (a, b):
        if atom.a == BFLOAT16:
            factor = factor.bitcast("bf16")
        operands.append(_resized(factor, lanes * atom.depth))
    if atom.accumulates:
        operands.insert(0, _resized(total, lanes))
    result = memory.fn.call("llvm." + atom.intrinsic, total.kind, lanes, *operands)
    return _in_order(memory, _resized(result, total.lanes))


def _resized(value: LlvmValue, lanes: int) -> LlvmValue:
    """`value` cut short, or extended with undefined lanes."""
    if value.lanes == lanes:
        return value
    return value.shuffle([min(i, value.lanes) for i in range(lanes)])


def _in_order(memory: Vectors, total: LlvmValue, constraint: str = "") -> LlvmValue:
    """Pass `total` through empty inline assembly. LLVM then cannot reorder the sums, which would spill the tile."""
    if not memory.target.has_register(total.lanes * bits_of(total.kind) // 8):
        return total  # LLVM would abort the process
    if not constraint:
        constraint = "v" if memory.target.is_x86 else "w"  # any vector register
    return memory.fn.emit(total.kind, total.lanes, f'call {total.type} asm sideeffect "", "={constraint},0"({total})')
