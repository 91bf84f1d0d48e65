"""Chooses each pass's knobs from the caller's plan, the caller's heuristic, saved tuning or our heuristics."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from convplan.codegen.compiling.cache import cached
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.checks import flag, one_of
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.memo import cached_property
from convplan.layouts.stored import stored
from convplan.planning import saved
from convplan.planning.layer_planner import LayerPlanner
from convplan.planning.partial_knobs import completed, valid_values
from convplan.planning.plan import Plan
from convplan.planning.planner import Choice, PassPlanner
from convplan.problem.kinds import operation_of
from convplan.problem.operation import PlanOptions

BY_HEURISTICS = "the heuristics"  # the origin of knobs that nobody else chose


@stored("Candidate")
class Candidate(dict[str, Any]):
    """The knobs of one way to compute a pass, with the cost model's estimate in cycles."""

    def __init__(self, choice: Choice) -> None:
        super().__init__(choice.as_mapping())
        estimate = choice.solver.estimate(choice.knobs)
        self.cycles, self.work_items = estimate.cycles, estimate.items
        self.arithmetic, self.copying, self.traffic = estimate.arithmetic, estimate.copying, estimate.traffic

    def _state(self) -> dict[str, Any]:
        return {"knobs": dict(self), **vars(self)}

    @classmethod
    def _from_state(cls, knobs: dict[str, Any], **estimate: float) -> Candidate:
        candidate = cls.__new__(cls)
        candidate.update(knobs)
        vars(candidate).update(estimate)
        return candidate


@stored("Decision")
class Decision:
    """The question that a heuristic answers: how to compute one pass of one layer on one target."""

    def __init__(self, planner: PassPlanner) -> None:
        self.descriptor, self.pass_name = planner.operation.descriptor, planner.pass_name
        self.target, self.threads, self.constant_filter = planner.target, planner.threads, planner.constant_filter
        self.input_density = planner.input_density
        self.precision, self.reproducible = planner.precision, planner.reproducible
        self._planner = planner

    def _state(self) -> dict[str, Any]:
        """Only the question is stored, so a pickle outlives changes to the planner."""
        return {"descriptor": self.descriptor, "pass_name": self.pass_name, **self._planner.options._asdict()}

    @classmethod
    def _from_state(cls, descriptor: object, pass_name: str, **options: Any) -> Decision:
        return cls(PassPlanner(operation_of(descriptor), pass_name, PlanOptions(**options)))

    @cached_property
    def candidates(self) -> list[Candidate]:
        """The knobs that the solvers propose, lowest estimate first."""
        return [Candidate(choice) for choice in self._planner.choices()]

    def check(self, knobs: Mapping[str, Any]) -> Candidate:
        """These knobs with their estimate. Missing ones are filled in, and invalid ones raise `DescriptorError`."""
        given = Plan({self.pass_name: knobs}).knobs(self.pass_name)
        return Candidate(self._planner.checked(completed(self._planner, given)))

    def values(self, knob: str, knobs: Mapping[str, Any] | None = None) -> Iterator[Any]:
        """Every valid value of one knob, while the others are as in `knobs`, or else as in the first candidate."""
        return valid_values(self._planner, self.check(knobs or {}), knob)


Heuristic: TypeAlias = Callable[[Decision], Mapping[str, Any] | None]


class Decided(NamedTuple):
    """A layer's plan, with the planner that it was made for and the origin of each pass's knobs."""

    planner: LayerPlanner
    plan: Plan
    origins: dict[str, str]  # by pass

    def explain(self, scratch: Mapping[str, int] | None = None, verbose: bool = False) -> str:
        operation, target = self.planner.operation, self.planner.options.target
        layouts = ", ".join(f"{role} {operation.roles(target)[role].layout}" for role in operation.main_roles)
        lines = [repr(operation.descriptor), f"target: {target}", f"layouts: {layouts}"]
        if isinstance(target, CpuTarget):
            lines.insert(2, f"cost model: {target.speeds}; numbers: {target.numbers_from}")
        lines += [f"size: {each}, planned for {each.typical}" for each in operation.ranges]
        for name, planner in self.planner.passes.items():
            knobs = self.plan.knobs(name)
            lines += planner.explain(knobs, flag(verbose, "verbose"))
            lines.append(f"  chosen by: {self.origins[name]}")
            lines.append(f"  knobs: {knobs_in_words(knobs)}")
            if scratch:
                lines.append(f"  scratch: {scratch[name]} bytes")
        return "\n".join(lines)


def knobs_in_words(knobs: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={knobs[name]!r}" for name in sorted(knobs, key=lambda name: (name != "solver", name)))


def decide(layer: LayerPlanner, plan: Plan | str | None, heuristic: Heuristic | None) -> Decided:
    """Choose the knobs of every pass. A given plan that has all its knobs is checked only when it is lowered."""
    if heuristic is not None and not callable(heuristic):
        raise DescriptorError(f"heuristic={shown(heuristic)} is not callable; pass a function of a convplan.Decision")
    if isinstance(plan, Plan):
        if heuristic is not None:
            raise DescriptorError("plan= leaves nothing for heuristic= to decide; pass only one of them")
        if missing := [name for name in layer.passes if name not in plan.passes]:
            raise DescriptorError(f"plan has nothing for {', '.join(missing)}; ask only for passes={plan.passes}")
    elif plan is not None:
        one_of(plan, "plan", ("heuristic",))
    knobs, origins = {}, {}
    for name, planner in layer.passes.items():
        knobs[name], origins[name] = _decide_pass(planner, plan, heuristic)
    return Decided(layer, Plan(knobs), origins)


def _decide_pass(
    planner: PassPlanner, plan: Plan | str | None, heuristic: Heuristic | None
) -> tuple[Mapping[str, Any], str]:
    if isinstance(plan, Plan):
        given = plan.knobs(planner.pass_name)
        # This is cached, so that a pass whose code is cached too never has to import the solvers.
        whole = cached(("completed", planner.key, given), lambda: json.dumps(completed(planner, given)).encode())
        return json.loads(whole), "the plan that was passed"
    if heuristic is not None and not planner.is_empty:
        decision, name = Decision(planner), getattr(heuristic, "__name__", type(heuristic).__name__)
        if (answer := heuristic(decision)) is not None:
            try:
                return decision.check(answer), f"the heuristic {name}"
            except DescriptorError as error:
                raise DescriptorError(f"the heuristic {name} gave bad knobs for {planner.pass_name}: {error}") from None
    elif plan is None and (entry := saved.find(planner)):
        return entry.knobs, f"saved tuning, which found it {entry.speedup:.2f} times as fast as the heuristics' choice"
    return json.loads(cached(*planner.plan_entry())), BY_HEURISTICS
