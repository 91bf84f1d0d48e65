"""What a `Network` keeps of its making, so that it can be saved and compiled again."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.encoding import Bytes, decoded, durably_encoded, encoded
from convplan.execution.saved_file import Build, write_saved
from convplan.layouts.errors import UnsupportedError
from convplan.memory.arrays import Array
from convplan.network.building.graph import Graph
from convplan.network.compiling.request import SOURCE, Request
from convplan.network.running.image import NetworkImage

_MOST_IN_MEMORY = 8 << 20  # bytes


class NetworkModel(NamedTuple):
    """A copy of the graph as it was compiled, and the keywords of `create_network` except for the heuristic."""

    graph_bytes: Bytes | None  # None if it holds values of the user's own classes
    options: Mapping[str, Any]

    @classmethod
    def of(cls, graph: Graph, options: Mapping[str, Any]) -> NetworkModel:
        try:
            return cls(set_aside(*durably_encoded(graph)), options)
        except TypeError:
            return cls(None, options)

    @property
    def graph(self) -> Graph:
        found: Graph = decoded(self._checked_bytes)
        return found

    def starting_from(self, states: Mapping[str, Array]) -> NetworkModel:
        """The same graph, in which these states have other initial values."""
        if not states:
            return self
        graph = self.graph
        graph._initial |= states
        return self.of(graph, self.options)

    def save(self, path: Any, image: NetworkImage) -> None:
        """A GPU's kernels are not saved."""
        target, build = image.target, None
        if isinstance(target, CpuTarget):
            build = Build.of(SOURCE, target, self.options["isa"] is not None, image.threads)
        write_saved(
            path,
            "stream" if image.stream else "network",
            self.options,
            build,
            [self._checked_bytes],
            [encoded(image)] if build else [],
        )

    @property
    def _checked_bytes(self) -> Bytes:
        if self.graph_bytes is None:
            raise UnsupportedError("this network's graph has subclasses of convplan's classes; build it without them")
        return self.graph_bytes


def plain_options(request: Request, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `request` was checked from, but for the device, as the plain values of a saved file."""
    return {
        "threads": None if keywords.get("threads") is None else request.threads,
        "isa": keywords.get("isa"),
        "algorithm": request.algorithm,
        "flush_subnormals": bool(keywords.get("flush_subnormals")),
        "precision": request.precision,
        "reproducible": request.reproducible,
    }


def set_aside(*chunks: Bytes) -> Bytes:
    """These bytes, joined. Most networks are never saved, so many go to a nameless file, and take no memory."""
    if sum(map(len, chunks)) > _MOST_IN_MEMORY:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            file.writelines(chunks)
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return b"".join(chunks)
