"""The commands, as a shell would run them."""

import csv
import json

import pytest

import convplan
from convplan.cli import main
from convplan.codegen.ir.routine import OPERATIONS
from convplan.workbench import read_layers

LAYER = "mb2ic16ih8oc16kh3ph1"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        assert main(command.split()) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in command else output

    return run


@pytest.mark.parametrize("command", ["info", "explain", "bench", "tune", "cache", "cache export"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert "--json | --csv" in capsys.readouterr().out


def test_info_in_three_styles(run):
    (facts,), (row,) = run("info --json")["rows"], csv.DictReader(run("info --csv").splitlines())
    assert facts["cpu"] == row["cpu"] and facts["cpu"] in run("info") and "generic" in facts["isas"]


def test_explain_for_another_machine(run):
    command = "explain resnet50 --match stem --passes fwd --target avx512 --l2 2M --threads 64 --candidates 2"
    short, whole = run(command), run(f"{command} --verbose")
    declined = [line for line in whole.splitlines() if line.startswith("  not ") and "best estimate" not in line]
    assert "  not winograd_correlate: it computes only filter gradients" in declined and "L2 2048 KiB" in short
    assert [line for line in whole.splitlines() if line not in short] == declined
    assert f"do not apply: {len(declined)};" in short
    chosen, *others = run(f"{command} --set tile_height=2 --set bypass_cache=false --json")["rows"]
    assert (chosen["knobs"]["tile_height"], chosen["knobs"]["threads"], len(others)) == (2, 64, 2)
    assert chosen["cycles"] > others[0]["cycles"] and chosen["chosen_by"] == "the heuristic --set"


@pytest.mark.parametrize(
    "solver, family", [("gather", ""), ("correlate", ""), ("winograd_gather", "winograd_"), ("pixel_gather", "pixel_")]
)
def test_a_set_solver_stands_for_its_counterpart_in_other_passes(solver, family, run):
    command = "explain mb2ic2ih32oc2kh3ph1 --layout channels_first"
    rows = run(f"{command} --set solver={solver} --set tile_height=3 --json")["rows"]
    assert [row["knobs"]["solver"] for row in rows] == [f"{family}gather", f"{family}gather", f"{family}correlate"]
    assert [row["knobs"]["tile_height"] for row in rows] == [3, 3, 3]


def test_a_pass_takes_the_set_knobs_that_it_has(run):
    own = [row["knobs"] for row in run(f"explain {LAYER} --json")["rows"]]
    fwd, bwd, upd = [row["knobs"] for row in run(f"explain {LAYER} --set parts=1 --json")["rows"]]
    assert [fwd, bwd] == own[:2] and upd["parts"] == 1
    fwd, _, upd = [row["knobs"] for row in run(f"explain {LAYER} --set parts=1 --set pack_source=true --json")["rows"]]
    assert fwd["pack_source"] is True and upd["parts"] == 1


def test_a_set_solver_that_declines_a_layer_is_reported(capsys):
    assert main(["explain", "mb2ic64ih8oc64kh1", "--passes", "fwd", "--set", "solver=pixel_gather", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["rows"][0]["knobs"]["solver"] == "gather"
    assert "pixel_gather does not take fwd" in output.err


def test_names_stay_text_in_a_spreadsheet_and_read_back(run, tmp_path):
    names = ["=1+1", "@sum", "-x", "007", "3-1", "dec1", "TRUE", "'quoted", "/model/conv", "a,b", "decoder", "#1"]
    with open("layers.csv", "w", newline="") as file:
        csv.writer(file).writerows([("problem", "name"), *((LAYER, name.replace("'", "''")) for name in names)])
    (tmp_path / "out.csv").write_text(run("explain layers.csv --passes fwd --csv"))
    written = [row["name"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]
    assert written == [*(f"'{name}" for name in names[:8]), *names[8:11], "'#1"]
    assert read_layers("out.csv") == [layer._replace(passes=("fwd",)) for layer in read_layers("layers.csv")]


def test_bench_writes_rows_and_plots(run, tmp_path):
    (row,) = run(f"bench {LAYER} --inference --alone --json --plot plots")["rows"]
    assert row["correct"] and row["gflops"] == pytest.approx(2 * 2 * 16 * 16 * 64 * 9 / row["ms"] / 1e6)
    assert all((tmp_path / "plots" / name).read_bytes()[1:4] == b"PNG" for name in ("speed.png", "roofline.png"))


def test_tune_rates_a_rule_and_cache_moves_its_result(run, tmp_path):
    (tmp_path / "rules.py").write_text("def last(decision):\n    return decision.candidates[-1]\n")
    report = run(f"tune {LAYER} --passes upd --budget 0.3 --heuristic rules.py:last --json --plot .")
    assert list(report["mean_regret"]) == ["convplan", "last"] and (tmp_path / "regret.png").exists()
    assert "input_shape=[2,16,8,8]" in run("cache list") and "saved tuning" in run(f"explain {LAYER}")
    assert run("cache export out.json --json")["rows"][0]["exported"] == 1
    assert run("cache --json clear")["rows"][0]["tuned_passes"] == 1
    (cleared,) = run("cache clear --tuning --json")["rows"]
    assert cleared["cached_files"] == cleared["tuned_passes"] == 0
    run("cache import out.json")
    plan = convplan.make_plan(convplan.ConvDescriptor.parse(LAYER))
    assert plan == plan.with_pass("upd", report["rows"][0]["knobs"]) and "saved tuning" in run(f"explain {LAYER}")


@pytest.mark.parametrize(
    "command, message",
    [
        ("explain missing_ic3.csv", "is not a file"),
        ("explain .", "cannot be read"),
        (f"explain {LAYER} --l2 1M", "add --target"),
        (f"explain {LAYER} --target neon --l2 big", "such as 48K"),
        (f"explain {LAYER} --set tile_height=77", "tile_height is 77"),
        (f"explain {LAYER} --set tile_hieght=4", "tile_height"),
        (f"explain {LAYER} --set solver=gahter", "winograd_gather"),
        (f"explain {LAYER} --set solver=[]", "winograd_gather"),
        (f"explain {LAYER} --set solver", "write a name, = and a value"),
        (f"explain {LAYER} --heuristic rules.py", "rules.py:wide"),
        (f"bench {LAYER} --plot speed.png", "give a folder"),
        (f"bench {LAYER} --device tpu", "tpu"),
        (f"tune {LAYER} --budget -1", "budget"),
        (f"tune {LAYER} --threads 0", "threads"),
        ("cache import none.json", "cannot be read"),
        ("cache export no/folder.json", "cannot be written"),
    ],
)
def test_refusals(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    output = capsys.readouterr()
    assert output.err.startswith("convplan: ") and message in output.err and not output.out


@pytest.mark.parametrize(
    "text",
    [
        "PoolDescriptor((2, 20, 9, 9), 3, stride=2, padding=1)",
        "Pool((2, 20, 9), 2, kind=average, ceil_mode=true, dtype='uint8')",
        "norm([2, 20, 5, 5], kind='group', groups=4, post_ops=['add', ('clamp', -1, inf)])",
        "Norm((2, 20, 5), statistics='running', dtype='bfloat16')",
        "convplan.NormDescriptor((2, 20, 5), kind='rms', input_layout=convplan.Layout('NWC', halo=1))",
        "Resize((2, 20, 5, 5), (7, 9), kind='linear')",
        "Elementwise((2, 20, 5), ['mul', 'gelu_tanh'], residual_shape=(2, 20, 1))",
        "Softmax((2, 20), log=True, dtype='float16')",
        "Conv((2, 20), (7, 20))",
    ],
)
def test_any_kind_of_layer_is_timed_checked_and_read_back(text, capsys, tmp_path):
    assert main(["bench", text, "--csv", "--batch", "3"]) == 0
    (tmp_path / "rows.csv").write_text(output := capsys.readouterr().out)
    rows = list(csv.DictReader(output.splitlines()))
    assert all(row["correct"] == "True" and float(row["gbps"]) > 0 for row in rows)
    (layer,) = read_layers(text, batch=3)
    assert [each.descriptor for each in read_layers(tmp_path / "rows.csv")] == [layer.descriptor] * len(rows)


def test_the_companions_suite(run, tmp_path):
    assert "point_norm" in run("explain companions --layout channels_last --dtype bf16 --batch 2")
    alone = run("bench companions --match softmax --batch 1 --alone --plot plots")
    assert "GB/s" in alone and "2 not checked" in alone and (tmp_path / "plots/speed.png").exists()
    assert (
        run("tune companions --match yolo --batch 1 --inference --budget 0.2 --json")["rows"][0]["solver"] == "resize"
    )


def test_a_wrong_companion_is_noticed(capsys, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "decay", OPERATIONS["sigmoid"])
    assert main(["bench", "Softmax((2, 20))", "--passes", "fwd"]) == 1
    assert "1 WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text, message",
    [
        ("Pool((2, 8, 9, 9))", "missing a required argument: 'kernel'"),
        ("Pool((2, 8, 9, 9), 2, strides=2)", "unexpected keyword argument 'strides'"),
        ("Pool((2, 8, 9, 9), 2, kind=max, KIND=average)", "repeated"),
        ("Pool((2, 8, 9, 9), 1 + 1)", "not a number"),
        ("Pool((2, 8, 9, 9), print('run'))", "one call of Layout"),
        ("Pool((2, 8, 9, 9), 2", "never closed"),
        ("Dropout((2, 8))", "one call of ConvDescriptor, PoolDescriptor"),
    ],
)
def test_bad_descriptors(text, message, capsys):
    assert main(["explain", text]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out
