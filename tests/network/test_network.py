"""The public graph and its handle. Random graphs are in tests/torch, where eager PyTorch is their reference."""

import concurrent.futures
import ctypes
import pickle
import warnings

import numpy as np
import pytest
from graphs import arrays_for, conv, residual_block, run

import convplan
from convplan import (
    BindError,
    ConvDescriptor,
    DescriptorError,
    ElementwiseDescriptor,
    Graph,
    Layout,
    NormDescriptor,
    PoolDescriptor,
    UnsupportedError,
    create_network,
)
from convplan.planning import saved

SHAPE = (2, 20, 6, 7)


def test_the_life_cycle_of_a_layer():
    graph, reference = residual_block(SHAPE)
    x = arrays_for(x=SHAPE)["x"]
    with create_network(graph, threads=2) as network:
        assert (network.roles, network.passes, network.threads, network.device) == (("x", "y"), ("fwd",), 2, "cpu")
        with pytest.raises(BindError, match=r"call network.bind\(x=network.tensor"):
            network.execute("fwd")
        y = np.empty(SHAPE, "float32")
        network.bind(x=x, y=y, scratch=np.full(network.scratch_size() + 3, 255, "uint8")[3:])
        for _ in range(2):
            network.execute("fwd")
            assert np.array_equal(y, reference(x))
            x += 1
        with pytest.raises(BindError, match="it has bwd if an input has gradient=True"):
            network.execute("bwd")
        network.bind(y=x)
        with pytest.raises(BindError, match="overlaps"):
            network.execute("fwd")
        with pytest.raises(UnsupportedError, match="cannot be copied"):
            pickle.dumps(network)
    with pytest.raises(BindError, match="this network is closed"):
        network.explain()


def test_the_callers_threads_and_the_entry_point():
    graph, reference = residual_block(SHAPE)
    network, x, y = create_network(graph, threads=2), arrays_for(x=SHAPE)["x"], np.zeros(SHAPE, "float32")
    network.bind(x=x, y=y)
    entry = network.entry_point("fwd")
    native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(entry.function)
    for work in (lambda thread: network.execute("fwd", thread=thread), lambda thread: native(entry.argument, thread)):
        y[...] = 0
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2)))
        assert np.array_equal(y, reference(x))


@pytest.mark.parametrize(
    "layout", ["channels_last", "NCHW16c", "NCHW4c", "CHWN", Layout("NHWC", 1), Layout("NHWC", within=24)], ids=str
)
def test_inputs_and_outputs_have_any_layout(layout):
    graph, reference = residual_block(SHAPE, layout)
    data = arrays_for(x=SHAPE)
    assert np.array_equal(run(create_network(graph), data)["y"], reference(data["x"]))


def test_outputs_may_be_inputs_constants_slices_and_each_other():
    graph, data = Graph(), arrays_for(x=SHAPE, unused=(3,))
    x, _ = graph.input("x", SHAPE), graph.input("unused", (3,))
    y = graph.add(ElementwiseDescriptor(SHAPE, ["neg"]), input=x)
    both = graph.concat([y, x, y, graph.constant(np.ones((2, 1, 6, 7)))])
    values = {"a": x, "b": y, "c": y, "d": both, "e": graph.channels(both, 15, 45), "f": graph.constant([1, 2])}
    for name, value in values.items():
        graph.output(name, value)
    found, x = run(create_network(graph), data), data["x"]
    joined = np.concatenate([-x, x, -x, np.ones((2, 1, 6, 7))], 1)
    for name, wanted in zip(values, (x, -x, -x, joined, joined[:, 15:45], [1, 2]), strict=True):
        assert np.array_equal(found[name], wanted), name


def test_constants_are_read_when_the_network_is_created():
    graph, w = Graph(), np.ones((1, 2))
    graph.output("y", graph.add(ConvDescriptor((1, 2), w.shape), input=graph.input("x", (1, 2)), filter=w))
    first = create_network(graph)
    w *= 2
    results = [run(network, {"x": [[1, 2]]})["y"] for network in (first, create_network(graph))]
    assert results == [[[3]], [[6]]]


def test_bytes_stay_bytes_between_layers():
    graph, x = Graph(), np.arange(2 * 16 * 4 * 4).reshape(2, 16, 4, 4) % 7
    desc = ConvDescriptor(x.shape, (16, 16, 1, 1), dtype="uint8", output_dtype="uint8", zero_points=["input"])
    operands = {"filter": 2 * np.eye(16).reshape(desc.filter_shape), "input_zero_point": [2]}
    y = graph.add(desc, input=graph.input("x", x.shape, "uint8"), **operands)
    graph.output("y", graph.add(PoolDescriptor(x.shape, 2, dtype="uint8"), input=y))
    wanted = np.maximum(2 * (x - 2), 0).reshape(2, 16, 2, 2, 2, 2).max((3, 5))
    assert np.array_equal(run(create_network(graph), {"x": x})["y"], wanted)


def test_bwd_gives_every_wanted_gradient():
    graph, data = Graph(), arrays_for(x=(2, 3), w=(4, 3), idle=(2,), grad_y=(2, 4), grad_z=(2, 4))
    x, w, _ = (graph.input(name, data[name].shape, gradient=True) for name in ("x", "w", "idle"))
    y = graph.add(ConvDescriptor((2, 3), (4, 3), post_ops=["relu"]), input=x, filter=w)
    graph.output("y", y)
    graph.output("z", y)
    found = run(create_network(graph), data)
    inner = (data["grad_y"] + data["grad_z"]) * (data["x"] @ data["w"].T > 0)
    assert np.array_equal(found["grad_x"], inner @ data["w"]) and np.array_equal(found["grad_w"], inner.T @ data["x"])
    assert not found["grad_idle"].any()


