"""The tuner, mostly on a made-up clock, and the file that it saves."""

import json
import os
import subprocess
import sys
import types

import numpy as np
import pytest
from harness import pass_planner, relative_error

import convplan
from convplan import ConvDescriptor, DescriptorError, TuningWarning
from convplan.codegen.targets.cpu import host_target
from convplan.planning import saved, tuning_file
from convplan.problem.conv_roles import roles
from convplan.tuning import pass_tuner, timing, trials, tuner
from convplan.tuning.trial_tensors import TrialTensors

DESC = ConvDescriptor.parse("mb2ic16ih8oc16kh3ph1")
FORWARD = {"passes": "fwd", "threads": 1}


@pytest.fixture
def clock(monkeypatch):
    """Building a layer takes a second, and a run takes `clock.seconds(is_default)`. Nothing else takes any time."""
    clock, execute, build = types.SimpleNamespace(now=0.0), convplan.Layer.execute, trials.CompiledLayer
    clock.perf_counter, clock.seconds = lambda: clock.now, lambda is_default: 0.01 if is_default else 0.005

    def timed_execute(layer, name):
        execute(layer, name)
        default = convplan.make_plan(layer.descriptor, passes=name, threads=layer.threads, plan="heuristic")
        clock.now += clock.seconds(layer.plan == default)

    def timed_build(*arguments):
        clock.now += 1
        return build(*arguments)

    for module in (pass_tuner, timing, tuner):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(convplan.Layer, "execute", timed_execute)
    monkeypatch.setattr(trials, "CompiledLayer", timed_build)
    return clock


def entry(desc=DESC, speedup=1.5, **changes):
    planner = pass_planner(desc, "fwd", host_target(), 1, "auto", False)
    return saved.TunedPlan(saved.key_for(planner), planner.best() | {"tile_height": 2} | changes, 1e-3, speedup)


def height(desc=DESC, **keywords):
    return convplan.make_plan(desc, **FORWARD | keywords).knobs("fwd")["tile_height"]


def test_a_clear_gain_wins_within_the_budget_and_is_used(clock):
    default, lines = convplan.make_plan(DESC, threads=1), []
    result = convplan.tune(DESC, budget=18, threads=1, progress=lines.append)
    assert 12 < clock.now <= 18 and len(lines) == len(result.trials) >= 9 and "best 2.00x" in lines[-1]
    for name in default.passes:
        first = next(trial for trial in result.trials if trial.pass_name == name)
        assert first.plan == default and first.seconds == pytest.approx(0.01)
        assert result.plan.knobs(name) != default.knobs(name) and result.speedups[name] == pytest.approx(2)
    layer = convplan.create_layer(DESC, threads=1)
    assert layer.plan == result.plan and "saved tuning, which found it 2.00 times" in layer.explain()
    assert convplan.make_plan(DESC, threads=1, plan="heuristic") == next(convplan.candidates(DESC, "fwd", threads=1))
    brief = convplan.tune(DESC, budget=0, threads=1)  # which shows nothing, and so undoes nothing
    assert convplan.make_plan(DESC, threads=1) == brief.plan == result.plan


def test_noise_and_drift_do_not_unseat_the_default(clock):
    rng = np.random.default_rng(0)
    clock.seconds = lambda is_default: 0.01 * (1 + rng.exponential(0.2)) * (1 + 4 / (1 + clock.now))
    result = convplan.tune(DESC, budget=12, save=False, **FORWARD)
    assert (
        len(result.trials) > 5
        and result.plan == convplan.make_plan(DESC, **FORWARD)
        and not tuning_file.path().exists()
    )


def test_what_is_tuned_on_a_busy_machine_is_marked_and_replaces_nothing(clock, busy_machine, capsys):
    with pytest.warns(TuningWarning, match="other programs .* unreliable"):
        result = convplan.tune(DESC, budget=5, **FORWARD)
    assert all(trial.disturbed for trial in result.trials) and len(saved.entries()) == 1
    assert "fwd 2.00x (disturbed)" in capsys.readouterr().err
    saved.merge(tuning_file.path(), [earlier := entry(speedup=1.1)], replace=True)
    with pytest.warns(TuningWarning, match="unreliable"):
        assert convplan.tune(DESC, budget=5, **FORWARD).plan.knobs("fwd") == earlier.knobs
    assert [each.speedup for each in saved.entries()] == [1.1]


