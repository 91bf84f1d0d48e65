"""Under "auto", Winograd's algorithm is safe for any data: what it cannot take goes to a direct kernel."""

import dataclasses

import numpy as np
import pytest
from effort import examples
from geometries import descriptors, geometries
from harness import check_exact, pass_planner, run, small_integers, some_knobs
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import WRITES, contract

import convplan
from convplan.codegen.cpu.target import host_target

SHAPES = geometries(taps=(3, 3, 3, 2, 1, 4, 5, 7, 11), strides=(1, 1, 1, 2, 3), ranks=(1, 2, 2, 2, 3), groups=(1, 1, 2))
OPERANDS = {"fwd": ("input", "filter"), "bwd": ("grad_output", "filter"), "upd": ("input", "grad_output")}
SCALES = (1e-30, 1e-5, 1.0, 300.0, 1e7, 1e20, 3e38)


def screened_plan(desc, pass_name, rng):
    """Any Winograd plan, for a layer that is made with the default algorithm."""
    try:
        planner = pass_planner(desc, pass_name, host_target(), 2, "winograd", False)
        plan = convplan.Plan({pass_name: some_knobs(planner, rng)})
        return convplan.make_plan(desc, passes=pass_name, plan=plan, threads=2)
    except convplan.UnsupportedError:
        assume(False)


def sums(desc, pass_name, source, other):
    given = dict(zip(OPERANDS[pass_name], (source.astype("d"), other.astype("d")), strict=True))
    return contract(desc, pass_name, *(given.get(role) for role in ("input", "filter", "grad_output")))


def result_of(layer, pass_name, source, other):
    data = small_integers(layer.descriptor, pass_name)
    data |= {
        role: each.astype(data[role].dtype) for role, each in zip(OPERANDS[pass_name], (source, other), strict=True)
    }
    return run(layer, pass_name, data)[WRITES[pass_name]].astype("d")


def noise(desc, pass_name, rng):
    data = small_integers(desc, pass_name)
    return [rng.uniform(-1, 1, data[role].shape).astype("f") for role in OPERANDS[pass_name]]


def patches(shape, rng):
    """A few boxes of pixels: single ones, corners, edges and large regions."""
    marked = np.zeros(shape, bool)
    for _ in range(rng.integers(1, 4)):
        starts = [rng.choice([0, size - 1, rng.integers(size)]) for size in shape[2:]]
        lengths = [rng.choice([1, 1, 2, size]) for size in shape[2:]]
        box = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        marked[(rng.integers(shape[0]), slice(None), *box)] = True
    return marked


def assert_within_bound(layer, pass_name, scales, source, other):
    """`source` is at most `scales` in magnitude, which takes few values. The norm is the Euclidean one."""
    desc, ones = layer.descriptor, np.ones(other.shape)
    largest = 0.0
    for scale in np.unique(scales):
        largest = np.where(sums(desc, pass_name, scales == scale, ones) > 0, scale, largest)
    if pass_name == "upd":
        axis = desc.transposed
        norm = np.sqrt(np.square(other, dtype="d").sum((0, *range(2, other.ndim))))
        norm = norm.reshape(desc.groups, 1, -1).repeat(len(largest) // desc.groups, 1) if axis else norm
        norm = norm.reshape(len(largest), -1, *[1] * (other.ndim - 2))
    else:
        norm = np.sqrt(sums(desc, pass_name, np.ones(source.shape), np.square(other, dtype="d")).max())
    error = abs(result_of(layer, pass_name, source, other) - sums(desc, pass_name, source, other))
    assert (error <= 1e-3 * largest * norm).all(), f"{desc} with {layer.plan}"


def assert_same_reach(layer, pass_name, source, other):
    """NaN and infinity reach just the results that multiply one, and leave the others accurate."""
    desc, bad = layer.descriptor, (~np.isfinite(source), ~np.isfinite(other))
    reached = sums(desc, pass_name, bad[0], np.ones(other.shape)) + sums(desc, pass_name, np.ones(source.shape), bad[1])
    want = sums(desc, pass_name, np.where(bad[0], 0, source), np.where(bad[1], 0, other))
    got = result_of(layer, pass_name, source, other)
    np.testing.assert_array_equal(np.isfinite(got), reached == 0, f"{desc} with {layer.plan}")
    np.testing.assert_allclose(got[reached == 0], want[reached == 0], rtol=0, atol=1e-4 * max(abs(want).max(), 1))


@pytest.mark.parametrize("pass_name", OPERANDS)
@examples(25)
@given(descriptors(shapes=SHAPES), st.integers(0, 999))
def test_any_plan_on_any_data(pass_name, desc, seed):
    desc = dataclasses.replace(desc, bias=False, accumulate=False, relu_mask=False)
    rng = np.random.default_rng(seed)
    plan = screened_plan(desc, pass_name, rng)
    with convplan.create_layer(desc, passes=pass_name, plan=plan, constant_filter=seed % 3 == 0) as layer:
        source, other = noise(desc, pass_name, rng)
        other *= 2**-12  # so that the largest true sums are finite
        for ground, patch in [(0.0, 1.0), (1.0, 0.0), *rng.choice(SCALES, (4, 2))]:
            scales = np.where(patches(source.shape, rng), patch, ground)
            assert_within_bound(layer, pass_name, scales, (source * scales).astype("f"), other)
        for which in (0, 1):
            operands = noise(desc, pass_name, rng)
            spoilt = operands[which].reshape(-1)
            spoilt[rng.choice([0, spoilt.size - 1, *rng.integers(spoilt.size, size=2)], 2)] = np.nan, -np.inf
            assert_same_reach(layer, pass_name, *operands)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd"])
@examples(20)
@given(descriptors(typed=True, shapes=SHAPES, dtypes=["float32", "float64", "bfloat16"]), st.integers(0, 999))
def test_a_filter_of_whole_numbers_is_exact(pass_name, desc, seed):
    plan = screened_plan(desc, pass_name, np.random.default_rng(seed))
    check_exact(desc, pass_name, seed, plan=plan, constant_filter=seed % 3 == 0)
