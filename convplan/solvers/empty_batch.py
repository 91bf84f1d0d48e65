"""The solver for a batch of no images. It writes nothing, except a filter gradient of zeros."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.ir.access import Guard, whole
from convplan.codegen.ir.index import index
from convplan.codegen.ir.program import Program, Stage
from convplan.codegen.ir.statements import Map
from convplan.codegen.ir.views import in_order_of
from convplan.codegen.targets import Target
from convplan.problem.contraction import Contraction
from convplan.solvers.base import Solver
from convplan.solvers.cost.estimate import Estimate


@dataclass(frozen=True)
class NoKnobs:
    pass


class EmptyBatch(Solver[NoKnobs]):
    name, knob_type = "none", NoKnobs
    problem: Contraction

    @classmethod
    def serves(cls, problem: object, target: Target) -> bool:
        return isinstance(problem, Contraction) and problem.batch == 0

    def candidates(self) -> Iterator[NoKnobs]:
        yield NoKnobs()

    def check(self, knobs: NoKnobs) -> None:
        pass

    def estimate(self, knobs: NoKnobs) -> Estimate:
        return Estimate(arithmetic=0, copying=0, traffic=0, items=1, threads=1)

    def reasons(self, knobs: NoKnobs) -> list[str]:
        return ["the batch is empty"]

    def lower(self, knobs: NoKnobs) -> Program:
        problem = self.problem
        stages = []
        if problem.result == "filter":
            spans = [whole(f"axis {i}", axis.size) for i, axis in enumerate(problem.filter.axes)]
            to = problem.filter.at(*(span.variable for span in spans))
            store = problem.epilogue.store(to, Guard(index(0), 1))
            stages.append(Stage("clear", 1, [Map(in_order_of(to, spans), None, store, problem.total)], "end"))
        return problem.epilogue.around(Program(stages))
