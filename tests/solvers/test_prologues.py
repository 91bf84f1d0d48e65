"""A convolution that scales, shifts and activates its input gives what it gives on an input that has had that done."""

import numpy as np
import pytest
from effort import examples
from geometries import geometries, layouts
from harness import offers, pass_planner, run, small_integers, some_knobs
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import contract

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets.cpu import host_target
from convplan.problem.prologue import ConvWithPrologue, Prologue

ACTIVATIONS = {
    ("relu",): lambda x: np.maximum(x, 0),
    ("leaky_relu", 0.25): lambda x: np.where(x < 0, x / 4, x),
    ("clamp", -1.0, 2.0): lambda x: np.clip(x, -1, 2),
}


@st.composite
def layers(draw):
    shapes = draw(geometries(ranks=(1, 2, 2, 3)))
    images, channels, *pixels = shapes["input_shape"]
    operands = ("input_scale", "input_bias")[: draw(st.sampled_from([0, 1, 2, 2]))]
    activation = draw(st.sampled_from(list(ACTIVATIONS)))
    prologue = Prologue(operands, (draw(st.sampled_from([1, images])), channels), (activation,))
    return ConvWithPrologue(prologue=prologue, **shapes, **draw(layouts(len(pixels)))), ConvDescriptor(**shapes)


@pytest.mark.parametrize("solver", ["", "sparse", "winograd"])
@examples(6, times=38)
@given(layers(), st.integers(0, 999))
def test_any_plan(solver, both, seed):
    desc, bare = both
    planner = pass_planner(desc, "fwd", host_target(), 2, "auto", False, 0.1)
    assume(offers(planner, solver))
    plan = convplan.Plan({"fwd": some_knobs(planner, np.random.default_rng(seed), solver)})
    data = small_integers(desc, "fwd", seed)
    with convplan.create_layer(desc, passes="fwd", plan=plan) as layer:
        found = run(layer, "fwd", data, at_end=seed % 2 == 0)["output"]
    scale, bias = data.get("input_scale", np.ones(1)), data.get("input_bias", np.zeros(1))
    activated = ACTIVATIONS[desc.prologue.activations[0]](data["input"].T * scale.T + bias.T).T
    wanted = contract(bare, "fwd", activated, data["filter"])
    assert np.linalg.norm(found - wanted) <= 1e-5 * max(np.linalg.norm(wanted), 1)
