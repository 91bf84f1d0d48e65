"""The solvers that run their lanes along pixels."""

import dataclasses

import numpy as np
import pytest
from effort import examples
from geometries import descriptors, geometries
from harness import assert_exact, check_exact, run, small_integers, some_plan
from hypothesis import assume, given
from hypothesis import strategies as st

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets.cpu import host_targets
from convplan.problem.conv_roles import allowed_passes

SOLVERS = {"fwd": "pixel_gather", "bwd": "pixel_gather", "upd": "pixel_correlate"}


@st.composite
def long_rows(draw, pass_name, lanes):
    """Geometries that the pixel solvers must accept: few channels in a group, and a vector or more in every row."""
    channels = [count for count in (1, 1, 2, 3, 5, 8) if 2 * count <= lanes]
    shapes = geometries(ranks=(1, 2, 2, 2, 3), taps=(1, 2, 3, 3, 5, 7), channels=channels, groups=(1, 1, 2, 3))
    keywords = draw(shapes)
    if pass_name == "upd":
        keywords["stride"] = (*keywords["stride"][:-1], 1)
    if pass_name == "upd" and keywords["transposed"]:  # whose padding crops, which needs a solver that skips it
        keywords["padding"] = [(min(low, 0), min(high, 0)) for low, high in keywords["padding"]]
    if pass_name == "bwd":
        keywords["padding_mode"] = "zeros"  # the others are folded from a blocked buffer
    stride, reach = keywords["stride"][-1], keywords["dilation"][-1] * keywords["filter_shape"][-1]
    width = stride * (lanes + draw(st.integers(0, 5 * lanes))) + reach + 8  # 8 makes up for the padding
    return keywords | {"input_shape": (*keywords["input_shape"][:-1], width)}


@st.composite
def pixel_layers(draw, pass_name, target):
    """In any type, with any epilogue, halos and filter layout."""
    in_float64 = draw(st.sampled_from([False] * 7 + [True]))
    shapes = long_rows(pass_name, target.vector_bytes // (8 if in_float64 else 4))
    dtypes = ["float32", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "int16"]
    fused = pass_name == "fwd" and draw(st.booleans())
    desc = draw(descriptors(typed=True, fused=fused, shapes=shapes, dtypes=["float64"] if in_float64 else dtypes))
    assume(pass_name in allowed_passes(desc))
    return dataclasses.replace(desc, input_layout="channels_first", output_layout="channels_first")


@pytest.mark.parametrize("pass_name", SOLVERS)
@examples(15, times=42)
@given(st.data())
def test_random_layers(pass_name, choices):
    isa = choices.draw(st.sampled_from(list(host_targets())))
    desc = choices.draw(pixel_layers(pass_name, host_targets()[isa]))
    seed = choices.draw(st.integers(0, 999))
    plan = some_plan(desc, pass_name, np.random.default_rng(seed), isa=isa, solver="pixel")
    data = small_integers(desc, pass_name, seed)
    options = {"isa": isa, "plan": plan, "threads": 2, "constant_filter": seed % 3 == 0}
    with convplan.create_layer(desc, passes=pass_name, **options) as layer:
        assert layer.plan.knobs(pass_name)["solver"] == SOLVERS[pass_name], layer.explain()
        assert_exact(desc, pass_name, data, run(layer, pass_name, data, at_end=seed % 2 == 0), plan)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd"])
@examples(11, times=28)
@given(st.data())
def test_random_planes(pass_name, choices):
    isa = choices.draw(st.sampled_from(list(host_targets())))
    keywords = choices.draw(geometries(ranks=(1,), channels=(1, 3, 7, 20, 33), groups=(1,)))
    length = 100 + choices.draw(st.integers(0, 200))
    keywords |= {"input_shape": (*keywords["input_shape"][:2], length), "padding_mode": "zeros"}
    if keywords["transposed"] == (pass_name == "fwd"):  # which goes backward, and so must be pointwise
        pointwise = {"stride": (1,), "padding": [(0, 0)], "output_padding": (0,)}
        keywords |= pointwise | {"filter_shape": (*keywords["filter_shape"][:2], 1)}
    dtypes = ["float32", "float32", "float64"]
    desc = choices.draw(descriptors(typed=True, fused=pass_name == "fwd", shapes=st.just(keywords), dtypes=dtypes))
    plain = {f"{role}_layout": "channels_first" for role in ("input", "output", "filter")}
    desc = dataclasses.replace(desc, **plain, filter_dtype=desc.dtype, stats=set(desc.stats) - {"batch"})
    plans = convplan.candidates(desc, pass_name, passes=pass_name, isa=isa, threads=2)
    plans = [plan for plan in plans if plan.knobs(pass_name)["solver"] == "plane_gather"]
    assume(plans)
    check_exact(desc, pass_name, length, isa=isa, plan=choices.draw(st.sampled_from(plans)), threads=2)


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
