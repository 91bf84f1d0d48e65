"""The solvers that divide a layer with few results among many threads."""

import dataclasses

import numpy as np
import pytest
from effort import either
from harness import check_exact, pass_planner, relative_error, some_knobs

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets.cpu import host_target

SPLIT = [
    ConvDescriptor((1, 384, 7, 5), (40, 384, 1, 1), bias=True, post_ops=["add", "relu"]),
    ConvDescriptor((3, 96, 6, 7), (24, 96, 3, 3), stride=2, padding=1, accumulate=True, output_layout="channels_first"),
    ConvDescriptor((2, 64, 19), (70, 64, 5), padding=2, padding_mode="reflect", input_layout="NWC", stats="max"),
    ConvDescriptor((1, 512, 5, 5), (48, 512, 1, 1), dtype="bfloat16", output_halo=1),
    ConvDescriptor((9, 1024), (100, 1024)),
]


@pytest.mark.parametrize("seed", range(either(1, 20)))
@pytest.mark.parametrize("desc", SPLIT, ids=str)
def test_sums_in_parts(desc, seed):
    rng, skips = np.random.default_rng(seed), desc.dtype == "float32" and (seed // 2 + SPLIT.index(desc)) % 2
    solver, density = ("split_sparse", 0.05) if skips else ("split_gather", None)
    planner = pass_planner(desc, "fwd", host_target(), 16, "auto", seed % 2 == 0, density)
    plan = convplan.Plan({"fwd": some_knobs(planner, rng, solver)})
    check_exact(desc, "fwd", seed, plan=plan, threads=16, input_density=density, constant_filter=seed % 2 == 0)


STAGED = [
    (ConvDescriptor((3, 40, 11, 13), (72, 40, 3, 3), padding=1), "fwd"),
    (ConvDescriptor((2, 64, 17, 12), (48, 32, 5, 5), stride=2, padding=2, groups=2), "bwd"),
    (ConvDescriptor((1, 48, 90), (80, 48, 7), dilation=2, input_layout="channels_first"), "fwd"),
]


@pytest.mark.parametrize("seed", range(either(1, 20)))
@pytest.mark.parametrize("desc, pass_name", STAGED, ids=str)
def test_winograd_in_stages(desc, pass_name, seed):
    """Whole numbers in the filter send everything to the direct kernel, and other numbers nothing."""
    planner = pass_planner(desc, pass_name, host_target(), 7, "auto", False)
    plan = convplan.Plan({pass_name: some_knobs(planner, np.random.default_rng(seed), "winograd_stages")})
    assert relative_error(desc, pass_name, plan=plan, threads=7) < 1e-5
    check_exact(desc, pass_name, seed, plan=plan, threads=7)


def test_a_nan_in_stages_reaches_only_its_windows():
    desc, rng = STAGED[0][0], np.random.default_rng(0)
    x, w = rng.standard_normal(desc.input_shape, "f"), rng.standard_normal(desc.filter_shape, "f")
    x[1, 3, 5, 5], x[2, :, :4], w[40, 20, 1, 1] = np.nan, 0, np.inf
    plain = dataclasses.replace(desc, input_layout="NCHW", output_layout="NCHW", filter_layout="KCRS")
    plan = convplan.Plan({"fwd": some_knobs(pass_planner(plain, "fwd", host_target(), 7), rng, "winograd_stages")})
    got, wanted = (
        convplan.conv(x, w, padding=1, threads=7, plan=plan),
        convplan.conv(x, w, padding=1, algorithm="direct"),
    )
    np.testing.assert_allclose(got, wanted, atol=1e-3)


def test_a_filter_that_all_threads_read_is_fetched_by_all_and_no_further():
    desc = ConvDescriptor((1, 250, 30, 30), (70, 250, 1, 1), filter_layout="KCRS16c16k")
    options = {"threads": 8, "constant_filter": True}
    plan = convplan.make_plan(desc, passes="fwd", **options).replace("fwd", prefetch=True)
    assert "fetch_filter" in convplan.create_layer(desc, passes="fwd", plan=plan, **options).source("fwd")
    check_exact(desc, "fwd", plan=plan, **options)  # the filter ends at a page that cannot be read
