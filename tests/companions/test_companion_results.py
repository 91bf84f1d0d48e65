"""Random layers, layouts and plans against the reference, with every tensor against an unreadable page."""

import pickle
import re
from functools import partial

import harness
import numpy as np
import pytest
from companion_harness import KINDS, assert_close, check, descriptors, operands, results, some_plan
from companion_reference import expected
from effort import examples
from hypothesis import given
from hypothesis import strategies as st

import convplan
from convplan import ElementwiseDescriptor, NormDescriptor, PoolDescriptor, ResizeDescriptor, SoftmaxDescriptor
from convplan.codegen.targets.cpu import host_target, host_targets


@pytest.mark.parametrize("kind", KINDS)
@examples(5, times=37)
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_any_layer_with_any_plan(kind, data, seed):
    desc, rng = data.draw(descriptors(kind)), np.random.default_rng(seed)
    isa = str(rng.choice(list(host_targets())))
    check(desc, seed, apart=seed % 3 == 0, plan=some_plan(desc, rng, host_target(isa)), isa=isa, threads=3)


@pytest.mark.parametrize("layout", ["auto", "NWC", "NCW"])
@pytest.mark.parametrize("shape", [(1, 70, 1), (2, 1100, 3), (1, 17000, 2), (2, 70, 300)], ids=str)
def test_any_number_of_channels_and_pixels_in_a_patch(shape, layout):
    layouts = {"input_layout": layout, "output_layout": layout}
    check(NormDescriptor(shape, kind="layer", **layouts))
    check(SoftmaxDescriptor(shape, **layouts))


BYTE_LAYERS = {
    "max": partial(PoolDescriptor, kernel=3, stride=2, padding=1),
    "average": partial(PoolDescriptor, kernel=3, stride=2, padding=1, kind="average"),
    "sum": partial(PoolDescriptor, kernel=3, stride=2, padding=1, kind="sum"),
    "nearest": partial(ResizeDescriptor, output_size=(11, 4)),
    "linear": partial(ResizeDescriptor, output_size=(11, 4), kind="linear"),
    "relu": partial(ElementwiseDescriptor, post_ops=["relu"]),
}
BOTH = ("input", "output")


@pytest.mark.parametrize("name", BYTE_LAYERS)
@pytest.mark.parametrize(
    "types",
    [
        {"dtype": "int8"},
        {"dtype": "uint8", "input_layout": "NCHW", "output_layout": "NCHW"},
        {"dtype": "uint8", "output_dtype": "int8", "tensor_scales": BOTH, "zero_points": BOTH},
        {"dtype": "int8", "output_dtype": "float32", "tensor_scales": "input", "zero_points": "input"},
        {"output_dtype": "uint8", "tensor_scales": "output", "zero_points": "output"},
        {"dtype": "float8_e4m3fn"},
    ],
    ids=lambda types: "-".join(map(str, types.values())),
)
def test_8_bit_types(name, types):
    check(BYTE_LAYERS[name]((2, 20, 7, 9), **types), passes="fwd")


def test_a_quantised_sum_has_three_scales():
    every = (*BOTH, "residual")
    types = {"dtype": "uint8", "residual_dtype": "int8", "tensor_scales": every, "zero_points": every}
    check(ElementwiseDescriptor((2, 20, 7, 9), ["add"], **types))


@pytest.mark.parametrize("kind", ["instance", "group", "elementwise"])
def test_a_batch_of_several_rounds(kind, monkeypatch):
    monkeypatch.setattr("convplan.solvers.companions.base._ROUND_SUMS", 40)
    shape = (5, 20, 6)
    if kind == "elementwise":
        check(ElementwiseDescriptor(shape, ["mul"], residual_shape=(5, 20, 1)))
    else:
        check(NormDescriptor(shape, kind=kind, groups=4 if kind == "group" else 1))


@pytest.mark.parametrize("kind", ["instance", "batch", "layer"])
def test_scratch_is_bounded_whatever_the_batch(kind):
    def scratch(batch):
        return convplan.create_layer(NormDescriptor((batch, 256, 8, 8), kind=kind), threads=2).scratch_size()

    assert scratch(10**6) <= max(scratch(10**4), 1 << 20) <= 16 << 20


@pytest.mark.parametrize("kind", ["batch", "instance", "layer"])
def test_a_large_mean_loses_nothing_of_a_small_deviation(kind):
    desc = NormDescriptor((4, 48, 40, 40), kind=kind, epsilon=0)
    check(desc, data={"input": np.random.default_rng(0).normal(1000, 0.1, desc.input_shape).astype("f")})


@pytest.mark.parametrize("sizes", [(300_000,), (300_000, 1)])
@pytest.mark.parametrize("dtype, value", [("float32", 0.1), ("uint8", 201)])
def test_a_long_average_stays_accurate(sizes, dtype, value):
    desc = PoolDescriptor((1, 2, *sizes), sizes, kind="average", dtype=dtype, backward=False)
    output = results(convplan.create_layer(desc), {"input": np.full(desc.input_shape, value, dtype)})["output"]
    np.testing.assert_allclose(output, value, 2e-7)


@pytest.mark.parametrize("geometry", [{"stride": 1}, {"stride": 1, "dilation": 2}, {"stride": 5000, "dilation": 2}])
def test_the_way_back_through_a_huge_window_takes_few_steps(geometry):
    size = 10_000 * geometry.get("dilation", 1) + geometry["stride"] ** 2
    steps = convplan.explain(PoolDescriptor((1, 16, size), 10_000, **geometry), passes="bwd", threads=1)
    assert float(re.search(r"from (\S+) of arithmetic", steps)[1]) < 200 * size


