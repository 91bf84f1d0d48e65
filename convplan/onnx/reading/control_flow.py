"""Walks and orders nodes, including those in the branches and loop bodies that other nodes hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any


def graphs_of(node: Any) -> list[Any]:
    graphs: list[Any] = []
    for attribute in node.attribute:
        graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
    return graphs


def nodes_within(graph: Any) -> Iterator[Any]:
    """The nodes of a graph or a function, at any depth."""
    for node in graph.node:
        yield node
        for inner in graphs_of(node):
            yield from nodes_within(inner)


def in_order(nodes: Iterable[Any]) -> list[Any]:
    """The nodes in topological order. ONNX demands that order, but ONNX Runtime accepts edited models that break it."""
    nodes = list(nodes)
    makers = {}
    for number, node in enumerate(nodes):
        makers.update({name: number for name in node.output if name})
    ordered = []
    seen = set()
    stack = [(number, False) for number in reversed(range(len(nodes)))]
    while stack:
        number, is_ready = stack.pop()
        if is_ready:
            ordered.append(nodes[number])
        elif number not in seen:
            seen.add(number)
            stack.append((number, True))
            stack.extend((makers[name], False) for name in names_read(nodes[number]) if name in makers)
    return ordered


def names_read(node: Any) -> list[str]:
    """The tensors that a node reads, including those that its branches and loops take from outside."""
    return [*node.input, *(name for graph in graphs_of(node) for name in names_taken(graph))]


def names_taken(graph: Any) -> list[str]:
    """The tensors that a branch or a loop's body takes from outside."""
    own = {each.name for each in (*graph.input, *graph.initializer)}
    own |= {each.values.name for each in graph.sparse_initializer}
    own.update(name for inner in graph.node for name in inner.output)
    read = [name for inner in graph.node for name in names_read(inner)] + [each.name for each in graph.output]
    return [name for name in read if name not in own]
