"""Turns a graph into the steps of each pass, and the memory that they need. Nothing here compiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from convplan.codegen.targets import Target
from convplan.codegen.targets.atoms import bfloat16_atoms
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import FLOAT64
from convplan.layouts.errors import DescriptorError
from convplan.memory.forms import form_of
from convplan.network.building.graph import SAVED, Graph, Port
from convplan.network.building.nodes import Node, Variable, count_readers, roles_of
from convplan.network.fusing.fusion import fuse
from convplan.network.fusing.narrowing import narrowed
from convplan.network.running.image import Reach
from convplan.network.scheduling import arena, gradients
from convplan.network.scheduling.bands import in_bands
from convplan.network.scheduling.joins import with_joins
from convplan.network.scheduling.places import Block, Place, Places
from convplan.network.scheduling.steps import NetworkStep, StepWriter
from convplan.problem.kinds import operation_of
from convplan.problem.roles import PLAIN, Role


class Schedule(NamedTuple):
    steps: dict[str, list[NetworkStep]]  # by pass
    arenas: dict[str, arena.Arena]  # by pass
    saved: arena.Arena  # what fwd leaves for bwd
    roles: dict[str, Role]
    forward_nodes: list[Node]
    ports: dict[str, tuple[Variable, Place]]  # by role
    kept: dict[Variable, Place]  # where bwd finds the variables of fwd
    reach: Reach
    saved_layout: list[tuple[int, str]]  # as in `NetworkImage`


class _PassNodes(NamedTuple):
    nodes: list[Node]
    inputs: dict[str, Port]
    outputs: dict[str, Port]


def schedule(
    graph: Graph,
    target: Target,
    threads: int,
    algorithm: str = "auto",
    precision: str = "highest",
    reproducible: bool = False,
) -> Schedule:
    """Fuse, differentiate and place a graph. A layer may have an `algorithm` and a `precision` of its own."""
    passes = _passes(graph, target, algorithm, precision, reproducible)
    ports = {name: port for each in passes.values() for name, port in (each.inputs | each.outputs).items()}
    bound = {name: Place.new(form_of(each.shape, each.element, layout), name) for name, (each, layout) in ports.items()}

    def with_places(some: Mapping[str, Port]) -> list[tuple[Variable, Place]]:
        return [(port.variable, bound[name]) for name, port in some.items()]

    inputs = dict(pair for each in passes.values() for pair in with_places(each.inputs))
    places = Places([node for each in passes.values() for node in each.nodes], inputs, isinstance(target, CpuTarget))
    places.arrange(pair for each in passes.values() for pair in with_places(each.outputs))
    writer = StepWriter(places, target)
    steps = {name: writer.write(each.nodes, with_places(each.outputs)) for name, each in passes.items()}

    if isinstance(target, CpuTarget):
        touches = Counter(place.block for each in steps.values() for step in each for place in step.places.values())
        steps["fwd"] = in_bands(steps["fwd"], touches, target, threads, reproducible)
    replaced = _in_place(steps)
    kept = _kept(steps.get("bwd", []), writer.placed(), replaced)
    steps = {name: with_joins(arena.with_blocks(each, replaced), target, threads) for name, each in steps.items()}
    blocks = {name: arena.temporary_blocks(each) for name, each in steps.items()}
    in_bwd = set(blocks.get("bwd", ()))
    saved = arena.side_by_side(block for block in blocks["fwd"] if block in in_bwd)
    arenas = {
        name: arena.by_lifetime(steps[name], (block for block in each if block not in saved.offsets))
        for name, each in blocks.items()
    }
    roles, named = _roles(ports, passes, steps, saved.size), dict(zip(ports, with_places(ports), strict=True))
    variables = ({name: ports[name].variable for name in names} for names in (graph._gradients, graph._outputs))
    nodes = passes["fwd"].nodes
    written = [place for step in steps["fwd"] for place in step.writes.values() if place.block in saved.offsets]
    layout = [(saved.offsets[place.block] + place.offset, place.form.layout.tag) for place in written]
    return Schedule(steps, arenas, saved, roles, nodes, named, kept, gradients.reach(nodes, *variables), layout)


def _passes(graph: Graph, target: Target, algorithm: str, precision: str, reproducible: bool) -> dict[str, _PassNodes]:
    if not graph._outputs:
        raise DescriptorError("this graph has no output; name one with graph.output(name, value)")
    nodes = [replace(node, algorithm=algorithm) if node.algorithm == "auto" else node for node in graph._builder.nodes]
    nodes = [node if node.precision else replace(node, precision=precision) for node in nodes]
    kept = [*(port.variable for port in graph._outputs.values()), *_updated(graph)]
    wanted = {name: Port(graph._inputs[name].variable, layout) for name, layout in graph._gradients.items()}
    trained = gradients.downstream(nodes, [port.variable for port in wanted.values()])
    fused = fuse(nodes, kept, trained, has_prologues=isinstance(target, CpuTarget), reproducible=reproducible)
    if isinstance(target, CpuTarget) and bfloat16_atoms(target):
        fused = narrowed(fused, kept, trained)
    forward = _PassNodes([_with_side_results(node, trained) for node in fused], graph._inputs, graph._outputs)
    if not wanted:
        return {"fwd": forward}
    seeds = {
        name: Port(Variable(variable.shape, variable.element), layout)
        for name, (variable, layout) in graph._outputs.items()
        if variable in trained
    }
    pairs = [(graph._outputs[name].variable, seed.variable) for name, seed in seeds.items()]
    backward, found = gradients.backward(forward.nodes, pairs, [port.variable for port in wanted.values()])
    results = {f"grad_{name}": Port(found[variable], layout) for name, (variable, layout) in wanted.items()}
    return {
        "fwd": forward,
        "bwd": _PassNodes(backward, {f"grad_{name}": seed for name, seed in seeds.items()}, results),
    }


def _updated(graph: Graph) -> set[Variable]:
    """The inputs that a run changes. Fusion reorders nodes, so nothing else may look at them."""
    nodes = graph._builder.nodes
    updated = {variable for node in nodes for variable in node.writes.values()} & graph._input_variables
    readers = count_readers(nodes, [port.variable for port in graph._outputs.values()])
    for name, port in graph._inputs.items():
        if port.variable in updated and (readers[port.variable] > 1 or name in graph._gradients):
            raise DescriptorError(f"a norm with momentum updates {name}, so nothing else may use it; add another input")
    return updated


def _with_side_results(node: Node, trained: Collection[Variable]) -> Node:
    """The node with variables for everything else that its layer writes, such as a norm's statistics."""
    if node.rearrangement:
        return node
    desc = node.layer.for_training(node.output in trained)
    written = {name: role for name, role in roles_of(operation_of(desc)).items() if "fwd" in role.written_by}
    writes = {name: node.writes.get(name) or Variable(role.shape, role.element) for name, role in written.items()}
    return replace(node, op=desc, writes=writes)


