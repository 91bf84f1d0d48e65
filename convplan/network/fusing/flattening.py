"""Runs elementwise layers on one long row, so that a filter and its gradient need not change layout for them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from convplan.codegen.ir.sizes import varies
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Node, Variable
from convplan.network.building.rearrangements import Reshape


def flattened(nodes: list[Node], results: Collection[Variable]) -> list[Node]:
    """The fused nodes, of which those that write one of `results` run on rows if they can."""
    builder, rows = Builder(), dict[Variable, Variable]()
    for node in nodes:
        if node.output not in results or not _can_be_flat(node):
            builder.nodes.append(node)
            continue
        reads = {role: rows.get(x) or builder.reshape(x, (1, math.prod(x.shape))) for role, x in node.reads.items()}
        desc = node.layer.on_row({role: each.shape for role, each in reads.items()})
        row = rows[node.output] = Variable(reads["input"].shape, node.output.element)
        builder.nodes.append(replace(node, op=desc, reads=reads, writes={"output": row}))
        builder.nodes.append(Node(Reshape(), {"input": row}, node.writes))
    return builder.nodes


def _can_be_flat(node: Node) -> bool:
    shape = node.output.shape
    if node.rearrangement or not node.layer.is_elementwise or not node.layer.window(1) or varies(*shape):
        return False
    fits = all(each.shape == shape or math.prod(each.shape) == 1 for each in node.reads.values())
    return fits and shape != (1, math.prod(shape)) and node.reads.keys() <= set(node.layer.pixel_roles)
