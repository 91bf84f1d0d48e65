"""Chooses a solver and its knobs for one pass, and lowers the choice to a program. Nothing here compiles."""

from __future__ import annotations

import contextlib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from convplan import problem, solvers
from convplan.codegen.compiling.cache import Entry, source_digest
from convplan.codegen.ir.program import Program
from convplan.layouts.errors import DescriptorError, UnsupportedError
from convplan.layouts.memo import cached_property
from convplan.planning.neighbours import Steps
from convplan.planning.reproducible import fixed_knobs
from convplan.problem.kinds import operation_of
from convplan.problem.operation import Operation, PlanOptions
from convplan.problem.passes import STANDARD_THREADS
from convplan.problem.roles import Role
from convplan.solvers.base import Solver
from convplan.solvers.knobs import require, require_choice

_ANY_SOLVER = ("auto", "local")
_CLOSE = 1.15  # a solver whose best estimate is within this factor of the lowest may yet win
_LEAST_STEP = 0.985  # a smaller gain than this is within the model's errors
_CYCLES = operator.itemgetter(0)

# All the source between a descriptor and a program. The cache itself adds that between a program and machine code.
SOURCE = source_digest(Path(problem.__file__).parent, Path(solvers.__file__).parent, Path(__file__).parent)


class Choice(NamedTuple):
    solver: Solver[Any]
    knobs: Any

    @property
    def cycles(self) -> float:
        return self.solver.estimate(self.knobs).cycles

    def as_mapping(self) -> dict[str, Any]:
        return {"solver": self.solver.name, **vars(self.knobs)}


class PassPlanner:
    def __init__(self, operation: Operation, pass_name: str, options: PlanOptions) -> None:
        if pass_name == "upd":  # upd reads no filter, so a constant one changes nothing
            options = options._replace(constant_filter=False)
        if not operation.roles(options.target)["input"].is_used_by(pass_name):
            options = options._replace(input_density=None)
        if not operation.has_float32_products:
            options = options._replace(precision="highest")
        self.operation, self.pass_name, self.options = operation, pass_name, options
        self.target, self.threads, self.algorithm = options.target, options.threads, options.algorithm
        self.constant_filter, self.input_density = options.constant_filter, options.input_density
        self.precision, self.reproducible = options.precision, options.reproducible
        self.is_empty = operation.batch == 0
        self.key = (SOURCE, operation.descriptor, pass_name, options)  # all that the plan depends on

    def __reduce__(self) -> tuple[Any, ...]:
        return PassPlanner, (self.operation, self.pass_name, self.options)

    @property
    def roles(self) -> dict[str, Role]:
        return self.operation.roles(self.target)

    @cached_property
    def solvers(self) -> dict[str, Solver[Any]]:
        """The solvers by name. They are made on demand, because a pass that is in the cache needs none."""
        from convplan.solvers.registry import solvers_for, solvers_over_range

        find = solvers_over_range if self.operation.ranges else solvers_for
        found = find(self.operation.problem(self.pass_name, self.options), self.target, self.threads)
        return {solver.name: solver for solver in found}

    def choices(self) -> list[Choice]:
        """The solvers' candidates and the refinements of their best, fastest estimate first."""
        if all(map(self._objection, self.solvers.values())):
            raise self._refusal()
        if not self._proposals:
            raise UnsupportedError(
                f"no plan for {self.pass_name} fits the target ({self.target}); describe a larger one"
            )
        return list(self._proposals)

    @cached_property
    def _proposals(self) -> list[Choice]:
        willing = [solver for solver in self.solvers.values() if not self._objection(solver)]
        found = [Choice(solver, knobs) for solver in willing for knobs in self._candidates(solver)]
        rated = sorted(((choice.cycles, choice) for choice in found), key=_CYCLES)
        if self.operation.has_float32_products and not self.reproducible:  # what the factors were fitted to
            rated = sorted([*rated, *_refined(rated)], key=_CYCLES)
        return [choice for _, choice in rated]

    def _candidates(self, solver: Solver[Any]) -> list[Any]:
        proposed = list(dict.fromkeys(solver.candidates()))
        if not self._standard:
            return proposed
        fixed = fixed_knobs(*self._standard)
        found = _valid(solver, dict.fromkeys(replace(knobs, **fixed) for knobs in proposed))
        if not found and solver.name == self._standard.solver.name:
            return _valid(solver, [self._standard.knobs])
        return found

    @cached_property
    def _standard(self) -> Choice | None:
        """The plan whose sums a reproducible pass must have."""
        if not self.reproducible or self.is_empty:
            return None
        whole = operation_of(self.options.cut_from) if self.options.cut_from else self.operation
        pass_name = "bwd" if self.pass_name == "bwdupd" else self.pass_name  # the two together take bwd's knobs
        operation = operation_of(whole.standard(pass_name, self.constant_filter))
        threads = STANDARD_THREADS if operation.cuts_sums_for_threads(pass_name) else 1
        options = self.options._replace(threads=threads)
        return _StandardPlanner(operation, pass_name, options).choices()[0]

    def best(self) -> Mapping[str, Any]:
        return self.choices()[0].as_mapping()

    def plan_entry(self) -> Entry:
        """The cache entry that holds `best`."""
        return Entry(("plan", self.key), lambda: json.dumps(self.best()).encode())

    def checked(self, knobs: Mapping[str, Any]) -> Choice:
        """The choice that these knobs name; raises if invalid. An empty batch takes any, so it can share a plan."""
        if self.is_empty:
            return self.choices()[0]
        require_choice("solver", knobs.get("solver"), self.solvers)
        solver = self.solvers[knobs["solver"]]
        objection = self._objection(solver)
        require(not objection, f"the {solver.name} solver declines {self.pass_name}: {objection}")
        choice = Choice(solver, solver.knobs_from({name: value for name, value in knobs.items() if name != "solver"}))
        if self.algorithm == "local":
            _require_local(choice)
        for name, value in fixed_knobs(*self._standard).items() if self._standard else ():
            require(getattr(choice.knobs, name) == value, f"with reproducible=True, {name} must be {value!r}")
        return choice

    def eligible(self, knobs: Mapping[str, Any]) -> Choice:
        """Like `checked`, for knobs that the user did not ask for by name. Such a plan must always be local."""
        choice = self.checked(knobs)
        _require_local(choice)
        return choice

    def lower(self, knobs: Mapping[str, Any]) -> Program:
        choice = self.checked(knobs)
        sizes = [each.parameter for each in self.operation.ranges]
        return replace(choice.solver.lower(choice.knobs), parameters=sizes)

    def useful_threads(self, knobs: Mapping[str, Any]) -> int:
        """How many threads are worth waking. It takes unchecked knobs, since a cached pass is never checked again."""
        threads = knobs.get("threads")
        return threads if type(threads) is int and not self.is_empty else 1

    def explain(self, knobs: Mapping[str, Any], verbose: bool) -> list[str]:
        if self.is_empty:
            return [f"{self.pass_name}: the batch is empty"]
        solver, chosen = self.checked(knobs)
        estimate, lines = solver.estimate(chosen), solver.reasons(chosen)
        if "threads" in knobs:
            busy = min(estimate.threads, self.threads)
            lines.append(f"threads: {busy} of {self.threads} share {estimate.items} work items")
        lines.append(
            f"estimate: {estimate.cycles:.3g} cycles, from {estimate.arithmetic:.3g} of arithmetic, "
            f"{estimate.copying:.3g} of copying and {estimate.traffic:.3g} of cache traffic"
        )
        lines.append("terms: " + " + ".join(f"{cycles:.3g} {name}" for name, cycles in estimate.terms.items()))
        if self._standard:
            lines.append(
                f"reproducible: {', '.join(fixed_knobs(*self._standard)) or 'the solver'} as in the standard case"
            )
        others = [name for name in self.solvers if name != solver.name]
        rivals = {choice.solver.name for choice in self._proposals}
        lines += [f"not {name}: {self.why_not(name)}" for name in others if verbose or name in rivals]
        if not verbose and (folded := len(set(others) - rivals)):
            lines.append(f"other solvers that do not apply: {folded}; verbose=True or --verbose says why")
        if local := self.operation.local_axes(self.algorithm):
            kept = "is kept" if solver.is_local(chosen) else "would be kept, but for this plan,"
            lines.append(f"local: each result {kept} to its own window along spatial axes {local}")
        return [f"{self.pass_name}: {solver.name} ({solver.algorithm})", *(f"  {line}" for line in lines)]

    def why_not(self, name: str) -> str:
        """The reason why a solver was not chosen: it declined, it proposed nothing, or its estimate lost."""
        solver = self.solvers[name]
        if objection := self._objection(solver):
            return objection
        if best := next((choice for choice in self._proposals if choice.solver is solver), None):
            return f"its best estimate is {best.cycles:.3g} cycles"
        return solver.why_no_candidates()

    def _allows(self, solver: Solver[Any]) -> bool:
        return self.is_empty or self.algorithm in (*_ANY_SOLVER, solver.algorithm)

    def _objection(self, solver: Solver[Any]) -> str | None:
        if reason := solver.declines():
            return reason
        if not self._allows(solver):
            return f"algorithm is {self.algorithm!r}"
        if self._standard and solver.family != self._standard.solver.family:
            return f"with reproducible=True, the sums are those of {self._standard.solver.family}"
        return None

    def _refusal(self) -> UnsupportedError:
        asked = filter(self._allows, self.solvers.values())
        reasons = "; ".join(f"{solver.name}: {self._objection(solver)}" for solver in asked) or "no solver has it"
        fix = "" if self.algorithm in _ANY_SOLVER else "; use algorithm='auto'"
        return UnsupportedError(f"algorithm={self.algorithm!r} cannot compute {self.pass_name} here ({reasons}){fix}")


