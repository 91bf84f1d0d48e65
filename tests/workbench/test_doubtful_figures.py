"""A figure that rests on no measurement, or on a disturbed one, is left out or marked."""

import csv
import json
import math
import pickle

import numpy as np
import onnx
import pytest
from graphs import residual_block, run

import convplan
from convplan import TuningWarning, workbench
from convplan.cli import main
from convplan.tuning import measure, other_programs, timing
from convplan.workbench import drawing, regret

LAYER = "mb1ic16ih8oc16kh1"
LAYERS = workbench.read_layers(LAYER)
DESC = LAYERS[0].descriptor


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)


@pytest.fixture
def one_rival(monkeypatch):
    """The tuner times one other plan, however slow the machine is."""
    rival = convplan.make_plan(DESC, passes="fwd").replace("fwd", tile_height=1)
    monkeypatch.setattr("convplan.tuning.search.Search.next", lambda search, leader: None)
    monkeypatch.setattr(
        regret, "tune", lambda desc, _, save, **given: convplan.tune(desc, 200, save, plan=rival, **given)
    )


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(drawing, "save", lambda figure, *_: drawn.append(figure))
    return drawn


def test_without_a_rival_there_is_no_regret(tmp_path):
    for _ in range(2):  # the second is from the journal
        with pytest.warns(TuningWarning, match="no rival"):
            rules = {"short": lambda decision: {"tile_height": 1}}
            (found,) = workbench.compare_heuristics(LAYERS, rules, passes="fwd", budget=0, resume=tmp_path / "journal")
        assert all(map(math.isnan, found.regret.values())) and (found.doubt, found.invalid) == ("no rival timed", ())


def test_the_command_gives_no_regret_without_a_rival(capsys):
    arguments = ["tune", LAYER, "--passes", "fwd", "--budget", "0"]
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["rows"][0]["regret_convplan"] is None and report["passes_in_mean"] == {"convplan": 0}
    assert report["mean_regret"] == report["worst_regret"] == {"convplan": None}
    assert main(arguments) == 0
    table = capsys.readouterr().out
    assert "leave out 1 of these 1: no rival timed" in table and "0.0%" not in table and "no valid plan" not in table


def test_means_and_plots_take_only_what_is_in_no_doubt(one_rival, figures):
    (found,) = workbench.compare_heuristics(LAYERS, passes="fwd")
    assert found.doubt is None and math.isfinite(found.regret["convplan"])
    sound, disturbed = (found._replace(regret={"convplan": each}) for each in (0.5, 9.0))
    alone = found._replace(plan=found.trials[0].plan, trials=found.trials[:1], regret={"convplan": 0.0})
    disturbed.disturbed = True
    assert pickle.loads(pickle.dumps(disturbed)).doubt == "disturbed"
    assert regret.mean_regret([sound, disturbed, alone], "convplan") == pytest.approx(0.5)
    workbench.plot_regret([disturbed, alone, sound], "unused")
    (axes,) = figures[0].axes
    (legend,) = axes.get_legend_handles_labels()[1]
    assert legend.startswith("convplan: +50.0% +/-") and legend.endswith(" on 1 of 3")
    assert [label.get_text().partition("fwd")[2] for label in axes.get_yticklabels()] == [
        "",
        " (disturbed)",
        " (no rival timed)",
    ]
    np.testing.assert_equal([bar.get_width() for bar in axes.patches], [50, math.nan, math.nan])


def test_tune_marks_everything_from_a_busy_machine(one_rival, busy_machine, capsys, figures, tmp_path):
    files = ["--resume", str(tmp_path / "journal"), "--trials", str(tmp_path / "trials.csv"), "--plot", str(tmp_path)]
    assert main(["tune", LAYER, "--passes", "fwd", "--json", *files]) == 0
    output = capsys.readouterr()
    report = json.loads(output.out)
    (row,) = report["rows"]
    assert row["disturbed"] and row["regret_convplan"] is report["mean_regret"]["convplan"] is None
    assert report["estimate_error"] is None and "DISTURBED" in figures[1].get_suptitle()
    assert "unreliable" in output.err and json.loads((tmp_path / "journal").read_text())["result"]["disturbed"]
    assert {row["disturbed"] for row in csv.DictReader((tmp_path / "trials.csv").read_text().splitlines())} == {"True"}


@pytest.mark.parametrize(("verdicts", "marks"), [([False, True, False],) * 2, ([True, False, False], [True] * 3)])
def test_measure_marks_each_time_that_rests_on_a_disturbed_race(verdicts, marks, monkeypatch):
    left = list(verdicts)
    monkeypatch.setattr(measure, "_AT_ONCE", 1)
    monkeypatch.setattr(other_programs.LoadWatch, "is_disturbed", lambda watch: left.pop(0))
    with pytest.warns(TuningWarning, match="other programs"):
        assert [trial.disturbed for trial in workbench.measure(DESC, [{}] * 3, "fwd")] == marks


def test_bench_marks_a_busy_machine_in_every_output(busy_machine, capsys, figures, tmp_path):
    arguments = ["bench", LAYER, "--passes", "fwd", "--alone"]
    assert main([*arguments, "--plot", str(tmp_path)]) == 0
    _, _, row, total, *_ = capsys.readouterr().out.splitlines()
    assert all("DISTURBED" in text for text in (row, total, *(figure.get_suptitle() for figure in figures)))
    assert main([*arguments, "--csv"]) == 0
    output = capsys.readouterr()
    assert next(csv.DictReader(output.out.splitlines()))["disturbed"] == "True" and "other programs" in output.err


@pytest.mark.parametrize(("ours", "is_above"), [(1e-12, True), (1e6, False)])
def test_a_share_above_the_roof_is_marked(ours, is_above, capsys, monkeypatch):
    def take_turns(contenders, rounds, rest):
        contenders[0].turn()  # for the check of its results
        return [[ours]] + [[1]] * (len(contenders) - 1)

    monkeypatch.setattr(timing, "take_turns", take_turns)
    arguments = ["bench", LAYER, "--passes", "fwd", "--alone"]
    assert main(arguments) == 0
    output = capsys.readouterr()
    assert ("*" in output.out.splitlines()[2]) == is_above and "DISTURBED" not in output.out and not output.err
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["above_roof"] == is_above


def test_a_profile_is_marked(busy_machine, monkeypatch):
    monkeypatch.setattr(timing, "take_turns", lambda contenders, rounds, rest: [[1e6]])
    network = convplan.create_network(residual_block((1, 16, 8, 8), "channels_last")[0], threads=1)
    run(network, {})
    with pytest.warns(UserWarning, match="other programs"):
        found = workbench.profile(lambda: network.execute("fwd"), repeats=1)
    assert found.disturbed and "DISTURBED" in str(found) and "memory*" in str(found) and found.rows[0]["above_roof"]


def test_a_model_is_marked_and_one_without_float_outputs_is_not_checked(busy_machine, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "LONG_REST_SECONDS", 0)
    text = """<ir_version: 8, opset_import: ["": 17]>
    model (float[1, 1, 4] x) => (int64[1, 1, 1] y) <float[1, 1, 1] w = {2}>
    { z = Conv(x, w) y = ArgMax<axis = 2>(z) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert main(["bench", str(tmp_path / "model.onnx"), "--passes", "fwd"]) == 0
    assert "not checked  DISTURBED" in capsys.readouterr().out
