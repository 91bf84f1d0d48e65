"""Timing given plans, exporting trials, baselines, and experiments that meet bad plans or are interrupted."""

import csv
import json
import math
import pickle

import pytest

import convplan
from convplan import ConvDescriptor, DescriptorError, TuningWarning, workbench
from convplan.cli import main
from convplan.tuning import measure, timing
from convplan.tuning.trial_tensors import TrialTensors
from convplan.workbench import regret

LAYER = "mb1ic16ih8oc16kh1"
DESC = ConvDescriptor.parse(LAYER)


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)


def test_measure_gives_a_trial_for_each_plan_in_order_and_goes_on_after_a_bad_one(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "_AT_ONCE", 2)
    whole = convplan.make_plan(DESC).replace("fwd", tile_height=2)
    with pytest.warns(TuningWarning, match=r"not timed for fwd of ConvDescriptor\(\(1, 16, 8, 8\).*tile_height is 99"):
        first, bad, last = trials = workbench.measure(DESC, [whole, {"tile_height": 99}, {"tile_height": 3}], "fwd")
    assert first.plan == whole and [each.plan.knobs("fwd")["tile_height"] for each in trials] == [2, 99, 3]
    assert bad.seconds == math.inf and "use 1 to 32" in bad.error
    assert 0 < last.seconds < 1 and last.spread >= 0 and last.error is None and last.descriptor == DESC
    assert len(tuple(last)) == 4 and vars(pickle.loads(pickle.dumps(last))) == vars(last)

    for name in ("trials.CSV", "trials.jsonl"):
        workbench.write_trials(trials, tmp_path / name)
    lines = [json.loads(line) for line in (tmp_path / "trials.jsonl").read_text().splitlines()]
    table = list(csv.DictReader((tmp_path / "trials.CSV").read_text().splitlines()))
    assert [(row["seconds"], row["arithmetic"]) for row in lines[1:]] == [(None, None), (last.seconds, last.arithmetic)]
    assert [row["tile_height"] for row in table] == ["2", "99", "3"] and table[1]["error"] == bad.error
    assert workbench.read_layers(table[0]["descriptor"])[0].descriptor == DESC


def test_a_table_of_trials_reads_back_as_its_layers(tmp_path):
    desc = ConvDescriptor.parse("mb1ic8ih6oc8kh3ph1", transposed=True, dtype="float64")
    workbench.write_trials(workbench.measure(desc, [{}], "bwd"), tmp_path / "trials.csv")
    (layer,) = workbench.read_layers(tmp_path / "trials.csv")
    assert (layer.descriptor, layer.passes) == (desc, ("bwd",))


