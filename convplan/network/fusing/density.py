"""Estimates how sparse the variables after a ReLU are, for the planner."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from convplan.network.building.nodes import Node, Variable

_UNKNOWN = 0.5  # the share of a tensor that is above zero, where nothing more is known
_STEPS = 20  # densities are rounded to these, so that similar layers share their kernels


def densities(nodes: Iterable[Node]) -> dict[Variable, float]:
    """The expected share of non-zeros in each variable where that is below 1. The nodes are not fused yet.

    The estimate only steers plans. A sparse kernel checks each block, so it is right for any data.
    """
    found: dict[Variable, float] = {}
    positive: dict[Variable, float] = {}
    for node in nodes:
        if node.rearrangement:
            if all(variable in found for variable in node.reads.values()):
                found[node.output] = max(found[variable] for variable in node.reads.values())
        elif node.norm and not node.post_ops:
            positive[node.output] = _share_above_zero(node)
        elif _ends_with_relu(node):
            found[node.output] = _UNKNOWN
            if len(node.post_ops) == 1 and node.norm:
                found[node.output] = _share_above_zero(node)
            elif len(node.post_ops) == 1 and node.elementwise:
                found[node.output] = positive.get(node.input, _UNKNOWN)
        elif node.elementwise and node.post_ops == (("mul",),) and node.input in found:
            found[node.output] = found[node.input]
    return found


def _share_above_zero(norm: Node) -> float:
    """The expected share of positive results, if each channel is normal with the norm's bias and scale."""
    bias, scale = norm.reads["bias"].data, norm.reads["scale"].data
    if bias is None or scale is None:
        return _UNKNOWN
    with np.errstate(all="ignore"):
        deviations = np.nan_to_num(np.asarray(bias, float) / abs(np.asarray(scale, float)))
    share = sum(math.erfc(-each / math.sqrt(2)) / 2 for each in deviations.tolist()) / len(deviations)
    return max(round(share * _STEPS), 1) / _STEPS


def _ends_with_relu(node: Node) -> bool:
    if not node.post_ops or "output" in node.layer.zero_points:
        return False
    return node.post_ops[-1][:2] in (("relu",), ("clamp", 0.0), ("hardtanh", 0.0))
