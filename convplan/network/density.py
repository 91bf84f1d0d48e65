"""Which variables follow a ReLU, and so are largely zeros."""

from __future__ import annotations

from collections.abc import Iterable

from convplan.network.nodes import Node, Variable

# About half of a ReLU's inputs are negative. Whatever the data, a sparse plan checks each block and stays right.
_AFTER_RELU = 0.5


def densities(nodes: Iterable[Node]) -> dict[Variable, float]:
    """The share of each that is expected not to be zero, where that is below 1."""
    found: dict[Variable, float] = {}
    for node in nodes:
        if node.is_layer and _ends_with_relu(node):
            found[node.output] = _AFTER_RELU
        elif not node.is_layer and all(variable in found for variable in node.reads.values()):
            found[node.output] = max(found[variable] for variable in node.reads.values())
    return found


def _ends_with_relu(layer: Node) -> bool:
    post_ops = getattr(layer.op, "post_ops", ())
    if not post_ops or "output" in getattr(layer.op, "zero_points", ()):
        return False
    return post_ops[-1][:2] in (("relu",), ("clamp", 0.0))
