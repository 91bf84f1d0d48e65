"""Each solver's kernel is right at every size in its range, the smallest included, against guard pages."""

import dataclasses

import companion_harness
import companion_reference
import graphs
import numpy as np
import pytest
from effort import either, examples
from geometries import cases, descriptors, geometries
from harness import assert_exact, offers, pass_planner, run, small_integers, solvers_on, some_knobs
from hypothesis import given
from hypothesis import strategies as st
from ranges import at_many_sizes, over_range
from reference import WRITES, expected

import convplan
from convplan import ConvDescriptor, Size
from convplan.codegen.ir.sizes import Sizes, ranges_in
from convplan.codegen.targets.cpu import host_target

PASSES = ("fwd", "bwd", "upd")
SEEDS = st.integers(0, 999)


def tolerance_of(solver):
    return 1e-3 if solver.startswith("word") else 2e-5 * ("winograd" in solver)


def precision_of(solver):
    return "high" if solver.startswith("word") else "highest"


def check_exact(desc, pass_name, rng, **options):
    with convplan.create_layer(desc, passes=pass_name, **options) as layer:
        for number, fixed in enumerate(at_many_sizes(layer, rng)):
            data = small_integers(fixed, pass_name, number)
            if "input_density" in options and "input" in data:
                data["input"] *= rng.random(data["input"].shape) < (0.1, 1)[number % 3 == 2]
            got = run(layer, pass_name, data, at_end=number % 2 == 0)
            if tolerance := tolerance_of(layer.plan.knobs(pass_name)["solver"]):
                want = expected(fixed, pass_name, data)["value"]
                error = np.linalg.norm(got[WRITES[pass_name]] - want)
                assert error <= tolerance * max(np.linalg.norm(want), 30), f"{fixed} with {layer.plan}"
            else:
                assert_exact(fixed, pass_name, data, got, layer.plan)


def plan_of(desc, pass_name, rng, solver="", algorithm="auto", density=None):
    threads = 16 if solver.startswith("split") else 3
    planner = pass_planner(desc, pass_name, host_target(), threads, algorithm, False, density, precision_of(solver))
    return convplan.Plan({pass_name: some_knobs(planner, rng, solver)}) if offers(planner, solver) else None


@examples(12, times=91)
@given(cases())
def test_heuristic_plans_in_every_type(case):
    desc, pass_name, seed = case
    rng = np.random.default_rng(seed)
    options = {"algorithm": "direct", "threads": 1 + seed % 3, "constant_filter": seed % 4 == 0}
    check_exact(over_range(desc, rng), pass_name, rng, **options)


@pytest.mark.parametrize("pass_name", PASSES)
@examples(6, times=109)
@given(descriptors(), SEEDS)
def test_any_valid_direct_plan(pass_name, desc, seed):
    rng = np.random.default_rng(seed)
    desc = over_range(desc, rng)
    check_exact(desc, pass_name, rng, threads=3, plan=plan_of(desc, pass_name, rng, algorithm="direct"))


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("solver", ["winograd", "sparse"])
@examples(3, times=97)
@given(descriptors(shapes=geometries(taps=(3, 3, 2, 5, 7), ranks=(1, 2, 2, 3), channels=(16, 17, 48))), SEEDS)
def test_any_plan_that_saves_products(solver, pass_name, desc, seed):
    rng = np.random.default_rng(seed)
    desc = over_range(desc, rng)
    plan = plan_of(desc, pass_name, rng, solver, density=0.05)
    check_exact(desc, pass_name, rng, threads=3, plan=plan, input_density=0.05)


