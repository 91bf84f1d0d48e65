"""Plans a network without compiling it, for this machine or for one that is only described."""

from __future__ import annotations

from typing import Any

from convplan.codegen.targets import Target
from convplan.layouts.checks import flag
from convplan.layouts.errors import DescriptorError
from convplan.network.building.graph import Graph
from convplan.network.compiling.cached import checked_graph, checked_request
from convplan.network.compiling.compiler import NetworkCompiler
from convplan.planning.decisions import Heuristic


def explain_network(
    graph: Graph,
    *,
    target: Target | str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    isa: str | None = None,
    algorithm: str = "auto",
    flush_subnormals: bool = False,
    heuristic: Heuristic | None = None,
    precision: str = "highest",
    reproducible: bool = False,
    **unknown: Any,
) -> str:
    """What `create_network(graph, ...).explain()` would say, here or on the machine given as `target`."""
    if unknown:
        raise DescriptorError(f"{', '.join(unknown)} is not a keyword here; use target or those of create_network")
    flag(flush_subnormals, "flush_subnormals")
    request = checked_request(device, threads, isa, algorithm, precision, reproducible, target)
    compiler = NetworkCompiler(checked_graph(graph), request, heuristic)
    compiler.decide()
    return compiler.explain()
