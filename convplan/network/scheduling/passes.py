"""Derives the nodes of each pass from a graph: fuses its layers, and differentiates them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convplan.codegen.targets import Target
from convplan.codegen.targets.atoms import bfloat16_atoms
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.errors import DescriptorError, UnsupportedError
from convplan.network.building.builder import Builder
from convplan.network.building.graph import Graph, Port
from convplan.network.building.nodes import Node, Variable, constant, needed, roles_of
from convplan.network.building.rearrangements import Fill, Gradients, Snapshot
from convplan.network.fusing.flattening import flattened
from convplan.network.fusing.fusion import fuse
from convplan.network.fusing.narrowing import narrowed
from convplan.network.scheduling import gradients
from convplan.network.scheduling.gradient_types import weights_among
from convplan.problem.kinds import operation_of


class PassNodes(NamedTuple):
    nodes: list[Node]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    updates: Mapping[Variable, Variable] = {}  # as in `Graph`


class Fusing(NamedTuple):
    """The options of a network that steer fusion. A layer may have an `algorithm` and a `precision` of its own."""

    target: Target
    algorithm: str
    precision: str
    reproducible: bool
    has_prologues: bool = True

    def fused(self, nodes: list[Node], results: Collection[Variable], trained: Collection[Variable] = ()) -> list[Node]:
        nodes = [replace(node, algorithm=self.algorithm) if node.algorithm == "auto" else node for node in nodes]
        nodes = [node if node.precision else replace(node, precision=self.precision) for node in nodes]
        on_cpu = isinstance(self.target, CpuTarget)
        nodes = fuse(nodes, results, trained, on_cpu and self.has_prologues, self.reproducible)
        if isinstance(self.target, CpuTarget) and bfloat16_atoms(self.target):
            nodes = narrowed(nodes, results, trained)
        return [with_side_results(node, trained) for node in nodes]


def nodes_of_passes(graph: Graph, fusing: Fusing) -> dict[str, PassNodes]:
    results = results_of(graph)
    nodes = needed(graph._builder.nodes, results)
    if any(isinstance(node.op, Gradients) for node in nodes):
        return {"fwd": _whole_step(graph, nodes, fusing)}
    wanted = {name: Port(graph._inputs[name].variable, layout) for name, layout in graph._gradients.items()}
    nodes = _with_snapshots(nodes, graph._updates) if wanted else nodes
    trained = gradients.downstream(nodes, [port.variable for port in wanted.values()])
    forward = PassNodes(fusing.fused(nodes, results, trained), graph._inputs, graph._outputs, graph._updates)
    if not wanted:
        return {"fwd": forward}
    seeds = {
        name: Port(Variable(variable.shape, variable.element), layout)
        for name, (variable, layout) in graph._outputs.items()
        if variable in trained
    }
    pairs = [(graph._outputs[name].variable, seed.variable) for name, seed in seeds.items()]
    backward, found = gradients.backward(forward.nodes, pairs, [port.variable for port in wanted.values()])
    written = {f"grad_{name}": Port(found[variable], layout) for name, (variable, layout) in wanted.items()}
    return {"fwd": forward, "bwd": PassNodes(backward, {f"grad_{name}": seed for name, seed in seeds.items()}, written)}


def ports_of(passes: Mapping[str, PassNodes]) -> dict[str, Port]:
    return {name: port for each in passes.values() for name, port in (each.inputs | each.outputs).items()}


def results_of(graph: Graph) -> list[Variable]:
    if not (graph._outputs or graph._updates):
        raise DescriptorError("this graph has no output; name one with graph.output(name, value)")
    return [*(port.variable for port in graph._outputs.values()), *graph._updates.values()]


def with_side_results(node: Node, trained: Collection[Variable] = ()) -> Node:
    """The node with variables for everything else that its layer writes, such as a norm's statistics."""
    if node.rearrangement:
        return node
    desc = node.layer.for_training(node.output in trained)
    written = {name: role for name, role in roles_of(operation_of(desc)).items() if "fwd" in role.written_by}
    writes = {name: node.writes.get(name) or Variable(role.shape, role.element) for name, role in written.items()}
    return replace(node, op=desc, writes=writes)


def _whole_step(graph: Graph, nodes: list[Node], fusing: Fusing) -> PassNodes:
    """One pass with three parts: the layers before the losses, their gradients, and whatever else the results need."""
    if graph._gradients:
        raise UnsupportedError("a graph that uses graph.gradients has no pass bwd; leave gradient=True out")
    requests = [node for node in nodes if isinstance(node.op, Gradients)]
    losses, results = [each.input for each in requests], results_of(graph)
    before = needed(nodes, losses)
    if any(isinstance(node.op, Gradients) for node in before):
        raise UnsupportedError("a loss depends on gradients, which cannot be differentiated again; use two networks")
    done = {*before, *requests}
    after = [node for node in nodes if node not in done]
    weights = [{role: each for role, each in request.reads.items() if role != "input"} for request in requests]
    trained = gradients.downstream(before, [each for own in weights for each in own.values()])
    forward = fusing.fused(before, [*losses, *results, *(x for node in after for x in node.reads.values())], trained)
    forward = flattened(forward, weights_among(forward))

    builder, found = Builder(), dict[Variable, Variable]()
    for request, own in zip(requests, weights, strict=True):
        seed = builder.rearranged(Fill(), constant(np.ones(1), request.input.element), request.input.shape)
        backward, of_weights = gradients.backward(forward, [(request.input, seed)], own.values())
        builder.nodes += backward
        found |= {request.writes[role]: of_weights[each] for role, each in own.items()}
    outputs = {name: Port(found.get(each, each), layout) for name, (each, layout) in graph._outputs.items()}
    updates = {old: found.get(new, new) for old, new in graph._updates.items()}
    results = [found.get(each, each) for each in results]
    rest = fusing.fused([_reading(node, found) for node in after], results)
    rest = flattened(rest, {node.output for node in rest})
    return PassNodes(needed([*forward, *builder.nodes, *rest], results), graph._inputs, outputs, updates)


def _with_snapshots(nodes: list[Node], states: Collection[Variable]) -> list[Node]:
    """Have the nodes read copies of the states, since bwd runs after those have been replaced."""
    copies = {state: Variable(state.shape, state.element) for state in states}
    snapshots = [Node(Snapshot(), {"input": state}, {"output": copy}) for state, copy in copies.items()]
    return [*snapshots, *(_reading(node, copies) for node in nodes)]


def _reading(node: Node, others: Mapping[Variable, Variable]) -> Node:
    """The node with other operands. What it updates itself stays, since no gradient depends on that."""
    changed = {role: others[each] for role, each in node.reads.items() if each in others and role not in node.writes}
    return replace(node, reads={**node.reads, **changed}) if changed else node
