"""Networks on the emulation and on a card, against the same graphs on the CPU."""

import numpy as np
import pytest
from graphs import arrays_for, conv, each, residual_block, run

from convplan import ConvDescriptor, Graph, NormDescriptor, PoolDescriptor, create_network, training


@pytest.mark.parametrize("trains", [False, True])
def test_cuda_network(cupy, trains):
    graph, data = Graph(), arrays_for(x=(2, 8, 6, 6), w=(5, 8, 3, 3), grad_y=(2, 3, 3, 4))
    x, w = (graph.input(name, data[name].shape, gradient=trains) for name in "xw")
    y = graph.add(ConvDescriptor(x.shape, w.shape, padding=1), input=x, filter=w)
    y = each(graph, graph.add(NormDescriptor(y.shape), input=y, scale=np.ones(5), bias=np.ones(5)), "relu")
    y = graph.add(PoolDescriptor((2, 13, 6, 6), 2, kind="average"), input=graph.concat([y, x]))
    graph.output("y", graph.permute(conv(graph, graph.channels(y, 1, 12), 4)[0], (0, 2, 3, 1)))
    found, wanted = (run(create_network(graph, device=device), data) for device in ("cuda", "cpu"))
    for role in wanted.keys() - {"saved"}:
        np.testing.assert_allclose(found[role], wanted[role], rtol=1e-4, atol=1e-4, err_msg=role)


def test_cuda_formula(cupy):
    graph, data = Graph(), arrays_for(x=(2, 5, 7), scale=(1, 5, 1), shift=(2, 1, 7))
    x, scale, shift = (graph.input(name, array.shape) for name, array in data.items())
    graph.output("y", each(graph, each(graph, each(graph, x, "mul", scale), "add", shift), "max", x))
    network = create_network(graph, device="cuda")
    assert network.explain().count(". formula") == 1
    wanted = np.maximum(data["x"] * data["scale"] + data["shift"], data["x"])
    np.testing.assert_allclose(run(network, data)["y"], wanted, rtol=1e-6, atol=1e-6)


def test_cuda_network_launches_as_one_graph_on_memory_that_it_has_seen(cupy, request):
    graph, definition = residual_block((2, 16, 9))
    network = create_network(graph, device="cuda")
    log = request.getfixturevalue("machine").log if "machine" in request.fixturenames else None
    buffers = [{role: network.tensor(role) for role in "xy"} for _ in range(2)]
    for turn in range(6):
        memory, x = buffers[turn % 2], np.roll(arrays_for(x=(2, 16, 9))["x"], turn)
        memory["x"].copy_from(x)
        network.bind(**memory)
        network.execute("fwd")
        assert not log or log[-1][0] == ("launch" if turn < 2 else "graph")
        np.testing.assert_array_equal(memory["y"].numpy(), definition(x))

    with cupy.cuda.Stream(non_blocking=True) as stream:  # within the caller's own graph
        memory["y"].copy_from(np.zeros_like(definition(x)))
        stream.begin_capture()
        network.execute("fwd")
        captured = stream.end_capture()
        cupy.cuda.runtime.graphLaunch(captured.graphExec, stream.ptr)
        np.testing.assert_array_equal(memory["y"].numpy(), definition(x))


def test_cuda_training_step(cupy):
    graph, data = Graph(), arrays_for(x=(4, 8), w=(3, 8))
    x, w = training.dropout(graph.input("x", (4, 8)), 0.5), graph.state("w", data.pop("w"))
    scores = graph.add(ConvDescriptor(x.shape, w.shape), input=x, filter=w)
    training.sgd(training.cross_entropy(scores, graph.constant([0, 1, 2, 1], "int32")), [w], 0.5)
    found = []
    for device in ("cuda", "cpu"):
        network = create_network(graph, device=device)
        network.bind(x=network.tensor("x", data["x"]))
        network.execute("fwd")
        network.execute("fwd")
        found.append(network._present_states()["w"])
    np.testing.assert_allclose(*found, atol=1e-5)
