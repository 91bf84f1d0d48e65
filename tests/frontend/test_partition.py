"""The partitioner, on graphs of plain names."""

import random

import pytest

from convplan.frontend.partition import partition


def parts_of(graph, lacking, objection=lambda group: None, effects=()):
    reasons = dict.fromkeys(lacking, "lacking")
    return [
        "".join(part) for part in partition(lambda: graph, reasons, objection, lambda node: node in effects)
    ], reasons


def test_a_path_around_a_missing_node_makes_no_cycle():
    assert parts_of({"a": "", "X": "a", "b": "a", "c": "bX"}, "X")[0] == ["ab", "X", "c"]


def test_a_refused_group_falls_back_and_lets_the_others_join():
    graph = {"a": "", "X": "a", "b": "X", "Y": "b", "c": "Y"}
    parts, reasons = parts_of(graph, "XY", lambda group: "too small" if group == ["b"] else None)
    assert parts == ["a", "XbY", "c"] and reasons["b"] == "too small"


def test_a_missing_node_moves_to_its_reader_but_not_past_a_write():
    graph = {"X": "", "a": "", "W": "a", "b": "W", "Y": "bX"}
    assert parts_of(graph, "XWY")[0] == ["a", "W", "b", "XY"]
    assert parts_of(graph, "XWY", effects="W")[0] == ["a", "XW", "b", "Y"]


@pytest.mark.parametrize("seed", range(50))
def test_random_graphs_keep_their_dependencies_and_effects_in_order(seed):
    rng, nodes = random.Random(seed), "abcdefghijklmnopqrstuvwxyz"
    graph = {node: rng.sample(nodes[:place], min(place, rng.randrange(3))) for place, node in enumerate(nodes)}
    lacking = rng.sample(nodes, 9)
    parts, reasons = parts_of(graph, lacking, lambda group: "alone" if len(group) == 1 else None, lacking[:2])
    order = "".join(parts)
    assert sorted(order) == list(nodes) and all(len({node in reasons for node in part}) == 1 for part in parts)
    assert all(order.index(each) < order.index(node) for node in nodes for each in graph[node])
    assert all(set(order.partition(node)[0]) == set(nodes.partition(node)[0]) for node in lacking[:2])
