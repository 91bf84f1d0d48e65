"""Follows each zero point of a graph back to the constant or the input that holds it, where it can be checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from convplan.codegen.ir.access import Buffer
from convplan.codegen.ir.views import View
from convplan.execution.zero_points import ZeroPoints, misfit, zero_point_types
from convplan.layouts.errors import DescriptorError, UnsupportedError
from convplan.memory.arrays import Array
from convplan.memory.forms import form_of
from convplan.network.building.graph import Graph, Port
from convplan.network.building.nodes import Node, Variable, roles_of


def zero_points_in_inputs(graph: Graph) -> dict[str, list[ZeroPoints]]:
    """The zero points in each input, for `bind` to check. Zero points in constants are checked here."""
    nodes = graph._builder.nodes
    writers = {node.output: node for node in nodes}
    names = {port.variable: name for name, port in graph._inputs.items()}
    found: dict[str, list[ZeroPoints]] = {}
    for node in (each for each in nodes if not each.rearrangement and each.layer.zero_points):
        for role, element in zero_point_types(roles_of(node.layer)).items():
            label, variable = " of ".join([role, *map(repr, node.names)]), node.reads[role]
            for origin, points in _origins(variable, np.indices(variable.shape), writers):
                if origin.data is not None:
                    if fault := misfit(label, origin.data[tuple(points)].tolist(), element):
                        raise DescriptorError(f"{fault}, as a zero point lies in its tensor's type")
                elif origin in names:
                    offsets = _offsets(graph._inputs[names[origin]], points)
                    found.setdefault(names[origin], []).append(ZeroPoints(element, offsets))
                else:
                    raise UnsupportedError(
                        f"{label} is the result of a layer, so nothing could check that it fits {element.name}; give "
                        "a constant or a graph.input"
                    )
    return found


def _origins(variable: Variable, points: Array, writers: Mapping[Variable, Node]) -> Iterator[tuple[Variable, Array]]:
    """Trace elements back through rearrangements. `points` has a row per axis and a column per element."""
    waiting = [(variable, points)]
    while waiting:
        variable, points = waiting.pop()
        node = writers.get(variable)
        if node and node.rearrangement:
            waiting += node.rearrangement.sources(node, points)
        else:
            yield variable, points


def _offsets(port: Port, points: Array) -> list[int]:
    variable = port.variable
    view = View(Buffer("input", variable.element), form_of(variable.shape, variable.element, port.layout).side.axes)
    return [view.at(*point).offset.constant for point in points.T.tolist()]
