"""A convolution as a matrix product whose operands are gathered on their way into shared memory.

fwd and bwd have a row for each pixel and a column for each own channel, and sum over the window. upd has a row for
each own channel and a column for each place in the window, and sums over the pixels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.cuda.atoms import WarpAtom, warp_atoms
from convplan.codegen.cuda.statements import WARP, BlockTile
from convplan.codegen.index import ceil_div
from convplan.codegen.program import Program
from convplan.layouts.memo import cached_property
from convplan.solvers.base import require, require_choice
from convplan.solvers.cost.cpu import Estimate
from convplan.solvers.gpu import base
from convplan.solvers.gpu.implicit_gemm_program import lower_gemm

_SIDES = (16, 32, 64, 128, 256)
_MOST_SUM_REGISTERS, _MOST_WARPS = 128, 8
_REGISTER_FILE = 1 << 16
_WARPS_TO_HIDE_LATENCY = 8
_EXPOSED = 0.3  # of the lesser demands on arithmetic, shared memory and L2, the share that the greatest does not hide
_STEP_CYCLES, _BLOCK_CYCLES, _LATENCY_CYCLES = 40, 1000, 700  # a barrier; filling the pipeline; global memory


@dataclass(frozen=True)
class GemmKnobs:
    atom: str
    tile_rows: int
    tile_columns: int
    tile_depth: int
    warp_rows: int
    warp_columns: int
    stages: int
    split: int


class ImplicitGemm(base.GpuSolver[GemmKnobs]):
    name, knob_type = "implicit_gemm", GemmKnobs

    def declines(self) -> str | None:
        return None

    def candidates(self) -> Iterator[GemmKnobs]:
        atom, (rows, columns, depth) = next(iter(self._atoms.values())), self._matrix
        depths = {_fitted(size // atom.a.size, depth, atom.depth) for size in (64, 128)[: 1 + bool(atom.instruction)]}
        heights = {_fitted(side, rows, atom.rows) for side in _SIDES[1:]}
        widths = {_fitted(side, columns, atom.columns) for side in _SIDES[1:]}
        for shape in itertools.product(sorted(heights), sorted(widths), sorted(depths)):
            warps, deepest = _warps(atom, *shape[:2], self._sum_registers), min(ceil_div(depth, shape[2]) + 1, 4)
            tiles = [BlockTile(atom, *shape, *warps, stages) for stages in range(deepest, 1, -1)]
            tiles = [tile for tile in tiles if not self._fault(tile)]
            # The deepest pipeline that fits, and the deepest that lets two blocks share a multiprocessor.
            for tile in tiles[:1] + [each for each in tiles if 2 * each.shared_bytes <= self.target.shared_memory][:1]:
                blocks, most = self._blocks(tile), self.most_parts(*self._extent(tile))
                splits = {min(max(waves * self.target.multiprocessors // blocks, 1), most) for waves in (0, 1, 2, 4)}
                yield from (GemmKnobs(atom.name, *tile[1:], split) for split in sorted(splits))

    def check(self, knobs: GemmKnobs) -> None:
        require_choice("atom", knobs.atom, self._atoms)
        require_choice("tile_rows", knobs.tile_rows, _SIDES)
        require_choice("tile_columns", knobs.tile_columns, (8, *_SIDES))
        require_choice("tile_depth", knobs.tile_depth, [self._atoms[knobs.atom].depth << n for n in range(4)])
        require_choice("warp_rows", knobs.warp_rows, (1, 2, 4, 8))
        require_choice("warp_columns", knobs.warp_columns, (1, 2, 4, 8))
        require_choice("stages", knobs.stages, range(2, 7))
        require(not (fault := self._fault(self._tile(knobs))), str(fault))
        self.check_split(knobs.split, *self._extent(self._tile(knobs)))

    def estimate(self, knobs: GemmKnobs) -> Estimate:
        tile, atom, target = self._tile(knobs), self._atoms[knobs.atom], self.target
        blocks, steps = self._blocks(tile) * knobs.split, ceil_div(self._extent(tile)[1], knobs.split)
        panels = (tile.rows + tile.columns) * tile.depth * atom.a.size
        fragments = (tile.rows * tile.warp_columns + tile.columns * tile.warp_rows) * tile.depth * atom.a.size
        demands = (
            tile.rows * tile.columns * tile.depth / atom.per_cycle,
            (panels + fragments) / base.L1_BYTES_PER_CYCLE,
            panels / base.L2_BYTES_PER_CYCLE,
        )
        step = max(demands) + _EXPOSED * (sum(demands) - max(demands))
        registers = 2 * tile.sums_per_thread * atom.total.size // 4 + 32
        resident = min(
            target.shared_memory // tile.shared_bytes,
            _REGISTER_FILE // (min(registers, target.registers) * tile.threads),
            ceil_div(blocks, target.multiprocessors),
        )
        busy = min(resident * tile.threads / WARP / _WARPS_TO_HIDE_LATENCY, 1) ** 0.5
        # What a block does before and after its loop is hidden only by the loops of other blocks.
        written = tile.rows * tile.columns * self.problem.destination.element.size / base.L2_BYTES_PER_CYCLE
        finish = 4 * tile.rows * tile.columns / base.INSTRUCTIONS_PER_CYCLE + (written + _BLOCK_CYCLES) / resident
        stall = _STEP_CYCLES + max(_LATENCY_CYCLES / (tile.stages - 1) - resident * step, 0)
        arithmetic = blocks * steps * (step / busy + stall / resident)
        return Estimate(arithmetic, blocks * finish, self.traffic(knobs.split), blocks, target.multiprocessors)

    def lower(self, knobs: GemmKnobs) -> Program:
        return lower_gemm(self, self._tile(knobs), knobs.split)

    def reasons(self, knobs: GemmKnobs) -> list[str]:
        tile, (rows, columns, depth) = self._tile(knobs), self._matrix
        return [
            f"matrix: {rows} x {columns}, summed over {depth}, with {knobs.atom}",
            f"tile: {tile.rows} x {tile.columns} x {tile.depth} for {tile.warp_rows} x {tile.warp_columns} warps; "
            f"{tile.stages} stages take {tile.shared_bytes} of {self.target.shared_memory} bytes of shared memory",
            f"split: {knobs.split}, which makes {self._blocks(tile) * knobs.split} blocks for "
            f"{self.target.multiprocessors} multiprocessors",
        ]

    @cached_property
    def _atoms(self) -> dict[str, WarpAtom]:
        problem, operands = self.problem, self.operands
        a, b = (operands.dense, operands.source) if operands.updates else (operands.source, problem.filter)
        return {atom.name: atom for atom in warp_atoms(a.element, b.element, problem.total, problem.tf32)}

    @cached_property
    def _matrix(self) -> tuple[int, int, int]:
        """Rows, columns and depth, for one group and an average phase."""
        operands = self.operands
        pixels, own = self.problem.batch * math.prod(operands.points), operands.own_channels
        window = ceil_div(self.problem.taps, base.points_in(operands.phases)) * operands.padded_source_channels
        return (own, window, pixels) if operands.updates else (pixels, own, window)

    @property
    def _sum_registers(self) -> int:
        """For one thread of a good tile. Zero points need sums of their own, and FMA units larger fragments."""
        is_lean = next(iter(self._atoms.values())).instruction and not (
            self.operands.source.zero_point or self.problem.filter.zero_point
        )
        return _MOST_SUM_REGISTERS if is_lean else _MOST_SUM_REGISTERS // 2

    def _tile(self, knobs: GemmKnobs) -> BlockTile:
        shape = knobs.tile_rows, knobs.tile_columns, knobs.tile_depth
        return BlockTile(self._atoms[knobs.atom], *shape, knobs.warp_rows, knobs.warp_columns, knobs.stages)

    def _blocks(self, tile: BlockTile) -> int:
        rows, columns, _ = self._matrix
        products = self.problem.groups * base.points_in(self.operands.phases)
        return products * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)

    def _extent(self, tile: BlockTile) -> tuple[int, int]:
        """The results that blocks hold, and the steps of their sums."""
        return self._blocks(tile) * tile.rows * tile.columns, ceil_div(self._matrix[2], tile.depth)

    def _fault(self, tile: BlockTile) -> str | None:
        atom, warps = tile.atom, tile.warp_rows * tile.warp_columns
        if tile.rows < tile.warp_rows * atom.rows or tile.columns < tile.warp_columns * atom.columns:
            return f"each warp needs at least {atom.rows} rows and {atom.columns} columns of the tile; use fewer warps"
        if warps > _MOST_WARPS or tile.sums_per_thread * atom.total.size > 4 * _MOST_SUM_REGISTERS:
            return f"use at most {_MOST_WARPS} warps, with at most {_MOST_SUM_REGISTERS} registers of sums in a thread"
        if max(tile.rows, tile.columns) > tile.threads * tile.lanes(self.problem.destination.element):
            return "a line of the tile is longer than its threads can write at once; use more warps"
        if tile.shared_bytes > self.target.shared_memory:
            return f"the tile needs {tile.shared_bytes} bytes of shared memory; use at most {self.target.shared_memory}"
        return None


def _fitted(size: int, needed: int, least: int) -> int:
    """`size`, or the power of two that just holds what is needed."""
    return max(min(size, 1 << (needed - 1).bit_length()), least)


def _warps(atom: WarpAtom, rows: int, columns: int, registers: int) -> tuple[int, int]:
    """Four warps, or as many as hold the sums. Each gets a part that is nearly square, which has the fewest loads."""
    down = across = 1
    while down * across < max(4, rows * columns * atom.total.size // (4 * WARP * registers)):
        tall, wide = rows // down > atom.rows, columns // across > atom.columns
        if not (tall or wide):
            break
        down, across = (
            (2 * down, across) if tall and (rows // down > columns // across or not wide) else (down, 2 * across)
        )
    return down, across
