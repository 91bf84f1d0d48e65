"""What is fused, what costs nothing, and how much memory a network takes."""

import random
import sys
from collections import Counter

import numpy as np
import pytest
from graphs import arrays_for, conv, each, run
from poisoning import poisoned_arena  # noqa: F401

from convplan import (
    ConvDescriptor,
    DescriptorError,
    ElementwiseDescriptor,
    Graph,
    NormDescriptor,
    PoolDescriptor,
    ResizeDescriptor,
    UnsupportedError,
    create_network,
)
from convplan.codegen.targets.cpu import host_target
from convplan.network.building.rearrangements import Concat
from convplan.network.scheduling.schedule import schedule

pytestmark = pytest.mark.usefixtures("poisoned_arena")


def started(shape):
    graph = Graph()
    return graph, graph.input("x", shape, layout="channels_last"), arrays_for(x=shape)


def finished(graph, y, data):
    """The result, and the descriptor of each step. A copy has None."""
    graph.output("y", y, layout="channels_last")
    steps = schedule(graph, host_target(), 2).steps["fwd"]
    return run(create_network(graph), data)["y"], [step.node and step.node.op for step in steps]


def test_a_norm_and_per_channel_arithmetic_fold_into_the_weights():
    graph, x, data = started((2, 8, 5, 5))
    y, bare = conv(graph, x, 16, 3)
    vectors = arrays_for(scale=16, bias=16, running_mean=16) | {"running_variance": np.full(16, 3.0)}
    y = graph.add(NormDescriptor(y.shape, statistics="running", epsilon=1), input=y, **vectors)
    gain = np.arange(16).reshape(1, 16, 1, 1)
    y = each(graph, each(graph, each(graph, y, "mul", gain), "sub", np.ones((1, 1, 1, 1))), "relu")
    found, (desc,) = finished(graph, y, data)
    scale, bias, mean = (vectors[name].reshape(16, 1, 1) for name in ("scale", "bias", "running_mean"))
    assert np.array_equal(found, np.maximum(((bare(data["x"]) - mean) / 2 * scale + bias) * gain - 1, 0))
    assert desc.post_ops == (("relu",),)


def number(value):
    return np.full((1, 1, 1, 1), value)


def test_arithmetic_with_numbers_and_a_gate_are_one_epilogue():
    graph, x, data = started((2, 8, 5, 5))
    y, bare = conv(graph, x, 8, 3)
    y = each(graph, each(graph, each(graph, y, "add", number(3)), ("clamp", 0, 6)), "mul", y)
    y = each(graph, each(graph, each(graph, y, "div", number(4)), "mul", number(3)), "sub", number(1))
    found, (desc,) = finished(graph, each(graph, y, "add", x), data)
    z = bare(data["x"])
    assert np.array_equal(found, z * np.clip(z + 3, 0, 6) / 4 * 3 - 1 + data["x"])
    assert desc.post_ops[3:] == (("times_kept",), ("times", 0.75), ("plus", -1), ("add",))


def test_a_gate_within_a_gate_keeps_each_its_own_value():
    graph, x, data = started((2, 8, 5, 5))
    inner = each(graph, x, "add", number(1))
    inner = each(graph, each(graph, inner, "relu"), "mul", inner)
    found, (_,) = finished(graph, each(graph, inner, "mul", x), data)
    assert np.array_equal(found, np.maximum(data["x"] + 1, 0) * (data["x"] + 1) * data["x"])


def test_a_gate_leaves_its_input_to_other_readers():
    graph, x, data = started((2, 8, 5, 5))
    y, bare = conv(graph, x, 8, 3)
    found, _ = finished(graph, graph.concat([each(graph, each(graph, y, "relu"), "mul", y), y]), data)
    z = bare(data["x"])
    assert np.array_equal(found, np.concatenate([np.maximum(z, 0) * z, z], axis=1))


