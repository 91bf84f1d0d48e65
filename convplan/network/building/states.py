"""Checks the inputs that a run replaces, and those that it takes gradients for. Nothing here changes the graph."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from convplan.layouts.checks import is_sequence
from convplan.layouts.elements import element
from convplan.layouts.errors import DescriptorError, shown
from convplan.network.building.nodes import Variable
from convplan.network.building.renaming import Renamed

if TYPE_CHECKING:
    from convplan.network.building.graph import Graph


def input_names(graph: Graph) -> dict[Variable, str]:
    """The name of each input and each state."""
    return {port.variable: name for name, port in graph._inputs.items()}


def free_name(graph: Graph, name: str) -> str:
    """`name`, or `name` with the lowest number that no input or output of the graph has."""
    found, number = name, 1
    while found in graph._inputs or found in graph._outputs:
        number += 1
        found = f"{name}{number}"
    return found


def updatable(graph: Graph, given: Mapping[str, Renamed]) -> list[Variable]:
    """The inputs that a run is to replace. Raises if one is no input, or already has a replacement."""
    found: list[Variable] = []
    for argument, each in given.items():
        if not _is_input(graph, each):
            raise DescriptorError(f"a run replaces {argument}; give it a graph.state or a graph.input")
        if each.variable in graph._updates or each.variable in found:
            raise DescriptorError(f"{argument} is updated already, and can have only one next value; add another")
        found.append(each.variable)
    return found


def checked_weights(graph: Graph, loss: Any, weights: Any) -> list[Variable]:
    """The inputs for which `loss` is to be differentiated."""
    graph._own(loss, "loss")
    if math.prod(loss.shape) != 1 or not element(loss.dtype).is_float:
        raise DescriptorError(f"loss is {loss!r}; give a single float, such as value.mean()")
    if not is_sequence(weights) or not len(weights):
        raise DescriptorError(f"weights={shown(weights)}; give a list of at least one value")
    found = [graph._own(each, "weights") for each in weights]
    if not all(_is_input(graph, each) and each.variable.element.is_float for each in found):
        raise DescriptorError("weights may hold only floats that graph.input or graph.state returned")
    return [each.variable for each in found]


def names_of_trainable(graph: Graph, loss: Any, weights: Any) -> list[str]:
    """The weights' names. Raises unless each can have both a gradient and an update."""
    found, names = checked_weights(graph, loss, weights), input_names(graph)
    updatable(graph, {f"weights[{number}]": Renamed.of(each) for number, each in enumerate(found)})
    return [names[each] for each in found]


def _is_input(graph: Graph, given: Renamed) -> bool:
    return given.variable in graph._input_variables and given == Renamed.of(given.variable)
