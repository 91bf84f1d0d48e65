"""`bench --threads 1,8,16`: the schedule behind a projection, and the command. Nothing here asserts a speed."""

import json
import math

import numpy as np
import pytest

import convplan
from convplan.bench import scaling
from convplan.bench.projection import Assumptions, Part, TimedStage, makespan, project, time_items
from convplan.cli import main

LAYER = "mb1ic64ih28oc64kh1"


@pytest.mark.parametrize(
    "group, threads, wanted",
    [
        ([[1] * 8], 4, 2),
        ([[1] * 9], 4, 3),
        ([[5, 1, 1, 1, 1, 1]], 2, 5),  # the second thread takes the rest of the first one's share
        ([[3], [3], [3]], 4, 3),  # narrow stages go to different threads
        ([[4, 1], [1] * 3], 2, 4),  # an idle thread goes on to the stage that joins
    ],
)
def test_items_are_scheduled_as_the_runtime_takes_them(group, threads, wanted):
    assert makespan(group, threads) == wanted


def test_a_projection_accounts_for_all_that_is_lost():
    stages = [
        TimedStage("even", [1] * 8, 4, 0),
        TimedStage("narrow", [2], 4, 0),
        TimedStage("narrow", [1], 4, 0, joins=True),
        TimedStage("large", [1] * 4, 4, 50),
    ]
    found = project(stages, 4, Assumptions(barrier=0.5, bandwidth=10))
    assert (found.seconds, found.barriers) == (2 + 2 + 5 + 3 * 0.5, 3)
    assert (found.lost["narrow", "work for only 1 of the threads"], found.lost["large", "bandwidth"]) == (1.25, 4)
    assert project(stages, 1, Assumptions(0.5, math.inf)).seconds == 15


def test_timing_the_items_computes_the_result():
    x, w = np.ones((2, 32, 20, 20), "f"), np.ones((32, 32, 1, 1), "f")
    results = []
    timed = time_items([Part(lambda: results.append(convplan.conv(x, w, threads=8)), "the layer")])
    assert (results[0] == 32).all() and max(len(stage.seconds) for stage in timed.stages) >= 8
    assert {stage.name for stage in timed.stages} == {"the layer"} and min(timed.stages[-1].seconds) > 0


def test_the_command_measures_where_it_has_cores_and_says_what_it_projects(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(scaling, "usable_cores", lambda: 2)
    arguments = ["bench", LAYER, "--inference", "--threads", "16, 2", "--rounds", "1"]
    assert main([*arguments, "--json", "--plot", str(tmp_path)]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["threads"], row["measured_ms"] is None) for row in rows] == [(1, False), (2, False), (16, True)]
    assert rows[0]["projected_speed_up"] == 1 and (tmp_path / "scaling.png").stat().st_size > 10_000
    assert main([*arguments, "--barrier", "1000"]) == 0
    text = capsys.readouterr().out
    assert text.count("only projected") == 1 and f"fwd of {LAYER}: barriers" in text


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--threads 1,0", "--threads"),
        ("--threads ,", "--threads takes one number"),
        ("--barrier 3", "give several --threads"),
        ("--threads 1,2 --bandwidth nan", "--bandwidth is above 0"),
        ("--threads 1,2 --barrier -1", "--barrier is from 0"),
        ("--threads 1,2 --against pytorch", "does not apply here"),
    ],
)
def test_bad_options(arguments, message, capsys):
    assert main(["bench", LAYER, *arguments.split()]) == 2
    assert message in capsys.readouterr().err
