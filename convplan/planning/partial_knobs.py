"""Completes knobs that are given in part, and finds the values that one knob may take."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from convplan.layouts.checks import one_of
from convplan.layouts.errors import DescriptorError, shown
from convplan.planning.planner import Choice, PassPlanner
from convplan.solvers.knobs import allowed_by, require


def completed(planner: PassPlanner, knobs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in the missing knobs. Knobs that lack nothing come back unchecked.

    The given values are put into each proposal that has those knobs, and the valid one with the lowest estimate wins.
    """
    if planner.is_empty or not _lacks_some(planner, knobs):
        return knobs
    proposals = [choice.as_mapping() for choice in planner.choices()]
    if solver := knobs.get("solver"):
        proposals = [each for each in proposals if each["solver"] == solver]
        require(proposals, f"the {solver} solver declines {planner.pass_name}: {planner.why_not(solver)}")
    fitting = [each for each in proposals if knobs.keys() <= each.keys()]
    known = ", ".join(sorted({name for each in proposals for name in each}))
    require(fitting, f"no solver here has all of the knobs {shown(', '.join(knobs))}; they have {known}")

    valid: list[Choice] = []
    errors = []
    for each in fitting:
        try:
            valid.append(planner.eligible(each | dict(knobs)))
        except DescriptorError as error:
            errors.append(error)
    if not valid:
        raise errors[0]
    return min(valid, key=lambda choice: choice.cycles).as_mapping()


def _lacks_some(planner: PassPlanner, knobs: Mapping[str, Any]) -> bool:
    if "solver" not in knobs:
        return True
    solver = planner.solvers.get(knobs["solver"])
    return solver is not None and any(field.name not in knobs for field in dataclasses.fields(solver.knob_type))


def valid_values(planner: PassPlanner, knobs: Mapping[str, Any], name: str) -> Iterator[Any]:
    """Every valid value of the knob `name`, while the others stay. For "solver", every solver that proposes a plan."""
    planner.checked(knobs)
    if one_of(name, "knob", knobs) == "solver":
        return iter(dict.fromkeys(choice.solver.name for choice in planner.choices()))
    value = knobs[name]
    values: Iterator[Any]
    if isinstance(value, tuple):
        probes = [(*value[:i], None, *value[i + 1 :]) for i in range(len(value))]
        values = itertools.product(*(_allowed(planner, {**knobs, name: probe}) for probe in probes))
    else:
        values = iter(_allowed(planner, {**knobs, name: None}))
    return (each for each in values if not _refusal(planner, {**knobs, name: each}))


def _allowed(planner: PassPlanner, probe: Mapping[str, Any]) -> Collection[Any]:
    """The values that the check of the one None in `probe` would accept. Other checks may still refuse some."""
    error = _refusal(planner, probe)
    return allowed_by(error) if error else ()


def _refusal(planner: PassPlanner, knobs: Mapping[str, Any]) -> DescriptorError | None:
    try:
        planner.checked(knobs)
    except DescriptorError as error:
        return error
    return None
