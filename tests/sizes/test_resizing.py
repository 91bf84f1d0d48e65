"""Layers and networks for a range of sizes, as their users meet them."""

import ctypes
import gc
import tracemalloc

import graphs
import numpy as np
import pytest
from poisoning import poisoned_arena  # noqa: F401
from ranges import some_sizes

import convplan
from convplan import BindError, ConvDescriptor, Graph, PoolDescriptor, ResizeDescriptor, Size
from convplan.codegen.cpu import jit
from convplan.planning import saved
from convplan.planning.explore import decided_for

HEIGHT, WIDTH = Size("height", 1, 40, typical=12), Size("width", 2, 30, typical=9)
DESC = ConvDescriptor((2, 16, HEIGHT, WIDTH), (16, 16, 3, 3), padding=1, input_layout="NCHW", output_layout="NCHW")


def run_on_ones(layer):
    x, y = np.ones(layer.shape("input"), "f"), np.empty(layer.shape("output"), "f")
    layer.bind(input=x, output=y)
    layer.execute("fwd")
    return y


def test_a_new_size_compiles_nothing_and_keeps_the_filter(monkeypatch):
    layer = convplan.create_layer(DESC, passes="fwd", constant_filter=True, algorithm="winograd")
    layer.bind(filter=layer.tensor("filter", np.ones(DESC.filter_shape)))
    assert layer.sizes == {"height": 12, "width": 9} and run_on_ones(layer).max() == pytest.approx(144, 1e-5)
    monkeypatch.delattr(jit, "Library")
    layer.resize(height=1)
    assert layer.sizes == {"height": 1, "width": 9} and layer.shape("output") == (2, 16, 1, 9)
    assert layer.bound("input") is None and layer.bound("filter") is not None
    with pytest.raises(BindError, match="fwd needs input, output"):
        layer.execute("fwd")
    with pytest.raises(BindError, match=r"this layer needs \(2, 16, 1, 9\)"):
        layer.bind(input=np.ones((2, 16, 12, 9), "f"))
    assert run_on_ones(layer).max() == pytest.approx(48, 1e-5)
    assert "size: height from 1 to 40, planned for 12" in layer.explain()


@pytest.mark.parametrize(
    "sizes, words",
    [
        ({"height": 41}, "height=41 is not allowed; this was planned for height from 1 to 40"),
        ({"height": 5, "width": 1}, "width=1 is not allowed"),
        ({"height": 5.0}, "height=5.0 is not allowed"),
        ({"height": True}, "height=True is not allowed"),
        ({"height": HEIGHT}, "height=height is not allowed"),
        ({"depth": 5}, "'depth' is not a size that can change here; use height, width"),
    ],
)
def test_a_bad_size_is_refused_and_changes_nothing(sizes, words):
    layer = convplan.create_layer(DESC, passes="fwd")
    layer.bind(filter=layer.tensor("filter", np.ones(DESC.filter_shape)))
    before = run_on_ones(layer)
    with pytest.raises(BindError, match=words):
        layer.resize(**sizes)
    wanted, before[...] = before.copy(), 0
    layer.execute("fwd")
    assert layer.sizes == {"height": 12, "width": 9} and (before == wanted).all()


def test_a_layer_of_fixed_sizes_has_none_to_change():
    layer = convplan.create_layer(ConvDescriptor((1, 2, 5), (2, 2, 1)))
    layer.resize()
    with pytest.raises(BindError, match=r"put a convplan\.Size in the shapes"):
        layer.resize(length=5)


def test_bound_scratch_that_has_become_too_small_is_refused():
    layer = convplan.create_layer(DESC, passes="fwd", algorithm="winograd")
    layer.bind(filter=layer.tensor("filter"), scratch=np.empty(layer.scratch_size(), "uint8"))
    layer.resize(height=40, width=30)
    with pytest.raises(BindError, match="scratch has"):
        run_on_ones(layer)


def test_an_entry_point_keeps_the_sizes_that_it_was_made_at():
    layer = convplan.create_layer(DESC, passes="fwd", threads=1, algorithm="direct")
    layer.bind(filter=layer.tensor("filter", np.ones(DESC.filter_shape)))
    y = run_on_ones(layer)
    entry, wanted, y[...] = layer.entry_point("fwd"), y.copy(), 0
    layer.resize(height=40, width=30)
    run_on_ones(layer)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(entry.function)(entry.argument, 0)
    assert (y == wanted).all()