HEIGHT, WIDTH = Size("height", 1, 23, typical=9), Size("width", 1, 70, typical=33)
PLAIN = {"input_layout": "channels_first", "output_layout": "channels_first", "filter_layout": "channels_first"}
FOURS = Size("length", 4, 200, typical=64, multiple_of=4)
# For each solver, a layer and a pass that it takes.
SUITED = [
    ("gather", "bwd", ConvDescriptor((2, 8, HEIGHT, WIDTH), (8, 8, 3, 5), stride=(2, 3), padding="same")),
    ("gather", "fwd", ConvDescriptor((2, 8, HEIGHT, WIDTH), (8, 8, 3, 5), stride=(2, 3), padding="same")),
    ("gather", "fwd", ConvDescriptor((HEIGHT, 40), (24, 40))),
    ("correlate", "upd", ConvDescriptor((2, 8, HEIGHT, WIDTH), (8, 8, 3, 5), stride=(2, 3), padding="same")),
    ("pixel_gather", "fwd", ConvDescriptor((2, 3, HEIGHT, WIDTH), (2, 3, 3, 3), padding=1, **PLAIN)),
    ("pixel_gather", "bwd", ConvDescriptor((2, 3, HEIGHT, WIDTH), (2, 3, 3, 3), stride=2, padding=1, **PLAIN)),
    ("pixel_correlate", "upd", ConvDescriptor((2, 3, HEIGHT, WIDTH), (2, 3, 3, 3), padding=1, bias=True, **PLAIN)),
    ("plane_gather", "fwd", ConvDescriptor((2, 20, HEIGHT, WIDTH), (30, 20, 1, 1), bias=True, **PLAIN)),
    ("plane_gather", "fwd", ConvDescriptor((1, 20, WIDTH), (30, 20, 5), stride=2, padding=2, **PLAIN)),
    ("plane_gather", "fwd", ConvDescriptor((1, 20, WIDTH + 4), (30, 20, 5), **PLAIN)),
    ("patch_gather", "fwd", ConvDescriptor((2, 3, FOURS), (20, 3, 4), stride=4, **PLAIN)),
    ("patch_correlate", "upd", ConvDescriptor((2, 3, FOURS), (20, 3, 4), stride=4, **PLAIN)),
    ("overlap_gather", "fwd", ConvDescriptor((HEIGHT, 20, WIDTH), (20, 1, 32), stride=8, transposed=True, **PLAIN)),
    ("winograd_gather", "fwd", ConvDescriptor((HEIGHT, 16, WIDTH), (16, 16, 11), dilation=3, padding=15, **PLAIN)),
    ("winograd_stages", "fwd", ConvDescriptor((2, 32, HEIGHT, WIDTH), (48, 32, 3, 3), padding=1)),
    ("split_gather", "fwd", ConvDescriptor((HEIGHT, 96, WIDTH), (40, 96, 5), padding=2)),
    ("split_sparse", "fwd", ConvDescriptor((1, 384, HEIGHT, WIDTH), (64, 384, 1, 1))),
    ("winograd_correlate", "upd", ConvDescriptor((2, 16, HEIGHT, WIDTH), (16, 16, 3, 3), padding=1, **PLAIN)),
    ("sparse_gather", "fwd", ConvDescriptor((1, 64, HEIGHT, WIDTH), (64, 64, 1, 1))),
    ("sparse_correlate", "upd", ConvDescriptor((1, 64, HEIGHT, WIDTH), (64, 64, 1, 1))),
    ("sparse_survivors", "bwd", ConvDescriptor((1, 64, HEIGHT, WIDTH), (128, 64, 1, 1), relu_mask=True)),
    ("word_gather", "fwd", ConvDescriptor((2, 40, HEIGHT, WIDTH), (24, 40, 3, 3), stride=2, padding="same", **PLAIN)),
    ("word_gather", "bwd", ConvDescriptor((HEIGHT, 32, WIDTH), (48, 32, 1))),
    ("word_correlate", "upd", ConvDescriptor((2, 16, HEIGHT, WIDTH), (32, 16, 3, 3), padding=1)),
    ("word_winograd_correlate", "upd", ConvDescriptor((2, 32, HEIGHT, WIDTH), (16, 32, 3, 3), padding=1)),
    ("word_winograd", "fwd", ConvDescriptor((2, 32, HEIGHT, WIDTH), (16, 32, 3, 3), padding=1)),
]


