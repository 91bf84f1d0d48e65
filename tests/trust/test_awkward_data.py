"""Any plan of the default algorithm keeps zeros, outliers and NaN within their own windows."""

import dataclasses

import numpy as np
import pytest
from awkward import KINDS, awkward
from effort import PASSES, examples
from geometries import descriptors
from harness import pass_planner, run, small_integers, some_knobs
from hypothesis import given
from hypothesis import strategies as st
from reference import WRITES, expected

import convplan
from convplan.codegen.targets.cpu import host_target


@pytest.mark.parametrize("pass_name", PASSES)
@examples(4, times=500)
@given(descriptors(), st.integers(0, 10**6))
def test_any_plan(pass_name, desc, seed):
    desc, rng = dataclasses.replace(desc, bias=False, accumulate=False, relu_mask=False), np.random.default_rng(seed)
    options = {"threads": 1 + seed % 3, "algorithm": "auto", "constant_filter": seed % 4 == 0}
    options["input_density"] = 0.1 if seed % 5 == 0 else None
    plan = convplan.Plan({pass_name: some_knobs(pass_planner(desc, pass_name, host_target(), *options.values()), rng)})
    layer = convplan.create_layer(desc, passes=pass_name, plan=plan, **options)
    shapes = {role: each.shape for role, each in small_integers(desc, pass_name).items()}
    data = {role: rng.uniform(-1, 1, shape).astype("f") for role, shape in shapes.items()}
    ones = {role: np.ones(shape, "f") for role, shape in shapes.items()}
    source = "grad_output" if pass_name == "bwd" else "input"

    def sums(others, values):
        return expected(desc, pass_name, others | {source: values})["value"]

    for kind in KINDS:
        values = awkward(data[source], kind, rng)
        found = run(layer, pass_name, data | {source: values})[WRITES[pass_name]]
        is_reached, finite = sums(ones, np.isnan(values)) > 0, np.nan_to_num(values)
        np.testing.assert_array_equal(np.isnan(found), is_reached, f"{desc} with {plan}")
        # The sum of a window's magnitudes is at least its largest, and zero for a window of zeros.
        is_close = abs(found - sums(data, finite)) <= 1e-3 * sums(ones, abs(finite))
        assert (is_close | is_reached).all(), f"{kind} in {desc} with {plan}"
