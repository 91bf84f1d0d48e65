"""Measures regret: how much slower a heuristic's choice of plan is than the tuner's."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from convplan.layouts.checks import some_of
from convplan.layouts.errors import DescriptorError
from convplan.layouts.stored import stored
from convplan.planning.decisions import Decision, Heuristic
from convplan.planning.explore import decided_for, make_plan
from convplan.planning.plan import Plan
from convplan.planning.planner import PassPlanner
from convplan.planning.saved import warn
from convplan.problem.kinds import operation_of
from convplan.problem.passes import PASSES
from convplan.tuning.measure import ROUNDS, measure
from convplan.tuning.timing import standard_error
from convplan.tuning.trials import Trial, failed_trial, timed_trial
from convplan.tuning.tuner import checked_budget, tune
from convplan.workbench.baselines import RandomSearch, fastest, timed_draw
from convplan.workbench.journal import Journal
from convplan.workbench.named_layer import NamedLayer

OURS = "convplan"
NO_RIVAL, DISTURBED = "no rival timed", "disturbed"
Progress = bool | Callable[[str], object]


class _Compared(NamedTuple):
    layer: NamedLayer
    pass_name: str
    plan: Plan  # the tuned plan
    seconds: float
    regret: Mapping[str, float]  # each heuristic's time over the tuned time, minus one; NaN if not measured
    trials: tuple[Trial, ...]  # the tuner's, then those of any search, and then the rematch


@stored("workbench.Comparison")
class Comparison(_Compared):
    """The heuristics' regrets on one pass of one layer. As a tuple it has just the six fields above."""

    disturbed: bool = False  # whether other programs were seen on its cores
    invalid: tuple[str, ...] = ()  # the heuristics that gave no plan that could be timed

    @property
    def doubt(self) -> str | None:
        """The reason why these regrets cannot be trusted, or None."""
        if not _has_rival(self.plan, self.trials):
            return NO_RIVAL
        return DISTURBED if self.disturbed else None

    @property
    def margin(self) -> dict[str, float]:
        """Two standard errors of each regret, from the scatter of the rounds. NaN where that is not known."""
        rematch = {trial.heuristic: trial for trial in self.trials if trial.rematch}
        found = dict.fromkeys(self.regret, math.nan)
        for who, regret in self.regret.items():
            own, tuned = rematch.get(str(who)), rematch.get(None)
            if own and tuned and own.spread is not None and tuned.spread is not None:
                scatter = 0 if own.plan == tuned.plan else math.hypot(own.spread, tuned.spread)
                found[who] = 2 * (1 + regret) * standard_error(scatter, ROUNDS)
        return found


def _has_rival(tuned: Plan, trials: Sequence[Trial]) -> bool:
    """Whether the tuner timed a second plan. If not, the tuned plan is just the heuristics' choice."""
    return any(trial.plan.knobs(trial.pass_name) != tuned.knobs(trial.pass_name) for trial in tuners(trials))


def tuners(trials: Iterable[Trial]) -> list[Trial]:
    """The trials of the tuner's own search."""
    return [trial for trial in trials if trial.heuristic is None and not trial.rematch]


