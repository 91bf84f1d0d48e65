"""Chooses the type of each variable's gradient, so that a wide weight's never passes through a narrower type."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from convplan.layouts.elements import Element
from convplan.network.building.nodes import Node, Variable
from convplan.problem.roles import widest

_VECTORS = ("scale", "bias")


def gradient_types(nodes: Sequence[Node], trained: Collection[Variable]) -> dict[Variable, Element]:
    """A gradient has its variable's type, unless that is a weight or a copy that is made from a wider one."""
    types, weights = {variable: variable.element for variable in trained}, weights_among(nodes)
    for node in nodes:
        is_copy = node.rearrangement or (node.elementwise and not node.post_ops)
        if node.output in trained and (is_copy or node.output in weights):
            sources = [types[each] for each in _sources(node) if each in trained]
            types[node.output] = widest([node.output.element, *sources])
    return types


def weights_among(nodes: Sequence[Node]) -> set[Variable]:
    """The operands whose gradients are long sums, and what they are made from."""
    found = set()
    for node in reversed(nodes):
        if not node.rearrangement:
            found |= {node.reads[role] for role in ("filter", *_VECTORS) if role in node.reads}
            if "residual" in node.reads and node.reads["residual"].shape != node.output.shape:
                found.add(node.reads["residual"])
        if node.output in found:
            found.update(_sources(node))
    return found


def _sources(node: Node) -> list[Variable]:
    """The operands whose gradients are as large as the output's, and so need as wide a type."""
    if node.convolution:
        return []
    return [variable for role, variable in node.reads.items() if role not in _VECTORS]
