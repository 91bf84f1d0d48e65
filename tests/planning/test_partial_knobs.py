"""Knobs that are given in part, and the values that one may take."""

import itertools
import json
from pathlib import Path

import pytest
from harness import check_exact

import convplan
from convplan import ConvDescriptor, DescriptorError, Plan

DESC = ConvDescriptor.parse("mb2ic32ih14oc48kh3ph1")
RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize("some", [{}, {"tile_height": 3}, {"solver": "gather"}, {"tile_outputs": (2, 3), "threads": 1}])
def test_a_plan_and_a_heuristic_may_give_some_knobs(some):
    plan = convplan.make_plan(DESC, passes="fwd", plan=Plan({"fwd": some}))
    assert plan.knobs("fwd").items() >= some.items() and len(plan.knobs("fwd")) > 8
    assert convplan.make_plan(DESC, passes="fwd", heuristic=lambda decision: some) == plan
    assert some or plan == convplan.make_plan(DESC, passes="fwd")


def test_completed_knobs_compute():
    check_exact(DESC, "upd", plan=Plan({"upd": {"solver": "correlate", "parts": 2}}))


@pytest.mark.parametrize(
    ("some", "words"),
    [
        ({"tile_hieght": 3}, "no solver here has all of the knobs 'tile_hieght'; they have .*tile_height"),
        ({"solver": "gather", "tiles": 3}, "no solver here has all"),
        ({"tile_height": 99}, "tile_height is 99; use 1 to 32"),
        ({"solver": "sparse_gather"}, "declines fwd: input_density is not given"),
        ({"solver": "gathre"}, "solver is 'gathre'"),
    ],
)
def test_knobs_that_cannot_be_completed_are_refused(some, words):
    with pytest.raises(DescriptorError, match=words):
        convplan.create_layer(DESC, passes="fwd", plan=Plan({"fwd": some}))


def test_the_values_of_a_knob_are_exactly_the_valid_ones():
    def is_valid(plan):
        try:
            return bool(convplan.make_plan(DESC, passes="fwd", plan=plan))
        except DescriptorError:
            return False

    plan = convplan.make_plan(DESC, passes="fwd", algorithm="winograd")
    tried = {"tile_width": range(12), "chunk": range(12), "tile_outputs": itertools.product(range(9), repeat=2)}
    for knob, values in tried.items():
        wanted = [value for value in values if is_valid(plan.replace("fwd", **{knob: value}))]
        assert list(convplan.knob_values(DESC, "fwd", knob, passes="fwd", plan=plan)) == wanted
    assert set(convplan.knob_values(DESC, "fwd", "solver", threads=1)) == {"gather", "winograd_gather"}
    with pytest.raises(DescriptorError, match="tile_height"):
        convplan.knob_values(DESC, "fwd", "height")


@pytest.mark.parametrize(
    "case",
    [case for file in sorted(RELEASED.glob("plans-*.json")) for case in json.loads(file.read_text())],
    ids=lambda case: case["solver"],
)
def test_every_solver_tells_the_values_of_every_knob(case):
    desc, plan = ConvDescriptor.parse(case["layer"], **case["keywords"]), Plan.from_json(case["plan"])
    options = {"target": case["target"], "passes": case["pass"], "plan": plan, **case.get("options", {})}
    options["precision"] = case.get("precision", "highest")
    for knob, value in plan.knobs(case["pass"]).items():
        assert knob == "solver" or value in convplan.knob_values(desc, case["pass"], knob, **options), knob
