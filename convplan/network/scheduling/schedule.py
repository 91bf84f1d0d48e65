"""Turns a graph into the steps of each pass, and the memory that they need. Nothing here compiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import FLOAT64
from convplan.layouts.errors import DescriptorError
from convplan.layouts.layout import Layout
from convplan.memory.forms import form_of
from convplan.network.building.graph import SAVED, Graph, Port
from convplan.network.building.nodes import Node, Variable
from convplan.network.running.image import Reach
from convplan.network.scheduling import arena, gradients
from convplan.network.scheduling.bands import in_bands
from convplan.network.scheduling.edges import with_edge_layouts
from convplan.network.scheduling.joins import with_joins
from convplan.network.scheduling.passes import Fusing, PassNodes, nodes_of_passes, ports_of
from convplan.network.scheduling.places import Block, Place, Places
from convplan.network.scheduling.steps import NetworkStep, StepWriter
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


def schedule(
    graph: Graph,
    target: Target,
    threads: int,
    algorithm: str = "auto",
    precision: str = "highest",
    reproducible: bool = False,
) -> Schedule:
    """Fuse, differentiate and place a graph."""
    passes = with_edge_layouts(nodes_of_passes(graph, Fusing(target, algorithm, precision, reproducible)), target)
    return placed(passes, target, threads, reproducible)


def placed(
    passes: Mapping[str, PassNodes], target: Target, threads: int, reproducible: bool, placing: type[Places] = Places
) -> Schedule:
    """Write the steps of each pass, and give every block its memory."""
    ports = ports_of(passes)
    bound = {name: Place.new(form_of(each.shape, each.element, layout), name) for name, (each, layout) in ports.items()}

    def with_places(some: Mapping[str, Port]) -> list[tuple[Variable, Place]]:
        return [(port.variable, bound[name]) for name, port in some.items()]

    inputs = dict(pair for each in passes.values() for pair in with_places(each.inputs))
    places = placing([node for each in passes.values() for node in each.nodes], inputs, isinstance(target, CpuTarget))
    places.arrange(pair for each in passes.values() for pair in with_places(each.outputs))
    writer = StepWriter(places, target)
    steps = {name: writer.write(each.nodes, with_places(each.outputs), each.updates) for name, each in passes.items()}

    if not steps["fwd"]:
        raise DescriptorError(
            "this graph only replaces its states with themselves; give it an output or another update"
        )

    if isinstance(target, CpuTarget):
        touches = Counter(place.block for each in steps.values() for step in each for place in step.places.values())
        steps["fwd"] = in_bands(steps["fwd"], touches, target, threads, reproducible)
    states = {inputs[each].block for each in passes["fwd"].updates}
    in_states = arena.updates_in_place(steps["fwd"], states, arena.temporary_blocks(steps.get("bwd", [])))
    steps["fwd"] = arena.with_blocks(steps["fwd"], in_states)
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
    forward = passes["fwd"]
    trained = {name: port.variable for name, port in forward.inputs.items() if f"grad_{name}" in ports}
    results = {name: port.variable for name, port in forward.outputs.items()}
    written = [place for step in steps["fwd"] for place in step.writes.values() if place.block in saved.offsets]
    return Schedule(
        steps=steps,
        arenas=arenas,
        saved=saved,
        roles=_roles(ports, passes, steps, saved.size),
        forward_nodes=forward.nodes,
        ports={name: (port.variable, bound[name]) for name, port in ports.items()},
        kept=kept,
        reach=gradients.reach(forward.nodes, trained, results),
        saved_layout=[(saved.offsets[place.block] + place.offset, place.form.layout.tag) for place in written],
    )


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
    ports: Mapping[str, Port], passes: Mapping[str, PassNodes], steps: Mapping[str, list[NetworkStep]], saved_size: int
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
        assert isinstance(layout, Layout)
        writers = tuple(each for each in steps if name in written[each])
        readers = tuple(each for each in steps if name in read[each])
        roles[name] = Role(variable.shape, variable.element, layout, readers, writers)
    if "bwd" in steps:
        roles[SAVED] = Role((saved_size // FLOAT64.size,), FLOAT64, PLAIN, ("bwd",), ("fwd",))
    return roles
