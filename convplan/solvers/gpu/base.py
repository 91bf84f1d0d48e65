"""What the GPU solvers share: sums that are split into parts, and the time that memory takes."""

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
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.cost.factors import Factors
from convplan.solvers.gpu.operands import GpuOperands
from convplan.solvers.gpu.rates import LAUNCH_CYCLES, rates_of

_L2_ROOM = 0.5  # the part of L2 in which partial sums can last until they are added
_NO_WORK_ITEMS = Factors(item=0, straggling=0)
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

    def estimate_from(self, busiest: float, results: int, split: int) -> Estimate:
        """The estimate, given the cycles of the busiest multiprocessor. `results` sums have `split` parts each."""
        problem, rates, processors = self.problem, rates_of(self.target), self.target.multiprocessors
        traffic = sum(view.bytes for view in (problem.wide, problem.narrow, problem.filter)) / rates.memory
        adding = 0.0
        if split > 1:  # a second kernel reads the parts. Those that L2 cannot hold go to memory and back
            parts = split * results * problem.total.size
            evicted = max(parts - _L2_ROOM * self.target.l2, 0)
            traffic += evicted / rates.memory
            adding = (parts - evicted) / rates.l2 + evicted / rates.memory + LAUNCH_CYCLES * processors
        return Estimate(busiest * processors, adding, traffic, processors, processors, _NO_WORK_ITEMS)

    def in_parts(self, part: Range, results: Sequence[Range], lane: Range, store: Store) -> tuple[Store, list[Stage]]:
        """Where each part of a sum goes, and the stage that adds the parts in a fixed order and finishes them."""
        if part.count == 1:
            return store, []
        partial = packed("partial_sums", self.problem.total, "shared", [part, *results, lane])
        add_parts = Sweep(results, partial, store, self.problem.total, [part], lane=lane)
        return Store(partial), [Stage("add_parts", 1, [add_parts])]


def points_in(spans: Sequence[Range]) -> int:
    return math.prod(size_of(span.count) for span in spans)
