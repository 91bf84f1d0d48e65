"""What the GPU solvers share: sums that are split into parts, and the machine model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convplan.codegen.cpu.target import Target
from convplan.codegen.cuda.statements import Sweep
from convplan.codegen.cuda.target import GpuTarget
from convplan.codegen.program import Range, Stage, Store
from convplan.codegen.views import packed
from convplan.problem.contraction import Contraction
from convplan.solvers.base import Knobs, Solver, require_count
from convplan.solvers.gpu.operands import Operands

# For each multiprocessor.
MEMORY_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE, L1_BYTES_PER_CYCLE, INSTRUCTIONS_PER_CYCLE = 10, 32, 128, 96
_LAUNCH_CYCLES = 5000
_MOST_PARTS, _MOST_PARTIAL_SUMS = 4096, 1 << 26


class GpuSolver(Solver[Knobs]):
    algorithm = "direct"
    target: GpuTarget

    def __init__(self, problem: Contraction, target: Target, threads: int) -> None:
        super().__init__(problem, target, threads)
        self.operands = Operands(problem)

    def most_parts(self, results: int, terms: int) -> int:
        """Statistics are gathered where the sums are made, so those cannot be split."""
        room = 1 if self.problem.epilogue.batch_stats else _MOST_PARTIAL_SUMS // results
        return max(min(room, terms, _MOST_PARTS), 1)

    def check_split(self, split: int, results: int, terms: int) -> None:
        require_count("split", split, self.most_parts(results, terms))

    def traffic(self, split: int) -> float:
        """Cycles to move each tensor once, and the parts of a split sum out and in again."""
        problem = self.problem
        size = sum(view.bytes for view in (problem.wide, problem.narrow, problem.filter))
        parts = 2 * split * problem.destination.elements * problem.total.size / L2_BYTES_PER_CYCLE
        return size / MEMORY_BYTES_PER_CYCLE + (parts + _LAUNCH_CYCLES * self.target.multiprocessors) * (split > 1)

    def in_parts(self, part: Range, results: Sequence[Range], lane: Range, store: Store) -> tuple[Store, list[Stage]]:
        """Where each part of a sum goes, and the stage that adds the parts in a fixed order and finishes them."""
        if part.count == 1:
            return store, []
        partial = packed("partial_sums", self.problem.total, "shared", [part, *results, lane])
        return Store(partial), [
            Stage("add_parts", 1, [Sweep(results, partial, store, self.problem.total, [part], lane=lane)])
        ]


def points_in(spans: Sequence[Range]) -> int:
    return math.prod(span.count.constant for span in spans)