def compare_heuristics(
    layers: Iterable[NamedLayer],
    heuristics: Mapping[str, Heuristic] | None = None,
    *,
    budget: float = 3.0,
    save: bool = False,
    progress: Progress = False,
    passes: Any = PASSES,
    resume: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Iterator[Comparison]:
    """Tune each pass for `budget` seconds, then time the tuned plan and every heuristic's afresh, in turns.

    Our own heuristics always take part, as "convplan". `keywords` are those of `create_layer`. Each result is added to
    the file `resume`, and a result that is already there is not measured again.
    """
    experiment = RegretExperiment(heuristics, budget, save, resume, keywords)
    for layer, name in layer_passes(layers, passes):
        yield experiment.compare(layer, name, progress)


class RegretExperiment:
    def __init__(self, heuristics: Any, budget: float, save: bool, resume: Any, keywords: Mapping[str, Any]) -> None:
        heuristics = heuristics or {}
        if not isinstance(heuristics, Mapping) or OURS in heuristics or not all(map(callable, heuristics.values())):
            raise DescriptorError(f"heuristics must map names other than {OURS!r} to functions")
        for name in keywords.keys() & {"plan", "heuristic", "target"}:
            raise DescriptorError(f"the heuristics choose the plans, on this machine, so there is no {name}= to give")
        self._rules: dict[str, Heuristic | None] = {OURS: None, **heuristics}
        self._budget, self._save, self._keywords = checked_budget(budget), save, keywords
        self._journal = None if resume is None else Journal(resume)

    def compare(self, layer: NamedLayer, name: str, progress: Progress) -> Comparison:
        options = {**self._keywords, "passes": name}
        planner = decided_for(layer.descriptor, plan="heuristic", **options).planner.passes[name]
        # A result holds for as long as the heuristics choose the same plans. A search is known by its settings instead.
        searches = {who: rule for who, rule in self._rules.items() if isinstance(rule, RandomSearch)}
        plans = {who: self._plan(layer, who, options) for who in self._rules if who not in searches}
        question = {
            "descriptor": repr(layer.descriptor),
            "machine": f"{planner.threads} threads on {planner.target}",
            "options": {keyword: repr(value) for keyword, value in options.items()},
            "budget": self._budget,
            "save": bool(self._save),
            "plans": [[str(who), plan and plan.to_json()] for who, plan in plans.items()],
            "searches": [[str(who), repr(rule)] for who, rule in searches.items()],
        }
        if self._journal and (result := self._journal.find(question)):
            # A result that was edited, or whose trials have another version's knobs, is measured again.
            with contextlib.suppress(KeyError, TypeError, ValueError, DescriptorError):
                return self._comparison(layer, planner, result)
        draws = {who: timed_draw(search, Decision(planner), **options) for who, search in searches.items()}
        plans |= {who: Plan({name: fastest(trials)}) for who, trials in draws.items()}
        result = self._measured(layer, plans, draws, options, progress)
        if self._journal:
            self._journal.add(question, result)
        return self._comparison(layer, planner, result)

    def _comparison(self, layer: NamedLayer, planner: PassPlanner, result: Mapping[str, Any]) -> Comparison:
        name = planner.pass_name
        regret = {who: result["regret"][str(who)] for who in self._rules}
        trials = [_trial_of(record, layer, planner) for record in result["trials"]]
        found = Comparison(
            layer,
            name,
            Plan({name: result["knobs"]}),
            result["seconds"],
            {who: math.nan if value is None else value for who, value in regret.items()},
            tuple(trials),
        )
        found.disturbed = result["disturbed"]
        found.invalid = tuple(who for who in self._rules if str(who) in result["invalid"])
        if found.doubt == NO_RIVAL:
            warn(
                f"{name} of {layer.name} has no regret, as the tuner timed no rival to the heuristics' choice; "
                f"give it a larger budget than {self._budget:g} s, unless the layer has only one plan"
            )
        return found

    def _plan(self, layer: NamedLayer, who: str, options: Mapping[str, Any]) -> Plan | None:
        try:
            return make_plan(layer.descriptor, plan="heuristic", heuristic=self._rules[who], **options)
        except DescriptorError as error:
            warn(f"{who} is left out for {layer.name} ({layer.descriptor}): {error}")
            return None

    def _measured(
        self,
        layer: NamedLayer,
        plans: Mapping[str, Plan | None],
        draws: Mapping[str, list[Trial]],
        options: Mapping[str, Any],
        progress: Progress,
    ) -> dict[str, Any]:
        """Tune the pass and time the heuristics' plans. The result is in the form that a journal stores."""
        name = options["passes"]
        tuned = tune(layer.descriptor, self._budget, self._save, progress=progress, **options)
        rivals = list(dict.fromkeys([tuned.plan, *filter(None, plans.values())]))
        trials = measure(layer.descriptor, rivals, name, **options)
        rematch = dict(zip(rivals, trials, strict=True))
        records = [_record_of(trial) for trial in tuned.trials]
        records += [_record_of(trial, str(who)) for who, drawn in draws.items() for trial in drawn]
        records.append(_record_of(trials[0], rematch=True))
        records += [_record_of(rematch[plan], str(who), rematch=True) for who, plan in plans.items() if plan]
        seconds = {plan: trial.seconds for plan, trial in rematch.items() if not trial.error}
        best = trials[0].seconds
        regret = {who: seconds[plan] / best - 1 for who, plan in plans.items() if plan in seconds}
        is_measured = tuned.plan in seconds and _has_rival(tuned.plan, tuned.trials)
        return {
            "knobs": tuned.plan.knobs(name),
            "seconds": best,
            "regret": {str(who): regret.get(who) if is_measured else None for who in plans},
            "trials": records,
            "invalid": [str(who) for who in plans if who not in regret],
            "disturbed": any(trial.disturbed for trial in (*tuned.trials, *trials)),
        }


def _record_of(trial: Trial, heuristic: str | None = None, rematch: bool = False) -> dict[str, Any]:
    """What a journal stores of a trial. The planner supplies the rest again."""
    times = {"seconds": trial.seconds, "spread": trial.spread, "disturbed": trial.disturbed}
    outcome = {"error": trial.error} if trial.error else times
    return {"knobs": trial.plan.knobs(trial.pass_name), **outcome, "heuristic": heuristic, "rematch": rematch}


def _trial_of(record: Mapping[str, Any], layer: NamedLayer, planner: PassPlanner) -> Trial:
    plan = Plan({planner.pass_name: record["knobs"]})
    if "error" in record:
        trial = failed_trial(planner, plan, record["error"])
    else:
        trial = timed_trial(planner, plan, record["seconds"], record["spread"], record.get("disturbed", False))
    trial.name, trial.heuristic, trial.rematch = layer.name, record.get("heuristic"), record.get("rematch", False)
    return trial


def layer_passes(layers: Iterable[NamedLayer], passes: Any) -> list[tuple[NamedLayer, str]]:
    """A (layer, pass) pair for each of `passes` that a layer has work for."""
    layers = list(layers) if isinstance(layers, Iterable) else [layers]
    if not all(isinstance(layer, NamedLayer) for layer in layers):
        raise DescriptorError("layers must be a list of NamedLayer(name, descriptor), such as read_layers returns")
    found = []
    for name in some_of(passes, "passes", PASSES):
        for layer in layers:
            if (
                name in layer.passes
                and name in operation_of(layer.descriptor).passes
                and layer.descriptor.input_shape[0]
            ):
                found.append((layer, name))
    return found


def regrets(comparisons: Iterable[Comparison], heuristic: str) -> list[float]:
    """A heuristic's regrets, on the passes that are not in doubt and for which it gave a valid plan."""
    found = [each.regret[heuristic] for each in comparisons if not each.doubt]
    return [regret for regret in found if not math.isnan(regret)]


def mean_regret(comparisons: Iterable[Comparison], heuristic: str) -> float | None:
    """The geometric mean of `regrets`."""
    found = regrets(comparisons, heuristic)
    return statistics.geometric_mean(1 + each for each in found) - 1 if found else None


def mean_margin(comparisons: Iterable[Comparison], heuristic: str) -> float | None:
    """Two standard errors of `mean_regret`: from how the passes differ, or from their own margins if wider."""
    counted = [each for each in comparisons if regrets([each], heuristic)]
    logarithms = [math.log1p(each.regret[heuristic]) for each in counted]
    own = [each.margin[heuristic] / (1 + each.regret[heuristic]) for each in counted]
    margins = [math.hypot(*own) / len(own)] if own and not any(map(math.isnan, own)) else []
    if len(counted) > 1:
        margins.append(2 * statistics.stdev(logarithms) / math.sqrt(len(counted)))
    return max(margins) * math.exp(statistics.mean(logarithms)) if margins else None


def in_words(regret: float, margin: float | None) -> str:
    return f"{regret:+.1%}" + ("" if margin is None else f" +/-{100 * margin:.1f}")


def estimate_error(comparisons: Iterable[Comparison]) -> float | None:
    """The median error of undisturbed trials' estimates, as a share. None on a GPU, whose clock is unknown."""
    trials = [trial for each in comparisons for trial in tuners(each.trials) if not trial.disturbed]
    trials = [trial for trial in trials if hasattr(trial.target, "gigahertz")]
    errors = [abs(trial.cycles / (1e9 * trial.target.gigahertz) / trial.seconds - 1) for trial in trials]
    return statistics.median(errors) if errors else None
