"""Emits a `Contract` whose atom is one of AMX's matrix instructions.

A tile register is loaded from evenly spaced rows of memory. So each takes the next rows of the list for as long as
they lie on its grid. What lies between them, such as the padding between two image rows, is multiplied and dropped.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from convplan.codegen.atoms import is_available
from convplan.codegen.cpu.builder import Function, Value
from convplan.codegen.cpu.contract import ContractEmitter
from convplan.codegen.cpu.products import zero_operand
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.index import Index, assign, minimum
from convplan.codegen.program import Access, Contract, Loop, Statement, row_stride

_ROWS, _ROW_BYTES = 16, 64  # of the largest tile
_SUMS, _A, _B = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the eight tile registers


@contextmanager
def configured_tiles(fn: Function, body: Sequence[Statement]) -> Iterator[None]:
    """Shape the tiles for `body`, if it uses them, and release them after it.

    The shapes belong to the thread, and between two work items any other code may run on it.
    """
    lengths = set(_sum_lengths(body))
    if lengths:
        (steps,) = lengths
        row_bytes = [_ROW_BYTES] * 4 + [4 * steps] * 2 + [_ROW_BYTES] * 2
        palette, rows = 1, [_ROWS] * 6 + [steps] * 2
        config = struct.pack("<B15x8H16x8B8x", palette, *row_bytes, *rows)
        fn.call("llvm.x86.ldtilecfg", "void", 0, fn.table(struct.unpack("<8q", config)))
    yield
    if lengths:
        fn.call("llvm.x86.tilerelease", "void", 0)


def _sum_lengths(body: Sequence[Statement]) -> Iterator[int]:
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
        self.a_stride, self.b_bytes = row_stride(op.a, op.rows), b_stride * atom.b.size
        self.origin = assign([(lane, 0), (last.variable, last.start)])

    def _sums_of_zero(self) -> Value:
        row, spill = self.fn.stack(_ROW_BYTES), self.fn.stack(_ROWS * self.width * _ROW_BYTES)
        row.store(zero_operand(self.memory, self.op, _ROW_BYTES))
        self._multiply([row], 0, spill)
        return spill

    def _column(self, count: Index) -> None:
        memory, height = self.memory, self.op.tile.height
        spill, slots = self.fn.stack(height * self.width * _ROW_BYTES), self.fn.stack(8 * height)
        with self.fn.loop(memory.value(count), runs=count.low > 0, usual=count.high // height) as loop:
            first, taken = memory.fresh(0, count.high - 1, loop.index), memory.value(0)
            starts = []
            for tile in range(height // _ROWS):
                start = first + memory.fresh(0, tile * _ROWS, taken)
                starts.append(self._a_at(minimum(start, count - 1)))
                before, taken = taken, taken + self._take(start, count, starts[-1], slots.at(taken, "i64"), tile)
            multiply = partial(self._multiply, a_bytes=self.a_stride * self.op.tile.atom.a.size, spill=spill)
            if len(starts) == 1:
                multiply(starts)
            else:
                self.fn.either(taken > before, partial(multiply, starts), partial(multiply, starts[:1]))
            self._drain(first, taken, height, spill, lambda i: slots.at(i, "i64").load("i64"))
            loop.step = taken

    def _a_at(self, place: Index) -> Access:
        return self.op.a.where(self.rows.at(place)).where(self.origin)

    def _take(self, start: Index, count: Index, top: Access, slots: Value, tile: int) -> Value:
        """How many rows from `start` on lie in a tile loaded from `top`. Writes each one's row of sums to `slots`."""
        memory, stride = self.memory, self.a_stride
        with self.fn.loop(memory.value(minimum(count - start, _ROWS)), [memory.value(0)], usual=_ROWS) as loop:
            distance = memory.value(self._a_at(start + memory.fresh(0, _ROWS - 1, loop.index)).offset - top.offset)
            row = distance / max(stride, 1)
            inside = row.below(_ROWS) & (row * stride).eq(distance)
            slots.at(loop.index, "i64").store(row + tile * _ROWS)
            loop.values = [loop.values[0] + inside.to("i64", signed=False)]
            loop.step = inside.select(memory.value(1), _ROWS)
        return loop.values[0]

    def _multiply(self, tops: Sequence[Access | Value], a_bytes: int, spill: Value) -> None:
        """Sum the tiles of `a` that start at `tops` against this column of `b`, and leave their rows in `spill`."""
        memory, op, row_bytes = self.memory, self.op, self.width * _ROW_BYTES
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

    def _instruction(self, name: str, tiles: Sequence[int], *operands: Value) -> None:
        self.fn.call("llvm." + name, "void", 0, *(self.fn.constant("i8", tile) for tile in tiles), *operands)