def test_a_heuristic_is_asked_about_each_layer():
    asked = []
    create_network(residual_block(SHAPE)[0], heuristic=lambda decision: asked.append(decision.descriptor.post_ops))
    assert asked == [(("relu",),), (("add",), ("relu",))]


def with_momentum(graph, x, mean, variance):
    ones = np.ones(20)
    desc = NormDescriptor(SHAPE, momentum=0.1)
    return graph.add(desc, input=x, scale=ones, bias=ones, running_mean=mean, running_variance=variance)


def trains_a_fused_layer(graph, x):
    graph.output("y", conv(graph, graph.input("t", SHAPE, gradient=True), 4, post_ops=["tanh"])[0])
    create_network(graph)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda g, x: g.input("x", (1,)), "already has an input or output 'x'"),
        (lambda g, x: g.input("scratch", (1,)), "cannot be bound"),
        (lambda g, x: g.output("grad_x", x), "cannot be bound"),
        (lambda g, x: g.input("z", (0, 3)), "1 to 2..48 elements"),
        (lambda g, x: g.input("z", (2, 3), "int8", gradient=True), "has no gradient"),
        (lambda g, x: g.input("z", (2, 3), layout="NCHW"), "has 4 axes"),
        (lambda g, x: g.output("y", np.ones(3)), "pass what a method of the graph returned"),
        (lambda g, x: Graph().output("y", x), "another graph"),
        (lambda g, x: g.add("conv", input=x), "pass ConvDescriptor"),
        (lambda g, x: g.add(ConvDescriptor(SHAPE, (4, 20, 1, 1)), input=x), "reads input, filter, but was given input"),
        (lambda g, x: g.add(PoolDescriptor((2, 20, 6, 6), 2), input=x), r"this layer needs \(2, 20, 6, 6\)"),
        (lambda g, x: g.add(PoolDescriptor(SHAPE, 2, dtype="float16"), input=x), "this layer needs float16"),
        (lambda g, x: g.add(PoolDescriptor(SHAPE, 2, input_layout="NHWC"), input=x), "chooses its layers' layouts"),
        (lambda g, x: g.add(PoolDescriptor(SHAPE, 2), input=x, algorithm="fft"), "use one of auto"),
        (lambda g, x: conv(g, x, 4, accumulate=True), "accumulate is for a layer alone"),
        (lambda g, x: with_momentum(g, x, np.ones(20), np.ones(20)), "give it a graph.state or a graph.input"),
        (lambda g, x: with_momentum(g, x, *[g.state("mean", np.ones(20))] * 2), "running_variance is updated already"),
        (trains_a_fused_layer, "give the post-ops a layer of their own"),
        (lambda g, x: g.concat([]), "at least one value"),
        (lambda g, x: g.concat([x, g.pad(x, 1)]), "differ only in their channels"),
        (lambda g, x: g.channels(x, 4, 21), "from 5 to 20"),
        (lambda g, x: g.pad(x, 6, mode="reflect"), "too wide"),
        (lambda g, x: g.permute(x, (0, 1, 2, 2)), "each axis"),
        (lambda g, x: g.reshape(x, (2, 20)), "keep the number of elements"),
        (lambda g, x: create_network(g), "has no output"),
        (lambda g, x: create_network(x), "pass a convplan.Graph"),
    ],
)
def test_mistakes_are_named(mistake, words):
    graph = Graph()
    with pytest.raises((DescriptorError, UnsupportedError), match=words):
        mistake(graph, graph.input("x", SHAPE))


def test_an_unbound_output_that_is_also_read_is_named_once():
    graph = Graph()
    y = graph.add(ElementwiseDescriptor((2, 4), ["relu"]), input=graph.input("x", (2, 4)))
    graph.output("y", y)
    graph.output("z", y)
    with pytest.raises(BindError, match="fwd needs x, y, z;"):
        create_network(graph).execute("fwd")


def test_a_graph_has_a_limit(monkeypatch):
    monkeypatch.setattr(convplan.network.building.graph, "MAX_NODES", 3)
    graph = Graph()
    x = graph.input("x", SHAPE)
    with pytest.raises(DescriptorError, match="at most 3 nodes"):
        for _ in range(4):
            x = graph.pad(x, 1)


def test_a_network_is_planned_for_another_target_without_compiling(monkeypatch):
    graph, _ = residual_block((1, 16, 8, 8))
    assert convplan.explain_network(graph, threads=2) == create_network(graph, threads=2).explain()
    monkeypatch.setattr("convplan.codegen.cpu.jit.object_code", None)
    assert "neon" in convplan.explain_network(graph, target="neon", threads=64)
    assert "implicit_gemm" in convplan.explain_network(graph, target="sm_90")


def test_a_network_takes_the_plans_that_were_tuned_for_it():
    graph, wanted = residual_block((1, 16, 8, 8))
    with warnings.catch_warnings(action="ignore"):  # other tests may be busy on the same cores
        (tuned,) = convplan.tune_network(graph, 0.2, progress=False, threads=1)
    asked = []
    convplan.explain_network(graph, threads=1, heuristic=asked.append)
    (decision,) = [each for each in asked if each.descriptor == tuned.trials[0].descriptor]
    assert saved.find(decision._planner).knobs == tuned.plan.knobs("fwd")
    x = arrays_for(x=(1, 16, 8, 8))["x"]
    assert (run(create_network(graph, threads=1), {"x": x})["y"] == wanted(x)).all()
