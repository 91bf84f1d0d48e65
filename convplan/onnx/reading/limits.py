"""Refuses a model that is too deep or too large, before its functions are inlined."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from convplan.layouts.errors import DescriptorError
from convplan.onnx.reading.control_flow import graphs_of
from convplan.onnx.reading.functions import callee, functions_of

MAX_NESTING = 24  # levels of branches, loops and calls. Protobuf cannot parse much more
MAX_NODES = 500_000


class _Extent(NamedTuple):
    """The size and depth of a graph or a function, with every call in it inlined."""

    nodes: int = 0
    nesting: int = 0
    borrowed: int = 0  # how many times it uses a graph that its caller passes as an attribute


def check_limits(model: Any) -> None:
    measurer = _ModelMeasurer(model)
    nodes = measurer.body(model.graph.node, 0).nodes
    for key in measurer.functions:  # including functions that nothing calls
        measurer.function(key, 1)
    if nodes > MAX_NODES:
        raise DescriptorError(
            f"this model has {nodes:,} nodes with its functions written out, and {MAX_NODES:,} is the "
            "limit; split it into several models"
        )


class _ModelMeasurer:
    """Measures graphs without inlining anything. `level` counts the branches, loops and calls around each."""

    def __init__(self, model: Any) -> None:
        self.functions = functions_of(model)
        self._measured: dict[tuple[str, str, str], _Extent] = {}

    def body(self, nodes: Iterable[Any], level: int) -> _Extent:
        check_nesting(level)
        whole = _together(self._node(node, level) for node in nodes)
        check_nesting(level + whole.nesting)
        return whole

    def function(self, key: tuple[str, str, str], level: int) -> _Extent:
        if key not in self._measured:
            self._measured[key] = self.body(self.functions[key].node, level)
        return self._measured[key]

    def _node(self, node: Any, level: int) -> _Extent:
        function = self.functions.get(callee(node))
        graphs = graphs_of(node)
        if function is not None:
            graphs += [each.g for each in function.attribute_proto if each.HasField("g")]
        held = [self.body(graph.node, level + 1) for graph in graphs]
        held += [_Extent(borrowed=1) for each in node.attribute if each.ref_attr_name and each.type == each.GRAPH]
        given = _together(held)
        if function is None:
            return _Extent(1 + given.nodes, 1 + given.nesting if held else 0, given.borrowed)
        called = self.function(callee(node), level + 1)
        nodes = called.nodes + called.borrowed * given.nodes
        return _Extent(max(nodes, 1), 1 + called.nesting + given.nesting, called.borrowed * given.borrowed)


def _together(extents: Iterable[_Extent]) -> _Extent:
    nodes = nesting = borrowed = 0
    for each in extents:
        nodes, nesting, borrowed = nodes + each.nodes, max(nesting, each.nesting), borrowed + each.borrowed
    return _Extent(nodes, nesting, borrowed)


def check_nesting(levels: int) -> None:
    if levels > MAX_NESTING:
        raise DescriptorError(
            f"this model's branches, loops and local functions nest more than {MAX_NESTING} deep, or its functions "
            "call one another without end; export it with less nesting"
        )
