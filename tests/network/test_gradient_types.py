"""A wide weight's gradient stays wide, whatever the type of the activations. The sums here overflow float16."""

import itertools

import numpy as np
import pytest
from graphs import run

from convplan import ConvDescriptor, ElementwiseDescriptor, Graph, NormDescriptor, PoolDescriptor, create_network

SHAPE, FILTER, ROW = (2, 4, 5, 5), (4, 4, 1, 1), (1, 4, 1, 1)
SEED = 2047  # which float16 holds, and neither it nor bfloat16 holds 50 times
SUM = 50 * SEED


def each(graph, x, *post_ops, residual=None, **keywords):
    if residual is None:
        return graph.add(ElementwiseDescriptor(x.shape, post_ops, dtype=x.dtype, **keywords), input=x)
    keywords |= {"residual_shape": residual.shape, "residual_dtype": residual.dtype}
    return graph.add(ElementwiseDescriptor(x.shape, post_ops, dtype=x.dtype, **keywords), input=x, residual=residual)


def half(graph, x):
    return each(graph, x, output_dtype="float16")


def conv(graph, x, w, **bias):
    keywords = {"bias": True, "bias_dtype": bias["bias"].dtype} if bias else {}
    desc = ConvDescriptor(x.shape, w.shape, dtype=x.dtype, filter_dtype=w.dtype, **keywords)
    return graph.add(desc, input=x, filter=w, **bias)


def ones(graph):
    return graph.constant(np.ones(FILTER), "float16")


def shared(graph, x, w):
    w = half(graph, w)
    return each(graph, conv(graph, x, w), "add", residual=conv(graph, x, w))


def norm_bias(graph, x, w):
    bias = graph.reshape(each(graph, half(graph, w), output_dtype="float32"), (4,))
    return graph.add(NormDescriptor(x.shape, dtype="float16"), input=x, scale=np.ones(4), bias=bias)


USES = {  # the weight's shape, its gradient, and the output from the graph, the activations and the weight
    "filter": (FILTER, SUM, conv),
    "cast filter": (FILTER, SUM, lambda g, x, w: conv(g, x, half(g, w))),
    "shared filter": (FILTER, 2 * SUM, shared),
    "masked filter": (FILTER, SUM, lambda g, x, w: conv(g, x, each(g, half(g, w), "mul", residual=ones(g)))),
    "cast with a post-op": (FILTER, SUM, lambda g, x, w: conv(g, x, each(g, w, "abs", output_dtype="float16"))),
    "sliced filter": (FILTER, SUM, lambda g, x, w: conv(g, x, g.channels(g.concat([half(g, w), ones(g)]), 0, 4))),
    "turned filter": (FILTER, SUM, lambda g, x, w: conv(g, x, g.permute(half(g, w), (1, 0, 2, 3)))),
    "cast bias": (ROW, SUM, lambda g, x, w: conv(g, x, ones(g), bias=g.reshape(half(g, w), (4,)))),
    "bias after a convolution": (ROW, SUM, lambda g, x, w: each(g, conv(g, x, ones(g)), "add", residual=half(g, w))),
    "factor": (ROW, SUM, lambda g, x, w: each(g, x, "mul", residual=half(g, w))),
    "norm's bias": (ROW, SUM, norm_bias),
}


def gradient_of_weight(shape, use, dtype="float32"):
    graph = Graph()
    w = graph.input("w", shape, dtype, gradient=True)
    graph.output("y", use(graph, graph.input("x", SHAPE, "float16", gradient=True), w))
    data = {"x": np.ones(SHAPE), "w": np.ones(shape), "grad_y": np.full(SHAPE, SEED)}
    return run(create_network(graph), data)["grad_w"]


@pytest.mark.parametrize("name", USES)
def test_a_float32_weight_among_float16_activations(name):
    shape, wanted, use = USES[name]
    assert set(gradient_of_weight(shape, use).flat) == {wanted}


def test_a_float32_residual():
    assert set(gradient_of_weight(ROW, lambda g, x, w: each(g, x, "mul", residual=w)).flat) == {SUM}


def test_a_float64_weight():
    assert set(gradient_of_weight(FILTER, shared, "float64").flat) == {2 * SUM}


@pytest.mark.parametrize("pools", [False, True])
def test_a_wide_gradient_meets_its_slope_before_it_is_rounded(pools):
    graph, shape = Graph(), (1, 1, 4)
    x = graph.input("x", shape, "float16", gradient=True)
    if pools:
        y = graph.add(PoolDescriptor(shape, 4, kind="average", dtype="float16", output_dtype="float32"), input=x)
    else:
        y = each(graph, each(graph, x, output_dtype="float32"), ("leaky_relu", 0.25))
    graph.output("y", y)
    found = run(create_network(graph), {"x": -np.ones(shape), "grad_y": np.full(y.shape, 2.0**17)})
    assert set(found["grad_x"].flat) == {2.0**15}


def test_casts_in_every_direction():
    graph, data = Graph(), {}
    pairs = [*itertools.permutations(["float32", "float16", "bfloat16"], 2), ("float64", "float32")]
    for number, (old, new) in enumerate([*pairs, ("float64", "bfloat16")]):
        graph.output(f"y{number}", each(graph, graph.input(f"x{number}", SHAPE, old, gradient=True), output_dtype=new))
        data[f"grad_y{number}"] = np.arange(200).reshape(SHAPE)
    found = run(create_network(graph), data)
    for name, seed in data.items():
        assert np.array_equal(found[name.replace("y", "x")], seed)
