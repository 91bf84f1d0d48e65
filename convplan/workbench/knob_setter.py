"""The heuristic that `--set KNOB=VALUE` stands for."""

from __future__ import annotations

import ast
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from convplan.layouts.errors import DescriptorError
from convplan.planning.decisions import Candidate, Decision, Heuristic
from convplan.solvers.registry import SOLVERS

_SOLVERS = {solver.name: solver for solver in SOLVERS}
KNOBS = sorted({field.name for solver in SOLVERS for field in dataclasses.fields(solver.knob_type)})


def knob_setter(texts: Mapping[str, str]) -> Heuristic:
    """A heuristic that takes the best candidate with the most of these knobs, and changes the ones that it has."""
    _check_names(texts)
    changes = {name: _value(text) for name, text in texts.items() if name != "solver"}

    def changed(decision: Decision) -> dict[str, Any]:
        candidates = _of_solver(decision, texts["solver"]) if "solver" in texts else decision.candidates
        knobs = dict(max(candidates, key=lambda candidate: len(changes.keys() & candidate.keys())))
        for name in changes.keys() & knobs.keys():
            is_one_size = isinstance(knobs[name], tuple) and isinstance(changes[name], int)
            knobs[name] = (changes[name],) if is_one_size else changes[name]
        return knobs

    changed.__name__ = "--set"
    return changed


def _check_names(texts: Mapping[str, str]) -> None:
    known = {"solver", *KNOBS}
    for name, text in texts.items():
        if name not in known:
            raise DescriptorError(f"--set {name}={text}: no solver has that knob; use {', '.join(sorted(known))}")
        if name == "solver" and text not in _SOLVERS:
            raise DescriptorError(f"--set solver={text}: there is no such solver; use {', '.join(_SOLVERS)}")


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize())  # so that true and false need no capital
    except (ValueError, SyntaxError, TypeError):
        return text


def _of_solver(decision: Decision, solver: str) -> list[Candidate]:
    """The candidates of a solver, or of its counterpart for this pass. Falls back to all candidates."""
    if decision.pass_name == "upd":
        solver = solver.replace("gather", "correlate")
    else:
        solver = solver.replace("correlate", "gather")
    found = [candidate for candidate in decision.candidates if candidate["solver"] == solver]
    if not found:
        warnings.warn(
            f"--set: {solver} does not take {decision.pass_name} of {decision.descriptor}, so the heuristics choose",
            stacklevel=1,
        )
    return found or decision.candidates
