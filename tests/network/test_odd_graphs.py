"""Graphs at the edge of what is allowed either work, or are refused in convplan's own words."""

import numpy as np
import pytest

import convplan
from convplan import BindError, ElementwiseDescriptor, Graph, Size, UnsupportedError


def dequantised(graph, shape, zero_point):
    desc = ElementwiseDescriptor(shape, [], dtype="uint8", output_dtype="float32", zero_points=["input"])
    return graph.add(desc, input=graph.input("x", shape, "uint8"), input_zero_point=zero_point)


def second_of(graph, row):
    return graph.reshape(graph.channels(row, 1, 2), (1,))


def test_a_zero_point_is_found_in_an_input_whose_layout_the_network_chooses():
    graph = Graph()
    points = graph.input("points", (1, 3, 2), "int32", layout="auto")
    last_of_second_channel = second_of(graph, graph.reshape(graph.channels(points, 1, 2), (1, 2)))
    graph.output("y", dequantised(graph, (1, 4), last_of_second_channel))
    network, y = convplan.create_network(graph, threads=1), np.zeros((1, 4), "float32")
    values = np.full((1, 3, 2), 999, "int32")
    values[0, 1, 1] = 7
    network.bind(x=np.full((1, 4), 10, "uint8"), points=network.tensor("points", values), y=y)
    network.execute("fwd")
    assert (y == 3).all()
    values[0, 1, 1] = 256
    with pytest.raises(BindError, match="holds 256"):
        network.bind(points=network.tensor("points", values))


def test_a_stream_refuses_a_zero_point_that_is_cut_from_joined_constants():
    graph = Graph()
    joined = graph.concat([graph.constant([[1]], "int32"), graph.constant([[2]], "int32")])
    graph.output("y", dequantised(graph, (1, 4, Size("time", 1, 9)), second_of(graph, joined)))
    with pytest.raises(UnsupportedError, match="input_zero_point"):
        convplan.create_stream(graph, "time")


def test_a_ragged_list_is_no_operand():
    with pytest.raises(convplan.ConvPlanError):
        Graph().input("x", (2, 2)) + [[1, 2], [3]]  # noqa: RUF005


@pytest.mark.parametrize("layout", ["", np.arange(2)])
def test_a_gradient_layout_is_checked_like_any_other(layout):
    with pytest.raises(convplan.DescriptorError, match="layout"):
        Graph().input("x", (2, 2), gradient=True, gradient_layout=layout)
