"""Emits a `Contract` whose atom is one of AMX's matrix instructions.

A tile register is loaded from 16 evenly spaced rows of memory, but the rows of a `Contract` may have gaps, such as
the padding between two image rows. So each register starts at the next row of the list and serves as many of the
following ones as it happens to hold. Its other rows are multiplied too, and their sums are dropped.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from convplan.codegen.cpu.builder import LlvmFunction, LlvmValue
from convplan.codegen.cpu.contract import ContractEmitter
from convplan.codegen.cpu.products import zero_operand
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.ir.access import Access
from convplan.codegen.ir.index import Index, assign, minimum
from convplan.codegen.ir.statements import Contract, Loop, Statement, row_stride
from convplan.codegen.targets.atoms import is_available

_ROWS, _ROW_BYTES = 16, 64  # the shape of the largest tile
# The eight tile registers. _SUMS[i][j] gains the product of _A[i] and _B[j].
_SUMS = ((0, 1), (2, 3))
_A = (4, 5)
_B = (6, 7)
_PALETTE = 1  # the only one that has tiles
_CONFIG = struct.Struct("<B15x8H16x8B8x")  # for ldtilecfg: the palette, each tile's bytes in a row, each tile's rows


@contextmanager
def configured_tiles(fn: LlvmFunction, body: Sequence[Statement]) -> Iterator[None]:
    """Shape the tiles for `body`, if it uses them, and release them after it.

    The shapes belong to the thread, and between two work items any other code may run on it.
    """
    lengths = set(_sum_lengths(body))
    if lengths:
        (steps,) = lengths
        # A step of the sum is four bytes of each row of `a`, and one row of `b`.
        row_bytes = [4 * steps if tile in _A else _ROW_BYTES for tile in range(8)]
        rows = [steps if tile in _B else _ROWS for tile in range(8)]
        config = _CONFIG.pack(_PALETTE, *row_bytes, *rows)
        fn.call("llvm.x86.ldtilecfg", "void", 0, fn.table(struct.unpack("<8q", config)))
    yield
    if lengths:
        fn.call("llvm.x86.tilerelease", "void", 0)


def _sum_lengths(body: Sequence[Statement]) -> Iterator[int]:
    """The steps of the sum that one instruction takes, for each matrix `Contract` in `body`."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from _sum_lengths(statement.body)
        elif isinstance(statement, Contract) and statement.tile.atom.rows > 1:
            yield statement.sums[-1].count.constant


