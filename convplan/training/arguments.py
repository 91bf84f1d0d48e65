"""The checks that the functions of this package share. They come first, so that an error leaves the graph as it was."""

from __future__ import annotations

import math
from typing import Any

from convplan.layouts.checks import is_number
from convplan.layouts.elements import element
from convplan.layouts.errors import DescriptorError, shown
from convplan.network.building.graph import Graph
from convplan.network.building.states import free_name
from convplan.network.building.value import Value, graph_of


def graph_of_float(value: Any, argument: str, **others: Any) -> Graph:
    """As `graph_of`, for a value that must be a float."""
    graph = graph_of(value, argument, **others)
    if not element(value.dtype).is_float:
        raise DescriptorError(f"{argument} has type {value.dtype}; convert it with astype('float32')")
    return graph


def number_below(value: Any, argument: str, limit: float = math.inf) -> float:
    if isinstance(value, bool) or not is_number(value) or not 0 <= value < limit:
        wanted = "a finite number that is not negative" if limit == math.inf else f"a number from 0 to below {limit}"
        raise DescriptorError(f"{argument}={shown(value)}; use {wanted}")
    return float(value)


def counter(graph: Graph, name: str) -> Value:
    """A new state that counts the runs before this one. It is float64, as float32 would stop at 2**24."""
    count = graph.state(free_name(graph, name), [0], "float64")
    graph.update(count, count + 1)
    return count
