"""The tuner and the commands on a GPU."""

import json

import pytest

import convplan
from convplan.cli import main
from convplan.tuning import timing

LAYER = "mb1ic16ih6oc16kh3ph1"


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)


def test_a_tuned_plan_is_verified_saved_and_used_on_its_own_device(cupy, monkeypatch):
    desc, options = convplan.ConvDescriptor.parse(LAYER, dtype="float16"), {"device": "cuda", "passes": "fwd"}
    default, rival, *_ = convplan.candidates(desc, "fwd", **options)
    # Only the rival takes part, and it wins whatever the clock says.
    monkeypatch.setattr("convplan.tuning.search.Search.next", lambda search, leader: None)
    monkeypatch.setattr(timing, "ratio", lambda turns, baseline: 0.5)
    monkeypatch.setattr(timing, "is_clear_gain", lambda turns, baseline: True)
    result = convplan.tune(desc, budget=200, plan=rival, **options)
    assert [trial.plan for trial in result.trials] == [default, rival] and result.plan == rival
    assert convplan.create_layer(desc, **options).plan == rival and "saved" not in convplan.explain(desc)


def test_bench_checks_its_results(cupy, capsys, tmp_path):
    assert main(["bench", LAYER, "--device", "cuda", "--passes", "upd", "--json", "--plot", str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "multiprocessors" in report["machine"] and report["rows"][0]["correct"] and report["rows"][0]["ms"] > 0
