"""What the GPU solvers share: sums that are split into parts, and the machine model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convplan.codegen.cuda.statements import Sweep
from convplan.codegen.ir.access import Range, Store
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.sizes import size_of, typical
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.gpu import GpuTarget
from convplan.problem.contraction import Contraction
from convplan.solvers.base import Knobs, Solver
from convplan.solvers.gpu.operands import GpuOperands

# The rates of one multiprocessor.
MEMORY_BYTES_PER_CYCLE = 10
L2_BYTES_PER_CYCLE = 32
L1_BYTES_PER_CYCLE = 128
INSTRUCTIONS_PER_CYCLE = 96

LAUNCH_CYCLES = 5000
_MOST_PARTS = 4096
_MOST_PARTIAL_SUMS = 1 << 26


class GpuSolver(Solver[Knobs]):
    target_type = GpuTarget
    problem: Contraction
    target: GpuTarget

    def __init__(self, problem: Contraction, target: GpuTarget, threads: int) -> None:
        super().__init__(problem, target, threads)
        self.operands = GpuOperands(problem)

    def most_parts(self, results: int, terms: int) -> int:
        """The most parts into which the sums of `results` results, with `terms` terms each, may be split."""
        if self.problem.epilogue.batch_stats:  # they are gathered where the sums are made, so those must be whole
            return 1
        return max(min(_MOST_PARTIAL_SUMS // typical(results), typical(terms), _MOST_PARTS), 1)

    def traffic(self, split: int) -> float:
        """Cycles to move each tensor once, and the parts of a split sum out and in again."""
        problem = self.problem
        size = sum(view.bytes for view in (problem.wide, problem.narrow, problem.filter))
        cycles = size / MEMORY_BYTES_PER_CYCLE
        if split > 1:
            parts = 2 * split * problem.destination.elements * problem.total.size / L2_BYTES_PER_CYCLE
            cycles += parts + LAUNCH_CYCLES * self.target.multiprocessors
        return cycles

    def in_parts(self, part: Range, results: Sequence[Range], lane: Range, store: Store) -> tuple[Store, list[Stage]]:
        """Where each part of a sum goes, and the stage that adds the parts in a fixed order and finishes them."""
        if part.count == 1:
            return store, []
        partial = packed("partial_sums", self.problem.total, "shared", [part, *results, lane])
        add_parts = Sweep(results, partial, store, self.problem.total, [part], lane=lane)
        return Store(partial), [Stage("add_parts", 1, [add_parts])]


def points_in(spans: Sequence[Range]) -> int:
    return math.prod(size_of(span.count) for span in spans)
