"""The fit, on timings that known factors made, and the file that holds its result."""

import dataclasses
import itertools
import json
import re
import types
from pathlib import Path

import numpy as np
import pytest

import convplan
from convplan import ConvDescriptor, TuningWarning, workbench
from convplan.calibration import calibrate, fitting, measuring
from convplan.calibration.sample import cases
from convplan.calibration.slopes import Sloped
from convplan.cli import main
from convplan.codegen.targets import system
from convplan.codegen.targets.cpu import host_target, host_targets, typical_cpu
from convplan.planning import calibrated
from convplan.planning.explore import decided_for
from convplan.planning.tuning_file import calibration_path
from convplan.solvers.cost.factors import FITTED, Factors

TARGET = typical_cpu("avx2")
DESC = ConvDescriptor.parse("mb2ic64ih28oc64kh3ph1")
FAMILY_FIELDS = calibrated._family_fields.__wrapped__  # neither cached, nor patched as conftest.py does
DEAR_WINOGRAD = (("transform_start", 1e5),)


def timed_on(target, case):
    """As if the model with this target's factors were the truth."""
    choices = measuring.planner_of(case, TARGET, 2).choices()
    plans = [choice.as_mapping() for choice in choices[:: max(len(choices) // 6, 1)]]
    truth = measuring.planner_of(case, target, 2)
    return measuring.Timed(case, plans, [truth.checked(knobs).cycles for knobs in plans], [None] * len(plans))


def test_the_fit_finds_another_machines_factors_and_leaves_the_rest():
    truth = dataclasses.replace(TARGET, fitted=(("products", 1.6), ("from_l3", 2.0), ("outputs_transform", 5.0)))
    timings = [timed_on(truth, case) for case in itertools.islice(cases(), 26)]
    fitted = fitting.fitted(TARGET, 2, timings[:18])
    before, after = (fitting.errors(target, 2, timings[18:]) for target in (TARGET, fitted))
    assert before.estimate > 0.2 and after.estimate < 0.03
    assert dict(fitted.fitted)["products"] == pytest.approx(1.6, rel=0.05)
    assert dict(fitted.fitted)["amx_load"] == Factors().amx_load


def test_every_estimate_passes_on_the_slopes_of_its_factors():
    """A `float()` or a power in an estimate would lose them without an error."""
    built_in = dataclasses.asdict(Factors())
    direction = dict(zip(built_in, np.random.default_rng(0).uniform(-1, 1, len(built_in)), strict=True))
    # Off the built-in values, at some of which two branches of a maximum tie.
    start = {name: value * (1 + direction[name] / 50) for name, value in built_in.items()}
    sloped = tuple((name, Sloped(value, np.array([value * direction[name]]))) for name, value in start.items())
    moved = tuple((name, value * (1 + 1e-7 * direction[name])) for name, value in start.items())
    solvers = set()
    for case in itertools.islice(cases(), 48):
        best = {choice.solver.name: choice.as_mapping() for choice in measuring.planner_of(case, TARGET, 2).choices()}
        here, there = (measuring.planner_of(case, dataclasses.replace(TARGET, fitted=f), 2) for f in (sloped, moved))
        for knobs in best.values():
            cycles = here.checked(knobs).cycles
            slope = (there.checked(knobs).cycles - float(cycles)) / 1e-7
            assert cycles.slopes[0] == pytest.approx(slope, abs=1e-5 * float(cycles)), knobs
        solvers |= best.keys()
    assert solvers >= {"gather", "correlate", "winograd_gather", "winograd_correlate", "sparse_gather", "word_gather"}


def test_every_factor_is_used():
    source = "".join(path.read_text() for path in Path(convplan.solvers.__file__).parent.rglob("*.py"))
    unused = {name for name in dataclasses.asdict(Factors()) if not re.search(rf"factors\.{name}\b", source)}
    assert all(name.endswith("_transform") for name in unused) and len(unused) == 6  # those are picked by side


def test_calibration_never_draws_a_layer_that_it_is_judged_by():
    def geometry(desc):
        return desc.input_shape[1:], desc.filter_shape

    unseen = [layer.descriptor for layer in workbench.read_layers("unseen")]
    assert len(unseen) == 40 and {desc.input_shape[0] for desc in unseen} == {1, 16}
    assert not {geometry(case.descriptor) for case in itertools.islice(cases(), 2000)} & set(map(geometry, unseen))


def test_the_command_saves_numbers_that_plans_then_use(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(measuring, "_CASES_AT_ONCE", 2)
    monkeypatch.setattr(measuring, "_PLANS", 2)
    monkeypatch.setattr(calibrate, "errors", lambda *_: fitting.Errors(0.1, 0.1, 0.1))  # whatever the clock says
    assert "numbers: built in" in convplan.explain(DESC, passes="fwd")
    assert main(["calibrate", "--budget", "0", "--json", "--trials", str(tmp_path / "trials.jsonl")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["numbers"] for row in report["rows"]] == ["built in", "fitted"]
    assert len((tmp_path / "trials.jsonl").read_text().splitlines()) == 4
    assert f"numbers: {report['saved']}" in convplan.explain(DESC, passes="fwd")
    assert "numbers: built in" in convplan.explain(DESC, passes="fwd", target="avx2")
    assert main(["cache", "clear", "--calibration"]) == 0 and not calibration_path().exists()


@pytest.fixture
def calibrate_on(monkeypatch, capsys):
    """Runs the command on made-up timings, of which those in `disturbed` were. The fit finds `DEAR_WINOGRAD`."""

    def run(errors, disturbed=()):
        def judged(target, threads, timings):
            assert not any(each.disturbed for each in timings) or len(disturbed) > 2
            is_earlier = target.numbers_from == str(calibration_path())
            numbers = "fitted" if target.fitted == DEAR_WINOGRAD else "earlier" if is_earlier else "built in"
            return fitting.Errors(*errors[numbers])

        timings = [measuring.Timed(None, [{}, {}], [1, 2], [None] * 2, number in disturbed) for number in range(8)]
        monkeypatch.setattr(calibrate, "Clock", lambda *_: types.SimpleNamespace(hertz=3e9))
        monkeypatch.setattr(calibrate, "with_measured_bandwidths", lambda target, *_: (target, False))
        monkeypatch.setattr(calibrate, "timed_cases", lambda *_: timings)
        monkeypatch.setattr(calibrate, "fitted", lambda target, *_: dataclasses.replace(target, fitted=DEAR_WINOGRAD))
        monkeypatch.setattr(calibrate, "errors", judged)
        assert main(["calibrate", "--json"]) == 0
        output = capsys.readouterr()
        return json.loads(output.out), output.err

    return run


@pytest.mark.parametrize(
    ("fitted", "words"),
    [((0.3, 0.01, 0.1), "median error is 30"), ((0.1, 0.06, 0.1), "mean regret is 6"), ((0.1, 0.01, 0.4), "worst")],
)
def test_a_fit_that_its_table_shows_worse_is_not_saved(fitted, words, calibrate_on):
    report, warned = calibrate_on({"built in": (0.2, 0.05, 0.3), "fitted": fitted})
    assert words in report["objection"] and words in warned
    assert "saved" not in report and not calibration_path().exists()


def test_a_fit_does_not_replace_a_better_one(calibrate_on):
    calibrated.save(dataclasses.replace(host_target(), fitted=(("products", 1.1),)))
    before = calibration_path().read_text()
    report, warned = calibrate_on({"built in": (0.3, 0.3, 0.3), "earlier": (0.1, 0.1, 0.1), "fitted": (0.2, 0.2, 0.2)})
    assert [row["numbers"] for row in report["rows"]] == ["built in", "earlier", "fitted"]
    assert "the earlier numbers" in warned and calibration_path().read_text() == before


def test_a_few_disturbed_timings_are_left_out_and_many_save_nothing(calibrate_on):
    errors = {"built in": (0.3, 0.3, 0.3), "fitted": (0.2, 0.2, 0.2)}
    report, warned = calibrate_on(errors, disturbed=(0, 1, 4))
    assert "other programs" in warned and report["rows"][0]["disturbed"] and not calibration_path().exists()
    report, warned = calibrate_on(errors, disturbed=(0, 4))
    assert not warned and calibrated.calibrated(host_target()).fitted == DEAR_WINOGRAD


def test_saved_numbers_change_the_plan_of_their_own_instruction_set_only():
    def solver(**keywords):
        return convplan.make_plan(DESC, passes="fwd", threads=1, **keywords).knobs("fwd")["solver"]

    best, *_, other = host_targets()
    assert solver() == "winograd_gather"
    calibrated.save(dataclasses.replace(host_target(), fitted=DEAR_WINOGRAD))
    assert (solver(), solver(isa=other)) == ("gather", "winograd_gather")
    assert solver(heuristic=workbench.baselines.uncalibrated) == "winograd_gather"
    calibrated.save(dataclasses.replace(host_target(other), fitted=DEAR_WINOGRAD))
    assert (solver(isa=best), solver(isa=other)) == ("gather", "gather")


def test_fitted_numbers_serve_only_the_layers_that_they_were_fitted_to():
    others = [
        ConvDescriptor.parse("mb2ic64ih28oc64kh3ph1", dtype="float64"),
        convplan.PoolDescriptor(DESC.input_shape, 2),
    ]
    wanted = [convplan.explain(desc, passes="fwd") for desc in others]
    calibrated.save(dataclasses.replace(host_target(), fitted=DEAR_WINOGRAD, l3_bytes_per_cycle=1))
    assert [convplan.explain(desc, passes="fwd") for desc in others] == wanted


def test_no_fit_makes_a_cold_filter_cheap():
    """In a network, larger tiles than these lose more by their filter's size than they gain."""
    cheap_memory = dataclasses.replace(TARGET, fitted=(("from_memory", 0.1),), memory_bytes_per_cycle=20)
    desc = ConvDescriptor.parse("mb1ic512ih7oc512kh3ph1")
    plan = convplan.make_plan(desc, passes="fwd", constant_filter=True, target=cheap_memory, threads=2)
    assert plan.knobs("fwd")["tile_outputs"] == (2, 2) and "cold_byte" not in FITTED


@pytest.mark.parametrize("family", json.loads(calibrated._FAMILIES.read_bytes()))
def test_a_familys_numbers_are_valid_and_serve_only_that_family(family, monkeypatch):
    for isa, entry in json.loads(calibrated._FAMILIES.read_bytes())[family].items():
        calibrated._check(entry)
        assert set(entry["factors"]) <= set(FITTED)
        monkeypatch.setattr(calibrated, "_family_fields", FAMILY_FIELDS)
        monkeypatch.setattr(system, "cpu_name", lambda: family)
        target = calibrated.built_in(typical_cpu(isa))
        assert (dict(target.fitted), target.numbers_from) == (entry["factors"], f"built in for {family}")
        monkeypatch.setattr(system, "cpu_name", lambda: "another")
        assert calibrated.built_in(typical_cpu(isa)) == typical_cpu(isa)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("}", "", "is damaged"),
        ('"version": 1', '"version": 2', "has version 2"),
        ('"cpu": "', '"cpu": "other-', "for another machine"),
        ("100000.0", "NaN", "transform_start is nan"),
        ("100000.0", "-1", "transform_start is -1"),
        ("100000.0", '"5"', "transform_start is '5'"),
        ('"gigahertz"', '"clock"', "it lacks 'gigahertz'"),
        ('"factors": {', '"factors": 3, "old": {', "factors is 3"),
    ],
)
def test_an_unfit_file_is_ignored_with_a_warning(old, new, words):
    wanted = convplan.make_plan(DESC, passes="fwd")
    calibrated.save(dataclasses.replace(host_target(), fitted=DEAR_WINOGRAD))
    calibration_path().write_text(calibration_path().read_text().replace(old, new))
    with pytest.warns(TuningWarning, match=re.escape(words)):
        assert convplan.make_plan(DESC, passes="fwd") == wanted


def test_a_factor_that_the_model_no_longer_has_is_left_out(recwarn):
    calibrated.save(dataclasses.replace(host_target(), fitted=(("long_gone", 3.0), *DEAR_WINOGRAD)))
    assert decided_for(DESC).planner.options.target.fitted == DEAR_WINOGRAD and not recwarn


def test_an_estimates_terms_add_up_and_follow_the_ports():
    def estimate(**changes):
        planner = decided_for(DESC, target=dataclasses.replace(TARGET, **changes), threads=2).planner.passes["fwd"]
        solver, knobs = planner.checked(convplan.make_plan(DESC, target=TARGET, threads=2).knobs("fwd"))
        return solver.estimate(knobs)

    assert sum(estimate().terms.values()) == pytest.approx(estimate().cycles, abs=1)
    assert estimate(fma_ports=1).arithmetic > 1.5 * estimate().arithmetic
