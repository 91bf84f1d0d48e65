import math

import numpy as np
import pytest
from effort import examples
from geometries import descriptors, geometries
from harness import check_exact, pass_planner, relative_error, run, small_integers, some_plan
from hypothesis import assume, given
from hypothesis import strategies as st

import convplan
from convplan import ConvDescriptor
from convplan.problem.conv_roles import allowed_passes
from convplan.solvers.winograd.toom_cook import filtering, most_products

PASSES = ("fwd", "bwd", "upd")
SHAPES = geometries(taps=(3, 3, 2, 1, 4, 5, 7), strides=(1, 1, 1, 2, 3), ranks=(1, 2, 2, 2, 3))


@pytest.mark.parametrize("integer", [False, True])
def test_matrices_describe_a_convolution(integer):
    for taps in range(2, most_products(integer)):
        for outputs in range(2, most_products(integer) + 2 - taps):
            found = filtering(outputs, taps, integer)
            a, g, b = (np.array(matrix, int if integer else float) for matrix in found[:3])
            i, t, j = np.indices((outputs, taps, outputs + taps - 1))
            np.testing.assert_allclose(np.einsum("pi,pt,pj->itj", a, g, b) / found.divisor, i + t == j, atol=1e-12)


@examples(19, times=40)
@given(descriptors(typed=True, fused=True, shapes=SHAPES, dtypes=["int8", "uint8"]), st.integers(0, 999))
def test_bytes_stay_exact(desc, seed):
    pass_name = allowed_passes(desc)[:2][-(seed % 2)]
    try:
        plan = some_plan(desc, pass_name, np.random.default_rng(seed), algorithm="winograd")
    except convplan.UnsupportedError:
        assume(False)
    check_exact(desc, pass_name, seed, plan=plan, constant_filter=seed % 3 == 0)


@pytest.mark.parametrize("filter_value", [-128, 127])
def test_bytes_stay_exact_up_to_the_most_channels_allowed(filter_value):
    desc = ConvDescriptor((1, 1827, 8, 8), (16, 1827, 3, 3), dtype="uint8")
    data = small_integers(desc, "fwd")
    data["input"][:], data["filter"][:] = 255, filter_value
    output = run(convplan.create_layer(desc, passes="fwd", algorithm="winograd"), "fwd", data)["output"]
    assert set(output.ravel()) == {1827 * 9 * 255 * filter_value}


@pytest.mark.parametrize("pass_name", PASSES)
@examples(19, times=40)
@given(descriptors(shapes=SHAPES), st.integers(0, 999))
def test_any_valid_plan(pass_name, desc, seed):
    try:
        plan = some_plan(desc, pass_name, np.random.default_rng(seed), algorithm="winograd")
    except convplan.UnsupportedError:
        assume(False)
    assert relative_error(desc, pass_name, plan=plan, constant_filter=seed % 3 == 0) < 1e-5


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("text", ["mb2ic256ih24oc32kh3ph1", "mb1ic64id12oc16kd3pd1", "mb2ic64ih16oc16kh5ph2"])
def test_accuracy_on_non_negative_activations(pass_name, text):
    desc, role = ConvDescriptor.parse(text), "grad_output" if pass_name == "bwd" else "input"
    shape = desc.output_shape if pass_name == "bwd" else desc.input_shape
    after_relu = np.maximum(np.random.default_rng(1).standard_normal(shape, "f") + 1, 0)
    assert relative_error(desc, pass_name, {role: after_relu}, algorithm="winograd") < 1e-5


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("dtype, bound", [("float64", 5e-14), ("float16", 0.6 * 2**-11), ("bfloat16", 0.6 * 2**-8)])
def test_other_floats(pass_name, dtype, bound):
    desc = ConvDescriptor.parse("mb2ic40ih18oc24kh3ph1", dtype=dtype, bias=True)
    assert relative_error(desc, pass_name, algorithm="winograd") < bound


@pytest.mark.parametrize("layout", ["auto", "channels_first", "channels_last"])
def test_epilogue_runs_in_the_output_transform(layout):
    fused = {"bias": True, "scaled": True, "accumulate": True, "post_ops": ["add", "sigmoid"], "stats": "max"}
    desc = ConvDescriptor.parse("mb2ic8ih13oc21kh3ph1", output_layout=layout, output_halo=1, **fused)
    assert relative_error(desc, "fwd", algorithm="winograd") < 1e-5


@pytest.mark.parametrize("pass_name, tiles", [("fwd", 4), ("bwd", 5)])
def test_products_with_the_zeros_of_a_short_phase_are_left_out(pass_name, tiles):
    desc = ConvDescriptor.parse("mb1ic40ih24oc24kh3sh2ph1")
    plan = convplan.make_plan(desc, passes=pass_name, algorithm="winograd")
    plan = plan.with_pass(pass_name, {**plan.knobs(pass_name), "tile_outputs": (3, 3)})
    gain = (12 * 3 / (tiles * (4 + 3))) ** 2
    assert f"{gain:.2f} times fewer products" in convplan.explain(desc, passes=pass_name, plan=plan)
    assert relative_error(desc, pass_name, plan=plan) < 1e-5


@pytest.mark.parametrize("pass_name", PASSES)
def test_auto_takes_it_where_it_pays(pass_name):
    def solver(text):
        return convplan.create_layer(ConvDescriptor.parse(text), passes=pass_name).plan.knobs(pass_name)["solver"]

    assert solver("mb8ic128ih28oc128kh3ph1").startswith("winograd")
    assert not solver("g128mb8ic128ih28oc128kh3ph1").startswith("winograd")


@pytest.mark.parametrize(
    "text, keywords, reason",
    [
        ("ic8ih8oc8kh1", {}, "share an input"),
        ("ic1828ih8oc8kh3", {"dtype": "uint8"}, "channels or bits"),
        ("ic8iw400oc8kw301", {}, "too many taps"),
    ],
)
def test_a_refusal_says_why(text, keywords, reason):
    with pytest.raises(convplan.UnsupportedError, match=f"{reason}.*algorithm='auto'"):
        convplan.create_layer(ConvDescriptor.parse(text, **keywords), algorithm="winograd")


def test_a_result_that_is_all_padding_is_exactly_zero():
    desc = ConvDescriptor((3, 32, 2, 30), (32, 64, 2, 3), padding=[(-1, 3), 0], transposed=True)
    assert "every tap falls in padding" in convplan.explain(desc, passes="fwd", verbose=True)
    assert relative_error(desc, "fwd") == 0


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    "text",
    [
        "mb8ic2048id32oc2048kd3pd1",
        "mb64ic64id32oc2048kd12sd4pd4",
        "mb1ic4096ih256oc4096kh3ph1",
        "g64mb8ic4096id24oc4096kd5pd2",
    ],
)
@pytest.mark.parametrize("algorithm, constant_filter", [("auto", False), ("winograd", True)])
def test_memory_is_bounded(pass_name, text, algorithm, constant_filter):
    desc, threads = ConvDescriptor.parse(text), 4
    planner = pass_planner(desc, pass_name, convplan.describe_target("avx512"), threads, algorithm, constant_filter)
    buffers = planner.lower(planner.best()).buffers
    taken = sum(buffer.bytes * (threads if buffer.home == "private" else 1) for buffer in buffers)
    sums_in_progress = 4 * math.prod(desc.filter_shape) if pass_name == "upd" else 0
    assert taken <= (300 + 10 * threads << 20) + sums_in_progress
