"""Schedules a bwd from only some outputs. Zero gradients for the others could meet infinities, and give NaN."""

from __future__ import annotations

from collections.abc import Collection

from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget
from convplan.network.building.graph import SAVED
from convplan.network.scheduling import arena, gradients
from convplan.network.scheduling.places import Places
from convplan.network.scheduling.schedule import Schedule
from convplan.network.scheduling.steps import StepWriter


def bwd_from(whole: Schedule, outputs: Collection[str], target: Target) -> Schedule:
    """A schedule with only a bwd, which follows the fwd of `whole`. It has only the roles that it uses."""
    ports = whole.ports
    inputs = [name for name, reached in whole.reach.of_inputs.items() if not reached.isdisjoint(outputs)]
    seeds = [(ports[name][0], ports[f"grad_{name}"][0]) for name in sorted(outputs)]
    nodes, found = gradients.backward(whole.forward_nodes, seeds, [ports[name][0] for name in inputs])
    results = [(found[ports[name][0]], ports[f"grad_{name}"][1]) for name in inputs]

    places = Places(nodes, whole.kept | dict(ports[f"grad_{name}"] for name in outputs), isinstance(target, CpuTarget))
    places.arrange(results)
    steps = StepWriter(places, target).write(nodes, results)
    steps = arena.with_blocks(steps, arena.replacements(steps, whole.saved.offsets))
    own = arena.by_lifetime(steps, (each for each in arena.temporary_blocks(steps) if each not in whole.saved.offsets))

    used = {SAVED, *(place.block.role for step in steps for place in step.places.values())}
    roles = {name: role for name, role in whole.roles.items() if name in used}
    return whole._replace(steps={"bwd": steps}, arenas={"bwd": own}, roles=roles)