@pytest.mark.parametrize("value", [-0.0, np.inf, np.nan])
def test_a_number_that_no_post_op_can_hold_stays_a_tensor(value):
    graph, x, data = started((1, 2, 3, 3))
    found, _ = finished(graph, each(graph, x, "div", number(value)), data)
    with np.errstate(all="ignore"):
        assert np.array_equal(found, data["x"] / value, equal_nan=True)


def test_a_norm_and_an_activation_join_the_convolution_after_them():
    graph, x, data = started((2, 20, 7, 7))
    vectors = arrays_for(scale=20, bias=20, running_mean=20) | {"running_variance": np.full(20, 3.0)}
    y = each(graph, graph.add(NormDescriptor(x.shape, statistics="running", epsilon=1), input=x, **vectors), "relu")
    y, bare = conv(graph, graph.pad(y, 1), 20, 3, padding=0)
    found, (desc,) = finished(graph, each(graph, y, "add", x), data)
    scale, bias, mean = (vectors[name].reshape(20, 1, 1) for name in ("scale", "bias", "running_mean"))
    activated = np.maximum((data["x"] - mean) / 2 * scale + bias, 0)
    assert np.array_equal(found, bare(np.pad(activated, [(0, 0), (0, 0), (1, 1), (1, 1)])) + data["x"])
    assert desc.prologue.activations == (("relu",),)
    explanation = create_network(graph).explain()
    assert "scale, bias, relu, then conv 3x3 20>20 at 7x7, add" in explanation and "input density" in explanation


def test_a_gate_for_each_image_joins_the_convolution_after_it():
    graph, x, data = started((3, 16, 4, 4))
    data |= arrays_for(gate=(3, 16, 1, 1))
    y, bare = conv(graph, each(graph, x, "mul", graph.input("gate", (3, 16, 1, 1))), 16)
    found, (_,) = finished(graph, y, data)
    assert np.array_equal(found, bare(data["x"] * data["gate"]))


@pytest.mark.parametrize(("low", "is_shared", "reach"), [(1, False, 1), (0, True, 1), (0, False, 6)])
def test_an_activation_stays_apart_if_it_moves_zero_is_read_again_or_meets_much_padding(low, is_shared, reach):
    graph, x, data = started((1, 16, 8, 8))
    activation = "clamp", low, 2
    h = each(graph, x, activation)
    y, bare = conv(graph, h, 16, 3, dilation=reach, padding=reach)
    found, (_, _) = finished(graph, each(graph, y, "add", h if is_shared else x), data)
    activated = np.clip(data["x"], *activation[1:])
    assert np.array_equal(found, bare(activated) + (activated if is_shared else data["x"]))


@pytest.mark.parametrize(
    ("kind", "size", "stats"), [("batch", 70, ("batch",)), ("instance", 70, ()), ("group", 91, ("batch",))]
)
def test_a_convolution_sums_for_a_large_norm(kind, size, stats):
    graph, data = Graph(), arrays_for(x=(2, 4, size, size), grad_y=(2, 16, size, size))
    data["x"] += 1000
    y, layer = conv(graph, graph.input("x", data["x"].shape, gradient=True), 16)
    norm = NormDescriptor(y.shape, kind=kind, groups=16 if kind == "group" else 1, epsilon=0)
    graph.output("y", graph.add(norm, input=y, scale=np.ones(16), bias=np.zeros(16)))
    found, y, axes = (
        run(create_network(graph), data),
        layer(data["x"]).astype(float),
        (0, 2, 3) if kind == "batch" else (2, 3),
    )
    np.testing.assert_allclose(found["y"], (y - y.mean(axes, keepdims=True)) / y.std(axes, keepdims=True), atol=1e-5)
    assert abs(found["grad_x"].sum(axes)).max() < 1e-2 < found["grad_x"].std()  # a shift changes nothing
    assert schedule(graph, host_target(), 2).forward_nodes[0].op.stats == stats