def test_a_faster_rival_gets_a_final_that_it_can_win_even_when_time_is_up(clock):
    def progress(line):
        clock.now += 100 * line.startswith("fwd: 2")

    assert convplan.tune(DESC, budget=5, progress=progress, **FORWARD).speedups["fwd"] == pytest.approx(2)


def test_no_gain_is_reported_where_no_rival_ran(capsys):
    convplan.tune(DESC, budget=0, **FORWARD)
    assert "fwd met no rival" in capsys.readouterr().err


def test_gains_are_told_from_noise():
    rng = np.random.default_rng(0)

    def wins(gain):
        rounds = 1 + rng.exponential(0.08, (300, 2, 15))
        return np.mean([timing.is_clear_gain(list(ours / gain), list(theirs)) for ours, theirs in rounds])

    assert wins(1.0) < 0.04 and wins(1.15) > 0.9 and not timing.is_clear_gain([1, 1], [2, 2])


def test_a_fast_plan_with_wrong_results_cannot_win(clock, monkeypatch):
    default, execute = convplan.make_plan(DESC, **FORWARD), convplan.Layer.execute

    def faulty(layer, name):
        execute(layer, name)
        layer.bound("output").data[-1, -1, -1, -1, -1] += layer.plan != default

    monkeypatch.setattr(convplan.Layer, "execute", faulty)
    with pytest.warns(TuningWarning, match="disagrees with the default"):
        assert convplan.tune(DESC, budget=5, **FORWARD).plan == default


@pytest.mark.parametrize(
    "pass_name, keywords",
    [
        ("upd", {"bias": True, "accumulate": True, "stats": ["max"]}),
        ("bwd", {"dtype": "bfloat16", "padding_mode": "reflect"}),
        ("fwd", {"dtype": "float8_e4m3fn"}),
        ("fwd", {"dtype": "float64", "post_ops": ["add", "log"]}),
        ("fwd", {"dtype": "uint8", "output_dtype": "uint8", "scaled": True, "zero_points": ["input", "output"]}),
    ],
)
def test_right_plans_agree_and_one_that_writes_nothing_does_not(pass_name, keywords):
    desc = ConvDescriptor.parse("mb2ic16ih8oc16kh3ph1", **keywords)
    layers = [convplan.create_layer(desc, passes=pass_name, algorithm=each) for each in ("direct", "winograd")]
    trial = TrialTensors(layers[0], pass_name, roles(desc, host_target()), None)
    for layer in layers:
        trial.contender(layer).turn()
    direct, winograd = map(trial.results, layers)
    assert trial.agree(winograd, direct)
    assert not trial.agree(trial.results(types.SimpleNamespace(execute=lambda name: None)), direct)