def test_measure_does_not_time_a_plan_whose_results_are_wrong(monkeypatch):
    monkeypatch.setattr(TrialTensors, "agree", lambda *arguments: False)
    with pytest.warns(TuningWarning, match="disagree"):
        assert workbench.measure(DESC, [{}], "fwd")[0].seconds == math.inf


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: workbench.measure(DESC, {"tile_height": 3}, "fwd"), "pass a list"),
        (lambda: workbench.measure(DESC, [3], "fwd"), "is not a plan for fwd"),
        (lambda: workbench.measure(DESC, iter(dict, None), "fwd"), "more than 100000 plans"),
        (lambda: workbench.measure(DESC, [], "forward"), "pass_name"),
        (lambda: workbench.measure(DESC, [], "fwd", target="avx2"), "takes no target="),
        (lambda: workbench.write_trials([], "trials.xlsx"), "ends in .csv or .jsonl"),
        (lambda: workbench.write_trials([(1, 2)], "trials.csv"), "a list of Trial"),
        (lambda: workbench.RandomSearch(0), "trials"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(DescriptorError, match=words):
        call()


def test_an_experiment_goes_on_after_an_invalid_plan_and_says_so(capsys, tmp_path):
    arguments = ["tune", LAYER, "--passes", "fwd,upd", "--budget", "0", "--no-save", "--set", "parts=9999"]
    assert main([*arguments, "--plot", str(tmp_path), "--trials", str(tmp_path / "trials.jsonl")]) == 0
    output = capsys.readouterr()
    assert f"is left out for {LAYER}" in output.err and "no valid plan for 1 of these 2" in output.out
    assert len((tmp_path / "trials.jsonl").read_text().splitlines()) == 7 and (tmp_path / "regret.png").exists()


@pytest.mark.parametrize("file", ["trials.csv", "trials.jsonl"])
def test_trials_name_their_layer_and_heuristic_and_include_every_timed_plan(file, tmp_path):
    rules = {"-short": lambda decision: {"tile_height": 1}, "random": workbench.RandomSearch(2)}
    layers = [workbench.NamedLayer("=1+1", DESC)]
    (found,) = workbench.compare_heuristics(layers, rules, budget=0, passes="fwd", reproducible=True)
    searches = [(None, False), ("random", False), ("random", False)]
    rematch = [(who, True) for who in (None, "convplan", "-short", "random")]
    assert [(trial.heuristic, trial.rematch) for trial in found.trials] == searches + rematch
    workbench.write_trials(found.trials, tmp_path / file)
    lines = (tmp_path / file).read_text().splitlines()
    if file.endswith("csv"):
        row, wanted = list(csv.DictReader(lines))[-2], ["2", "'=1+1", "'-short", "True", "1"]
    else:
        row, wanted = json.loads(lines[-2]) | json.loads(lines[-2])["knobs"], [2, "=1+1", "-short", True, 1]
    assert [row[key] for key in ("version", "name", "heuristic", "reproducible", "tile_height")] == wanted
    assert set(workbench.read_layers(tmp_path / file)) == {layers[0]._replace(passes=("fwd",))}


def test_an_interrupted_experiment_resumes(monkeypatch, tmp_path):
    file, tuned, real = tmp_path / "journal.jsonl", [], regret.tune
    monkeypatch.setattr(
        regret, "tune", lambda *given, **options: tuned.append(options["passes"]) or real(*given, **options)
    )

    def experiment(height=2):
        rules = {"short": lambda decision: {"tile_height": height}, "random": workbench.RandomSearch(1)}
        return workbench.compare_heuristics(
            workbench.read_layers(LAYER), rules, budget=0, passes=("fwd", "upd"), resume=file
        )

    first = next(experiment())
    with file.open("a") as stream:
        stream.write("\n" + file.read_text().strip()[:60])  # as a kill leaves the next
    again, second = experiment()
    assert again == first and vars(again.trials[0]) == vars(first.trials[0]) and tuned == ["fwd", "upd"]
    assert list(experiment()) == [first, second] and tuned == ["fwd", "upd"]
    next(experiment(height=3))
    assert tuned == ["fwd", "upd", "fwd"]


@pytest.mark.parametrize(
    ("text", "words"),
    [("name,layer\n", "not the journal"), ('{"journal_version": 3, "question": 1, "result": 1}', "has version 3")],
)
def test_another_file_is_not_taken_for_a_journal(tmp_path, text, words):
    (tmp_path / "file").write_text(text)
    with pytest.raises(DescriptorError, match=words):
        next(workbench.compare_heuristics(workbench.read_layers(LAYER), resume=tmp_path / "file"))
    assert (tmp_path / "file").read_text() == text


@pytest.mark.parametrize(("old", "new"), [('[{"knobs": {', '[{"knobs": {"long_gone": 1, '), ('"regret"', '"x"')])
def test_a_result_that_no_longer_fits_is_measured_anew(tmp_path, old, new):
    def experiment():
        return next(workbench.compare_heuristics(workbench.read_layers(LAYER), budget=0, resume=file))

    file = tmp_path / "journal.jsonl"
    experiment()
    file.write_text(file.read_text().replace(old, new))
    assert experiment() == experiment() and file.read_text().count("journal_version") == 2


def test_trials_replace_neither_the_journal_nor_the_layers(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layers.csv").write_text(f"problem\n{LAYER}\n")
    arguments = ["tune", "layers.csv", "--passes", "fwd", "--budget", "0", "--no-save", "--resume", "~journal.jsonl"]
    assert main(arguments) == 0
    for file in (tmp_path / "layers.csv", tmp_path / "~journal.jsonl"):
        before = file.read_text()
        assert main([*arguments, "--trials", str(file)]) == 2
        assert "would replace" in capsys.readouterr().err and file.read_text() == before


@pytest.mark.parametrize("target", ["neon", convplan.describe_target("avx2", registers=8)])
def test_the_uncalibrated_baseline_plans_for_a_described_machine(target):
    plan = convplan.make_plan(DESC, target=target, heuristic=workbench.baselines.uncalibrated)
    assert plan == convplan.make_plan(DESC, target=target)


def test_libxsmms_rules_give_its_tile_and_a_valid_plan_for_any_layer():
    options = {"target": "avx512", "threads": 2, "heuristic": workbench.libxsmm_rules}
    knobs = convplan.make_plan(ConvDescriptor.parse("mb16ic64ih56oc64kh3ph1"), **options).knobs("fwd")
    assert knobs.items() >= {"solver": "gather", "tile_height": 28, "tile_width": 1, "block": (1, 1, 56)}.items()
    for layer in [*workbench.read_layers("unseen")[:20:3], *workbench.read_layers("companions")[-2:]]:
        assert convplan.make_plan(layer.descriptor, **options).passes


def test_random_search_takes_the_fastest_of_its_own_draw(monkeypatch):
    drawn = []

    def fake(desc, plans, pass_name, **keywords):
        drawn.append(plans)
        return [
            convplan.Trial(pass_name, convplan.Plan({pass_name: knobs}), abs(i - 2), 0) for i, knobs in enumerate(plans)
        ]

    monkeypatch.setattr(workbench.baselines, "measure", fake)
    desc = ConvDescriptor.parse("mb2ic64ih28oc64kh3ph1")
    plans = [convplan.make_plan(desc, passes="fwd", heuristic=workbench.RandomSearch(4, seed)) for seed in (0, 0, 1)]
    assert [plan.knobs("fwd") for plan in plans] == [each[2] for each in drawn] and drawn[0] == drawn[1] != drawn[2]
