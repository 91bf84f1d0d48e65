"""Follows each zero point of a graph back to the constant or the input that holds it, where it can be checked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from convplan.codegen.ir.access import Buffer
from convplan.codegen.ir.views import View
from convplan.execution.zero_points import ZeroPoints, misfit, zero_point_types
from convplan.layouts.elements import Element
from convplan.layouts.errors import DescriptorError, UnsupportedError
from convplan.memory.arrays import Array
from convplan.memory.forms import form_of
from convplan.network.building.graph import Graph
from convplan.network.building.nodes import Node, Variable, roles_of
from convplan.network.building.states import input_names
from convplan.problem.roles import Role


class Traced(NamedTuple):
    """Elements of an input that are zero points of a tensor of type `element`."""

    element: Element
    points: Array  # a row per axis and a column per element


def zero_points_in_inputs(graph: Graph) -> dict[str, list[Traced]]:
    """The zero points in each input. Zero points in constants are checked here."""
    nodes, names = graph._builder.nodes, input_names(graph)
    writers = {node.output: node for node in nodes}
    found: dict[str, list[Traced]] = {}
    for node in (each for each in nodes if not each.rearrangement and each.layer.zero_points):
        for role, element in zero_point_types(roles_of(node.layer)).items():
            label, variable = " of ".join([role, *map(repr, node.names)]), node.reads[role]
            for origin, points in _origins(variable, np.indices(variable.shape), writers):
                if origin.data is not None:
                    if fault := misfit(label, origin.data[tuple(points)].tolist(), element):
                        raise DescriptorError(f"{fault}, as a zero point lies in its tensor's type")
                elif origin in names:
                    found.setdefault(names[origin], []).append(Traced(element, points))
                else:
                    raise UnsupportedError(
                        f"{label} is the result of a layer, so nothing could check that it fits {element.name}; give "
                        "a constant or a graph.input"
                    )
    return found


def located(traced: Iterable[Traced], role: Role) -> list[ZeroPoints]:
    """Where an input's zero points lie in its memory, for `bind` to check. The role has the layout that was chosen."""
    view = View(Buffer("input", role.element), form_of(role.shape, role.element, role.layout).side.axes)
    return [
        ZeroPoints(element, [view.at(*point).offset.constant for point in points.T.tolist()])
        for element, points in traced
    ]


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
