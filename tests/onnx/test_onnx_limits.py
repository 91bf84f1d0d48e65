"""A small file can describe a model that no machine could write out."""

import numpy as np
import onnx
import pytest
from onnx import helper

import convplan.onnx
from convplan import DescriptorError
from convplan.onnx.reading import limits
from convplan.onnx.reading.control_flow import nodes_within
from convplan.onnx.reading.loading import read_model

OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(1, 2, 3)


def graph(nodes, inputs=()):
    def declared(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape)

    return helper.make_graph(nodes, "graph", [*map(declared, inputs)], [declared(nodes[-1].output[0])])


def model(nodes, functions=()):
    return helper.make_model(graph(nodes, "x"), functions=functions, opset_imports=OPSETS, ir_version=10)


def call(level, source="x", result="y", **attributes):
    return helper.make_node(f"f{level}", [source], [result], domain="local", **attributes)


def function(level, nodes, attributes=()):
    return helper.make_function("local", f"f{level}", ["x"], [nodes[-1].output[0]], nodes, OPSETS, attributes)


def calling(levels, times):
    """Each function calls the one below it so many times."""
    names = ["x", *(f"y{number}" for number in range(times))]
    functions = [function(0, [helper.make_node("Relu", ["x"], ["y"])])]
    for level in range(1, levels):
        functions.append(function(level, [call(level - 1, *names[n : n + 2]) for n in range(times)]))
    return model([call(levels - 1)], functions)


def branching(levels):
    """Built in place, since protobuf refuses to copy a deep message."""
    built = model([helper.make_node("Relu", ["x"], ["y"])])
    built.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "yes"))
    node = built.graph.node[0]
    for level in range(levels):
        leaf = graph([helper.make_node("Relu", ["x"], [f"y{level}"])])
        node.CopyFrom(helper.make_node("If", ["yes"], node.output, else_branch=leaf, then_branch=leaf))
        node = node.attribute[1].g.node[0]
    return built


def lending(levels):
    """Each function puts the graph that it is given into both branches of the one that it passes on."""

    def both_branches(result):
        node = helper.make_node("If", ["x"], [result])
        for name in ("then_branch", "else_branch"):
            node.attribute.add(name=name, ref_attr_name="body", type=onnx.AttributeProto.GRAPH)
        return node

    functions = [function(0, [both_branches("y")], ["body"])]
    for level in range(1, levels):
        functions.append(function(level, [call(level - 1, body=graph([both_branches("z")]))], ["body"]))
    leaf = graph([helper.make_node("Constant", [], [f"c{number}"], value_float=1.0) for number in range(5)])
    return model([call(levels - 1, body=leaf)], functions)


@pytest.mark.parametrize("read", [convplan.onnx.Session, convplan.onnx.convolutions])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: calling(20, 10), "10,000,000,000,000,000,000 nodes"),
        (lambda: calling(limits.MAX_NESTING + 1, 1), "nest more than 24 deep"),
        (lambda: calling(5000, 1), "nest more than 24 deep"),
        (lambda: branching(limits.MAX_NESTING + 1), "nest more than 24 deep"),
        (lambda: branching(2000), "nest more than 24 deep"),
        (lambda: model([call(0)], [function(0, [call(0)])]), "without end"),
        (lambda: model([helper.make_node("Relu", ["x"], ["y"])], [function(0, [call(0)])]), "without end"),
    ],
)
def test_a_model_past_a_limit_is_refused(read, make, words):
    with pytest.raises(DescriptorError, match=words):
        read(make())


@pytest.mark.parametrize("make", [lambda levels: calling(levels, 1), branching])
def test_a_model_at_the_limit_of_nesting_runs(make):
    (y,) = convplan.onnx.Session(make(limits.MAX_NESTING).SerializeToString()).run(None, {"x": X})
    np.testing.assert_array_equal(y, np.maximum(X, 0))


@pytest.mark.parametrize("source", [calling(4, 3), branching(3), lending(3)], ids=["calls", "branches", "lent graphs"])
def test_nodes_are_counted_as_they_will_be_written_out(source, monkeypatch):
    written = len(list(nodes_within(read_model(source).graph)))
    monkeypatch.setattr(limits, "MAX_NODES", written - 1)
    with pytest.raises(DescriptorError, match=f"has {written} nodes"):
        read_model(source)
