"""Chooses a solver and its knobs for one pass, and lowers the choice to a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from convplan.codegen.cuda.target import GpuTarget
from convplan.codegen.program import Buffer, Program
from convplan.codegen.target import Target
from convplan.contraction import Contraction, contraction
from convplan.descriptor import ConvDescriptor
from convplan.layouts.errors import UnsupportedError
from convplan.layouts.memo import cached_property
from convplan.roles import Role, roles
from convplan.solvers import SOLVERS, folding, reductions, solvers_for
from convplan.solvers.base import Solver, require, require_choice

ALGORITHMS = ("auto", *dict.fromkeys(solver.algorithm for solver in SOLVERS))
_NO_WORK = {"solver": "none"}


class Choice(NamedTuple):
    solver: Solver[Any]
    knobs: Any

    @property
    def cycles(self) -> float:
        return self.solver.estimate(self.knobs).cycles

    def as_mapping(self) -> dict[str, Any]:
        return {"solver": self.solver.name, **vars(self.knobs)}


class PassPlanner:
    """Nothing here compiles, so it works for any target."""

    def __init__(
        self, desc: ConvDescriptor, pass_name: str, target: Target, threads: int, algorithm: str, constant_filter: bool
    ) -> None:
        self.desc, self.pass_name, self.threads, self.algorithm = desc, pass_name, threads, algorithm
        self.target, self.constant_filter = target, constant_filter and pass_name != "upd"
        self.is_empty = not desc.input_shape[0]
        self.key = (desc, pass_name, target, threads, algorithm, self.constant_filter)  # all that its answers depend on

    # These are made on demand, because a pass that is in the cache needs none of them.
    @cached_property
    def roles(self) -> dict[str, Role]:
        return roles(self.desc, self.target)

    @cached_property
    def problem(self) -> Contraction:
        return contraction(self.desc, self.roles, self.pass_name, self.threads, self.constant_filter)

    @cached_property
    def solvers(self) -> dict[str, Solver[Any]]:
        solved = folding.unfolded(self.problem) if folding.needs_folding(self.problem) else self.problem
        return {solver.name: solver(solved, self.target, self.threads) for solver in solvers_for(self.target)}

    def choices(self) -> list[Choice]:
        """Everything that the solvers propose, fastest estimate first."""
        willing = [solver for solver in self.solvers.values() if not self._objection(solver)]
        if not willing:
            asked = [s for s in self.solvers.values() if self.algorithm in ("auto", s.algorithm)]
            reasons = "; ".join(f"{solver.name}: {solver.declines()}" for solver in asked) or "no solver has it"
            fix = "" if self.algorithm == "auto" else "; use algorithm='auto'"
            raise UnsupportedError(
                f"algorithm={self.algorithm!r} cannot compute {self.pass_name} here ({reasons}){fix}"
            )
        found = [Choice(solver, knobs) for solver in willing for knobs in dict.fromkeys(solver.candidates())]
        if not found:
            raise UnsupportedError(
                f"no plan for {self.pass_name} fits the target ({self.target}); describe a larger one"
            )
        return sorted(found, key=lambda choice: choice.cycles)

    def best(self) -> Mapping[str, Any]:
        return _NO_WORK if self.is_empty else self.choices()[0].as_mapping()

    def lower(self, knobs: Mapping[str, Any]) -> Program:
        problem = self.problem
        if self.is_empty:
            program = reductions.empty_batch(problem)
        else:
            choice = self.checked(knobs)
            program = choice.solver.lower(choice.knobs)
            program = folding.folded(problem, program) if folding.needs_folding(problem) else program
        if self.pass_name == "upd" and self.desc.bias:
            gradient = problem.wide if self.desc.transposed else problem.narrow
            result = Buffer("grad_bias", self.roles["grad_bias"].element)
            workers = self.target.multiprocessors if isinstance(self.target, GpuTarget) else self.useful_threads(knobs)
            stages = reductions.bias_gradient(gradient, result, problem.epilogue.accumulates, workers)
            program = program.around(after=stages)
        return program

    def useful_threads(self, knobs: Mapping[str, Any]) -> int:
        """It may be asked before the knobs have been checked, and an empty batch's never are."""
        threads = knobs.get("threads")
        return threads if type(threads) is int and not self.is_empty else 1

    def explain(self, knobs: Mapping[str, Any]) -> list[str]:
        if self.is_empty:
            return [f"{self.pass_name}: the batch is empty"]
        solver, chosen = self.checked(knobs)
        estimate = solver.estimate(chosen)
        sharing = f"threads: {min(estimate.threads, self.threads)} of {self.threads} share {estimate.items} work items"
        lines = [
            *solver.reasons(chosen),
            *[sharing] * ("threads" in knobs),
            f"estimate: {estimate.cycles:.3g} cycles, from {estimate.arithmetic:.3g} of arithmetic, "
            f"{estimate.copying:.3g} of copying and {estimate.traffic:.3g} of cache traffic",
        ]
        for other in self.solvers.values():
            if other is not solver:
                objection = self._objection(other)
                lost = (
                    objection
                    or f"its best estimate is {min(other.estimate(k).cycles for k in other.candidates()):.3g} cycles"
                )
                lines.append(f"not {other.name}: {lost}")
        return [f"{self.pass_name}: {solver.name} ({solver.algorithm})", *(f"  {line}" for line in lines)]

    def _objection(self, solver: Solver[Any]) -> str | None:
        return solver.declines() or (
            None if self.algorithm in ("auto", solver.algorithm) else f"algorithm is {self.algorithm!r}"
        )

    def checked(self, knobs: Mapping[str, Any]) -> Choice:
        require_choice("solver", knobs.get("solver"), self.solvers)
        solver = self.solvers[knobs["solver"]]
        require(
            not (objection := self._objection(solver)),
            f"the {solver.name} solver declines {self.pass_name}: {objection}",
        )
        return Choice(solver, solver.knobs_from({name: value for name, value in knobs.items() if name != "solver"}))
