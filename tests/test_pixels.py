"""The solvers that run their lanes along pixels."""

import dataclasses
import functools

import numpy as np
import pytest
from geometries import cases, descriptors, geometries
from harness import check_exact, run, small_integers, some_plan
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import convplan
from convplan import ConvDescriptor

PLAIN = {"input_layout": "channels_first", "output_layout": "channels_first"}
few_channels = functools.partial(
    geometries, ranks=(1, 2, 2, 3), channels=(1, 1, 2), groups=(1, 1, 3), sizes=(9, 16, 29, 70)
)


def check_along_pixels(desc, pass_name, seed):
    desc = dataclasses.replace(desc, **PLAIN)
    plan = some_plan(desc, pass_name, np.random.default_rng(seed), solver="pixel")
    assume(plan.knobs(pass_name)["solver"].startswith("pixel"))
    check_exact(desc, pass_name, seed, plan=plan)


@settings(max_examples=30)
@given(cases(shapes=few_channels()))
def test_any_pass(case):
    check_along_pixels(*case)


@settings(max_examples=20)
@given(descriptors(typed=True, shapes=few_channels(strides=(1,))), st.integers(0, 999))
def test_filter_gradients(desc, seed):
    check_along_pixels(desc, "upd", seed)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@pytest.mark.parametrize("text", ["mb2ic1ih75oc1kh5ph2", "mb1ic1iw901oc1kw31"])
def test_a_single_channel_gets_them(pass_name, text):
    desc = ConvDescriptor.parse(text)
    assert convplan.create_layer(desc, passes=pass_name).plan.knobs(pass_name)["solver"].startswith("pixel")
    check_exact(desc, pass_name)


def test_a_nan_reaches_only_the_taps_that_meet_it():
    desc = ConvDescriptor((1, 1, 40, 45), (1, 1, 3, 3))
    data = small_integers(desc, "upd")
    data["input"][0, 0, 20, -1] = np.nan
    plan = some_plan(desc, "upd", np.random.default_rng(0), solver="pixel")
    got = run(convplan.create_layer(desc, passes="upd", plan=plan), "upd", data)["grad_filter"]
    assert np.isnan(got[0, 0]).tolist() == [[False, False, True]] * 3