def test_ctrl_c_keeps_what_was_learnt(clock):
    def progress(line):
        if line.startswith("bwd: 3"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        convplan.tune(DESC, budget=18, threads=1, progress=progress)
    assert stop.value.result.speedups == pytest.approx({"fwd": 2, "bwd": 2})
    assert convplan.make_plan(DESC, threads=1) == stop.value.result.plan


def test_on_the_real_clock(capsys):
    result = convplan.tune(DESC, budget=1.0, **FORWARD)
    assert "over the heuristics: fwd" in capsys.readouterr().err and all(t.seconds > 0 for t in result.trials)
    assert relative_error(DESC, "fwd", plan=result.plan) < 1e-5
    assert convplan.tune(ConvDescriptor((0, 3, 8), (4, 3, 3))).trials == ()


@pytest.mark.parametrize(
    "keywords", [{"budget": -1}, {"budget": "1"}, {"budget": np.inf}, {"save": "no"}, {"target": "neon"}, {"plan": 1}]
)
def test_tune_refuses(keywords):
    with pytest.raises(DescriptorError, match=next(iter(keywords))):
        convplan.tune(DESC, **keywords)


def test_tuning_applies_only_to_its_problem_target_and_threads():
    saved.merge(tuning_file.path(), [entry()])
    assert height() == 2 != height(plan="heuristic")
    assert 2 not in (height(threads=2), height(target="neon"), height(algorithm="direct"), height(constant_filter=True))
    assert height(ConvDescriptor.parse("mb2ic16ih8oc16kh3ph1", input_layout="NHWC")) != 2


def test_export_import_and_merge(tmp_path):
    other = ConvDescriptor.parse("ic8iw30oc8kw3", input_layout="NWC", post_ops=[("clamp", 0, np.inf)])
    saved.merge(tuning_file.path(), [entry(), entry(other)])
    assert convplan.export_tuning(tmp_path / "a.json") == 2
    saved.merge(tmp_path / "b.json", [entry(speedup=2, tile_height=3), entry(other, 1.1, tile_height=3)])
    (tmp_path / "b.json").write_text(json.dumps(json.loads((tmp_path / "b.json").read_text()), indent=2), "utf-8-sig")
    tuning_file.path().unlink()
    convplan.import_tuning(tmp_path / "a.json", str(tmp_path / "b.json"))
    assert (height(), height(other)) == (3, 2)
    with pytest.raises(DescriptorError, match=r"none\.json cannot be read"):
        convplan.import_tuning(tmp_path / "none.json")


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"speedup": 1.5', '"speedup": null'), "entry 1 has speedup None"),
        (lambda text: text.replace('"tile_height": 2', '"tile_height": 2.5'), "tile_height is 2.5"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade convplan"),
        (lambda text: text.replace('"version": 1', '"version": 0'), "tune again"),
        (lambda text: text + " " * saved.MAX_BYTES, "larger than"),
    ],
)
def test_a_bad_file_warns_and_is_left_alone(change, message):
    saved.merge(tuning_file.path(), [entry()])
    tuning_file.path().write_text(text := change(tuning_file.path().read_text()))
    with pytest.warns(TuningWarning, match=message):
        assert height() == height(plan="heuristic")
    with pytest.warns(TuningWarning) as warned:
        convplan.tune(DESC, budget=0, **FORWARD)
    assert "not saved" in str(warned[-1].message) and tuning_file.path().read_text() == text


def test_stale_knobs_warn_and_tuning_again_mends_them(recwarn):
    saved.merge(tuning_file.path(), [entry(unrolling=4)])
    with pytest.warns(TuningWarning, match="stale"):
        assert convplan.create_layer(DESC, **FORWARD).plan == convplan.tune(DESC, budget=0, **FORWARD).plan
    convplan.make_plan(DESC, **FORWARD)
    assert not recwarn


def test_a_crash_leaves_the_old_file_whole(monkeypatch):
    saved.merge(tuning_file.path(), [entry()])
    monkeypatch.setattr(os, "fsync", lambda descriptor: sys.exit())
    with pytest.raises(SystemExit):
        saved.merge(tuning_file.path(), [entry(tile_height=3)], replace=True)
    assert height() == 2


@pytest.mark.parametrize("dies_in", ["fsync", "replace"])
@pytest.mark.parametrize("exports", [False, True])
def test_the_next_write_clears_what_a_killed_one_left(dies_in, exports, tmp_path):
    saved.merge(tuning_file.path(), [entry()])
    file = tmp_path / "tuned[1].json" if exports else tuning_file.path()
    bystander = file.with_name(f"{file.name}.mine.tmp")
    bystander.touch()
    code = f"import os, convplan; os.{dies_in} = lambda *_: os._exit(9); convplan.export_tuning({str(file)!r})"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert len(list(file.parent.glob("*.tmp"))) == 2
    convplan.export_tuning(file)
    assert list(file.parent.glob("*.tmp")) == [bystander] and len(saved.read(file)) == 1


def test_concurrent_writers_lose_nothing():
    code = f"""
import sys
from convplan.planning import saved, tuning_file
for i in range(15):
    key = {entry().key!r} | {{"threads": int(sys.argv[1]) + i}}
    saved.merge(tuning_file.path(), [saved.TunedPlan(key, {{}}, 1.0, 1.0)])"""
    writers = [subprocess.Popen([sys.executable, "-c", code, first]) for first in ("100", "200", "300")]
    assert [writer.wait() for writer in writers] == [0, 0, 0] and len(saved.entries()) == 45