def test_a_norm_sees_the_scale_of_the_output_before_it():
    graph, x, data = started((1, 16, 96, 96))
    w = arrays_for(w=(16, 16, 1, 1))["w"]
    y = graph.add(ConvDescriptor(x.shape, w.shape, tensor_scales=["output"]), input=x, filter=w, output_scale=[4])
    y = graph.add(NormDescriptor(y.shape), input=y, scale=np.ones(16), bias=np.zeros(16))
    np.testing.assert_allclose(finished(graph, y, data)[0].std((0, 2, 3)), 1, atol=1e-4)


def test_nothing_is_rounded_into_the_float32_filter_of_a_float64_layer():
    graph, rng = Graph(), np.random.default_rng(0)
    x, w = rng.normal(size=(1, 1, 5)), rng.normal(size=(1, 1, 3)).astype("float32")
    y = graph.add(ResizeDescriptor(x.shape, 10, dtype="float64"), input=graph.input("x", x.shape, "float64"))
    desc = ConvDescriptor(y.shape, w.shape, dtype="float64", filter_dtype="float32", scaled=True)
    found, _ = finished(graph, graph.add(desc, input=y, filter=w, scale=[0.1]), {"x": x})
    np.testing.assert_allclose(found.ravel(), np.correlate(x.ravel().repeat(2), w.ravel()) * 0.1, rtol=1e-12)


@pytest.mark.parametrize("of_layer, of_network", [("direct", "auto"), ("auto", "direct")])
def test_a_direct_layer_scales_its_exact_sums(of_layer, of_network):
    graph, rng = Graph(), np.random.default_rng(0)
    x, w = (rng.integers(-9, 10, shape).astype("float32") for shape in ((1, 16, 30), (1, 16, 1)))
    desc = ConvDescriptor(x.shape, w.shape, scaled=True)
    graph.output("y", graph.add(desc, input=graph.input("x", x.shape), filter=w, scale=[0.1], algorithm=of_layer))
    found = run(create_network(graph, algorithm=of_network), {"x": x})["y"]
    np.testing.assert_array_equal(found, (x * w).sum(1, keepdims=True) * np.float32(0.1))


def test_a_quantised_sum_stays_apart_if_a_convolution_cannot_read_its_residual():
    graph, shape, names = Graph(), (1, 16, 4), ("input", "residual", "output")
    desc = ConvDescriptor(shape, (16, 16, 1), dtype="int8", output_dtype="int8", scaled=True)
    y = graph.add(desc, input=graph.input("x", shape, "int8"), filter=np.ones(desc.filter_shape), scale=np.ones(16))
    total = ElementwiseDescriptor(shape, ["add"], dtype="int8", residual_dtype="float16", tensor_scales=names)
    y = graph.add(total, input=y, residual=np.full(shape, 3), **{f"{name}_scale": [1] for name in names})
    assert (finished(graph, y, {"x": np.ones(shape)})[0] == 19).all()


def test_an_activation_goes_before_any_number_of_reshapes():
    graph, y, data = started((6, 4))
    for _ in range(600):
        y = graph.reshape(graph.reshape(y, (4, 6)), (6, 4))
    assert np.array_equal(finished(graph, each(graph, y, "relu"), data)[0], np.maximum(data["x"], 0))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("channels", [16, 5])
def test_concatenation_and_slicing_move_nothing(batch, channels):
    graph, x, data = started((batch, 8, 4, 4))
    y, first = conv(graph, x, 2 * channels)
    parts, arrays = [graph.channels(y, 0, channels), graph.channels(y, channels, 2 * channels)], [first(data["x"])]
    for _ in range(3):  # as in a dense block
        y, layer = conv(graph, graph.concat(parts), channels)
        parts.append(y), arrays.append(layer(np.concatenate(arrays, 1)))
    y, last = conv(graph, graph.channels(graph.concat(parts), channels, 5 * channels), 4)
    found, steps = finished(graph, y, data)
    assert np.array_equal(found, last(np.concatenate(arrays, 1)[:, channels:])) and len(steps) == 5


