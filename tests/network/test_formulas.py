"""Elementwise layers that no epilogue takes become one pass."""

import numpy as np
import pytest
from effort import examples
from graphs import arrays_for, each, run
from harness import fenced
from hypothesis import given
from hypothesis import strategies as st

import convplan
from convplan import ElementwiseDescriptor, Graph, Size

UNARY = {"relu": lambda x: np.maximum(x, 0), "abs": np.abs, "neg": np.negative, "tanh": np.tanh}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def passes_of(network):
    return [line for line in network.explain().splitlines() if ". elementwise" in line or ". formula" in line]


@examples(22, times=28)
@given(st.data())
def test_any_chain_with_numbers_channels_and_earlier_values_is_one_pass(data):
    shape = data.draw(st.sampled_from([(2, 3, 5, 7), (1, 32, 9), (3, 20), (1, 24, 2, 3, 4)]))
    dtype = data.draw(st.sampled_from(["float32", "float64"]))
    rng, graph = np.random.default_rng(0), Graph()
    x = rng.uniform(-1, 1, shape).astype(dtype)
    values = [(graph.input("x", shape, dtype), x)]
    for _ in range(data.draw(st.integers(2, 12))):
        (value, array), name = values[-1], data.draw(st.sampled_from([*UNARY, *BINARY]))
        if name in UNARY:
            values.append(
                (graph.add(ElementwiseDescriptor(shape, [name], dtype=dtype), input=value), UNARY[name](array))
            )
            continue
        if data.draw(st.booleans()):
            other, numbers = data.draw(st.sampled_from(values))
        else:
            numbers = rng.uniform(-1, 1, [data.draw(st.sampled_from([1, size])) for size in shape]).astype(dtype)
            other = graph.constant(numbers, dtype)
        desc = ElementwiseDescriptor(shape, [name], residual_shape=numbers.shape, dtype=dtype)
        values.append((graph.add(desc, input=value, residual=other), BINARY[name](array, numbers)))
    graph.output("y", values[-1][0])
    network = convplan.create_network(graph)
    np.testing.assert_allclose(run(network, {"x": x})["y"], values[-1][1], rtol=1e-5, atol=1e-5)
    assert len(passes_of(network)) == 1


@pytest.mark.parametrize("at_end", [False, True])
def test_a_formula_stays_within_its_tensors(at_end):
    graph, data = Graph(), arrays_for(x=(2, 5, 7), scale=(1, 5, 1), shift=(2, 1, 7))
    x, scale, shift = (graph.input(name, array.shape) for name, array in data.items())
    graph.output("y", each(graph, each(graph, each(graph, x, "mul", scale), "add", shift), "max", x))
    network, tensors = convplan.create_network(graph), {}
    for role in network.roles:
        physical = network.tensor(role, data.get(role)).data
        memory = fenced(physical.nbytes, at_end).view(physical.dtype).reshape(physical.shape)
        memory[...] = physical
        tensors[role] = network.wrap(role, memory)
    network.bind(**tensors)
    network.execute("fwd")
    assert network.explain().count(". formula") == 1
    wanted = np.maximum(data["x"] * data["scale"] + data["shift"], data["x"])
    np.testing.assert_allclose(tensors["y"].numpy(), wanted, rtol=1e-6, atol=1e-6)


def scaled_and_shifted(graph, x, times=1):
    for _ in range(times):
        x = each(graph, x, "mul", graph.constant(np.arange(1, 17, dtype="f").reshape(1, 16, 1) % 2 * 2 - 1))
        x = each(graph, x, "add", graph.constant(np.arange(16, dtype="f").reshape(1, 16, 1) % 2))
    return x


def test_a_value_that_is_read_elsewhere_is_still_written():
    graph = Graph()
    middle = scaled_and_shifted(graph, graph.input("x", (1, 16, Size("length", 1, 99))))
    graph.output("middle", middle)
    graph.output("y", scaled_and_shifted(graph, middle))
    network = convplan.create_network(graph)
    network.resize(length=7)
    found = run(network, {"x": np.full((1, 16, 7), 3, "f")})
    assert found["middle"][0, :2, 6].tolist() == [3, -2] and found["y"][0, :2, 6].tolist() == [3, 3]
    assert len(passes_of(network)) == 2


def test_a_chain_with_more_operands_than_a_formula_holds_is_cut():
    graph = Graph()
    graph.output("y", scaled_and_shifted(graph, graph.input("x", (1, 16, 5)), times=40))
    network = convplan.create_network(graph)
    assert (run(network, {"x": np.full((1, 16, 5), 3, "f")})["y"] == 3).all() and len(passes_of(network)) == 3


@pytest.mark.parametrize("narrow, wanted", [("bfloat16", 256), ("uint8", 255), ("float32", 257)])
def test_a_cast_still_rounds(narrow, wanted):
    graph = Graph()
    x = scaled_and_shifted(graph, graph.input("x", (1, 16, 5)))
    x = graph.add(ElementwiseDescriptor(x.shape, [], output_dtype=narrow), input=x)
    x = graph.add(ElementwiseDescriptor(x.shape, [], dtype=narrow, output_dtype="float32"), input=x)
    graph.output("y", scaled_and_shifted(graph, x))
    assert run(convplan.create_network(graph), {"x": np.full((1, 16, 5), 257, "f")})["y"][0, 0, 0] == wanted
