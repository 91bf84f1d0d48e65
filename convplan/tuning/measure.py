"""`measure`: checks and times the plans that the caller names."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from convplan.execution.layer import Layer
from convplan.layouts.checks import one_of
from convplan.layouts.errors import ConvPlanError, DescriptorError, shown
from convplan.memory.device import open_device
from convplan.planning.explore import decided_for
from convplan.planning.partial_knobs import completed
from convplan.planning.plan import Plan
from convplan.planning.planner import PassPlanner
from convplan.planning.saved import warn
from convplan.problem.descriptor import Descriptor
from convplan.problem.passes import PASSES
from convplan.tuning import timing
from convplan.tuning.other_programs import BUSY
from convplan.tuning.search import Knobs
from convplan.tuning.trial_tensors import TrialTensors
from convplan.tuning.trials import Trial, failed_trial, timed_trial, trial_layer

MOST_PLANS = 100_000
ROUNDS = 9
_AT_ONCE = 12  # the most plans that are open at once, each with its own scratch


def measure(
    desc: Descriptor, plans: Iterable[Plan | Mapping[str, Any]], pass_name: str, **keywords: Any
) -> list[Trial]:
    """A `Trial` for each plan, in order. A plan may also be the pass's knobs, or some. `keywords` are `create_layer`'s.

    A plan that is invalid, or whose results differ from the heuristics' choice's, gives a warning and an `error`.
    """
    for name in keywords.keys() & {"plan", "heuristic", "target"}:
        raise DescriptorError(f"measure runs the plans that it is given on this machine, so it takes no {name}=")
    keywords.setdefault("passes", one_of(pass_name, "pass_name", PASSES))
    layer, default, _ = decided_for(desc, plan="heuristic", **keywords)
    planner = layer.passes[one_of(pass_name, "pass_name", layer.passes)]
    whole_plans = [_as_plan(each, default, pass_name) for each in _listed(plans)]
    device, flushes = open_device(keywords.get("device", "cpu")), bool(keywords.get("flush_subnormals"))
    build = functools.partial(trial_layer, planner, device=device, flushes=flushes)

    trials: list[Trial] = []
    with build(default.knobs(pass_name)) as baseline:
        measurer = _Measurer(planner, baseline, build)
        for first in range(0, len(whole_plans), _AT_ONCE):
            trials += measurer.trials(whole_plans[first : first + _AT_ONCE])
    if disturbed := sum(trial.disturbed for trial in trials):
        warn(f"{BUSY} in {disturbed} of {len(trials)} timings for {pass_name} of {desc}; repeat them when it is idle")
    return trials


def _listed(plans: Any) -> list[Any]:
    if isinstance(plans, str | Mapping) or not isinstance(plans, Iterable):
        raise DescriptorError(f"plans={shown(plans)}; pass a list of plans, or of dicts of knobs")
    listed = list(itertools.islice(plans, MOST_PLANS + 1))
    if len(listed) > MOST_PLANS:
        raise DescriptorError(f"there are more than {MOST_PLANS} plans; measure them a part at a time")
    return listed


def _as_plan(given: Any, default: Plan, pass_name: str) -> Plan:
    if isinstance(given, Mapping):
        return default.with_pass(pass_name, given)
    if not isinstance(given, Plan) or pass_name not in given.passes:
        raise DescriptorError(f"{shown(given)} is not a plan for {pass_name}; pass a Plan that has it, or its knobs")
    return given


class _Measurer:
    """Races plans in groups. The heuristics' choice is in every race, so that times from different races compare."""

    def __init__(self, planner: PassPlanner, baseline: Layer, build: Callable[[Knobs], Layer]) -> None:
        self._planner, self._build = planner, build
        self._tensors = TrialTensors(baseline, planner.pass_name, planner.roles, planner.input_density)
        self._baseline = self._tensors.contender(baseline)
        self._expected = self._tensors.results(baseline)
        self._seconds: float | None = None  # the baseline's time in the first race, which scales all the others
        self._is_scale_disturbed = False  # a disturbed first race spoils every later time too

    def trials(self, plans: Sequence[Plan]) -> list[Trial]:
        planner = self._planner
        found: dict[int, Trial] = {}
        ready: dict[int, tuple[Plan, timing.Contender]] = {}
        with contextlib.ExitStack() as layers:
            for number, plan in enumerate(plans):
                try:
                    ready[number] = self._checked(plan, layers)
                except (ConvPlanError, MemoryError) as error:
                    warn(f"{plan} is not timed for {planner.pass_name} of {planner.operation.descriptor}: {error}")
                    found[number] = failed_trial(planner, plan, str(error))
            contenders = {number: contender for number, (_, contender) in ready.items()}
            race = timing.race({"baseline": self._baseline, **contenders}, planner.threads, ROUNDS, rest=0)
        disturbed = self._is_scale_disturbed or race.disturbed
        if self._seconds is None:
            self._seconds, self._is_scale_disturbed = race.seconds["baseline"], disturbed
        for number, (plan, _) in ready.items():
            seconds = self._seconds * timing.ratio(race.turns[number], race.turns["baseline"])
            found[number] = timed_trial(planner, plan, seconds, timing.spread(race.turns[number]), disturbed)
        return [found[number] for number in range(len(plans))]

    def _checked(self, plan: Plan, layers: contextlib.ExitStack) -> tuple[Plan, timing.Contender]:
        name = self._planner.pass_name
        knobs = completed(self._planner, plan.knobs(name))
        layer = layers.enter_context(self._build(knobs))
        contender = self._tensors.contender(layer)
        if not self._tensors.agree(self._tensors.results(layer), self._expected, self._planner.precision):
            raise ConvPlanError("its results disagree with those of the heuristics' choice")
        return plan.with_pass(name, knobs), contender
