"""The GPU's statements: sums of products, and how threads share the work. Each is a whole stage, and so one launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.cuda.atoms import WarpAtom
from convplan.codegen.ir.access import ONCE, Access, Range, present
from convplan.codegen.ir.index import Index
from convplan.codegen.ir.statements import Map
from convplan.codegen.targets.gpu import VECTOR_BYTES, lanes_for
from convplan.layouts.elements import Element

PAIRED_REGISTERS = 128  # what each thread starts with, where two blocks of two groups share a multiprocessor
_SIGNAL_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class Products(Map):
    """A sum of `source * factor`, each less its zero point. Where the guard of either fails, the term is zero."""

    factor: Access | None = None
    source_zero: Access | None = None
    factor_zero: Access | None = None

    @property
    def accesses(self) -> list[Access]:
        return super().accesses + present(self.factor, self.source_zero, self.factor_zero)


@dataclass(frozen=True, kw_only=True)
class Sweep(Products):
    """A statement with a thread for each point of `ranges`. Each thread reads global memory directly.

    Only the first range is launched with its true count. The others are launched to their upper bounds, and guarded.
    """

    lane: Range = ONCE
    held: Sequence[Range] = ()  # results that a thread sums side by side, so that they share loads
    unrolled: Sequence[Range] = ()  # the innermost sums, unrolled so that their terms share loads too
    serial: Range = ONCE  # results that a thread works out in turn


class BlockTile(NamedTuple):
    """The results of one block of threads, and the grid of warps, or of warp groups, that share them."""

    atom: WarpAtom
    rows: int
    columns: int
    depth: int  # terms of the sum in one step
    warp_rows: int
    warp_columns: int
    stages: int  # steps whose panels shared memory holds at once
    published: Element  # the type in which the results pass through shared memory

    @property
    def threads(self) -> int:
        """The threads that multiply."""
        return self.atom.threads * self.warp_rows * self.warp_columns

    @property
    def copiers(self) -> int:
        """The further threads that only copy panels. Without any, the threads that multiply copy too."""
        return self.atom.threads if self.atom.is_warp_group else 0

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // self.threads

    @property
    def padding(self) -> int:
        """The unused elements after each line of results in shared memory, which spread the lines over the banks."""
        return min(2 * VECTOR_BYTES // self.published.size, 8)

    @property
    def step_bytes(self) -> int:
        """The size of one step's two panels."""
        return (self.rows + self.columns) * self.depth * self.atom.a.size

    @property
    def signals_at(self) -> int:
        """Where in shared memory the copiers' signals begin: after the panels, and the results that overwrite those."""
        results = self.rows * self.columns + max(self.rows, self.columns) * self.padding
        return max(self.stages * self.step_bytes, results * self.published.size)

    @property
    def shared_bytes(self) -> int:
        return self.signals_at + ((2 * self.stages + 1) * _SIGNAL_BYTES if self.copiers else 0)

    @property
    def least_resident(self) -> int:
        """The blocks that must fit the registers. With one group of warps, two: one multiplies as the other ends.

        The assembler refuses that if a single instruction has as many sums as a thread then has registers.
        """
        return 2 if self.threads == self.copiers and self.columns // 2 < PAIRED_REGISTERS else 1

    def run(self, written: Element) -> int:
        """How many neighbouring lines of results one thread finishes."""
        return self.sums_per_thread // self.lanes(written)

    def lanes(self, written: Element) -> int:
        """How many neighbouring results one thread writes at once."""
        return min(lanes_for(written), self.sums_per_thread, self.rows, self.columns)


@dataclass(frozen=True, kw_only=True)
class Gemm(Products):
    """A tiled product, with a block per point of `ranges`. It sums over the one range in `sums`, and over `depth`.

    `source` does not depend on `column` nor `factor` on `row`. Statistics may be kept for each `tile.run` rows.
    """

    tile: BlockTile
    row: Index
    column: Index
    depth: Index
