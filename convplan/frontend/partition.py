"""Cuts a model's graph into networks and the parts between them, which fall back to PyTorch or ONNX Runtime.

Each node gets a level, and the levels run in order, so the parts never depend on each other in a cycle. Odd levels are
networks and even levels fall back. If convplan lacks `cumsum`, then `conv, relu, cumsum, conv` has levels 1, 1, 2, 3.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeVar

N = TypeVar("N", bound=Hashable)  # a node, in the front end's own type
NO_CONVOLUTION = "no convolution lies beside it"  # the usual objection to a group


def partition(
    read_graph: Callable[[], Mapping[N, Sequence[N]]],
    reasons: dict[N, str],
    objection: Callable[[list[N]], str | None],
    has_effects: Callable[[N], bool] = lambda node: False,
) -> list[list[N]]:
    """Return the parts in running order. Either every node of a part is in `reasons`, or none is.

    `reasons` says why each node that falls back does so, and gains the nodes of every group that `objection` finds not
    worth a network. `read_graph` maps each node, in running order, to the nodes whose results it reads. It is called
    again whenever `reasons` has grown. No node moves past one that falls back and `has_effects`, such as a write.
    """
    while True:
        producers = read_graph()
        levels = _levels(producers, reasons, {node for node in producers if node in reasons and has_effects(node)})
        judged = [(group, objection(group)) for group in _connected_groups(producers, levels)]
        refused = {node: reason for group, reason in judged if reason for node in group}
        if not refused:
            return [[node for node in levels if levels[node] == level] for level in sorted(set(levels.values()))]
        reasons |= refused  # which changes the levels, and may let other groups join


def _levels(producers: Mapping[N, Sequence[N]], falling_back: Collection[N], barriers: Collection[N]) -> dict[N, int]:
    """Give each node the lowest level of its parity that its operands and the barriers allow."""
    levels: dict[N, int] = {}
    floor = highest = 0
    for node, operands in producers.items():
        level = highest if node in barriers else max([floor, *(levels[each] for each in operands)])
        parity = 0 if node in falling_back else 1
        levels[node] = level if level % 2 == parity else level + 1
        highest = max(highest, levels[node])
        if node in barriers:
            floor = levels[node]
    # A node that falls back then moves as near to its first reader as it can, so that fewer tensors cross the cuts.
    first_read: dict[N, int] = {}
    ceiling = highest
    for node in reversed(levels):
        if node in barriers:
            ceiling = levels[node]
        elif node in falling_back and node in first_read:
            levels[node] = min(first_read[node], ceiling) // 2 * 2
        for each in producers[node]:
            first_read[each] = min(first_read.get(each, highest), levels[node])
    return levels


def _connected_groups(producers: Mapping[N, Sequence[N]], levels: Mapping[N, int]) -> list[list[N]]:
    """Split the nodes of each network into the groups that are connected within it."""
    neighbours = defaultdict(list)
    for node, operands in producers.items():
        for each in operands:
            if levels[each] == levels[node]:
                neighbours[node].append(each)
                neighbours[each].append(node)
    waiting, groups = {node: True for node, level in levels.items() if level % 2}, []
    while waiting:
        group = [waiting.popitem()[0]]
        for node in group:  # which grows
            group += [other for other in neighbours[node] if waiting.pop(other, False)]
        groups.append(group)
    return groups