def test_tuning_is_timed_at_the_typical_sizes_and_saved_for_the_range():
    plan = convplan.tune(DESC, passes="fwd", budget=0.3).plan
    assert "saved tuning" in convplan.explain(DESC, passes="fwd") and convplan.make_plan(DESC, passes="fwd") == plan


def encoder_and_decoder(images, height, width, trained=False):
    """With pooling, a skip connection, a gate, a copy between layouts and a channel that nothing reads."""
    graph = Graph()
    x = graph.input("x", (images, 3, height, width), gradient=trained)
    skip = graphs.each(graph, graphs.conv(graph, x, 16, 3)[0], "relu")
    y = graphs.conv(graph, graph.add(PoolDescriptor(skip.shape, 2), input=skip), 32, 3)[0]
    y = graph.add(ResizeDescriptor(y.shape, [2 * size for size in y.shape[2:]]), input=y)
    y = graphs.conv(graph, graph.channels(graph.concat([skip, y]), 0, 40), 16)[0]
    gate = graph.add(PoolDescriptor(y.shape, y.shape[2:]), input=y)
    graph.output("y", graphs.each(graph, y, "add", gate), layout="channels_last")
    graph.output("rows", graph.reshape(graph.permute(skip, (0, 2, 3, 1)), (images * height * width, 16)))
    return graph


SIZES = Size("images", 1, 3), Size("height", 2, 24, typical=8, multiple_of=2), Size("width", 2, 14, multiple_of=2)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.usefixtures("poisoned_arena")
def test_a_network_gives_what_one_of_fixed_sizes_does(trained):
    network = convplan.create_network(encoder_and_decoder(*SIZES, trained))
    assert "sizes: height from 2 to 24 in multiples of 2" in network.explain()
    for sizes in some_sizes(network._ranges, np.random.default_rng(0), count=1):
        network.resize(**sizes)
        fixed = convplan.create_network(encoder_and_decoder(**sizes, trained=trained))
        data = graphs.arrays_for(
            **{role: network.shape(role) for role in ("x", "grad_y", "grad_rows")[: 1 + 2 * trained]}
        )
        found, wanted = graphs.run(network, data), graphs.run(fixed, data)
        for role in wanted.keys() - {"saved"}:
            np.testing.assert_array_equal(found[role], wanted[role], f"{role} at {sizes}")


def test_sizes_that_agree_only_sometimes_are_refused():
    with pytest.raises(convplan.DescriptorError, match="multiple_of may help"):
        encoder_and_decoder(1, Size("height", 2, 24, typical=8), 6)
    graph = Graph()
    graph.input("x", (1, 2, HEIGHT))
    with pytest.raises(convplan.DescriptorError, match="two different sizes are called 'height'"):
        graph.input("y", (1, 2, Size("height", 1, 9)))


def test_the_arena_follows_the_sizes():
    network = convplan.create_network(graphs.residual_block((1, 16, Size("length", 1, 10**6, typical=1000)))[0])
    needs = []
    for length in (10**5, 10**6):
        network.resize(length=length)
        needs.append(network.scratch_size() / (length * 16 * 4))
    assert all(1 <= need <= 4.1 for need in needs)


def test_memory_reaches_a_plateau_under_endless_sizes():
    network = convplan.create_network(graphs.residual_block((1, 16, Size("length", 1, 5000)))[0])

    def serve(lengths):
        for length in lengths:
            network.resize(length=length)
            network.bind(x=np.zeros((1, 16, length), "f"), y=np.empty((1, 16, length), "f"))
            network.execute("fwd")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -serve(range(3000, 1500, -1)) + serve(range(1500, 0, -1)) < 50_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("keywords", [{"padding_mode": "reflect"}, {"input_layout": "NCHW", "output_layout": "NCHW"}])
def test_scratch_holds_few_images_far_above_the_typical_size(keywords):
    side = Size("side", 4, 512, typical=8)
    desc = ConvDescriptor((32, 64, side, side), (64, 64, 3, 3), padding=1, **keywords)
    layer = convplan.create_layer(desc, passes=("fwd", "bwd"), threads=2)
    layer.bind(scratch=np.empty(layer.scratch_size(), "uint8"))
    layer.resize(side=512)
    assert layer.scratch_size() < 300 << 20


def test_tuning_tells_apart_where_a_size_stands():
    size = Size("size", 1, 100, typical=20)
    planners = [
        decided_for(ConvDescriptor((1, 16, *pixels), (16, 16, 3, 3), padding=1), passes="fwd").planner.passes["fwd"]
        for pixels in [(size, 20), (20, size)]
    ]
    assert saved.key_for(planners[0]) != saved.key_for(planners[1])
