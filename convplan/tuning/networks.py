"""`tune_network`: shares a time budget among the layers of a graph, as they are after fusion."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from convplan.layouts.errors import DescriptorError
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
    device: str = "cpu",
    threads: int | None = None,
    isa: str | None = None,
    algorithm: str = "auto",
    flush_subnormals: bool = False,
    precision: str = "highest",
    reproducible: bool = False,
    **unknown: Any,
) -> list[Tuning]:
    """Tune the slowest layers first, for about `budget` seconds in all. `create_network` then uses what was saved."""
    if unknown:
        raise DescriptorError(
            f"{', '.join(unknown)} is not a keyword here; use those of create_network, but no heuristic"
        )
    end = time.perf_counter() + checked_budget(budget)
    request = checked_request(device, threads, isa, algorithm, precision, reproducible)
    loads = NetworkCompiler(checked_graph(graph), request, None).estimated_cycles()
    # A reproducible band takes its sums from the whole layer, which `tune` cannot be told.
    waiting = sorted((each for each in loads if each.cut_from is None), key=loads.__getitem__)
    found: list[Tuning] = []
    while waiting and (left := end - time.perf_counter()) > (_LEAST_SECONDS / 2 if found else 0):
        share = loads[waiting[-1]] / (sum(map(loads.__getitem__, waiting)) or 1)
        layer = waiting.pop()
        seconds = min(max(left * share, _LEAST_SECONDS), left)
        machine: dict[str, Any] = {"device": device, "isa": isa, "flush_subnormals": flush_subnormals}
        found.append(tune(layer.descriptor, seconds, progress=progress, **layer.keywords, **machine))
    return found
