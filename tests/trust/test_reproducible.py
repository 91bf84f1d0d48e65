"""reproducible=True: the same bits for any number of threads and, in fwd and bwd, for an image in any batch."""

import dataclasses

import companion_harness
import graphs
import harness
import numpy as np
import pytest
from effort import either, examples
from geometries import cases
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import RandomGraph

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets.cpu import host_target
from convplan.memory.device import HOST
from convplan.planning.layer_planner import planner_for
from convplan.planning.planner import _StandardPlanner
from convplan.tuning.trials import trial_layer

THREADS = (1, 2, 7, 32)
PER_IMAGE = ("input", "output", "residual", "grad_input", "grad_output", "grad_residual", "key", "value")
FIRST = {"input_layout": "channels_first", "output_layout": "channels_first"}


def awkward(desc, pass_name, seed):
    """Data on which the order of a sum shows. It has outliers and zeros, which steer the screens and the skipping."""
    rng, data = np.random.default_rng(seed), harness.small_integers(desc, pass_name, seed)
    for role, values in data.items():
        if role in ("input", "grad_output", "filter") and "int" not in values.dtype.name and not np.isnan(values).any():
            drawn = rng.standard_normal(values.shape)
            if role != "filter":
                for image in drawn:
                    image *= rng.random(image.shape) < rng.choice([0.2, 0.5, 1])
                    image *= np.where(rng.random(image.shape[1:]) < rng.choice([0, 0.01, 0.3]), 1e4, 1)
                    image[..., : rng.choice([0, 8])] = -0.0
            elif seed % 3 == 0 and drawn.ndim > 2:
                drawn[: len(drawn) // 2, ..., 0] = 0  # a mask, in only some of the panels
            data[role] = (drawn if values.dtype.itemsize > 2 else drawn.clip(-9, 9)).astype(values.dtype)
    return data


def of_last_image(data):
    found = {role: values[-1:] if role in PER_IMAGE else values for role, values in data.items()}
    return found | ({"batch_stats": data["batch_stats"][:, -1:]} if "batch_stats" in data else {})


def alone(desc):
    names = [name for name in ("input_shape", "key_shape", "value_shape") if hasattr(desc, name)]
    return dataclasses.replace(desc, **{name: (1, *getattr(desc, name)[1:]) for name in names})


def assert_same_bits(got, wanted, context, roles=None):
    for role in wanted.keys() & (roles or wanted.keys()):
        assert got[role].tobytes() == wanted[role].tobytes(), f"{role} differs: {context}"


@examples(6, times=100)
@given(cases())
def test_random_layers(case):
    desc, pass_name, seed = case
    data, results = awkward(desc, pass_name, seed), []
    for threads in THREADS:
        layer = convplan.create_layer(desc, passes=pass_name, threads=threads, reproducible=True)
        results.append(harness.run(layer, pass_name, data))
        assert_same_bits(results[-1], results[0], layer.explain())
    if pass_name != "upd" and desc.input_shape[0] > 1:
        layer = convplan.create_layer(alone(desc), passes=pass_name, reproducible=True)
        got = harness.run(layer, pass_name, of_last_image(data))
        assert_same_bits(got, of_last_image(results[0]), layer.explain(), {*PER_IMAGE, "batch_stats"})


# A solver, a layer that it takes, its passes, and options.
FAMILIES = [
    ("gather", ConvDescriptor((3, 80, 17, 19), (72, 80, 3, 3), padding=1, bias=True), "fwd bwd", {}),
    ("gather", ConvDescriptor((3, 48, 30, 23), (48, 1, 5, 5), padding=2, groups=48), "bwd fwd", {}),
    ("gather", ConvDescriptor((3, 32, 90), (2, 32, 7), padding=3), "bwd fwd", {}),
    ("gather", ConvDescriptor((3, 32, 21, 20), (40, 32, 1, 1), stats=("batch",)), "fwd", {}),
    ("gather", ConvDescriptor((37, 300), (50, 300)), "fwd bwd", {}),
    ("winograd_gather", ConvDescriptor((3, 80, 22, 19), (128, 80, 3, 3), padding=1), "fwd bwd", {}),
    ("winograd_gather", ConvDescriptor((3, 32, 30, 25), (64, 32, 5, 5), stride=2), "bwd fwd", {}),
    ("winograd_stages", ConvDescriptor((2, 144, 12, 13), (96, 144, 3, 3), padding=1), "fwd", {"constant_filter": True}),
    ("sparse_gather", ConvDescriptor((3, 160, 14, 15), (96, 160, 1, 1)), "fwd", {"input_density": 0.4}),
    ("sparse_gather", ConvDescriptor((3, 48, 9, 9), (64, 48, 3, 3), padding=1), "fwd", {"input_density": 0.3}),
    ("pixel_gather", ConvDescriptor((3, 6, 20, 70), (6, 1, 3, 3), groups=6, padding=1, **FIRST), "bwd fwd", {}),
    ("plane_gather", ConvDescriptor((3, 40, 300), (36, 40, 1), filter_layout="KCS", **FIRST), "fwd bwd", {}),
    ("overlap_gather", ConvDescriptor((3, 32, 40), (32, 1, 32), stride=4, transposed=True), "fwd", {}),
    ("word_gather", ConvDescriptor((3, 80, 17, 19), (72, 80, 3, 3), padding=1), "fwd bwd", {"precision": "high"}),
    ("word_winograd", ConvDescriptor((3, 80, 22, 19), (64, 80, 3, 3), padding=1), "fwd bwd", {"precision": "high"}),
    ("correlate", ConvDescriptor((5, 32, 17, 19), (40, 32, 3, 3), bias=True), "upd", {}),
    ("winograd_correlate", ConvDescriptor((5, 32, 22, 19), (48, 32, 3, 3), bias=True), "upd", {}),
]


@pytest.mark.parametrize("seed", range(either(1, 30)))
@pytest.mark.parametrize("solver, desc, passes, options", FAMILIES, ids=[each[0] for each in FAMILIES])
def test_all_plans_that_follow_one_standard_agree(solver, desc, passes, options, seed):
    """The standard plan is drawn at random here, and so are the plans that follow it."""
    rng, pass_name = np.random.default_rng(seed), passes.split()[seed % len(passes.split())]
    usual = {"algorithm": "auto", "constant_filter": False, "input_density": None, "precision": "highest"}

    def planner(of, threads):
        return planner_for(of, host_target(), pass_name, threads, **usual | options, reproducible=True).passes[
            pass_name
        ]

    def result(of, threads, data):
        following = planner(of, threads)
        following._standard = standard
        knobs = rng.choice([each.as_mapping() for each in following.choices()])
        return harness.run(trial_layer(following, knobs, HOST), pass_name, data), knobs

    free = planner(desc if pass_name == "upd" or "batch" not in desc.stats else alone(desc), 8)
    offers = harness.offers(_StandardPlanner(free.operation, pass_name, free.options), solver)
    if not offers and solver.startswith("word"):
        pytest.skip("this processor gains nothing from 16-bit integers")
    standard, data = offers[rng.integers(len(offers))], awkward(desc, pass_name, seed)
    wanted, first = result(desc, 32, data)
    if pass_name == "upd" or seed % 4 == 3:
        got, knobs = result(desc, 2, data)
    else:
        (got, knobs), wanted = result(alone(desc), 2, of_last_image(data)), of_last_image(wanted)
    assert_same_bits(got, wanted, (first, knobs))


@pytest.mark.parametrize("kind", companion_harness.KINDS)
@examples(1, times=100)
@given(st.data())
def test_random_companions(kind, draws):
    desc = draws.draw(companion_harness.descriptors(kind))
    data, results = companion_harness.operands(desc), []
    for threads in either((1, 32), THREADS):
        layer = convplan.create_layer(desc, threads=threads, reproducible=True)
        results.append(companion_harness.results(layer, data))
        assert_same_bits(results[-1], results[0], layer.explain())


@pytest.mark.parametrize(
    "desc",
    [
        convplan.NormDescriptor((5, 48, 40, 41), kind="group", groups=3),
        convplan.NormDescriptor((5, 96, 70), kind="layer"),
        convplan.NormDescriptor((5, 96, 70), kind="rms", **FIRST),
        convplan.NormDescriptor((70, 300), kind="layer"),
        convplan.SoftmaxDescriptor((70, 1000)),
        convplan.PoolDescriptor((5, 32, 40, 40), 40, kind="average"),
        convplan.AttentionDescriptor((3, 64, 300), heads=2, causal=True),
    ][: either(2, None)],
    ids=repr,
)
def test_a_companion_gives_an_image_the_same_bits_alone(desc):
    data = companion_harness.operands(desc)
    wanted = companion_harness.results(convplan.create_layer(desc, threads=32, reproducible=True), data)
    layer = convplan.create_layer(alone(desc), threads=1, reproducible=True)
    assert_same_bits(companion_harness.results(layer, of_last_image(data)), of_last_image(wanted), desc, PER_IMAGE)


@pytest.mark.parametrize("seed", range(either(2, 500)))
def test_random_networks(seed, banding):
    drawn, results = RandomGraph(seed), []
    if seed % 2:
        banding(16 << 10)  # which cuts bands for few threads, and none for many
    for threads in THREADS:
        network = convplan.create_network(drawn.graph, threads=threads, reproducible=True)
        results.append(graphs.run(network, drawn.inputs))
        assert_same_bits(results[-1], results[0], network.explain())


def test_a_plan_or_a_calibration_cannot_change_the_sums():
    desc = ConvDescriptor((2, 64, 28, 28), (64, 64, 3, 3), padding=1)
    options = {"passes": "fwd", "threads": 2, "reproducible": True}
    plan = convplan.make_plan(desc, target=convplan.describe_target("avx2", l2=64 << 10), **options)
    assert plan == convplan.make_plan(desc, target="avx2", **options)
    assert "reproducible: " in convplan.explain(desc, **options)
    with pytest.raises(convplan.DescriptorError, match="with reproducible=True, chunk must be"):
        convplan.make_plan(desc, target="avx2", plan=plan.replace("fwd", chunk=1), **options)
    with pytest.raises(convplan.DescriptorError, match="reproducible"):
        convplan.conv(np.ones((1, 1, 4), "f"), np.ones((1, 1, 1), "f"), reproducible="yes")


def test_one_shot_calls():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((12, 128, 7, 7), "f"), rng.standard_normal((128, 128, 3, 3), "f")
    whole = convplan.conv(x, w, padding=1, threads=7, reproducible=True)
    assert np.array_equal(convplan.conv(x[-1:], w, padding=1, threads=1, reproducible=True), whole[-1:])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("pixels, is_shared", [((1, 1), False), ((8, 8), True)])
def test_an_operand_fuses_at_batch_1_only_as_it_does_at_others(pixels, is_shared, dtype):
    rng = np.random.default_rng(0)
    x, other, w = (rng.standard_normal(shape, "f") for shape in ((2, 16, 8, 8), (2, 32, *pixels), (32, 16, 1, 1)))

    def first_image(batch):
        graph, data = convplan.Graph(), {"x": x[:batch], "other": other[: 1 if is_shared else batch]}
        source, operand = (graph.input(name, each.shape, dtype=dtype) for name, each in data.items())
        y = graph.add(
            ConvDescriptor(source.shape, w.shape, bias=True, dtype=dtype), input=source, filter=w, bias=w[:, 0, 0, 0]
        )
        product = convplan.ElementwiseDescriptor(y.shape, ["mul"], residual_shape=operand.shape, dtype=dtype)
        graph.output("y", graph.add(product, input=y, residual=operand))
        return graphs.run(convplan.create_network(graph, reproducible=True), data)["y"][0].tobytes()

    assert first_image(1) == first_image(2)


@pytest.mark.parametrize("batch", [1, 5, 32, convplan.Size("batch", 1, 64)])
@pytest.mark.parametrize("channels", [(1,), (64,), (64, 1, 1)])
def test_the_standard_plan_suits_every_batch(channels, batch):
    desc = ConvDescriptor((batch, *channels), (channels[0], *channels))
    for target in ("avx512", "avx2"):
        options = {"input_density": 0.5, "constant_filter": True, "reproducible": True}
        assert convplan.make_plan(desc, target=target, threads=1, **options).passes == ("fwd", "bwd", "upd")