@pytest.mark.parametrize("solver, pass_name, desc", SUITED)
@pytest.mark.parametrize("seed", range(either(1, 2)))
def test_each_solver(solver, pass_name, desc, seed):
    rng = np.random.default_rng(seed)
    plan = plan_of(desc, pass_name, rng, solver, density=0.05)
    assert plan.knobs(pass_name)["solver"] == solver
    check_exact(desc, pass_name, rng, threads=3, plan=plan, input_density=0.05, precision=precision_of(solver))


@pytest.mark.parametrize("solver, pass_name, desc", SUITED)
def test_each_solver_near_the_bottom_of_a_huge_range(solver, pass_name, desc):
    """Bounds multiply, and one that is a large power of two would wrap to zero."""
    rng, sizes = np.random.default_rng(0), {each.name: each for each in ranges_in(desc)}
    huge = {name: Size(name, 4, 2**18, typical=8, multiple_of=each.multiple_of) for name, each in sizes.items()}
    desc = dataclasses.replace(desc, input_shape=eval(str(desc.input_shape), huge), padding=Sizes().fixed(desc.padding))
    plan = plan_of(desc, pass_name, rng, solver, density=0.05)
    ranged = convplan.create_layer(
        desc, passes=pass_name, plan=plan, threads=3, input_density=0.05, precision=precision_of(solver)
    )
    ranged.resize(**dict.fromkeys(sizes, 32))
    fixed = convplan.create_layer(Sizes(ranged.sizes).fixed(desc), passes=pass_name, algorithm="direct")
    data = {role: rng.integers(-2, 3, ranged.shape(role)) for role in ranged.roles}
    found, tolerance = graphs.run(ranged, data), 2e-3 if solver.startswith("word") else 1e-5
    for role, wanted in graphs.run(fixed, data).items():
        np.testing.assert_allclose(found[role], wanted, atol=tolerance * abs(wanted).max())


def test_every_solver_has_a_case():
    need_other_processors = {"byte_gather", "amx_gather", "amx_correlate"}  # tests/codegen/test_isas.py has those
    need_other_processors |= {"bfloat16_gather", "bfloat16_correlate"}
    names = {solver.name for solver in solvers_on(host_target())}
    assert names - need_other_processors == {solver for solver, *_ in SUITED}


def check_companion(desc, rng, **options):
    with convplan.create_layer(desc, **options) as layer:
        for number, fixed in enumerate(at_many_sizes(layer, rng, count=3)):
            data = companion_harness.operands(fixed, number)
            got = companion_harness.results(layer, data, apart=number % 2)
            wanted = companion_reference.expected(fixed, data)
            companion_harness.assert_close(fixed, got, wanted, f"{fixed} with {layer.plan}")


@pytest.mark.parametrize("kind", companion_harness.KINDS)
@examples(3, times=72)
@given(st.data(), SEEDS)
def test_companions(kind, data, seed):
    rng = np.random.default_rng(seed)
    desc = over_range(data.draw(companion_harness.descriptors(kind)), rng)
    check_companion(desc, rng, threads=3, plan=companion_harness.some_plan(desc, rng) if seed % 2 else None)


@pytest.mark.parametrize("kind", ["max", "average"])
@pytest.mark.parametrize("kernel", [(HEIGHT, WIDTH), (1, WIDTH), (HEIGHT, 1)])
def test_a_pool_over_whole_axes(kind, kernel):
    check_companion(convplan.PoolDescriptor((2, 20, HEIGHT, WIDTH), kernel, kind=kind), np.random.default_rng(0))


@pytest.mark.parametrize("how", [{}, {"kind": "linear"}, {"kind": "linear", "align_corners": True}])
def test_resizing_between_unrelated_sizes(how):
    check_companion(convplan.ResizeDescriptor((1, 20, HEIGHT), [WIDTH], **how), np.random.default_rng(0))
