"""Everything that decides a network's image, and its key in the disk cache."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convplan import execution, memory, network
from convplan.codegen.compiling.cache import digest, source_digest
from convplan.codegen.cpu.jit import COMPILER
from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import host_target
from convplan.memory.arrays import Array
from convplan.network.building.graph import Graph
from convplan.network.building.nodes import Variable
from convplan.network.running.stream_image import Streaming
from convplan.planning import planner, tuning_file

_OWN_SOURCE = source_digest(*(Path(package.__path__[0]) for package in (execution, memory, network)))
SOURCE = digest((_OWN_SOURCE, planner.SOURCE))  # of all that makes or reads an image


class Request(NamedTuple):
    """The checked options of one compilation."""

    target: Target
    threads: int
    algorithm: str
    precision: str
    reproducible: bool
    only_outputs: frozenset[str] | None = None  # asks for a bwd alone, from the gradients of these outputs
    streaming: Streaming | None = None  # asks for one push of a stream


def graph_constants(graph: Graph) -> list[Variable]:
    """The graph's constants in a fixed order. An image refers to them by their positions here."""
    return [variable for variable in _variables(graph) if variable.is_constant]


def constant_arrays(graph: Graph) -> list[Array]:
    return [each.data for each in graph_constants(graph) if each.data is not None]


def cache_key(graph: Graph, request: Request) -> tuple[object, ...]:
    """The values of the constants are part of the key, because fusion looks at them."""
    numbers = {variable: number for number, variable in enumerate(_variables(graph))}

    def numbered(operands: Mapping[str, Variable]) -> list[tuple[str, int]]:
        return [(role, numbers[variable]) for role, variable in operands.items()]

    variables = [(each.shape, each.element.name, _fingerprint(each.data)) for each in numbers]
    nodes = [
        (node.op, numbered(node.reads), numbered(node.writes), node.names, node.algorithm, node.precision)
        for node in graph._builder.nodes
    ]
    ports = [
        [(name, numbers[port.variable], port.layout) for name, port in side.items()]
        for side in (graph._inputs, graph._outputs)
    ]
    updates = [(numbers[old], numbers[new]) for old, new in graph._updates.items()]
    structure = variables, nodes, ports, updates, list(graph._gradients.items()), graph._ranges
    return "network", SOURCE, COMPILER, host_target(), request, tuning_file.fingerprint(), structure


def _variables(graph: Graph) -> list[Variable]:
    found = [port.variable for port in graph._inputs.values()]
    for node in graph._builder.nodes:
        found += [*node.reads.values(), *node.writes.values()]
    found += [port.variable for port in graph._outputs.values()]
    found += graph._updates.values()
    return list(dict.fromkeys(found))


def _fingerprint(data: Array | None) -> object:
    if data is None:
        return None
    order = sorted(range(data.ndim), key=lambda axis: -abs(data.strides[axis]))  # so a transpose needs no copy
    in_memory = np.ascontiguousarray(data.transpose(order)).reshape(-1).view("uint8")
    return str(data.dtype), order, hashlib.sha256(in_memory.data).hexdigest()
