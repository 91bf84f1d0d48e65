"""Reduces a pass that has few results and long sums to a grouped one, whose groups are parts of the sums:

    partial[n, part, k, p] = sum over the part's channels c and taps t of source[n, c, position(p, t)] * filter[k, c, t]
    result[n, k, p]        = sum over the parts

Many threads can then each take all the pixels and a wide tile, and read a part of the filter that no other does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from convplan.codegen.ir.index import ceil_div, round_up
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.sizes import typical
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.layout import CHANNEL_BLOCK, Placement
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction
from convplan.problem.epilogue import Epilogue
from convplan.solvers.base import CpuSolver
from convplan.solvers.common.blocking import images_per_round
from convplan.solvers.composite.blocked import blocked_view, copy_out
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherKnobs
from convplan.solvers.knobs import require_choice
from convplan.solvers.sparse.gather import SparseGather, SparseGatherKnobs

_FEWEST_THREADS = 4
_MOST_VECTORS_FOR_EACH_THREAD = 256  # of results. With more, the threads do well to divide those
_FEWEST_TERMS = 48  # in one part of a sum
_MOST_PARTS = 64
_ROUND_BYTES = 8 << 20  # bytes of partial sums in one round, unless one image needs more


@dataclass(frozen=True, kw_only=True)
class SplitGatherKnobs(GatherKnobs):
    sum_parts: int


@dataclass(frozen=True, kw_only=True)
class SplitSparseKnobs(SparseGatherKnobs):
    sum_parts: int


class SplitGather(CpuSolver[Any]):
    name = "split_gather"
    knob_type: type[Any] = SplitGatherKnobs
    child_type: type[Gather] = Gather

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(problem, target, threads)
        self._child = functools.cache(lambda parts: self.child_type(_in_groups(problem, parts), target, threads))

    def limitation(self) -> str | None:
        problem = self.problem
        if problem.is_backward or problem.groups > 1 or not problem.total.is_float:
            return "it serves fwd of a float layer without groups"
        if problem.reproducible:
            return "its parts suit only many threads, so they cannot be the same for any number"
        if problem.epilogue.batch_stats:
            return "it keeps no batch statistics"
        if len(problem.filter.axes[0].factors) < 2 or problem.filter.axes[0].block % CHANNEL_BLOCK:
            return f"the filter does not lie in blocks of {CHANNEL_BLOCK} output channels"
        if not self._possible_parts:
            return "the input's channels do not divide into equal parts of whole blocks"
        return self._child(self._possible_parts[0]).declines()

    def candidates(self) -> Iterator[Any]:
        problem = self.problem
        threads = self.costs.useful_threads(problem.products / self.lanes / 2)
        if threads < _FEWEST_THREADS or problem.narrow.elements > _MOST_VECTORS_FOR_EACH_THREAD * self.lanes * threads:
            return
        terms = problem.wide.axes[1].size * problem.taps
        long_enough = [parts for parts in self._possible_parts if terms >= _FEWEST_TERMS * parts]
        wishes = [threads / 8, threads / 4, threads / 2] if long_enough else []
        for parts in dict.fromkeys(min(long_enough, key=lambda parts: abs(math.log(parts / wish))) for wish in wishes):
            for knobs in self._child(parts).candidates():
                yield self.knob_type(**vars(knobs), sum_parts=parts)

    def why_no_candidates(self) -> str:
        return "there are enough results for each thread, or the sums are short"

    def check(self, knobs: Any) -> None:
        require_choice("sum_parts", knobs.sum_parts, self._possible_parts)
        self._child(knobs.sum_parts).check(knobs)

    def estimate(self, knobs: Any) -> Estimate:
        child = self._child(knobs.sum_parts)
        products, size = child.estimate(knobs), child.problem.narrow.bytes // knobs.sum_parts
        adding = self.costs.adding(size, knobs.sum_parts, child.problem.wide.bytes, knobs.threads)
        return products._replace(copying=products.copying + adding).times(self.problem.batch / child.problem.batch)

    def lower(self, knobs: Any) -> Program:
        child, result = self._child(knobs.sum_parts), self.problem.narrow
        items = typical(child.problem.batch) * ceil_div(result.axes[1].size, CHANNEL_BLOCK)
        rows = ceil_div(typical(result.axes[2].size), ceil_div(2 * knobs.threads, items))
        add_parts = copy_out(self.problem, child.problem.narrow, rows, knobs.sum_parts)
        program = child.lower(knobs).around(after=[add_parts]).in_rounds_of(child.problem.batch)
        return self.problem.epilogue.around(program)

    def reasons(self, knobs: Any) -> list[str]:
        parts = knobs.sum_parts
        return [*self._child(parts).reasons(knobs), f"sums: in {parts} parts of the channels, which a stage adds up"]

    @cached_property
    def _possible_parts(self) -> list[int]:
        wide, weights = self.problem.wide.axes[1], self.problem.filter.axes[1]
        blocks, rest = divmod(wide.size, math.lcm(wide.block, weights.block))
        return [parts for parts in range(2, _MOST_PARTS + 1) if blocks % parts == 0 and not rest]


class SplitSparse(SplitGather):
    name, algorithm = "split_sparse", "sparse"
    knob_type = SplitSparseKnobs
    child_type = SparseGather

    def why_no_candidates(self) -> str:
        return "input_density is not given" if self.problem.input_density is None else super().why_no_candidates()


def _in_groups(problem: Contraction, parts: int) -> Contraction:
    """The child problem. The filter stays where it is: a group's part of it begins at that group's input channels."""
    results, summed, *taps = problem.filter.axes
    part_blocks, room = summed.size // parts // summed.block, round_up(results.size, results.block)
    results = Placement(parts * room, 0, ((parts, part_blocks * summed.stride), *results.factors))
    summed = Placement(summed.size // parts, 0, ((part_blocks, summed.stride), *summed.factors[1:]))
    image = (parts * room, *(axis.size for axis in problem.narrow.axes[2:]))
    images = min(typical(problem.batch), images_per_round(math.prod(image) * problem.total.size, _ROUND_BYTES))
    return replace(
        problem,
        narrow=blocked_view("partial_results", problem.total, (images, *image), images),
        filter=replace(problem.filter, axes=(results, summed, *taps)),
        batch=images,
        groups=parts,
        epilogue=Epilogue(problem.total),
    )
