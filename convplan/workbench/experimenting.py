"""The commands that time many plans: `tune` and `calibrate`."""

from __future__ import annotations

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from convplan.calibration.calibrate import calibrate as measure_and_fit
from convplan.calibration.measuring import planner_of
from convplan.codegen.compiling.progress import show_progress
from convplan.codegen.targets.cpu import host_target
from convplan.planning import calibrated, saved, tuning_file
from convplan.planning.explore import target_of
from convplan.planning.layer_planner import checked_threads
from convplan.planning.plan import Plan
from convplan.planning.tuning_file import calibration_path
from convplan.tuning.trials import timed_trial
from convplan.tuning.tuner import checked_budget
from convplan.workbench import options as given
from convplan.workbench import plots, trial_files
from convplan.workbench.regret import (
    OURS,
    Comparison,
    RegretExperiment,
    estimate_error,
    in_words,
    mean_margin,
    mean_regret,
    regrets,
    tuners,
)
from convplan.workbench.report import Column, Report, Row


def tune(options: Namespace) -> int:
    sources = [(source, given.work(source, options)) for source in options.layers]
    rules = given.heuristics(options)
    folder = given.plot_folder(options)
    file = options.trials and trial_files.checked_file(options.trials, filter(None, [options.resume, *options.layers]))
    machine = given.machine(target_of(options.device, options.isa), options)
    names = [OURS, *rules]
    columns = [Column("trials", "plans", 5, "d"), Column("ms", "tuned ms", 9, ".3f")]
    columns += [Column(f"regret_{who}", who, max(len(who), 15), "+.1%") for who in names]
    experiment = RegretExperiment(rules, options.budget, not options.no_save, options.resume, given.keywords(options))
    done: list[Comparison] = []
    with Report(options.style, machine=machine) as report:
        try:
            for source, work in sources:
                report.say(given.title(source, work, machine))
                report.say("A heuristic's column is how much longer its choice takes, +/- two standard errors.")
                report.begin([*given.first_columns(work), *columns, Column("outcome", "solver", 0)])
                for number, (layer, name) in enumerate(work, 1):
                    step = f"{number}/{len(work)}"
                    done.append(experiment.compare(layer, name, partial(_show, step)))
                    show_progress("")
                    row = given.identity(layer, name) | _cells(done[-1])
                    outcome = "  ".join(filter(None, [row["solver"], done[-1].doubt]))
                    report.add(row, step=step, label=given.label(layer), outcome=outcome, **_in_words(row, names))
                _show_summary(report, done[-len(work) :], names)
        finally:
            show_progress("")
            if file and done:
                trial_files.write_trials([trial for each in done for trial in each.trials], file)
        if len(sources) > 1:
            report.say(f"all {len(done)} passes")
            _show_summary(report, done, names)
        report.facts["mean_regret"] = {who: mean_regret(done, who) for who in names}
        report.facts["mean_margin"] = {who: mean_margin(done, who) for who in names}
        report.facts["worst_regret"] = {who: max(regrets(done, who), default=None) for who in names}
        report.facts["passes_in_mean"] = {who: len(regrets(done, who)) for who in names}
        report.facts["estimate_error"] = estimate_error(done)
    if not options.no_save and tuning_file.path().exists():
        report.say(f"saved tuning: {tuning_file.path()}")
    if folder:
        plots.plot_regret(done, folder / "regret.png")
        plots.plot_estimates(done, folder / "estimates.png")
        report.say(f"wrote {folder / 'regret.png'} and {folder / 'estimates.png'}")
    return 0


def _show(step: str, line: str) -> None:
    show_progress(f"{step} {line}")


def _cells(result: Comparison) -> dict[str, Any]:
    knobs = result.plan.knobs(result.pass_name)
    known = {who: regret for who, regret in result.regret.items() if not math.isnan(regret) and not result.doubt}
    return {
        "trials": len(tuners(result.trials)),
        "ms": result.seconds * 1e3 if math.isfinite(result.seconds) else None,
        **{f"regret_{who}": known.get(who) for who in result.regret},
        "solver": knobs["solver"],
        "knobs": knobs,
        "disturbed": result.disturbed,
        "doubt": result.doubt,
        **{
            f"margin_{who}": each if who in known and math.isfinite(each) else None
            for who, each in result.margin.items()
        },
    }


def _in_words(row: Row, names: Sequence[str]) -> dict[str, str]:
    known = [who for who in names if row[f"regret_{who}"] is not None]
    return {f"regret_{who}": in_words(row[f"regret_{who}"], row[f"margin_{who}"]) for who in known}


def _show_summary(report: Report, done: Sequence[Comparison], names: Sequence[str]) -> None:
    means = {f"regret_{who}": mean_regret(done, who) for who in names}
    means |= {f"margin_{who}": mean_margin(done, who) for who in names}
    report.show({"label": "mean", **means, **_in_words(means, names), "outcome": "(geometric)"})
    report.show({"label": "worst", **{f"regret_{who}": max(regrets(done, who), default=None) for who in names}})
    for doubt, passes in Counter(each.doubt for each in done if each.doubt).items():
        report.say(f"The means leave out {passes} of these {len(done)}: {doubt}.")
    for who in names:
        if invalid := sum(who in each.invalid for each in done):
            report.say(f"{who} has no valid plan for {invalid} of these {len(done)}, which its mean leaves out.")
    if (error := estimate_error(done)) is not None:
        report.say(f"The estimates of the tuner's plans are off by {error:.0%} at the median.")
    report.say("")


def calibrate(options: Namespace) -> int:
    target = calibrated.built_in(host_target(options.isa))
    threads, budget = checked_threads(options.threads, target), checked_budget(options.budget)
    file = options.trials and trial_files.checked_file(options.trials)
    with Report(options.style, machine=given.machine(target, options)) as report:
        report.say(f"{report.facts['machine']}\nThis takes about {budget:.0f} s. Run nothing else meanwhile.")
        try:
            result = measure_and_fit(target, threads, budget, show_progress)
        finally:
            show_progress("")
        report.say(f"measured: {result.target.speeds}" + ("  DISTURBED" if result.disturbed else ""))
        plans = sum(len(each.plans) for each in result.timings)
        report.say(f"timed {plans} plans of {len(result.timings)} passes. On {result.judges} kept from the fit:")
        shares = {"estimate_error": "median error", "regret": "mean regret", "worst_regret": "worst regret"}
        report.begin(
            [Column("numbers", "numbers", 8), *(Column(key, words, 12, ".1%") for key, words in shares.items())]
        )
        for numbers, errors in (*result.before.items(), ("fitted", result.after)):
            report.add({"numbers": numbers, **dict(zip(shares, errors, strict=True)), "disturbed": result.disturbed})
        if objection := result.objection:
            report.facts["objection"] = objection
            saved.warn(f"the fit is not kept, because {objection}")
        elif not options.no_save:
            calibrated.save(result.target)
            report.facts["saved"] = str(calibration_path())
            report.say(f"saved: {calibration_path()}")
    if file:
        trials = []
        for case, plans_of_case, cycles, spreads, disturbed in result.timings:
            planner = planner_of(case, result.target, threads)
            for knobs, count, spread in zip(plans_of_case, cycles, spreads, strict=True):
                seconds = count / (1e9 * result.target.gigahertz)
                trials.append(timed_trial(planner, Plan({case.pass_name: knobs}), seconds, spread, disturbed))
        trial_files.write_trials(trials, file)
    return 0
