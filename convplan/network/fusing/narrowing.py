"""For `precision="medium"`: stores in bfloat16 the values that their readers may round to it anyway.

That halves their traffic, and spares the readers a copy. Any other value stays float32, so that residual sums, norms
and gradients lose nothing more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from convplan.layouts.elements import BFLOAT16, FLOAT32
from convplan.network.building.nodes import Node, Variable
from convplan.problem.prologue import prologue_of


def narrowed(nodes: list[Node], results: Collection[Variable], trained: Collection[Variable]) -> list[Node]:
    """The fused nodes, with bfloat16 between them where that costs no accuracy. `results` keep their types."""
    written = {node.output for node in nodes if node.output.element == FLOAT32}
    wide = {*results, *trained}
    tied = defaultdict[Variable, list[Variable]](list)  # a rearrangement's operands and result have one type
    for node in nodes:
        for role, variable in node.reads.items():
            if variable not in written:
                wide.add(variable)
            if node.rearrangement:
                tied[variable].append(node.output)
                tied[node.output].append(variable)
            elif role != "input" or not _rounds_input(node) or node.output in trained:
                wide.add(variable)
        if node.output not in written or not _can_write_narrow(node):
            wide.add(node.output)
    waiting = list(wide)
    while waiting:
        found = set(tied[waiting.pop()]) - wide
        wide |= found
        waiting += found
    narrow = {each: Variable(each.shape, BFLOAT16) for each in written - wide}
    return [_retyped(node, narrow) for node in nodes]


def _rounds_input(node: Node) -> bool:
    return bool(node.convolution) and node.precision == "medium" and not prologue_of(node.op)


def _can_write_narrow(node: Node) -> bool:
    if node.rearrangement:
        return True
    has_residual_of_its_type = node.norm and "residual" in node.reads
    return (
        node.input.element in (FLOAT32, BFLOAT16) and "batch_stats" not in node.writes and not has_residual_of_its_type
    )


def _retyped(node: Node, narrow: Mapping[Variable, Variable]) -> Node:
    reads = {role: narrow.get(each, each) for role, each in node.reads.items()}
    writes = {role: narrow.get(each, each) for role, each in node.writes.items()}
    if (reads, writes) == (node.reads, node.writes):
        return node
    if node.rearrangement:
        return replace(node, reads=reads, writes=writes)
    types = {"dtype": reads["input"].element.name, "output_dtype": writes["output"].element.name}
    if "residual" in reads:  # or its type would follow the output's
        types["residual_dtype"] = reads["residual"].element.name
    return replace(node, op=node.layer.changed(**types), reads=reads, writes=writes)
