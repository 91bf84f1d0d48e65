"""Chains in bands give what their layers give one by one. A small L2 stands in for large images."""

import ctypes
import random

import numpy as np
import pytest
from graphs import arrays_for, conv, each, run
from poisoning import poisoned_arena  # noqa: F401

from convplan import ConvDescriptor, Graph, PoolDescriptor, create_network


def random_chain(seed):
    rng, graph = random.Random(seed), Graph()
    shape = rng.choice([1, 1, 3]), rng.choice([3, 16]), *rng.choice([(700,), (61, 12), (47, 3, 4)])
    rank, layouts = len(shape) - 2, ["channels_first", "channels_last"]
    x = y = graph.input("x", shape, layout=rng.choice(layouts))
    for number in range(4):
        kind, channels = rng.choice(["1x1", "depthwise", "pool", "gate", "skip"]) if number else "1x1", y.shape[1]
        geometry = {"stride": [rng.choice([1, 1, 2]), *[1] * (rank - 1)], "dilation": rng.choice([1, 1, 2])}
        geometry["padding"] = [(rng.choice([0, 1]), rng.choice([0, 1])), *[geometry["dilation"]] * (rank - 1)]
        if kind == "pool":
            y = graph.add(PoolDescriptor(y.shape, 3, **geometry), input=y)
        elif kind == "gate":
            gate = rng.choice([(y.shape[0], channels, *[1] * rank), (1, 1, *y.shape[2:])])
            y = each(graph, y, "max", arrays_for(gate=gate)["gate"])
        elif kind == "depthwise":
            w = arrays_for(w=(channels, 1, *[3] * rank))["w"]
            y = graph.add(ConvDescriptor(y.shape, w.shape, groups=channels, **geometry), input=y, filter=w)
        else:
            adds = kind == "skip" and y.shape[2:] == x.shape[2:]
            w = arrays_for(w=(x.shape[1] if adds else rng.choice([32, 20]), channels, *[1] * rank))["w"]
            y = graph.add(ConvDescriptor(y.shape, w.shape), input=y, filter=w)
            y = each(graph, y, "add", x) if adds else each(graph, y, "relu")
    graph.output("y", graph.concat([y, graph.constant(np.ones(y.shape))]), layout=rng.choice(layouts))
    return graph, arrays_for(x=shape)


@pytest.mark.usefixtures("poisoned_arena")
@pytest.mark.parametrize("seed", range(7))
def test_random_chains(seed, banding):
    graph, data = random_chain(seed)
    banding(2**30)
    wanted = run(create_network(graph, algorithm="direct"), data)["y"]
    banding(32 << 10)
    network = create_network(graph, threads=1 + seed % 3, algorithm="direct")
    assert " bands, " in network.explain()
    assert np.array_equal(run(network, data)["y"], wanted)


@pytest.mark.parametrize(("channels", "is_cut"), [(16, True), (20, True), (32, False)])
def test_a_residual_inside_a_chain(channels, is_cut, banding):
    banding(32 << 10)
    graph, data = Graph(), arrays_for(x=(2, channels, 40, 12))
    x = graph.input("x", data["x"].shape, layout="channels_last" if channels == 20 else "NCHW16c")
    y, first = conv(graph, x, channels)
    y, second = conv(graph, each(graph, y, "add", x), 16)
    graph.output("y", y)
    network = create_network(graph, threads=1)
    assert np.array_equal(run(network, data)["y"], second(first(data["x"]) + data["x"]))
    assert (" bands, " in network.explain()) == is_cut


def test_an_entry_point_keeps_its_memory(banding):
    banding(32 << 10)
    graph, data = random_chain(0)
    network = create_network(graph, threads=1, algorithm="direct")
    wanted, first = run(network, data)["y"], network.bound("y")
    entry = network.entry_point("fwd")
    run(network, {})
    first.data[...] = 0
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(entry.function)(entry.argument, 0)
    assert np.array_equal(first.numpy(), wanted)


def test_a_causal_layer_stays_local_in_the_bands_that_have_no_padding(banding):
    banding(128 << 10)
    graph, w = Graph(), np.random.default_rng(0).normal(size=(48, 48, 3))
    y = each(graph, graph.input("x", (1, 48, 4000), layout="channels_last"), "abs")
    graph.output("y", graph.add(ConvDescriptor(y.shape, w.shape, padding="causal"), input=y, filter=w))
    network = create_network(graph, threads=2)
    assert " bands, " in network.explain()
    for now in range(2001, 2007):
        x = np.ones((1, 48, 4000))
        x[..., now:] = np.nan
        assert not np.isnan(run(network, {"x": x})["y"][..., :now]).any()
