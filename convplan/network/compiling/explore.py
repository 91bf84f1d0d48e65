"""Plans a network without compiling it, for this machine or for one that is only described."""

from __future__ import annotations

from typing import Any

from convplan.codegen.targets import Target
from convplan.network.building.graph import Graph
from convplan.network.compiling.cached import checked_graph, checked_request
from convplan.network.compiling.compiler import NetworkCompiler
from convplan.planning.decisions import Heuristic


def explain_network(
    graph: Graph, *, target: Target | str | None = None, heuristic: Heuristic | None = None, **keywords: Any
) -> str:
    """What `create_network(graph, ...).explain()` would say, here or on the machine given as `target`."""
    compiler = NetworkCompiler(checked_graph(graph), checked_request(target, **keywords), heuristic)
    compiler.decide()
    return compiler.explain()
