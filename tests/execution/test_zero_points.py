"""A zero point outside its tensor's type is refused, by layers and by networks."""

import numpy as np
import pytest

from convplan import (
    BindError,
    ConvDescriptor,
    DescriptorError,
    ElementwiseDescriptor,
    Graph,
    PoolDescriptor,
    UnsupportedError,
    create_layer,
    create_network,
)

SHAPES = (1, 2, 3), (2, 2, 1)
ALL = ("input", "filter", "residual", "output")
CONV = ConvDescriptor(*SHAPES, dtype="uint8", zero_points="input")
LAYERS = {
    "bytes": ConvDescriptor(
        *SHAPES, dtype="uint8", output_dtype="int8", residual_dtype="uint8", post_ops=["add"], zero_points=ALL
    ),
    "int16": ConvDescriptor(*SHAPES, dtype="int16", zero_points=("input", "filter")),
    "pool": PoolDescriptor(SHAPES[0], 2, dtype="int8", output_dtype="uint8", zero_points=("input", "output")),
    "sum": ElementwiseDescriptor(SHAPES[0], ["add"], residual_dtype="int8", zero_points="residual"),
}


def bound(handle):
    handle.bind(**{role: handle.tensor(role) for role in handle.roles})
    return handle


@pytest.mark.parametrize("desc", LAYERS.values(), ids=list(LAYERS))
def test_bind_takes_the_whole_range_and_nothing_past_it(desc):
    layer = bound(create_layer(desc))
    for name in desc.zero_points:
        role, limits = f"{name}_zero_point", np.iinfo(layer.bound(name).dtype)
        for fitting, outside in ((limits.min, limits.min - 1), (limits.max, limits.max + 1)):
            good, bad = (np.full(layer.shape(role), fitting, "int32") for _ in range(2))
            bad[-1], source = outside, layer.bound("input")
            layer.bind(**{role: good})
            with pytest.raises(BindError, match=f"{role} holds {outside}, .* from {limits.min} to {limits.max}"):
                layer.bind(input=layer.tensor("input"), **{role: bad})
            assert layer.bound(role) is good and layer.bound("input") is source
            layer.execute("fwd")


def test_a_zero_point_that_is_written_after_bind_is_checked_too():
    layer = bound(create_layer(CONV))
    layer.bound("filter").copy_from(np.ones(SHAPES[1]))
    layer.execute("fwd")
    layer.bound("input_zero_point").copy_from([300])
    for call in (layer.execute, layer.execute, layer.entry_point):
        with pytest.raises(BindError, match="input_zero_point holds 300"):
            call("fwd")
    layer.bound("input_zero_point").copy_from([200])
    layer.execute("fwd")
    assert (layer.bound("output").numpy() == -400).all()


def network_with(make_zero_point):
    graph = Graph()
    operands = {"input": graph.input("x", SHAPES[0], "uint8"), "filter": np.ones(SHAPES[1])}
    graph.output("y", graph.add(CONV, name="stem", input_zero_point=make_zero_point(graph), **operands))
    return create_network(graph)


@pytest.mark.parametrize("value", [-1, 256, 2**32, np.nan])
def test_a_network_refuses_a_constant(value):
    with pytest.raises(DescriptorError, match="input_zero_point of 'stem' holds"):
        network_with(lambda graph: [value])


def test_a_network_checks_just_those_elements_of_an_input_that_are_zero_points():
    def picked(graph):
        table = graph.permute(graph.input("table", (3, 2), "int32", layout="NC16c"), (1, 0))
        joined = graph.concat([graph.constant([[999]], "int32"), graph.reshape(table, (1, 6))])
        return graph.reshape(graph.channels(joined, 3, 4), (1,))

    network, table = bound(network_with(picked)), np.full((3, 2), 999)
    table[2, 0] = 7
    network.bind(table=network.tensor("table", table))
    network.execute("fwd")
    assert (network.bound("y").numpy() == -14).all()
    with pytest.raises(BindError, match="table holds -7"):
        network.bind(table=network.tensor("table", -table))


def test_a_network_refuses_a_zero_point_that_a_layer_computes():
    def computed(graph):
        desc = ConvDescriptor((1, 1), (1, 1), dtype="int8")
        return graph.reshape(graph.add(desc, input=graph.input("a", (1, 1), "int8"), filter=[[100]]), (1,))

    with pytest.raises(UnsupportedError, match="result of a layer"):
        network_with(computed)
