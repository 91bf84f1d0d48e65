"""Chooses a solver and its knobs for one pass, and lowers the choice to a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from convplan.codegen.cpu.target import Target
from convplan.codegen.cuda.target import GpuTarget
from convplan.codegen.program import Buffer, Program
from convplan.layouts.errors import UnsupportedError
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Contraction, contraction
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.locality import is_one_sided
from convplan.problem.roles import Role, roles
from convplan.solvers import SOLVERS, solvers_for
from convplan.solvers.base import Solver, require, require_choice
from convplan.solvers.composite import bias_gradient as reductions
from convplan.solvers.composite import padded_gradient as folding

_ANY_SOLVER = ("auto", "local")
ALGORITHMS = (*_ANY_SOLVER, *dict.fromkeys(solver.algorithm for solver in SOLVERS))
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
        return contraction(
            self.desc, self.roles, self.pass_name, self.threads, self.constant_filter, self._local_axes()
        )

    @cached_property
    def solvers(self) -> dict[str, Solver[Any]]:
        solved = folding.unfolded(self.problem) if folding.needs_folding(self.problem) else self.problem
        return {solver.name: solver(solved, self.target, self.threads) for solver in solvers_for(self.target)}

    def choices(self) -> list[Choice]:
        """Everything that the solvers propose, fastest estimate first."""
        willing = [solver for solver in self.solvers.values() if not self._objection(solver)]
        if not willing:
            asked = [s for s in self.solvers.values() if self._allows(s)]
            reasons = "; ".join(f"{solver.name}: {solver.declines()}" for solver in asked) or "no solver has it"
            fix = "" if self.algorithm in _ANY_SOLVER else "; use algorithm='auto'"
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
                lines.append(f"not {other.name}: {self._why_it_lost(other)}")
        if local := self._local_axes():
            kept = "is kept" if solver.is_local(chosen) else "would be kept, but for this plan,"
            lines.append(f"local: each result {kept} to its own window along spatial axes {local}")
        return [f"{self.pass_name}: {solver.name} ({solver.algorithm})", *(f"  {line}" for line in lines)]

    def _local_axes(self) -> list[int]:
        axes = range(len(self.desc.padding))
        if self.algorithm == "auto":
            return [axis for axis in axes if is_one_sided(self.desc.padding[axis])]
        return list(axes) if self.algorithm == "local" else []

    def _allows(self, solver: Solver[Any]) -> bool:
        return self.algorithm in (*_ANY_SOLVER, solver.algorithm)

    def _objection(self, solver: Solver[Any]) -> str | None:
        return solver.declines() or (None if self._allows(solver) else f"algorithm is {self.algorithm!r}")

    def _why_it_lost(self, solver: Solver[Any]) -> str:
        if objection := self._objection(solver):
            return objection
        if estimates := [solver.estimate(knobs).cycles for knobs in solver.candidates()]:
            return f"its best estimate is {min(estimates):.3g} cycles"
        return "none of its plans is local, or fits the target"

    def eligible(self, knobs: Mapping[str, Any]) -> Choice:
        """Like `checked`, for knobs that the user has not asked for by name: under "auto" too, they must be local."""
        choice = self.checked(knobs)
        self._require_local(choice)
        return choice

    def _require_local(self, choice: Choice) -> None:
        require(
            choice.solver.is_local(choice.knobs),
            "it is not local: a result would depend on elements that it does not read by definition",
        )

    def checked(self, knobs: Mapping[str, Any]) -> Choice:
        require_choice("solver", knobs.get("solver"), self.solvers)
        solver = self.solvers[knobs["solver"]]
        require(
            not (objection := self._objection(solver)),
            f"the {solver.name} solver declines {self.pass_name}: {objection}",
        )
        choice = Choice(solver, solver.knobs_from({name: value for name, value in knobs.items() if name != "solver"}))
        if self.algorithm == "local":
            self._require_local(choice)
        return choice