class AmxEmitter(ContractEmitter):
    def __init__(self, memory: Vectors, op: Contract) -> None:
        super().__init__(memory, op)
        atom, lane, last = op.tile.atom, op.tile.lane.variable, op.sums[-1]
        assert is_available(atom, memory.target)  # LLVM would abort the process
        assert not (op.a.guards or op.b.guards or last.count.terms) and 0 < last.count.constant <= _ROWS
        assert op.b.offset.stride(lane) == atom.depth and lane_count(lane) * atom.total.size == _ROW_BYTES
        assert last.count == 1 or op.a.offset.stride(last.variable) == atom.depth
        b_stride = op.b.offset.stride(last.variable)
        assert b_stride is not None
        self.a_stride = row_stride(op.a, op.rows)  # elements between the rows of a tile of `a`
        self.b_bytes = b_stride * atom.b.size  # bytes between the rows of a tile of `b`
        self.origin = assign([(lane, 0), (last.variable, last.start)])  # gives a tile's first element

    def _sums_of_zero(self) -> LlvmValue:
        row = self.fn.stack(_ROW_BYTES)
        spill = self.fn.stack(_ROWS * self.width * _ROW_BYTES)
        row.store(zero_operand(self.memory, self.op, _ROW_BYTES))
        self._multiply([row], a_bytes=0, spill=spill)  # every row of the tile is that one
        return spill

    def _column(self, count: Index) -> None:
        memory, height = self.memory, self.op.tile.height
        spill = self.fn.stack(height * self.width * _ROW_BYTES)
        slots = self.fn.stack(8 * height)  # for each row that is taken, where in `spill` its sums will be
        multiply = partial(self._multiply, a_bytes=self.a_stride * self.op.tile.atom.a.size, spill=spill)
        with self.fn.loop(memory.value(count), runs=count.low > 0, usual=count.high // height) as loop:
            first = memory.fresh(0, count.high - 1, loop.index)
            taken = memory.value(0)
            tops = []
            for tile in range(height // _ROWS):
                start = first + memory.fresh(0, tile * _ROWS, taken)
                top = self._a_at(minimum(start, count - 1))
                tops.append(top)
                taken_before = taken
                taken = taken + self._take(start, count, top, slots.at(taken, "i64"), tile)
            if len(tops) == 1:
                multiply(tops)
            else:  # the second register is skipped if no row was left for it
                self.fn.either(taken > taken_before, partial(multiply, tops), partial(multiply, tops[:1]))
            self._drain(first, taken, height, spill, slot=lambda i: slots.at(i, "i64").load("i64"))
            loop.step = taken

    def _a_at(self, place: Index) -> Access:
        return self.op.a.where(self.rows.at(place)).where(self.origin)

    def _take(self, start: Index, count: Index, top: Access, slots: LlvmValue, tile: int) -> LlvmValue:
        """Count the rows from `start` on that lie in a tile loaded from `top`, and note their places in `slots`."""
        memory, stride = self.memory, self.a_stride
        with self.fn.loop(memory.value(minimum(count - start, _ROWS)), [memory.value(0)], usual=_ROWS) as loop:
            place = start + memory.fresh(0, _ROWS - 1, loop.index)
            distance = memory.value(self._a_at(place).offset - top.offset)
            row = distance / max(stride, 1)
            inside = row.below(_ROWS) & (row * stride).eq(distance)
            slots.at(loop.index, "i64").store(row + tile * _ROWS)
            loop.values = [loop.values[0] + inside.to("i64", signed=False)]
            loop.step = inside.select(memory.value(1), _ROWS)  # the first row outside ends the loop
        return loop.values[0]

    def _multiply(self, tops: Sequence[Access | LlvmValue], a_bytes: int, spill: LlvmValue) -> None:
        """Sum the tiles of `a` that start at `tops` against this column of `b`, and leave their rows in `spill`."""
        memory, op = self.memory, self.op
        row_bytes = self.width * _ROW_BYTES
        cells = list(itertools.product(range(len(tops)), range(self.width)))
        for i, j in cells:
            self._instruction("x86.tilezero", [_SUMS[i][j]])
        with memory.sharing_offsets(), memory.nest(op.sums[:-1]):
            for i, j in cells:  # each load just before its first use, so that it overlaps the product before
                if j == 0:
                    top = tops[i]
                    pointer = memory.pointer(top) if isinstance(top, Access) else top
                    self._instruction("x86.tileloadd64", [_A[i]], pointer, memory.value(a_bytes))
                if i == 0:
                    b = op.b.where(self.origin | assign([(op.tile.vector.variable, j)]))
                    self._instruction("x86.tileloadd64", [_B[j]], memory.pointer(b), memory.value(self.b_bytes))
                self._instruction(op.tile.atom.intrinsic, [_SUMS[i][j], _A[i], _B[j]])
        for i, j in cells:
            corner = spill.at(i * _ROWS * row_bytes + j * _ROW_BYTES)
            self._instruction("x86.tilestored64", [_SUMS[i][j]], corner, memory.value(row_bytes))

    def _instruction(self, name: str, tiles: Sequence[int], *operands: LlvmValue) -> None:
        registers = [self.fn.constant("i8", tile) for tile in tiles]
        self.fn.call("llvm." + name, "void", 0, *registers, *operands)
