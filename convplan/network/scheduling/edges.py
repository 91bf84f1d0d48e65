"""Chooses the layouts of the inputs and outputs that were given "auto"."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.layout import Layout
from convplan.memory.forms import form_of
from convplan.network.building.graph import Port
from convplan.network.building.nodes import Node, Variable
from convplan.network.scheduling.passes import PassNodes, ports_of
from convplan.network.scheduling.places import Places


def with_edge_layouts(passes: Mapping[str, PassNodes], target: Target) -> dict[str, PassNodes]:
    """Each gets the layout that it would have inside the network. A gradient follows its tensor."""
    ports = ports_of(passes)
    if all(isinstance(port.layout, Layout) for port in ports.values()):
        return dict(passes)
    nodes = [node for each in passes.values() for node in each.nodes]
    places = Places(nodes, {}, isinstance(target, CpuTarget))
    places.arrange([])
    readers: dict[Variable, list[tuple[str, Node]]] = defaultdict(list)
    for node in nodes:
        for role, variable in node.reads.items():
            readers[variable].append((role, node))

    def best_layout(variable: Variable) -> Layout:
        if {role for role, _ in readers[variable]} == {"filter"}:
            _, first = readers[variable][0]
            return form_of(variable.shape, variable.element, first.layer.roles(target)["filter"].layout).layout
        return places.best_form(variable).layout

    def settled(side: Mapping[str, Port]) -> dict[str, Port]:
        return {
            name: port._replace(layout=best_layout(ports[name.removeprefix("grad_")].variable))
            if isinstance(port.layout, str)
            else port
            for name, port in side.items()
        }

    return {
        name: each._replace(inputs=settled(each.inputs), outputs=settled(each.outputs)) for name, each in passes.items()
    }
