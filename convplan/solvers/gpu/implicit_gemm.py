"""Reduces any pass to a matrix product for each group and stride phase:

    fwd, bwd:  dense[pixel, own] = sum over the window of source[pixel, window] * filter[own, window]
    upd:       filter[own, window] = sum over pixels of dense[pixel, own] * source[pixel, window]

The matrices are never stored: they are gathered on their way into shared memory. `operands.py` explains the names.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convplan.codegen.cuda.atoms import WARP, WarpAtom, warp_atoms
from convplan.codegen.cuda.statements import BlockTile
from convplan.codegen.ir.index import ceil_div, power_of_two_at_least
from convplan.codegen.ir.program import Program
from convplan.layouts.elements import BFLOAT16, FLOAT16, FLOAT32, Element
from convplan.layouts.memo import cached_property
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.gpu import base
from convplan.solvers.gpu.implicit_gemm_program import lower_gemm
from convplan.solvers.gpu.tile_cost import busiest_cycles, bytes_for_each
from convplan.solvers.knobs import require, require_choice, require_count

_SIDES = (16, 32, 64, 128, 256)
_MOST_SUM_REGISTERS = 128
_MOST_THREADS = 256
_LINE_BYTES = 128  # what a warp group reads of each line of a panel
_MOST_STAGES = 6
_MOST_RESIDENT = 4  # blocks of one multiprocessor that plans make room for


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

    def candidates(self) -> Iterator[GemmKnobs]:
        for atom in self._good_atoms:
            for shape in self._shapes(atom):
                for warps in sorted({_warps(atom, *shape[:2], registers) for registers in self._sum_registers}):
                    plain = GemmKnobs(atom.name, *shape, *warps, stages=2, split=1)
                    for split in self._splits(self._tile(plain)):
                        for stages in self._stages(replace(plain, split=split)):
                            knobs = replace(plain, stages=stages, split=split)
                            tile = self._tile(knobs)
                            if not self._fault(tile) and not _would_spill(tile):
                                yield knobs

    def _stages(self, knobs: GemmKnobs) -> list[int]:
        """The stages to try: as many as fit shared memory, for each number of blocks that could share it."""
        step_bytes, most = self._tile(knobs).step_bytes, min(self._steps(knobs) + 1, _MOST_STAGES)
        fitting = [bytes_for_each(blocks, self.target) // step_bytes for blocks in range(1, _MOST_RESIDENT + 1)]
        return sorted({max(min(stages, most), 2) for stages in fitting})

    def _shapes(self, atom: WarpAtom) -> Iterator[tuple[int, int, int]]:
        """Rows, columns and depth of the tiles that are no larger than the matrix needs."""
        rows, columns, depth = self._matrix
        if self.problem.must_skip_any_padding:  # a tile keeps to one tap
            columns = self.operands.padded_source_channels
        heights = {_fitted(side, rows, atom.rows) for side in _SIDES[1:]}
        widths = {_fitted(side, columns, atom.columns) for side in _SIDES[1:]}
        depth_bytes = (64, 128) if atom.instruction else (64,)
        depths = {_fitted(size // atom.a.size, depth, atom.depth) for size in depth_bytes}
        if atom.is_warp_group:
            depths = {_LINE_BYTES // atom.a.size}
        return itertools.product(sorted(heights), sorted(widths), sorted(depths))

    def _splits(self, tile: BlockTile) -> list[int]:
        """The splits to try: none, and those that give each multiprocessor about one, two and four blocks."""
        blocks = self._blocks(tile)
        most = self.most_parts(*self._extent(tile))
        wishes = [waves * self.target.multiprocessors // blocks for waves in (1, 2, 4)]
        return sorted({1, *(min(wish, most) for wish in wishes if wish)})

    def check(self, knobs: GemmKnobs) -> None:
        require_choice("atom", knobs.atom, self._atoms)
        require_choice("tile_rows", knobs.tile_rows, _SIDES)
        require_choice("tile_columns", knobs.tile_columns, (8, *_SIDES))
        require_choice("tile_depth", knobs.tile_depth, [self._atoms[knobs.atom].depth << n for n in range(4)])
        require_choice("warp_rows", knobs.warp_rows, (1, 2, 4, 8))
        require_choice("warp_columns", knobs.warp_columns, (1, 2, 4, 8))
        require_choice("stages", knobs.stages, range(2, _MOST_STAGES + 1))
        tile = self._tile(knobs)
        fault = self._fault(tile)
        require(fault is None, str(fault))
        require_count("split", knobs.split, self.most_parts(*self._extent(tile)))

    def estimate(self, knobs: GemmKnobs) -> Estimate:
        tile = self._tile(knobs)
        taps, phases = self.problem.taps, base.points_in(self.operands.phases)
        filled = taps / (phases * ceil_div(taps, phases))  # some phases have fewer taps than the matrix has room for
        busiest = busiest_cycles(tile, self.target, self._blocks(tile) * knobs.split, filled * self._steps(knobs))
        return self.estimate_from(busiest, self._extent(tile)[0], knobs.split)

    def lower(self, knobs: GemmKnobs) -> Program:
        return lower_gemm(self, self._tile(knobs), knobs.split)

    def reasons(self, knobs: GemmKnobs) -> list[str]:
        tile = self._tile(knobs)
        rows, columns, depth = self._matrix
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
        atoms = warp_atoms(a.element, b.element, problem.total, problem.tf32, self.target.isa)
        return {atom.name: atom for atom in atoms}

    @cached_property
    def _good_atoms(self) -> list[WarpAtom]:
        """The best warp-group atom, if the target asks for those, and the best warp atom, which allows small tiles."""
        for_groups = [atom for atom in self._atoms.values() if atom.is_warp_group and atom.isa == self.target.isa]
        for_warps = [atom for atom in self._atoms.values() if not atom.is_warp_group]
        return for_groups[:1] + for_warps[:1]

    @cached_property
    def _matrix(self) -> tuple[int, int, int]:
        """The rows, columns and depth of the product, for one group and an average phase."""
        operands = self.operands
        pixels = self.problem.batch * math.prod(operands.points)
        own = operands.own_channels
        window = ceil_div(self.problem.taps, base.points_in(operands.phases)) * operands.padded_source_channels
        return (own, window, pixels) if operands.updates else (pixels, own, window)

    @property
    def _sum_registers(self) -> tuple[int, ...]:
        """The accumulator registers to try for a thread. Zero points need extra sums, and FMA units large fragments."""
        has_zero_point = self.operands.source.zero_point or self.problem.filter.zero_point
        is_lean = self._good_atoms[0].instruction and not has_zero_point
        return (_MOST_SUM_REGISTERS, _MOST_SUM_REGISTERS // 2) if is_lean else (_MOST_SUM_REGISTERS // 2,)

    def _tile(self, knobs: GemmKnobs) -> BlockTile:
        shape = knobs.tile_rows, knobs.tile_columns, knobs.tile_depth
        warps = knobs.warp_rows, knobs.warp_columns
        published = self._rounds_early if knobs.split == 1 else None
        return BlockTile(self._atoms[knobs.atom], *shape, *warps, knobs.stages, published or self.problem.total)

    @cached_property
    def _rounds_early(self) -> Element | None:
        """The result's type, if it has 16 bits and a whole sum needs nothing but rounding. That halves its traffic."""
        problem = self.problem
        is_narrow = problem.destination.element in (BFLOAT16, FLOAT16) and problem.total == FLOAT32
        return problem.destination.element if is_narrow and problem.epilogue.only_rounds else None

    def _steps(self, knobs: GemmKnobs) -> int:
        """The number of steps in one block's sum."""
        return ceil_div(ceil_div(self._matrix[2], knobs.tile_depth), knobs.split)

    def _blocks(self, tile: BlockTile) -> int:
        rows, columns, _ = self._matrix
        if self.operands.updates:
            columns = self.problem.taps * self.operands.pitch(tile.columns)
        products = self.problem.groups * base.points_in(self.operands.phases)
        return products * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)

    def _extent(self, tile: BlockTile) -> tuple[int, int]:
        """Returns (the results that all blocks hold, the steps of their sums)."""
        return self._blocks(tile) * tile.rows * tile.columns, ceil_div(self._matrix[2], tile.depth)

    def _fault(self, tile: BlockTile) -> str | None:
        """The reason why a tile cannot be used, or None."""
        atom = tile.atom
        if atom.is_warp_group and tile.depth * atom.a.size != _LINE_BYTES:
            return f"{atom.name} needs a tile_depth of {_LINE_BYTES // atom.a.size}"
        if tile.rows < tile.warp_rows * atom.rows or tile.columns < tile.warp_columns * atom.columns:
            return f"each warp needs at least {atom.rows} rows and {atom.columns} columns of the tile; use fewer warps"
        if tile.threads > _MOST_THREADS or tile.sums_per_thread * atom.total.size > 4 * _MOST_SUM_REGISTERS:
            return f"use at most {_MOST_THREADS} threads, each with at most {_MOST_SUM_REGISTERS} registers of sums"
        if max(tile.rows, tile.columns) > tile.threads * tile.lanes(self.problem.destination.element):
            return "a line of the tile is longer than its threads can write at once; use more warps"
        if tile.shared_bytes > self.target.shared_memory:
            return f"the tile needs {tile.shared_bytes} bytes of shared memory; use at most {self.target.shared_memory}"
        return None


def _would_spill(tile: BlockTile) -> bool:
    """Whether a TF32 tile spills. It rounds fragments in registers, and a deep step's do not fit beside full sums."""
    return tile.atom.a.size == 4 and tile.sums_per_thread == _MOST_SUM_REGISTERS and tile.depth > 2 * tile.atom.depth


def _fitted(size: int, needed: int, least: int) -> int:
    """`size`, or the power of two that just holds what is needed."""
    return max(min(size, power_of_two_at_least(needed)), least)


def _warps(atom: WarpAtom, rows: int, columns: int, registers: int) -> tuple[int, int]:
    """The grid of warps: four, or as many as hold the sums. Each gets a nearly square part, for the fewest loads.

    A group of warps gets whole rows instead, since its instruction reads all its columns again for every 64 rows.
    """
    wanted = max(4 * WARP, rows * columns * atom.total.size // (4 * registers)) // atom.threads
    down = across = 1
    while down * across < wanted:
        height, width = rows // down, columns // across
        can_cut_rows = height > atom.rows
        can_cut_columns = width > atom.columns
        if can_cut_rows and (height > width or not can_cut_columns or atom.is_warp_group):
            down *= 2
        elif can_cut_columns:
            across *= 2
        else:
            break
    return down, across
