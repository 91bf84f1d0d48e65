"""One plan's timing, with all that is known about it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from convplan.execution.compiled_layer import CompiledLayer
from convplan.execution.layer import Layer
from convplan.layouts.stored import stored
from convplan.memory.device import Device
from convplan.planning.decisions import Candidate, Decided
from convplan.planning.layer_planner import LayerPlanner
from convplan.planning.plan import Plan
from convplan.planning.planner import PassPlanner
from convplan.tuning.search import Knobs


class _Timing(NamedTuple):
    pass_name: str
    plan: Plan  # for the other passes, it has the heuristics' choice
    seconds: float
    cycles: float  # the cost model's estimate


@stored("Trial")
class Trial(_Timing):
    """One timed plan. As a tuple it has just the four fields above."""

    descriptor: Any = None
    target: Any = None
    threads: int | None = None
    constant_filter: bool | None = None
    input_density: float | None = None
    precision: str = "highest"
    reproducible: bool = False
    # Its place in a comparison of heuristics.
    name: str | None = None  # of the layer
    heuristic: str | None = None  # the one that put the plan forward. None for the tuner
    rematch: bool = False  # whether it is from the last race, of the tuned plan and each heuristic's choice
    # The terms of the estimate, as a `Candidate` has them.
    arithmetic: float | None = None
    copying: float | None = None
    traffic: float | None = None
    work_items: int | None = None
    spread: float | None = None  # the median deviation of its rounds, as a share. None after a single round
    disturbed: bool = False  # whether other programs were seen on its cores as it was timed
    error: str | None = None  # why the plan was not timed. Then `seconds` and `cycles` are infinite


def timed_trial(
    planner: PassPlanner, plan: Plan, seconds: float, spread: float | None, disturbed: bool = False
) -> Trial:
    estimate = Candidate(planner.checked(plan.knobs(planner.pass_name)))
    trial = _trial(planner, plan, seconds, estimate.cycles)
    trial.arithmetic, trial.copying, trial.traffic = estimate.arithmetic, estimate.copying, estimate.traffic
    trial.work_items, trial.spread, trial.disturbed = estimate.work_items, spread, disturbed
    return trial


def failed_trial(planner: PassPlanner, plan: Plan, error: str) -> Trial:
    trial = _trial(planner, plan, math.inf, math.inf)
    trial.error = error
    return trial


def _trial(planner: PassPlanner, plan: Plan, seconds: float, cycles: float) -> Trial:
    trial = Trial(planner.pass_name, plan, seconds, cycles)
    trial.descriptor, trial.target, trial.threads = planner.operation.descriptor, planner.target, planner.threads
    trial.constant_filter, trial.input_density = planner.constant_filter, planner.input_density
    trial.precision, trial.reproducible = planner.precision, planner.reproducible
    return trial


def trial_layer(planner: PassPlanner, knobs: Knobs, device: Device, flushes: bool = False) -> Layer:
    """A layer that has only this pass."""
    name = planner.pass_name
    one_pass = LayerPlanner(planner.operation, planner.options, {name: planner})
    return Layer(CompiledLayer(Decided(one_pass, Plan({name: knobs}), {name: "an experiment"}), device, flushes))
