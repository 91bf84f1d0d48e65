"""What streams of one model share: its graph, and the code and constants for each setting of its other sizes."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convplan.codegen.compiling.cache import digest
from convplan.codegen.ir.sizes import Sizes
from convplan.frontend.ranges import MOST_RANGES, with_latest
from convplan.memory.arrays import Array
from convplan.memory.device import HOST
from convplan.native.loaded import LoadedProgram
from convplan.native.program import NativeProgram
from convplan.network.building.graph import Graph
from convplan.network.compiling.cached import checked_request, image_for_cpu
from convplan.network.compiling.request import Request, cache_key, constant_arrays
from convplan.network.running.compiled import loaded_constants
from convplan.network.running.image import NetworkImage
from convplan.network.running.saving import NetworkModel
from convplan.network.running.stream_image import TIME, Streaming, StreamPort
from convplan.planning.decisions import Heuristic


class CompiledStream:
    """The code for one setting of the sizes other than time."""

    def __init__(self, image: NetworkImage, graph: Graph, flushes: bool, others: Mapping[str, int]) -> None:
        assert image.stream
        self.image, self.stream, self.others = image, image.stream, others
        roles = [(role, role) for role in (*self.stream.inputs, *self.stream.outputs)]
        constants = loaded_constants(image, constant_arrays(graph), HOST)
        self.program = LoadedProgram(NativeProgram.of_stream(image, roles, flushes, constants))
        # The sizes before and after the axis of time, with an input's columns for each unit of time between them.
        self.input_shapes = {role: _around_time(port) for role, port in self.stream.inputs.items()}
        self.held_roles = [role for role, port in self.stream.inputs.items() if port.axis is None]
        self.output_shapes = [
            (*_around_time(port)[::2], image.roles[role].element.dtype) for role, port in self.stream.outputs.items()
        ]
        self.output_clocks = [port.clock for port in self.stream.outputs.values() if port.clock]


def _around_time(port: StreamPort) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
    if port.axis is None or port.clock is None:
        return port.shape, 0, ()
    return port.shape[: port.axis], Sizes({TIME.name: 1}).of(port.clock.so_far), port.shape[port.axis + 1 :]


class StreamModel:
    def __init__(
        self, graph: Graph, model: NetworkModel, heuristic: Heuristic | None = None, image: NetworkImage | None = None
    ) -> None:
        """`model.options` has the keywords of `create_stream`, and the fields of a `Naming`."""
        self.model, self.options, self._heuristic = model, model.options, heuristic
        self.ranges = [each for each in graph._ranges if each.name != self.options["axis"]]
        self.shapes = {role: port.variable.shape for role, port in graph._inputs.items()}
        self.first = self._compiled(graph, self.options["sizes"], image)
        self._later: dict[tuple[int, ...], CompiledStream] = {}
        self.inputs, self.outputs = (self._typed(self.options[side]) for side in ("inputs", "outputs"))

    def by_name(self, results: Sequence[Array]) -> dict[str, Array]:
        """The results, which are in the order of the graph's outputs, as the user knows them."""
        left, found = dict(zip(self.first.stream.outputs, results, strict=True)), dict[str, Array]()
        names: dict[str, str] = {}  # a model may give one tensor two names
        for name, (role, dtype) in self.outputs.items():
            array = left.pop(role) if role in left else found[names[role]].copy()
            found[name], names[role] = array if array.dtype == dtype else array.view(dtype), name
        return found

    def _typed(self, roles: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The role and the type of each name."""
        types = {role: each.element.dtype for role, each in self.first.image.roles.items()}
        booleans = self.options["booleans"]
        return {name: (role, np.dtype(bool) if name in booleans else types.get(role)) for name, role in roles.items()}

    def for_sizes(self, others: Mapping[str, int]) -> CompiledStream:
        if others == self.first.others:
            return self.first
        key = tuple(others.values())
        if (found := self._later.get(key)) is None:
            found = self._compiled(self.model.graph, others)
            self._later = with_latest(self._later, key, found, MOST_RANGES)
        return found

    def _compiled(self, graph: Graph, others: Mapping[str, int], image: NetworkImage | None = None) -> CompiledStream:
        image = image or image_for_cpu(graph, request_of(self.options, others), self._heuristic)
        return CompiledStream(image, graph, self.options["flush_subnormals"], others)


def request_of(options: Mapping[str, Any], others: Mapping[str, int]) -> Request:
    keywords = {name: options[name] for name in ("threads", "isa", "algorithm", "precision", "reproducible")}
    names = tuple((role, name) for side in ("inputs", "outputs") for name, role in options[side].items())
    streaming = Streaming(options["axis"], tuple(others.items()), options["chunk"], options["shortest"], names)
    return checked_request(**keywords)._replace(streaming=streaming)


_LIVE: weakref.WeakValueDictionary[str, StreamModel] = weakref.WeakValueDictionary()


def shared_model(graph: Graph, options: Mapping[str, Any], heuristic: Heuristic | None) -> StreamModel:
    """Live streams of equal graphs share one model."""
    if heuristic:
        return StreamModel(graph, NetworkModel.of(graph, options), heuristic)
    key = digest((cache_key(graph, request_of(options, options["sizes"])), options))
    found = _LIVE[key] = _LIVE.get(key) or StreamModel(graph, NetworkModel.of(graph, options))
    return found
