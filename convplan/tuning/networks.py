"""`tune_network`: shares a time budget among the layers of a graph, as they are after fusion."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from convplan.network.building.graph import Graph
from convplan.network.compiling.cached import checked_graph, checked_request
from convplan.network.compiling.compiler import NetworkCompiler
from convplan.tuning.tuner import Tuning, checked_budget, tune

_LEAST_SECONDS = 1.0  # for a layer. In less, it would compile too few rivals to find a better plan


def tune_network(
    graph: Graph,
    budget: float = 60.0,
    *,
    progress: bool | Callable[[str], object] = True,
    **keywords: Any,
) -> list[Tuning]:
    """Tune the slowest layers first, for about `budget` seconds in all. `create_network` then uses what was saved."""
    end = time.perf_counter() + checked_budget(budget)
    loads = NetworkCompiler(checked_graph(graph), checked_request(**keywords), None).estimated_cycles()
    # A reproducible band takes its sums from the whole layer, which `tune` cannot be told.
    waiting = sorted((each for each in loads if each.cut_from is None), key=loads.__getitem__)
    found: list[Tuning] = []
    while waiting and (left := end - time.perf_counter()) > (_LEAST_SECONDS / 2 if found else 0):
        share = loads[waiting[-1]] / (sum(map(loads.__getitem__, waiting)) or 1)
        layer = waiting.pop()
        seconds = min(max(left * share, _LEAST_SECONDS), left)
        found.append(tune(layer.descriptor, seconds, progress=progress, **keywords | layer.keywords))
    return found