class _StandardPlanner(PassPlanner):
    """Plans the standard case, which has no other to follow."""

    _standard = None


def _refined(rated: Sequence[tuple[float, Choice]]) -> Iterator[tuple[float, Choice]]:
    """Improve on the best candidate of each close solver, by one step of a free knob at a time."""
    leaders: dict[Solver[Any], tuple[float, Any]] = {}
    for cycles, (solver, knobs) in rated:
        if solver.free_knobs and cycles <= _CLOSE * rated[0][0]:
            leaders.setdefault(solver, (cycles, knobs))
    steps = Steps(vars(choice.knobs) for _, choice in rated)
    for solver, (cycles, knobs) in leaders.items():
        while True:
            changes = [{name: value} for name in solver.free_knobs for value in steps.of(name, getattr(knobs, name))]
            valid = _valid(solver, (replace(knobs, **change) for change in changes))
            near = [(solver.estimate(each).cycles, each) for each in valid if solver.is_sensible(each)]
            near = [each for each in near if each[0] < _LEAST_STEP * cycles and solver.is_local(each[1])]
            if not near:
                break
            cycles, knobs = min(near, key=_CYCLES)
            yield cycles, Choice(solver, knobs)


def _valid(solver: Solver[Any], proposed: Iterable[Any]) -> list[Any]:
    found = []
    for knobs in proposed:
        with contextlib.suppress(DescriptorError):
            solver.check(knobs)
            found.append(knobs)
    return found


def _require_local(choice: Choice) -> None:
    require(
        choice.solver.is_local(choice.knobs),
        "it is not local: a result would depend on elements that it does not read by definition",
    )
