"""Moves what a frozen graph derives from parameters and buffers, for its steps, into a graph that runs once."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch

from convplan.torch import private


def constant_nodes(graph: Any, weights: Collection[Any]) -> set[Any]:
    """The nodes whose values depend only on `weights`, the inputs that are promised not to change."""
    constants = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_written = any(private.writes_in_place(user.target) and user.args[0] is node for user in node.users)
            if node in weights and not is_written:
                constants.add(node)
        elif node.op == "get_attr" or (_is_pure(node.target) and constants.issuperset(node.all_input_nodes)):
            constants.add(node)
    return constants


def ancestors(graph: Any, nodes: Sequence[Any]) -> list[Any]:
    """`nodes` and all that they are computed from, in the graph's order."""
    found = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return [node for node in graph.nodes if node in found]


def hoist(module: Any, derived: Sequence[Any], readers: Sequence[Any]) -> Any:
    """Make `readers` take the values of the nodes in `derived` from a list, the new first argument of `module`.

    Returns a module that computes that list from the old arguments.
    """
    graph = module.graph
    once = torch.fx.Graph()
    needed = ancestors(graph, derived)
    copies = {node: once.placeholder(node.name) for node in graph.find_nodes(op="placeholder")}
    for node in needed:
        if node.op != "placeholder":
            copies[node] = once.node_copy(node, copies.__getitem__)
    # A view would keep its parameter, and so its model's layers, alive.
    once.output([once.call_function(torch.clone, (copies[node],)) for node in derived])
    hoisted = torch.fx.GraphModule(module, once)

    with graph.inserting_before():
        values = graph.placeholder("derived")
    for place, node in enumerate(derived):
        with graph.inserting_after(node):
            value = graph.call_function(operator.getitem, (values, place))
        node.replace_all_uses_with(value, lambda user: user in readers)
    for node in reversed(needed):
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    return hoisted


def _is_pure(target: Any) -> bool:
    """An operator from another library may have a state of its own."""
    if private.is_aten_operator(target):
        return not private.writes_in_place(target) and torch.Tag.nondeterministic_seeded not in target.tags
    return target is operator.getitem
