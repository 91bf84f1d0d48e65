"""Results that depend only on what they read by definition: `algorithm="local"`, and where "auto" plans so."""

import json

import numpy as np
import pytest
from effort import examples
from geometries import geometries
from harness import relative_error, run, small_integers
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import WRITES, contract

import convplan
from convplan import ConvDescriptor
from convplan.problem.locality import algorithm_for_model
from convplan.solvers.winograd.toom_cook import filtering, phase_by_phase

SHAPES = geometries(taps=(3, 3, 2, 1, 4, 5, 6, 7), strides=(1, 1, 1, 2, 3), ranks=(1, 2, 2, 3), groups=(1, 1, 2))
SOURCES = {"fwd": "input", "bwd": "grad_output", "upd": "input"}
CAUSAL = ConvDescriptor((1, 64, 512), (64, 64, 3), padding="causal")


def winograd_plans(desc, pass_name, **options):
    plans = convplan.candidates(desc, pass_name, passes=pass_name, **options)
    return [plan for plan in plans if plan.knobs(pass_name)["solver"].startswith("winograd")]


def noise(desc, pass_name, rng):
    return {role: rng.standard_normal(v.shape).astype(v.dtype) for role, v in small_integers(desc, pass_name).items()}


def readers(desc, pass_name, marked):
    """Which results read a marked element of the pass's source."""
    given = {"input": np.ones(desc.input_shape), "grad_output": np.ones(desc.output_shape)}
    given[SOURCES[pass_name]] = marked.astype("d")
    return contract(desc, pass_name, given["input"], np.ones(desc.filter_shape), given["grad_output"]) > 0


def assert_local(desc, pass_name, marked, **options):
    """What does not read the marked elements keeps its bits when they change, and is zero if all others are."""
    data, source, unaffected = (
        noise(desc, pass_name, np.random.default_rng(0)),
        SOURCES[pass_name],
        ~readers(desc, pass_name, marked),
    )
    with convplan.create_layer(desc, passes=pass_name, **options) as layer:
        before, spoilt, alone = (
            run(layer, pass_name, data | {source: values})[WRITES[pass_name]]
            for values in (data[source], np.where(marked, np.nan, data[source]), np.where(marked, data[source], 0))
        )
    np.testing.assert_array_equal(spoilt[unaffected], before[unaffected])
    assert np.isnan(spoilt[~unaffected]).all() and not alone[unaffected].any()


@pytest.mark.parametrize("taps", range(2, 8))
def test_each_output_of_a_local_tile_reads_its_own_window(taps):
    a, g, b = map(np.array, filtering(2, taps, with_zero=True)[:3])
    i, t, j = np.indices((2, taps, taps + 1))
    np.testing.assert_allclose(np.einsum("pi,pt,pj->itj", a, g, b), i + t == j, atol=1e-12)
    assert (abs(a.T) @ abs(b) > 0).tolist() == [[True] * taps + [False], [False] + [True] * taps]


@pytest.mark.parametrize("taps, stride, products", [(3, 2, 5), (5, 2, 7), (4, 3, 7), (5, 3, 8)])
def test_phases_of_different_lengths_stay_local(taps, stride, products):
    a, g, b = map(np.array, phase_by_phase(2, taps, stride)[:3])
    i, t, j = np.indices((2, taps, taps + stride))
    np.testing.assert_allclose(np.einsum("pi,pt,pj->itj", a, g, b), i * stride + t == j, atol=1e-12)
    assert (abs(a.T) @ abs(b) > 0).tolist() == [[True] * taps + [False] * stride, [False] * stride + [True] * taps]
    assert len(a) == products


@pytest.mark.parametrize("pass_name", ["fwd", "bwd"])
@examples(14, times=27)
@given(SHAPES, st.integers(0, 999))
def test_every_local_winograd_plan_is_local_and_right(pass_name, shapes, seed):
    desc, rng = ConvDescriptor(**shapes), np.random.default_rng(seed)
    assume(plans := winograd_plans(desc, pass_name, algorithm="local"))
    options = {"plan": plans[rng.integers(len(plans))], "algorithm": "local"}
    marked = np.zeros(desc.input_shape if pass_name == "fwd" else desc.output_shape, bool)
    marked.flat[rng.integers(marked.size, size=2)] = True
    assert_local(desc, pass_name, marked, **options)
    assert relative_error(desc, pass_name, **options) < 1e-5


def test_local_keeps_the_small_tiles_and_computes_filter_gradients_directly():
    plan = convplan.make_plan(ConvDescriptor.parse("mb8ic128ih28oc128kh3ph1"), algorithm="local", target="avx2")
    assert plan.knobs("fwd")["tile_outputs"] == plan.knobs("bwd")["tile_outputs"] == (2, 2)
    assert plan.knobs("upd")["solver"] == "correlate"