@pytest.mark.parametrize(("mode", "own_padding", "count"), [("zeros", 1, 1), ("reflect", 0, 1), ("reflect", 1, 2)])
def test_padding_joins_the_next_layer(mode, own_padding, count):
    graph, x, data = started((1, 4, 5, 5))
    y, layer = conv(graph, graph.pad(x, [(2, 0), (1, 1)], mode=mode), 8, 3, padding=own_padding)
    found, steps = finished(graph, y, data)
    padded = np.pad(data["x"], [(0, 0), (0, 0), (2, 0), (1, 1)], {"zeros": "constant"}.get(mode, mode))
    assert np.array_equal(found, layer(padded)) and len(steps) == count


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 200), ("int8", -5)])
def test_bytes_are_padded_with_their_zero_point(dtype, zero_point):
    graph, data = Graph(), np.arange(100, dtype=dtype).reshape(1, 4, 5, 5)
    x, found = graph.input("x", data.shape, dtype=dtype), np.empty((1, 4, 7, 7), dtype)
    with pytest.raises(UnsupportedError, match="give its zero_point"):
        graph.pad(x, 1)
    with pytest.raises(DescriptorError, match="zero_point has 256"):
        graph.pad(x, 1, zero_point=256)
    graph.output("y", graph.pad(x, 1, zero_point=zero_point))
    network = create_network(graph)
    network.bind(x=data, y=found)
    network.execute("fwd")
    assert np.array_equal(found, np.pad(data, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=zero_point))


@pytest.mark.parametrize(("factors", "padding"), [((2, 2), 1), ((3, 1), 0), ((2, 3), [(3, 0), (-1, 2)])])
def test_upsampling_becomes_phases(factors, padding):
    graph, x, data = started((1, 4, 5, 5))
    y = graph.add(ResizeDescriptor(x.shape, [5 * each for each in factors]), input=x)
    y, layer = conv(graph, y, 8, 3, padding=padding)
    found, (desc,) = finished(graph, y, data)
    assert np.array_equal(found, layer(data["x"].repeat(factors[0], 2).repeat(factors[1], 3)))
    assert desc.transposed and desc.stride == factors


@pytest.mark.parametrize("factor", [3, 7, 41, 47, 49])
def test_upsampling_takes_pytorchs_pixels_where_they_are_not_plain_copies(factor):
    graph, x, data = started((1, 4, 9))
    y, layer = conv(graph, graph.add(ResizeDescriptor(x.shape, [9 * factor]), input=x), 8, 3)
    taken = np.arange(9 * factor, dtype="f") * (np.float32(9) / np.float32(9 * factor))
    assert np.array_equal(finished(graph, y, data)[0], layer(data["x"][..., taken.astype(int)]))


def test_pointwise_layers_go_before_upsampling():
    graph, x, data = started((2, 16, 3, 4))
    y, first = conv(graph, graph.add(ResizeDescriptor(x.shape, (6, 12)), input=x), 20)
    y, second = conv(graph, each(graph, y, "relu"), 5)
    found, descriptors = finished(graph, y, data)
    assert np.array_equal(found, second(np.maximum(first(data["x"].repeat(2, 2).repeat(3, 3)), 0)))
    assert [desc.output_shape[1:] for desc in descriptors] == [(20, 3, 4), (5, 3, 4), (5, 6, 12)]


def test_a_linear_layer_on_channels_last_is_a_change_of_name():
    graph, x, data = started((2, 16, 3, 4))
    w, skip = arrays_for(w=(32, 16), skip=(2, 3, 4, 32)).values()
    rows = graph.reshape(graph.permute(x, (0, 2, 3, 1)), (24, 16))
    y = graph.reshape(graph.add(ConvDescriptor(rows.shape, w.shape), input=rows, filter=w), (2, 3, 4, 32))
    found, steps = finished(graph, graph.permute(each(graph, y, "add", skip), (0, 3, 1, 2)), data)
    assert np.array_equal(found, (data["x"].transpose(0, 2, 3, 1) @ w.T + skip).transpose(0, 3, 1, 2))
    assert len(steps) == 1


