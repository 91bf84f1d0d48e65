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
        return self.atom.threads * self.warp_rows * self.warp_columns

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // self.threads

    @property
    def padding(self) -> int:
        """The unused elements after each line of results in shared memory, which spread the lines over the banks."""
        return min(2 * VECTOR_BYTES // self.published.size, 8)

    @property
    def shared_bytes(self) -> int:
        panels = self.stages * (self.rows + self.columns) * self.depth * self.atom.a.size
        results = self.rows * self.columns + max(self.rows, self.columns) * self.padding
        return max(panels, results * self.published.size)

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
