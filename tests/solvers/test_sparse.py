"""The solvers that skip zeros are right for any data, whatever they were told of it."""

import dataclasses
import json

import numpy as np
import pytest
import qemu
from effort import examples
from geometries import descriptors, geometries
from harness import (
    assert_exact,
    check_exact,
    logical,
    offers,
    pass_planner,
    relative_error,
    run,
    small_integers,
    some_knobs,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import WRITES

import convplan
from convplan import ConvDescriptor, DescriptorError
from convplan.codegen.targets.cpu import described_cpu, host_target, host_targets
from convplan.planning import tuning_file
from convplan.problem.conv_roles import allowed_passes
from convplan.solvers.sparse.skipping import SkipKnobs

SOLVERS = {"fwd": "sparse_gather", "bwd": "sparse_survivors", "upd": "sparse_correlate"}
OTHER_FACTORS = {"fwd": "filter", "upd": "grad_output"}
SHAPES = geometries(channels=(1, 5, 16, 33, 64, 80, 128), groups=(1, 1, 1, 2), ranks=(1, 2, 2, 3))
BOTTLENECK = ConvDescriptor.parse("mb2ic256ih14oc256kh1", relu_mask=True)


def sparse_knobs(planner, rng):
    """Any valid knobs of the pass's sparse solver, or None if it takes none of several dense plans."""
    for _ in range(6):
        knobs = some_knobs(planner, rng, "correlate" if planner.pass_name == "upd" else "gather")
        knobs |= {"solver": SOLVERS[planner.pass_name], "dense_above": int(rng.choice([100, 100, 40]))}
        if planner.pass_name == "bwd":
            options = [{"held_vectors": int(rng.integers(1, 10))}]
        else:
            panel = {"panel_steps": int(rng.choice([1, 7, 16, 48, 64])), "panel_prefetch": bool(rng.integers(2))}
            panel["joined_rows"] = int(rng.integers(1, 3))
            options = [panel | {"joined_columns": joined} for joined in (int(rng.integers(2, 6)), 2, 1)]
        for option in options:
            try:
                return planner.checked(knobs | option).as_mapping()
            except DescriptorError:
                pass
    return None


@pytest.mark.parametrize("seed", range(8))
def test_long_post_ops_finish_several_vectors_at_once_and_each_only_once(seed):
    rng, fused = np.random.default_rng(seed), {"bias": True, "accumulate": True, "post_ops": ["add", "silu"]}
    desc = ConvDescriptor((1, 20, 5, 7), (int(rng.choice([8, 21, 48, 80])), 20, 1, 1), **fused)
    planner = pass_planner(desc, "fwd", host_target(), 2, "auto", False, 0.3)
    for knobs in filter(None, [sparse_knobs(planner, rng), some_knobs(planner, rng, "gather")]):
        assert relative_error(desc, "fwd", plan=convplan.Plan({"fwd": knobs})) < 1e-6


def test_a_last_block_of_fewer_channels_is_marked_where_the_blocks_are_unrolled():
    desc = ConvDescriptor((1, 40, 7, 7), (240, 40, 1, 1), input_layout="NHWC")
    plans = convplan.candidates(desc, "fwd", passes="fwd", input_density=0.1)
    plan = next(plan for plan in plans if plan.knobs("fwd")["solver"] == "sparse_gather")
    check_exact(desc, "fwd", plan=plan)


def patchy(desc, pass_name, seed):
    """Data whose input is dense in some images and stretches, and sparse or empty in others."""
    data, rng = small_integers(desc, pass_name, seed), np.random.default_rng(seed)
    shape = desc.input_shape
    density = rng.choice([0, 0.1, 0.5, 0.5, 1], (shape[0], 1, shape[2], *[1] * (len(shape) - 3)))
    data["input"][rng.random(shape) >= density] = 0
    return data


def check(desc, pass_name, seed, isa):
    options = {"threads": 2, "algorithm": "auto", "constant_filter": seed % 3 == 0}
    knobs = sparse_knobs(
        pass_planner(desc, pass_name, host_target(isa), *options.values()), np.random.default_rng(seed)
    )
    assume(knobs)
    plan, data = convplan.Plan({pass_name: knobs}), patchy(desc, pass_name, seed)
    with convplan.create_layer(desc, passes=pass_name, isa=isa, plan=plan, **options) as layer:
        assert_exact(desc, pass_name, data, run(layer, pass_name, data, at_end=seed % 2 == 0), plan)


@pytest.mark.parametrize("pass_name", ["fwd", "upd"])
@examples(17, times=27)
@given(data=st.data(), seed=st.integers(0, 999), isa=st.sampled_from(list(host_targets())))
def test_any_layer(pass_name, data, seed, isa):
    fused = pass_name == "fwd" and seed % 2 == 1
    desc = data.draw(descriptors(typed=seed % 4 < 3 or fused, fused=fused, shapes=SHAPES))
    assume(pass_name in allowed_passes(desc))
    check(desc, pass_name, seed, isa)


@examples(14, times=27)
@given(
    descriptors(typed=True, shapes=SHAPES, dtypes=("float32", "float32", "float64", "float16")),
    st.integers(0, 999),
    st.sampled_from(list(host_targets())),
)
def test_any_pointwise_layer_under_a_mask(desc, seed, isa):
    ones = (1,) * len(desc.stride)
    geometry = {"stride": 1, "padding": 0, "output_padding": 0, "padding_mode": "zeros"}
    check(
        dataclasses.replace(desc, filter_shape=desc.filter_shape[:2] + ones, relu_mask=True, **geometry),
        "bwd",
        seed,
        isa,
    )


@pytest.mark.parametrize("pass_name", SOLVERS)
def test_on_arm(pass_name):
    desc = ConvDescriptor.parse(
        "mb2ic40ih6oc72kh1" if pass_name == "bwd" else "mb2ic40ih6oc72kh3sh2ph1", relu_mask=True
    )
    planner = pass_planner(desc, pass_name, described_cpu("neon", "aarch64-unknown-linux-gnu"), 2, "auto", False)
    knobs, data = sparse_knobs(planner, np.random.default_rng(1)) | {"dense_above": 60}, patchy(desc, pass_name, 1)
    assert_exact(desc, pass_name, data, logical(qemu.run(planner, knobs, data, "cortex-a53"), str(knobs)), knobs)


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize("pass_name", SOLVERS)
def test_the_hint_decides_whether_zeros_are_skipped(target, pass_name):
    def solver(**keywords):
        return convplan.make_plan(BOTTLENECK, passes=pass_name, target=target, threads=2, **keywords).knobs(pass_name)[
            "solver"
        ]

    assert solver(input_density=0.1) == solver(input_density=0.1, algorithm="local") == SOLVERS[pass_name]
    assert solver() == solver(input_density=1) == solver(input_density=0.1, algorithm="direct") != SOLVERS[pass_name]


@pytest.mark.parametrize("pass_name", OTHER_FACTORS)
@examples(5, times=24)
@given(data=st.data(), seed=st.integers(0, 999), isa=st.sampled_from(list(host_targets())))
def test_a_zero_that_meets_a_nan_or_an_infinity_is_multiplied(pass_name, data, seed, isa):
    desc = data.draw(descriptors(typed=True, shapes=SHAPES, dtypes=("float32", "float32", "float64", "bfloat16")))
    options = {"threads": 2, "algorithm": "auto", "constant_filter": seed % 2 == 0}
    rng = np.random.default_rng(seed)
    knobs = sparse_knobs(pass_planner(desc, pass_name, host_target(isa), *options.values()), rng)
    assume(knobs)
    if pass_name == "fwd" and not knobs["pack_source"]:  # then only the dense kernel could multiply padding
        assume(knobs["skipped_axes"] == len(knobs["block"]) - 1 or not any(map(any, desc.padding)) + desc.transposed)
    values = patchy(desc, pass_name, seed)
    for wild in (np.nan, np.inf, -np.inf):
        values[OTHER_FACTORS[pass_name]].flat[rng.integers(values[OTHER_FACTORS[pass_name]].size)] = wild
    dense = {name: value for name, value in knobs.items() if name not in SkipKnobs.__annotations__}
    dense["solver"] = knobs["solver"].removeprefix("sparse_")
    got, want = (
        run(convplan.create_layer(desc, passes=pass_name, isa=isa, plan=plan, **options), pass_name, values)
        for plan in (convplan.Plan({pass_name: knobs}), convplan.Plan({pass_name: dense}))
    )
    np.testing.assert_array_equal(*(each[WRITES[pass_name]].astype("d") for each in (got, want)))


@pytest.mark.parametrize(("pass_name", "constant_filter"), [("fwd", False), ("fwd", True), ("upd", False)])
def test_only_finite_data_is_skipped_from_one_run_to_the_next(pass_name, constant_filter):
    desc, role = ConvDescriptor.parse("mb2ic128iw64oc128kw1"), OTHER_FACTORS[pass_name]
    layer = convplan.create_layer(desc, passes=pass_name, input_density=0.1, constant_filter=constant_filter)
    assert layer.plan.knobs(pass_name)["solver"] == SOLVERS[pass_name]
    data = small_integers(desc, pass_name)
    data["input"][:, 8:] = -0.0
    for value in (1, np.nan, 2, -np.inf):
        data[role].flat[-1] = value
        with np.errstate(invalid="ignore"):
            assert_exact(desc, pass_name, data, run(layer, pass_name, data), layer.plan)


@pytest.mark.parametrize("pass_name", OTHER_FACTORS)
def test_zeros_are_skipped_where_the_other_factor_is_finite(pass_name):
    """The two kernels add in different orders, so the last bits tell which one ran."""
    desc, rng = ConvDescriptor.parse("mb1ic256iw256oc64kw1"), np.random.default_rng(0)
    data = {role: rng.standard_normal(each.shape, "f") for role, each in small_integers(desc, pass_name).items()}
    data["input"] *= rng.random(desc.input_shape) < 0.2
    plan = convplan.make_plan(desc, passes=pass_name, input_density=0.1).replace(pass_name, panel_steps=16)
    layers = (
        convplan.create_layer(desc, passes=pass_name, plan=plan.replace(pass_name, dense_above=n)) for n in (0, 50)
    )
    dense, skipping = (run(layer, pass_name, data)[WRITES[pass_name]] for layer in layers)
    assert 0 < abs(dense - skipping).max() < 1e-4


@pytest.mark.parametrize("density", [0, -0.5, 1.01, float("nan"), "0.5", True, [0.5], 10**400])
def test_a_bad_density_is_refused(density):
    with pytest.raises(DescriptorError, match="input_density"):
        convplan.create_layer(BOTTLENECK, input_density=density)


def test_explain_says_why_zeros_are_skipped_or_not():
    assert "not sparse_gather: input_density is not given" in convplan.explain(BOTTLENECK, verbose=True)
    assert "not sparse_gather: too few products are zero" in convplan.explain(
        BOTTLENECK, input_density=0.99, verbose=True
    )
    assert "takes the dense tile instead" in convplan.explain(BOTTLENECK, input_density=np.float32(0.1))


def test_tuning_is_kept_apart_by_density_and_runs_on_such_data(monkeypatch):
    shares, bind = [], convplan.Layer.bind

    def recording(layer, **memory):
        shares.append(np.count_nonzero(memory["input"].numpy()) / np.prod(BOTTLENECK.input_shape))
        bind(layer, **memory)

    monkeypatch.setattr(convplan.Layer, "bind", recording)
    convplan.tune(BOTTLENECK, budget=0, passes="fwd", input_density=0.25, progress=False)
    assert shares == [pytest.approx(0.25, abs=0.02)]
    assert json.loads(tuning_file.path().read_text())["entries"][0]["problem"]["input_density"] == 0.25
    assert "saved tuning" in convplan.explain(BOTTLENECK, passes="fwd", input_density=0.25)
    assert "saved tuning" not in convplan.explain(BOTTLENECK, passes="fwd")


def test_a_zero_point_is_declined():
    desc = ConvDescriptor.parse("ic256ih14oc256kh1", dtype="uint8", zero_points="input")
    assert not offers(pass_planner(desc, "fwd", convplan.describe_target("avx512"), 1, "auto", False, 0.01), "sparse")


@pytest.mark.parametrize("pass_name", ["fwd", "upd"])
def test_three_channels_take_too_long_to_mark(pass_name):
    stem = ConvDescriptor.parse("mb16ic3ih224oc64kh7sh2ph3")
    plan = convplan.make_plan(stem, passes=pass_name, target="avx512", threads=2, input_density=0.5)
    assert plan.knobs(pass_name)["solver"] != SOLVERS[pass_name]
