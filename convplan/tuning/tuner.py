"""`tune`: shares a time budget among the passes of a layer, and saves what wins."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from convplan.codegen.compiling.progress import show_progress
from convplan.layouts.checks import flag, is_number
from convplan.layouts.errors import ConvPlanError, DescriptorError, shown
from convplan.layouts.stored import stored
from convplan.memory.device import open_device
from convplan.planning import saved, tuning_file
from convplan.planning.decisions import decide
from convplan.planning.explore import decided_for
from convplan.planning.plan import Plan
from convplan.problem.descriptor import Descriptor
from convplan.tuning.other_programs import BUSY, LoadWatch
from convplan.tuning.pass_tuner import PassTuner
from convplan.tuning.search import Knobs
from convplan.tuning.timing import LEAST_ROUNDS
from convplan.tuning.trials import Trial, timed_trial, trial_layer

_AIM = 0.95  # the share of the budget to plan for, because the length of the last steps is only a guess
_GRACE_SECONDS = 1.0  # for the final of a pass that Ctrl-C cuts short


@stored("Tuning")
@dataclass(frozen=True)
class Tuning:
    plan: Plan
    trials: tuple[Trial, ...]  # the first trial of each pass is the heuristics' choice
    speedups: Mapping[str, float]  # the speed of `plan` over the heuristics' choice, for each tuned pass


class TuningInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped `tune`. What it had found is in `result`, and has been saved if that was asked for."""

    result: Tuning


def tune(
    desc: Descriptor,
    budget: float = 10.0,
    save: bool = True,
    *,
    progress: bool | Callable[[str], object] = True,
    **keywords: Any,
) -> Tuning:
    """Time plans for about `budget` seconds in all, and return the fastest. `keywords` are those of `create_layer`.

    `progress` is shown on standard error, or is a function that is given a line of text after each trial.
    """
    end = time.perf_counter() + _AIM * checked_budget(budget)
    save = flag(save, "save")
    if "target" in keywords:
        raise DescriptorError("tune runs on this machine, so it takes no target=; choose with device= and isa=")
    tuner = _Tuner(desc, keywords, _reporter(progress))
    interrupted = False
    try:
        for done, name in enumerate(tuner.passes):
            now = time.perf_counter()
            tuner.tune_pass(name, now + (end - now) / (len(tuner.passes) - done), save)
    except KeyboardInterrupt:
        interrupted = True
    result = Tuning(tuner.plan, tuple(tuner.trials), tuner.speedups)
    if progress is True:
        show_progress(tuner.summary(), last=True)
    if interrupted:
        error = TuningInterrupted()
        error.result = result
        raise error
    return result


def checked_budget(budget: Any) -> float:
    if isinstance(budget, bool) or not is_number(budget) or not 0 <= float(budget) < math.inf:
        raise DescriptorError(f"budget={shown(budget)} is not a time; give a number of seconds")
    return float(budget)


def _reporter(progress: bool | Callable[[str], object]) -> Callable[[str], object]:
    if callable(progress):
        return progress
    return show_progress if flag(progress, "progress") else lambda line: None


class _Tuner:
    def __init__(self, desc: Descriptor, keywords: Mapping[str, Any], report: Callable[[str], object]) -> None:
        given = keywords.get("plan")
        keywords = {**keywords, "plan": "heuristic"}
        self._planner, self._default, _ = decided_for(desc, **keywords)
        # What create_layer would use today, or the caller's plan, always competes.
        self._incumbent = decide(self._planner, given, None).plan
        self._device = open_device(keywords.get("device", "cpu"))
        self._flushes = bool(keywords.get("flush_subnormals"))
        self._report = report
        self.passes = [name for name, planner in self._planner.passes.items() if not planner.is_empty]
        self.plan = self._default
        self.trials: list[Trial] = []
        self.speedups: dict[str, float] = {}

    def tune_pass(self, name: str, deadline: float, save: bool) -> None:
        planner = self._planner.passes[name]
        incumbent = self._incumbent.knobs(name)
        planner.checked(incumbent)
        build = functools.partial(trial_layer, planner, device=self._device, flushes=self._flushes)
        watch = LoadWatch(planner.threads)
        tuning = PassTuner(planner, self._default.knobs(name), build)

        def report() -> None:
            self._report(
                f"{name}: {len(tuning.candidates)} plans timed, best {1 / tuning.leader.ratio:.2f}x, "
                f"{max(deadline - time.perf_counter(), 0):.0f} s left"
            )

        try:
            try:
                report()
                tuning.run_heats([incumbent], deadline, report)
                tuning.run_final(deadline, LEAST_ROUNDS)  # with fewer, the default would win unchallenged
            except KeyboardInterrupt:
                tuning.run_final(time.perf_counter() + _GRACE_SECONDS, least_rounds=1)
                raise
        finally:
            tuning.close()
            self._record(name, tuning, save, watch.is_disturbed())

    def summary(self) -> str:
        gains = ", ".join(f"{name} {self._gain_in_words(name)}" for name in self.speedups)
        return f"timed {len(self.trials)} plans; over the heuristics: {gains or 'nothing to compare'}"

    def _gain_in_words(self, name: str) -> str:
        trials = [trial for trial in self.trials if trial.pass_name == name]
        if len(trials) == 1 and self.plan.knobs(name) == self._default.knobs(name):
            return "met no rival"
        return f"{self.speedups[name]:.2f}x" + (" (disturbed)" if trials[0].disturbed else "")

    def _record(self, name: str, tuning: PassTuner, save: bool, disturbed: bool) -> None:
        planner = self._planner.passes[name]
        default_seconds = tuning.default_seconds
        for candidate in tuning.candidates:
            plan = self._default.with_pass(name, candidate.knobs)
            seconds = default_seconds * candidate.ratio
            self.trials.append(timed_trial(planner, plan, seconds, candidate.spread, disturbed))
        self._adopt(name, tuning.winner.knobs, 1 / tuning.winner.ratio)
        if disturbed:
            layer = planner.operation.descriptor
            saved.warn(f"{BUSY} as {name} of {layer} was tuned, so it is unreliable; tune again on an idle machine")
        if save and disturbed and saved.find(planner):  # the saved plan may be from an idle machine
            self._adopt_saved(name)
        elif save:
            self._save(name, tuning)

    def _adopt(self, name: str, knobs: Knobs, speedup: float) -> None:
        self.plan = self.plan.with_pass(name, knobs)
        self.speedups[name] = speedup

    def _adopt_saved(self, name: str) -> None:
        if earlier := saved.find(self._planner.passes[name]):
            self._adopt(name, earlier.knobs, earlier.speedup)

    def _save(self, name: str, tuning: PassTuner) -> None:
        planner = self._planner.passes[name]
        winner = tuning.winner
        seconds = float(f"{tuning.default_seconds * winner.ratio:.4g}")
        entry = saved.TunedPlan(saved.key_for(planner), winner.knobs, seconds, round(1 / winner.ratio, 3))
        # A run that is too short or too noisy to show anything must not undo an earlier one.
        incumbent = self._incumbent.knobs(name)
        outdone = any(each.knobs == incumbent and each.ratio >= winner.ratio for each in tuning.candidates)
        try:
            if not saved.merge(tuning_file.path(), [entry], replace=outdone):
                self._adopt_saved(name)
        except ConvPlanError as error:
            saved.warn(f"the tuning was not saved: {error}")