def test_a_broadcast_residual_may_have_a_halo():
    halo = convplan.Layout("NCHW16c", halo=1)
    check(ElementwiseDescriptor((2, 16, 4, 4), ["mul"], residual_shape=(2, 16, 1, 1), residual_layout=halo))


def test_a_large_residual_that_the_images_share_needs_little_scratch():
    def shared(size):
        return ElementwiseDescriptor((3, 40, size, size), ["mul"], residual_shape=(1, 40, size, size))

    assert convplan.create_layer(shared(2048), threads=2).scratch_size() < 1 << 20
    check(shared(70), threads=2)


def test_an_outlier_in_first_place_spoils_no_statistics():
    desc = NormDescriptor((4, 16, 100, 100))
    x = np.random.default_rng(0).normal(0, 1, desc.input_shape).astype("f")
    x[0, :, 0, 0] = 1e4
    check(desc, data={"input": x})


def test_a_norm_takes_the_statistics_of_the_convolution_before_it():
    conv = convplan.create_layer(convplan.ConvDescriptor.parse("mb3ic8ih9oc20kh3", stats="batch"), passes="fwd")
    desc = NormDescriptor(conv.descriptor.output_shape, statistics="batch_stats")
    made = harness.run(conv, "fwd", harness.small_integers(conv.descriptor, "fwd"))
    check(desc, data={"input": made["output"], "batch_stats": made["batch_stats"]})


IN_PLACE = [
    NormDescriptor((2, 20, 30), post_ops=["add", "relu"]),
    NormDescriptor((2, 200, 30), kind="layer"),
    ElementwiseDescriptor((2, 20, 30), ["mul", "silu"]),
    SoftmaxDescriptor((2, 200, 30)),
]


@pytest.mark.parametrize("desc", IN_PLACE, ids=repr)
def test_the_output_may_replace_an_operand(desc):
    layer, data = convplan.create_layer(desc), operands(desc)
    for role in data.keys() & {"input", "residual"}:
        tensors = {name: layer.tensor(name, data.get(name)) for name in layer.roles}
        layer.bind(**tensors | {"output": tensors[role]})
        layer.execute("fwd")
        assert_close(desc, {"output": tensors[role].numpy()}, expected(desc, data))
        if isinstance(desc, SoftmaxDescriptor):  # which goes back from its output
            layer.execute("bwd")
            assert_close(desc, {"grad_input": tensors["grad_input"].numpy()}, expected(desc, data))
        else:
            with pytest.raises(convplan.BindError, match=role):
                layer.execute("bwd")


@pytest.mark.parametrize("desc", [IN_PLACE[0], PoolDescriptor((2, 20, 30), 3)], ids=repr)
def test_results_do_not_depend_on_the_threads(desc):
    plan, data = some_plan(desc, np.random.default_rng(1)), operands(desc)
    found = [results(convplan.create_layer(desc, plan=plan, threads=threads), data) for threads in (3, 3, 4)]
    assert all(each[role].tobytes() == found[0][role].tobytes() for each in found for role in each)


@pytest.mark.parametrize(
    "desc",
    [
        PoolDescriptor((2, 20, 30), 3),
        NormDescriptor((2, 20, 30), momentum=0.1, post_ops=["relu"]),
        ResizeDescriptor((2, 20, 30), 45, kind="linear"),
    ],
    ids=repr,
)
def test_plans_explain_and_the_tuner_serve_them(desc, monkeypatch):
    assert (
        pickle.loads(pickle.dumps(desc))
        == desc
        == eval(repr(desc), {name: getattr(convplan, name) for name in convplan.__all__})
    )
    monkeypatch.setattr("convplan.tuning.search.Search.next", lambda search, leader: None)  # only the rival is timed
    rival = convplan.make_plan(desc, threads=2).replace("fwd", item_vectors=7)
    tuning = convplan.tune(desc, budget=200, progress=False, threads=2, plan=rival)
    assert len(tuning.trials) > len(tuning.plan.passes)
    layer = convplan.create_layer(desc, threads=2)
    assert layer.plan == convplan.Plan.from_json(tuning.plan.to_json())
    assert "saved tuning" in layer.explain() and "vectors: 16 " in layer.explain()
    check(desc, plan=tuning.plan, threads=2)


@pytest.mark.parametrize("kind", ["max", "average"])
@pytest.mark.parametrize("padding", [0, 15_000])
def test_a_kernel_far_larger_than_the_image_takes_only_the_taps_that_meet_it(kind, padding):
    keywords = {"padding": padding, "ceil_mode": not padding, "count_padding": False, "backward": False}
    desc = PoolDescriptor((1, 64, 5, 7), 30_000, kind=kind, output_layout="channels_first", **keywords)
    estimates = []
    convplan.make_plan(desc, heuristic=lambda decision: estimates.append(decision.candidates[0].cycles))
    assert estimates[0] < 1e4
    layer, x = convplan.create_layer(desc), np.arange(64 * 35.0).reshape(desc.input_shape)
    layer.bind(input=layer.tensor("input", x), output=layer.tensor("output"))
    layer.execute("fwd")
    assert np.array_equal(
        layer.bound("output").numpy(), getattr(x, kind.replace("average", "mean"))((2, 3), keepdims=True)
    )
