"""`precision="high"`: float32 products on scaled 16-bit integers."""

import dataclasses

import numpy as np
import pytest
from effort import either
from geometries import descriptors, geometries
from harness import offers, pass_planner, relative_error, run, small_integers, some_knobs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import WRITES, expected

import convplan
from convplan import ConvDescriptor, DescriptorError, Plan, workbench
from convplan.codegen.targets.atoms import word_atom
from convplan.codegen.targets.cpu import host_target, host_targets
from convplan.problem.conv_roles import allowed_passes

ISAS = [isa for isa in host_targets() if word_atom(host_target(isa))]
pytestmark = [
    pytest.mark.skipif(not ISAS, reason="this processor has no dot product of 16-bit integers"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
CASES = [("word_gather", "fwd"), ("word_gather", "bwd"), ("word_correlate", "upd"), ("word_winograd", "fwd")]
CASES.append(("word_winograd_correlate", "upd"))
each_solver = pytest.mark.parametrize("solver, pass_name", CASES)
SHAPES = geometries(ranks=(1, 1, 2, 2, 2, 3), channels=(16, 17, 33, 48, 70, 300), groups=(1, 1, 1, 2))
LAYER = ConvDescriptor((2, 48, 12, 12), (32, 48, 3, 3), padding=1)
SOURCES = {"fwd": "input", "bwd": "grad_output", "upd": "input"}
OTHERS = {"fwd": "filter", "bwd": "filter", "upd": "grad_output"}


def planner_for(desc, pass_name, isa=None, algorithm="auto", constant_filter=False):
    return pass_planner(desc, pass_name, host_target(isa), 2, algorithm, constant_filter, None, "high")


def normal(desc, pass_name):
    rng = np.random.default_rng(0)
    return {role: rng.standard_normal(each.shape, "f") for role, each in small_integers(desc, pass_name).items()}


def results(solver, pass_name, data, desc=LAYER):
    """Ours and the exact ones."""
    plan = Plan({pass_name: offers(planner_for(desc, pass_name), solver)[0].as_mapping()})
    layer = convplan.create_layer(desc, passes=pass_name, plan=plan, precision="high", threads=2)
    found = run(layer, pass_name, data)[WRITES[pass_name]]
    return found.astype("d"), expected(desc, pass_name, {k: v.astype("d") for k, v in data.items()})["value"]


def error(found, exact, axis=None):
    return np.sqrt(np.square(found - exact).sum(axis) / np.square(exact).sum(axis))


@pytest.mark.parametrize("solver", ["word_gather", "word_correlate", "word_winograd", "word_winograd_correlate"])
@settings(max_examples=either(18, 1500))
@given(data=st.data())
def test_any_plan_of_any_layer_is_within_the_tolerance(solver, data):
    desc = data.draw(descriptors(shapes=SHAPES))
    if "correlate" not in solver and data.draw(st.booleans()):
        desc = dataclasses.replace(desc, post_ops=["add", ("leaky_relu", 0.5)], accumulate=False, relu_mask=False)
    passes = [name for name in allowed_passes(desc) if (name == "upd") == ("correlate" in solver)]
    pass_name, isa = data.draw(st.sampled_from(passes)), data.draw(st.sampled_from(ISAS))
    options = {"algorithm": data.draw(st.sampled_from(["auto", "auto", "winograd"])), "isa": isa}
    options |= {
        "algorithm": options["algorithm"] if "winograd" in solver else "auto",
        "constant_filter": data.draw(st.booleans()),
    }
    planner = planner_for(desc, pass_name, **options)
    assume(not planner.solvers[solver].declines() and offers(planner, solver))
    plan = Plan({pass_name: some_knobs(planner, np.random.default_rng(data.draw(st.integers(0, 999))), solver)})
    assert relative_error(desc, pass_name, plan=plan, precision="high", threads=2, **options) < 1e-3, plan


@each_solver
@pytest.mark.parametrize("source, other", [(1e-37, 1e20), (1e-40, 1e30), (3e37, 1e-10), (1e20, 1e-37), (1e-5, 3e37)])
def test_any_magnitude_keeps_its_accuracy(solver, pass_name, source, other):
    data = normal(LAYER, pass_name)
    data[SOURCES[pass_name]] *= np.float32(source)
    data[OTHERS[pass_name]] *= np.float32(other)
    assert error(*results(solver, pass_name, data)) < 1e-3


@each_solver
@pytest.mark.parametrize("signs", [1, -1, [1, -1]])
def test_operands_that_point_the_same_way_do_not_overflow(solver, pass_name, signs):
    desc = ConvDescriptor((2, 256, 22, 22), (256, 256, 3, 3))
    data = {role: np.full_like(each, 0.7) for role, each in normal(desc, pass_name).items()}
    data[SOURCES[pass_name]] *= np.array(signs, "f").reshape(-1, 1, 1, 1)
    data["grad_output" if pass_name == "upd" else "filter"][0] *= 0.5
    assert error(*results(solver, pass_name, data, desc)) < 1e-3


@pytest.mark.parametrize("solver, pass_name", [case for case in CASES if case[1] != "upd"])
@pytest.mark.parametrize("source, weights", [(1e6, 1), (1e-6, 1e6), (1e-25, 1e25), (1e6, 1e-6), (1e30, 0)])
def test_one_channel_may_differ_from_the_others(solver, pass_name, source, weights):
    data = normal(LAYER, pass_name)
    data[SOURCES[pass_name]][:, 5] *= np.float32(source)
    data["filter"].swapaxes(0, pass_name == "fwd")[5] *= np.float32(weights)
    assert error(*results(solver, pass_name, data)) < 1e-3


@pytest.mark.parametrize("solver", ["word_gather", "word_winograd"])
def test_each_image_and_output_channel_has_its_own_scale(solver):
    data = normal(LAYER, "fwd")
    data["input"][1] *= np.float32(1e-12)
    data["filter"][::2] *= np.float32(1e-9)
    assert error(*results(solver, "fwd", data), axis=(2, 3)).max() < 1e-3


@pytest.mark.parametrize("solver", ["word_correlate", "word_winograd_correlate"])
def test_each_channel_of_a_filter_gradient_has_its_own_scale(solver):
    data = normal(LAYER, "upd")
    data["input"][:, ::3] *= np.float32(1e-20)
    data["grad_output"][:, ::2] *= np.float32(1e12)
    found, exact = results(solver, "upd", data)
    assert error(found[::2, ::3], exact[::2, ::3]) < 1e-3 and error(found[1::2, ::3], exact[1::2, ::3]) < 1e-3


def test_each_result_keeps_the_stated_bound():
    rng, data = np.random.default_rng(1), normal(LAYER, "fwd")
    for each in (data["input"], data["filter"]):
        each *= np.exp(4 * rng.standard_normal(each.shape, "f"))
    balance = np.sqrt(np.square(data["filter"].astype("d")).mean((0, 2, 3), keepdims=True))
    norms = {"input": data["input"] * balance, "filter": data["filter"] / balance}
    norms = {role: np.linalg.norm(each, axis=1, keepdims=True) for role, each in norms.items()}
    bound = expected(
        ConvDescriptor(norms["input"].shape, norms["filter"].shape, padding=1, dtype="float64"),
        "fwd",
        norms | {"output": np.zeros(LAYER.output_shape)},
    )
    found, exact = results("word_gather", "fwd", data)
    assert (abs(found - exact) <= 5e-4 * bound["value"]).all()


@each_solver
def test_zeros_give_zeros(solver, pass_name):
    data = normal(LAYER, pass_name)
    data[SOURCES[pass_name]][(..., slice(7)) if pass_name != "upd" else (slice(None), slice(20))] = 0
    found, exact = results(solver, pass_name, data)
    assert (exact == 0).any() and not found[exact == 0].any() and error(found, exact) < 1e-3


@each_solver
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("roles", [SOURCES, OTHERS], ids=["source", "other"])
def test_what_is_not_finite_reaches_the_same_results(solver, pass_name, value, roles):
    desc = ConvDescriptor((2, 48, 12, 12), (32, 48, 3, 3), padding=2 * (pass_name == "bwd"))
    data = normal(desc, pass_name)
    operand = data[roles[pass_name]]
    operand[1, 5, operand.shape[2] // 2, operand.shape[3] // 2] = value
    found, _ = results(solver, pass_name, data, desc)
    exact = run(convplan.create_layer(desc, passes=pass_name, algorithm="direct"), pass_name, data)[WRITES[pass_name]]
    is_finite = np.isfinite(exact)
    assert np.array_equal(np.isfinite(found), is_finite) and error(found[is_finite], exact[is_finite]) < 1e-3


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
def test_a_lower_precision_only_permits(pass_name):
    def solver(text, **keywords):
        plan = convplan.make_plan(ConvDescriptor.parse(text), passes=pass_name, target="avx512", **keywords)
        return plan.knobs(pass_name)["solver"]

    assert solver("mb8ic256ih28oc256kh1", precision="high").startswith("word")
    assert not solver("mb8ic256ih28oc256kh1").startswith("word")
    assert solver("mb8ic3ih224oc8kh3", precision="high") == solver("mb8ic3ih224oc8kh3")


def test_a_plan_for_integers_needs_the_precision_that_allows_it():
    plan = convplan.make_plan(desc := ConvDescriptor.parse("mb8ic256ih28oc256kh1"), passes="fwd", precision="high")
    with pytest.raises(DescriptorError, match="precision is 'highest'"):
        convplan.create_layer(desc, passes="fwd", plan=plan)
    with pytest.raises(DescriptorError, match=r"precision='low'.*highest, high, medium"):
        convplan.create_layer(desc, precision="low")


def test_the_tuner_takes_plans_that_round_differently_as_equal():
    desc = ConvDescriptor.parse("mb1ic512iw4001oc512kw3sw2")
    plans = [{"solver": "word_winograd", "tile_outputs": (size,)} for size in (3, 4, 6)]
    trials = workbench.measure(desc, plans, "fwd", precision="high", constant_filter=True)
    assert [trial.error for trial in trials] == [None] * 3 and trials[0].precision == "high"