def _in_place(steps: Mapping[str, list[NetworkStep]]) -> dict[Block, Block]:
    """The blocks that results replace. bwd may run twice, so nothing overwrites what fwd saves for it."""
    backward = steps.get("bwd", [])
    saved = set(arena.temporary_blocks(steps["fwd"])) & set(arena.temporary_blocks(backward))
    replaced: dict[Block, Block] = {}
    for each in steps.values():
        replaced |= arena.replacements(each, saved)
    return replaced


def _kept(
    backward: list[NetworkStep], placed: Iterable[tuple[Variable, Place]], replaced: Mapping[Block, Block]
) -> dict[Variable, Place]:
    """The place or the copy from which `backward` reads each variable of fwd."""
    blocks = {place.block for step in backward for place in step.reads.values() if not place.block.constant}
    blocks -= {place.block for step in backward for place in step.writes.values()}
    kept = {variable: place for variable, place in placed if place.block in blocks}
    return {variable: place._replace(block=replaced.get(place.block, place.block)) for variable, place in kept.items()}


def _roles(
    ports: Mapping[str, Port], passes: Mapping[str, _PassNodes], steps: Mapping[str, list[NetworkStep]], saved_size: int
) -> dict[str, Role]:
    """The network's roles. A pass needs all its own inputs bound, used or not."""

    def names(places: Iterable[Place]) -> set[str | None]:
        return {place.block.role for place in places}

    read, written = {}, {}
    for name, each in steps.items():
        written[name] = names(place for step in each for place in step.writes.values())
        read[name] = names(place for step in each for place in step.reads.values()) | passes[name].inputs.keys()
    roles = {}
    for name, (variable, layout) in ports.items():
        writers = tuple(each for each in steps if name in written[each])
        readers = tuple(each for each in steps if name in read[each])
        roles[name] = Role(variable.shape, variable.element, layout, readers, writers)
    if "bwd" in steps:
        roles[SAVED] = Role((saved_size // FLOAT64.size,), FLOAT64, PLAIN, ("bwd",), ("fwd",))
    return roles