def test_explain_shows_fusion_density_and_reuse():
    graph, x, _ = started((1, 16, 4, 4))
    w = np.ones((16, 16, 1, 1))
    skip = each(graph, graph.add(ConvDescriptor(x.shape, w.shape), input=x, filter=w, name="stem"), "relu")
    y = each(graph, conv(graph, conv(graph, skip, 16)[0], 16)[0], "add", skip)
    graph.output("y", graph.add(PoolDescriptor(y.shape, 2), input=y), layout="channels_last")
    lines = create_network(graph).explain().splitlines()[2:]
    assert lines[0] == "fwd: 4 steps, in an arena of 2048 bytes, of which at most 2048 are alive at once"
    assert lines[1].startswith("  0. conv 1x1 16>16 at 4x4, relu [stem]: ")
    assert ["input density 0.5" in line for line in lines[1:]] == [False, True, False, False]
    assert ["in place" in line for line in lines[1:]] == [False, False, True, False]


def branching(seed, layers):
    """Residual sums, long skips into concatenations, and sizes that go down and up."""
    rng, (graph, x, _) = random.Random(seed), started((1, 16, 32, 32))
    values = [x]
    for _ in range(layers):
        y, choice = values[-1], rng.random()
        alike = [other for other in values[-12:-1] if other.shape[2:] == y.shape[2:]]
        if choice < 0.15 and alike:
            y = graph.concat([rng.choice(alike), y])
        elif choice < 0.3 and alike:
            other = rng.choice(alike)
            values.append(each(graph, conv(graph, y, other.shape[1])[0], "add", other))
            continue
        elif choice < 0.45:
            y = graph.add(ResizeDescriptor(y.shape, rng.choice([8, 16, 32]), kind="linear"), input=y)
        values.append(conv(graph, y, rng.choice([16, 32, 64, 96]))[0])
    graph.output("y", values[-1])
    return graph


def most_alive(nodes):
    """Counted on the fused nodes, without regard to places. A concatenation is its members, if they are in no other."""
    members = Counter(each for node in nodes if isinstance(node.op, Concat) for each in node.reads.values())
    owners, last, sizes = {}, {}, [0] * len(nodes)
    for time, node in enumerate(nodes):
        read = [owner for variable in node.reads.values() for owner in owners.get(variable, ())]
        is_free = isinstance(node.op, Concat) and all(members[each] == 1 for each in node.reads.values())
        owners[node.output] = read if is_free else [(node.output, time)]
        last |= dict.fromkeys([*read, *owners[node.output]], time)
    for (variable, first), stop in last.items():
        for time in range(first, stop + 1):
            sizes[time] += 4 * np.prod(variable.shape)
    return max(sizes)


@pytest.mark.parametrize("seed", range(20))
def test_the_arena_is_close_to_what_is_alive(seed):
    found = schedule(branching(seed, 60), host_target(), 2)
    assert found.arenas["fwd"].size <= 1.2 * most_alive(found.forward_nodes)


def test_scheduling_takes_calls_in_proportion_to_the_layers():
    def calls(layers):
        graph, count = branching(0, layers), 0

        def note(frame, event, argument):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            schedule(graph, host_target(), 2)
        finally:
            sys.setprofile(None)
        return count

    assert calls(1000) <= 12 * calls(100)


def test_a_slice_inside_the_only_block_of_channels():
    graph, x = Graph(), np.arange(480.0).reshape(1, 16, 5, 6)
    graph.output("y", graph.channels(graph.input("x", x.shape, layout="NCHW16c"), 8, 16))
    assert (run(create_network(graph), {"x": x})["y"] == x[:, 8:]).all()