@pytest.mark.parametrize("pass_name", SOURCES)
@pytest.mark.parametrize(
    "filter_shape, keywords",
    [
        ((48, 48, 3), {"padding": "causal"}),
        ((48, 48, 4), {"padding": "causal", "dilation": 3}),
        ((48, 48, 4), {"padding": "causal", "stride": 2, "transposed": True}),
        ((48, 48, 3), {"padding": [(0, 2)], "padding_mode": "replicate"}),
        ((48, 48, 3, 3), {"padding": [(2, 0), 1]}),
        ((48, 48, 5, 3), {"padding": [(4, -1), 1]}),
    ],
)
def test_auto_is_local_along_an_axis_with_one_sided_padding(pass_name, filter_shape, keywords):
    desc = ConvDescriptor((1, 48, *(40, 24)[: len(filter_shape) - 2]), filter_shape, **keywords)
    marked = np.zeros(desc.output_shape if pass_name == "bwd" else desc.input_shape, bool)
    marked[:, :, -2 if pass_name == "upd" else 21] = True
    by_tile = {plan.knobs(pass_name)["tile_outputs"]: plan for plan in winograd_plans(desc, pass_name)}
    assert by_tile or pass_name == "upd"
    for plan in ["heuristic", *list(by_tile.values())[:2]]:
        assert_local(desc, pass_name, marked, plan=plan)
        assert relative_error(desc, pass_name, plan=plan) < 1e-5


@pytest.mark.parametrize("kernel, mode", [((3,), "zeros"), ((5,), "reflect"), ((3, 3), "zeros")])
def test_a_strided_layer_with_a_short_phase_has_local_tiles(kernel, mode):
    shape = (2, 48, *(41, 24)[: len(kernel)])
    desc = ConvDescriptor(shape, (48, 48, *kernel), stride=2, padding=[(2, 0)] * len(kernel), padding_mode=mode)
    marked = np.zeros(shape, bool)
    marked[:, :, [19, 28]] = True
    for plan in {plan.knobs("fwd")["tile_outputs"]: plan for plan in winograd_plans(desc, "fwd")}.values():
        assert_local(desc, "fwd", marked, plan=plan)
        assert relative_error(desc, "fwd", plan=plan) < 1e-5
    stored = plan.with_pass("fwd", {**plan.knobs("fwd"), "chunk": 3 * 2 ** len(kernel)})  # with phases as channels
    assert relative_error(desc, "fwd", plan=stored) < 1e-5


def test_the_other_axes_keep_their_large_tiles():
    desc = ConvDescriptor((1, 64, 16, 32, 32), (64, 64, 3, 3, 3), padding=[(2, 0), 1, 1])
    along_time, *across = convplan.make_plan(desc, target="avx2", threads=2).knobs("fwd")["tile_outputs"]
    assert along_time == 1 and min(across) > 2
    assert "local: each result is kept to its own window along spatial axes [0]" in convplan.explain(desc)


def large_tiles():
    return next(
        plan for plan in winograd_plans(CAUSAL, "fwd", algorithm="winograd") if plan.knobs("fwd")["tile_outputs"] > (2,)
    )


def test_a_given_plan_is_followed_under_auto_and_refused_under_local():
    assert convplan.create_layer(CAUSAL, passes="fwd", plan=large_tiles()).plan == large_tiles()
    with pytest.raises(convplan.DescriptorError, match="is not local"):
        convplan.create_layer(CAUSAL, passes="fwd", plan=large_tiles(), algorithm="local")


def test_tuning_stays_local():
    trials = convplan.tune(CAUSAL, 1.5, save=False, progress=False, passes="fwd").trials
    assert {trial.plan.knobs("fwd").get("tile_outputs") for trial in trials} <= {None, (2,)}


def test_saved_tuning_that_is_not_local_is_passed_over(cache_folder):
    convplan.tune(CAUSAL, 0, progress=False, passes="fwd")
    stored = json.loads((cache_folder / "tuning.json").read_text())
    stored["entries"][0]["knobs"] = large_tiles().knobs("fwd")
    (cache_folder / "tuning.json").write_text(json.dumps(stored))
    with pytest.warns(convplan.TuningWarning, match="is not local"):
        assert convplan.make_plan(CAUSAL, passes="fwd") != large_tiles()


@pytest.mark.parametrize(
    "kernel, padding, expected",
    [
        ((3,), [(0, 0)], "local"),
        ((3,), [(2, 2)], "local"),
        ((3,), [(1, 1)], "auto"),
        ((1, 5), [(0, 0), (0, 0)], "local"),
        ((1, 5), [(0, 0), (2, 2)], "auto"),
        ((3, 3), [(0, 0), (0, 0)], "auto"),
        ((3, 3), [(1, 1), (1, 1)], "auto"),
        ((3, 3, 3), [(0, 0), (1, 1), (1, 1)], "local"),
    ],
)
def test_a_models_layer_that_may_be_causal_is_local(kernel, padding, expected):
    assert algorithm_for_model(kernel, padding, [1] * len(kernel)) == expected


def test_a_plan_whose_local_form_would_be_too_inexact_is_followed_but_never_chosen():
    desc = ConvDescriptor((1, 4, 6, 9, 9), (4, 4, 4, 7, 7), padding=[(3, 0), 3, 3])
    plan = convplan.make_plan(desc, passes="fwd", algorithm="winograd")
    assert "would be kept, but for this plan" in convplan.explain(desc, passes="fwd", plan=plan)
    with pytest.raises(convplan.DescriptorError, match="not local"):
        convplan.make_plan(desc, passes="fwd", plan=plan, algorithm="local")
    assert all(each.knobs("fwd").get("tile_outputs", (1,))[0] == 1 for each in convplan.candidates(desc, "fwd"))
