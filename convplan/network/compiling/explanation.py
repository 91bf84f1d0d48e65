"""Describes a network's steps in words, for `Network.explain` and for profiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from convplan.codegen.ir.sizes import SizeRange, typical
from convplan.codegen.targets import Target
from convplan.execution.encoding import encoded
from convplan.network.building.graph import SAVED
from convplan.network.building.nodes import Node
from convplan.network.running.image import StepReport
from convplan.network.running.stream_image import StreamImage
from convplan.network.scheduling.places import Place
from convplan.network.scheduling.schedule import Schedule
from convplan.network.scheduling.steps import NetworkStep
from convplan.planning.planner import PassPlanner
from convplan.problem.operation import extents_in_words

StepPlan: TypeAlias = tuple[PassPlanner, Mapping[str, Any]]  # with its knobs. A copy or a chain has none


def explain(
    schedule: Schedule,
    target: Target,
    sizes: Sequence[SizeRange] | StreamImage,
    constant_bytes: int,
    plan_of: Callable[[NetworkStep], StepPlan | None],
) -> str:
    lines = [f"target: {target}", f"constants: {constant_bytes} bytes"]
    if isinstance(sizes, StreamImage):
        lines.append(f"state: {schedule.roles[SAVED].shape[0]} bytes for each stream")
        lines += [
            f"{name} begins after {port.clock.start} of the signal"
            for name, port in sizes.outputs.items()
            if port.clock
        ]
    elif sizes:
        usual = ", ".join(f"{each.name}={each.typical}" for each in sizes)
        lines.append(f"sizes: {', '.join(map(str, sizes))}; plans and bytes are for {usual}")
    if "bwd" in schedule.steps:
        lines.append(f"saved for bwd: {typical(schedule.saved.size)} bytes")
    for name, steps in schedule.steps.items():
        arena = schedule.arenas[name]
        lines.append(
            f"{name}: {len(steps)} steps, in an arena of {arena.typical_size} bytes, of which at most "
            f"{arena.most_alive} are alive at once"
        )
        for number, step in enumerate(steps):
            names = f" [{_names(step)}]" if _names(step) else ""
            lines.append(f"  {number}. {_work(step)}{names}: {_method(step, plan_of(step))}")
    return "\n".join(lines)


def report(step: NetworkStep, plan: StepPlan | None, target: Target) -> StepReport:
    layers = encoded([(node.pass_name, node.op) for node in step.nodes])
    traffic = sum(place.data_bytes for place in step.places.values())
    return StepReport(_work(step), _names(step), _solver(step, plan), layers, traffic, target)


def _names(step: NetworkStep) -> str:
    return " + ".join(name for node in step.nodes for name in node.names)


def _work(step: NetworkStep) -> str:
    if step.nodes:
        return "; ".join(map(_layer, step.nodes))
    work = "copy" if not step.source else "fill" if step.reads["source"].block.constant else "permute"
    return f"{work} {extents_in_words(step.writes['destination'].form.shape)}"


def _solver(step: NetworkStep, plan: StepPlan | None) -> str:
    if step.chain:
        return f"{step.band_count} bands"
    return str(plan[1]["solver"]) if plan else "copy"


def _layer(node: Node) -> str:
    words = node.layer.in_words()
    if pixels := node.layer.descriptor.output_shape[2:]:
        words += f" at {extents_in_words(pixels)}"
    prefix = "" if node.pass_name == "fwd" else f"{node.pass_name} of "
    return prefix + ", ".join([words, *(name for name, *_ in node.post_ops)])


def _method(step: NetworkStep, plan: StepPlan | None) -> str:
    source = next(iter(step.reads.values()))
    result = next(iter(step.writes.values()))
    words = [_solver(step, plan), f"{_where(source)} to {_where(result)}"]
    if any(place.coincides_with(result) for place in step.reads.values()):
        words.append("in place")
    if step.joins:
        words.append("need not wait for the step before")
    if plan and plan[0].algorithm != "auto":
        words.append(f"algorithm {plan[0].algorithm}")
    if plan and plan[0].input_density:
        words.append(f"input density {plan[0].input_density}")
    return ", ".join(words)


def _where(place: Place) -> str:
    if place.block.role is not None:
        return f"{place.block.role} in {place.form.layout}"
    return place.form.layout.tag if place.is_whole_block else f"a slice in {place.form.layout.tag}"
