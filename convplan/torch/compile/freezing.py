"""Finds the nodes that depend only on a graph's parameters and buffers, and computes them once."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch

from convplan.torch import ops, private


def constant_nodes(graph: Any, weights: Collection[Any]) -> set[Any]:
    """The nodes whose values depend only on `weights`, the inputs that are promised not to change."""
    constants = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_written = any(private.writes_in_place(user.target) and user.args[0] is node for user in node.users)
            if node in weights and not is_written:
                constants.add(node)
        elif node.op == "get_attr" or (is_pure(node.target) and constants.issuperset(node.all_input_nodes)):
            constants.add(node)
    return constants


def evaluate(module: Any, nodes: Sequence[Any], inputs: Sequence[Any]) -> dict[Any, Any]:
    """Compute the values of `nodes`, and of the nodes that they are computed from."""
    needed = set(nodes)
    for node in reversed(module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in filter(needed.__contains__, module.graph.nodes):
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op != "placeholder":
            arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*arguments, **keywords)
    return values


def is_pure(target: Any) -> bool:
    """Whether an operator only computes its result. One from another library may have a state, and so counts as not."""
    if private.is_aten_operator(target):
        return not private.writes_in_place(target) and torch.Tag.nondeterministic_seeded not in target.tags
    return target is operator.getitem or target in ops.GEOMETRY_STARTS
