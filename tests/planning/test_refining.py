"""The planner improves on the solvers' best candidates, one step of a knob at a time."""

import itertools

import pytest

import convplan
from convplan import ConvDescriptor
from convplan.calibration.measuring import planner_of
from convplan.calibration.sample import cases
from convplan.planning.explore import decided_for
from convplan.planning.neighbours import Steps

TARGET = convplan.describe_target("avx512")


def test_a_step_halves_doubles_counts_or_flips():
    steps = Steps([{"pack": "shared"}, {"pack": "per item"}])
    assert [list(steps.of("pack", value)) for value in ("shared", True, 0, 5, 49)] == [
        ["per item"],
        [False],
        [-1, 1],
        [3, 4, 6, 10],
        [25, 98],
    ]
    assert list(steps.of("block", (16, 20))) == [(8, 20), (32, 20), (16, 10), (16, 40)]


def test_a_wide_depthwise_kernel_skips_the_padding_of_its_rows():
    desc = ConvDescriptor.parse("g64mb1ic64oc64ih56kh31ph15")
    knobs = convplan.make_plan(desc, passes="fwd", target=TARGET, threads=2).knobs("fwd")
    assert (knobs["by_line"], knobs["skipped_axes"]) == (True, 1)


def test_refinements_are_valid_and_beat_their_solvers_candidates():
    refined = 0
    for case in itertools.islice(cases(), 16):
        planner = planner_of(case, TARGET, 2)
        solver, knobs = best = planner.choices()[0]
        if knobs not in (own := list(solver.candidates())):
            refined += 1
            assert planner.eligible(best.as_mapping()) == best and solver.is_sensible(knobs)
            assert best.cycles < min(solver.estimate(each).cycles for each in own)
    assert refined >= 3


@pytest.mark.parametrize(("dtype", "reproducible"), [("uint8", False), ("float32", True)])
def test_other_types_and_reproducible_plans_are_not_refined(dtype, reproducible):
    desc = ConvDescriptor.parse("g64mb1ic64oc64ih56kh31ph15", dtype=dtype)
    planner = decided_for(desc, passes="fwd", target=TARGET, threads=2, reproducible=reproducible).planner.passes["fwd"]
    assert planner.best()["skipped_axes"] != 1
