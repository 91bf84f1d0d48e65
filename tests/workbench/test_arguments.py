"""What the workbench makes of its arguments: overrides that reach every operand, and errors for bad ones."""

import csv
import math
from argparse import Namespace

import numpy as np
import pytest

import convplan
from convplan import AttentionDescriptor, DescriptorError, ProductDescriptor, workbench
from convplan.bench.harness import Harness
from convplan.workbench import baselines
from convplan.workbench.report import Report

LAYER = "ic8oc8ih4kh1"


def read(text, **changes):
    (layer,) = workbench.read_layers(text, **changes)
    return layer.descriptor


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Product((2, 3, 4), (2, 4, 5))", ProductDescriptor((7, 3, 4), (7, 4, 5))),
        ("Product((2, 3, 4), (1, 4, 5))", ProductDescriptor((7, 3, 4), (1, 4, 5))),
        ("Product((4, 4), (4, 5))", ProductDescriptor((7, 4), (4, 5))),
        ("Attention((2, 8, 4), mask_shape=(2, 1, 4, 4))", AttentionDescriptor((7, 8, 4), mask_shape=(7, 1, 4, 4))),
    ],
)
def test_a_batch_reaches_every_operand_that_has_one(text, wanted):
    assert read(text, batch=7) == wanted


def test_a_layout_reaches_every_operand():
    layouts = {f"{role}_layout": "channels_last" for role in ("input", "key", "value", "output")}
    assert read("Attention((2, 8, 4))", layout="channels_last") == AttentionDescriptor((2, 8, 4), **layouts)


def test_a_type_may_be_one_of_numpys():
    assert read(LAYER, dtype=np.float16) == read(LAYER, dtype="f16")


def comparison(*heuristics):
    (layer,) = workbench.read_layers(LAYER)
    return workbench.Comparison(layer, "fwd", None, 1.0, dict.fromkeys(heuristics, 0.0), ())


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda file: read(LAYER, transposed="no"), "transposed must be"),
        (lambda file: read(LAYER, sizes=5), "sizes=5"),
        (lambda file: next(workbench.compare_heuristics([], plan="heuristic")), "no plan="),
        (lambda file: next(workbench.compare_heuristics([], heuristic=workbench.libxsmm_rules)), "no heuristic="),
        (lambda file: convplan.tune(read(LAYER), 10**400), "is not a time"),
        (lambda file: workbench.plot_estimates(5, file), "list of Comparison"),
        (lambda file: workbench.plot_regret(comparison("a"), file), "list of Comparison"),
        (lambda file: workbench.plot_regret([comparison("a"), comparison("b")], file), "different heuristics"),
        (lambda file: workbench.write_trials([convplan.Trial("fwd", None, 1, 1)], file), "list of Trial"),
    ],
)
def test_bad_arguments_are_named(call, words, tmp_path):
    with pytest.raises(DescriptorError, match=words):
        call(tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_json_whose_rows_are_no_list_is_refused(tmp_path):
    (tmp_path / "layers.json").write_text('{"version": 1, "descriptor": "Pool((1, 4, 4), 2)", "rows": 5}')
    with pytest.raises(DescriptorError, match="without rows"):
        workbench.read_layers(tmp_path / "layers.json")


def test_a_search_in_a_comparison_runs_as_the_other_plans_do(monkeypatch):
    class Asked(Exception):
        pass

    def measure(*arguments, **keywords):
        raise Asked(keywords)

    monkeypatch.setattr(baselines, "measure", measure)
    searches = {"random": workbench.RandomSearch()}
    with pytest.raises(Asked) as asked:
        next(workbench.compare_heuristics(workbench.read_layers(LAYER), searches, flush_subnormals=True))
    assert asked.value.args[0]["flush_subnormals"]


def test_csv_gets_a_new_header_where_the_columns_change(capsys):
    with Report("csv") as report:
        for row in ({"a": 1, "b": 2}, {"a": 3, "b": 4}, {"a": 5, "c": 6, "b": 7}):
            report.add(row)
    lines = ["".join(cells) for cells in csv.reader(capsys.readouterr().out.splitlines())]
    assert lines == ["ab", "12", "34", "acb", "567"]


@pytest.mark.parametrize("difference", [1.0, math.nan])
def test_a_wrong_result_fails_a_study_and_is_named(difference):
    harness = Harness(Namespace(device="cpu", isa=None, threads=1), Report("table"))
    harness.check("a right one", 0.1, 0.5)
    assert not harness.has_failed
    with pytest.warns(UserWarning, match="the loss is WRONG"):
        harness.check("the loss", difference, 0.5)
    assert harness.has_failed
