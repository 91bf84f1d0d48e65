"""The `Network` handle, and `create_network`."""

from __future__ import annotations

from typing import Any

from convplan.execution.handle import Handle
from convplan.layouts.errors import UnsupportedError
from convplan.network.building.graph import Graph
from convplan.network.compiling.cached import compile_network
from convplan.network.running.compiled import CompiledNetwork
from convplan.network.running.network_pass import NetworkPass
from convplan.planning.decisions import Heuristic


class Network(Handle[NetworkPass]):
    """A compiled graph and the memory bound to it. Its roles are the graph's inputs and outputs."""

    _kind = "network"
    _for_more_passes = "it has bwd if an input has gradient=True"

    def __init__(self, compiled: CompiledNetwork) -> None:
        image = compiled.image
        super().__init__(compiled.passes, image.roles, image.ranges, compiled.device, image.threads, image.zero_points)
        self._explanation = image.explanation

    def explain(self) -> str:
        """Describe each step, with what was fused into it, its solver and its layouts, and the network's memory."""
        self._check_open()
        return self._explanation

    def __reduce__(self) -> Any:
        raise UnsupportedError("a Network holds machine code and cannot be copied; create another from its graph")

    def __repr__(self) -> str:
        return f"<{'Network' if self._passes else 'closed Network'} {'/'.join(self.passes)} of {len(self.roles)} roles>"


def create_network(
    graph: Graph,
    *,
    device: str = "cpu",
    threads: int | None = None,
    isa: str | None = None,
    algorithm: str = "auto",
    flush_subnormals: bool = False,
    heuristic: Heuristic | None = None,
    precision: str = "highest",
) -> Network:
    """Fuse, lay out, plan and compile `graph`. The keywords are `create_layer`'s, and hold for every layer."""
    return Network(compile_network(graph, device, threads, isa, algorithm, flush_subnormals, heuristic, precision))
