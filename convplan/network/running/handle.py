"""The `Network` handle, and `create_network`."""

from __future__ import annotations

from typing import Any

from convplan.execution.handle import Handle
from convplan.layouts.errors import BindError, UnsupportedError
from convplan.memory.arrays import Array
from convplan.memory.device import HOST
from convplan.memory.tensor import convert
from convplan.network.building.graph import Graph
from convplan.network.compiling.cached import checked_request, compile_network
from convplan.network.running.compiled import CompiledNetwork
from convplan.network.running.image import NetworkImage
from convplan.network.running.network_pass import NetworkPass
from convplan.network.running.saving import NetworkModel, plain_options
from convplan.planning.decisions import Heuristic


class Network(Handle[NetworkPass]):
    """A compiled graph and the memory bound to it. Its roles are the graph's inputs and outputs."""

    _kind = "network"
    _for_more_passes = "it has bwd if an input has gradient=True"

    def __init__(self, compiled: CompiledNetwork, model: NetworkModel, graph: Graph) -> None:
        """The states start at their first values in `graph`, which is not kept."""
        image, initial = compiled.image, graph._initial
        super().__init__(compiled.passes, image.roles, image.ranges, compiled.device, image.threads, image.zero_points)
        # A GPU's image is not saved, and its constants may be views of the graph's arrays.
        self._made_of: tuple[NetworkImage, NetworkModel] | None
        self._made_of = image if compiled.device is HOST else image._replace(constants=()), model
        self._states = tuple(initial)
        if initial:
            self.bind(**{name: self.tensor(name, values) for name, values in initial.items()})

    def explain(self) -> str:
        """Describe each step, with what was fused into it, its solver and its layouts, and the network's memory."""
        return self._origins()[0].explanation

    def save(self, path: Any) -> None:
        """Write the graph, its present states and its machine code to one file, which `convplan.load` opens."""
        image, model = self._origins()
        model.starting_from(self._present_states()).save(path, image)

    def release(self, *roles: str) -> None:
        """Release the memory bound to these roles or, if none is named, to all but the states."""
        super().release(*roles or [name for name in (*self._memory.bindings, "scratch") if name not in self._states])

    def close(self) -> None:
        super().close()
        self._made_of = None

    def _present_states(self) -> dict[str, Array]:
        """A copy of each state, in logical order."""
        with self._lock:
            self.synchronize()
            self._memory.check_changes()
            for name in self._states:
                if self._memory.given(name) is None:
                    raise BindError(f"the state {name} has been released, so its value cannot be kept; bind it again")
            return {name: convert(self._memory.given(name), "channels_first").numpy() for name in self._states}

    def _origins(self) -> tuple[NetworkImage, NetworkModel]:
        made_of = self._made_of
        self._check_open()
        assert made_of
        return made_of

    def __reduce__(self) -> Any:
        raise UnsupportedError(
            "a Network holds machine code and cannot be copied; save it, or create another from its graph"
        )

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
    reproducible: bool = False,
) -> Network:
    """Fuse, lay out, plan and compile `graph`. The keywords are `create_layer`'s, and hold for every layer."""
    keywords: dict[str, Any] = {
        "device": device,
        "threads": threads,
        "isa": isa,
        "algorithm": algorithm,
        "flush_subnormals": flush_subnormals,
        "precision": precision,
        "reproducible": reproducible,
    }
    compiled = compile_network(graph, heuristic=heuristic, **keywords)
    options = {"device": compiled.device.name, **plain_options(checked_request(**keywords), keywords)}
    return Network(compiled, NetworkModel.of(graph, options), graph)
