"""A compiled network in words."""

from __future__ import annotations

from typing import Any

from convplan.codegen.ir.sizes import typical
from convplan.network.building.graph import SAVED
from convplan.network.building.nodes import Node
from convplan.network.running.compiled import CompiledNetwork
from convplan.network.running.launch import CompiledStep
from convplan.network.scheduling.places import Place
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.kinds import operation_of
from convplan.problem.prologue import prologue_of


def explain(network: CompiledNetwork) -> str:
    lines = [f"target: {network.target}", f"constants: {network.constant_bytes} bytes"]
    if network.ranges:
        usual = ", ".join(f"{each.name}={each.typical}" for each in network.ranges)
        lines.append(f"sizes: {', '.join(map(str, network.ranges))}; plans and bytes are for {usual}")
    if SAVED in network.roles:
        saved = network.roles[SAVED]
        lines.append(f"saved for bwd: {typical(saved.shape[0]) * saved.element.size} bytes")
    for name, each in network.passes.items():
        lines.append(
            f"{name}: {len(each.steps)} steps, in an arena of {typical(each.arena.size)} bytes, of which at most "
            f"{each.arena.most_alive} are alive at once"
        )
        for number, step in enumerate(each.steps):
            names = f" [{names_of(step)}]" if names_of(step) else ""
            lines.append(f"  {number}. {work_of(step)}{names}: {_method(step)}")
    return "\n".join(lines)


def names_of(compiled: CompiledStep) -> str:
    """Of the user's nodes in it."""
    return " + ".join(name for node in compiled.step.nodes for name in node.names)


def work_of(compiled: CompiledStep) -> str:
    """Such as "conv 3x3 64>128 at 56x56, relu"."""
    step = compiled.step
    if step.nodes:
        return "; ".join(map(_layer, step.nodes))
    work = "copy" if not step.source else "fill" if step.reads["source"].block.constant else "permute"
    return f"{work} {_by(step.writes['destination'].form.shape)}"


def solver_of(compiled: CompiledStep) -> str:
    if compiled.step.chain:
        return f"{compiled.step.band_count} bands"
    return str(compiled.knobs["solver"]) if compiled.knobs else "copy"


def _layer(node: Node) -> str:
    desc = node.op
    words = [_convolution(desc) if isinstance(desc, ConvDescriptor) else _companion(desc)]
    if pixels := desc.output_shape[2:]:
        words[0] += f" at {_by(pixels)}"
    if prologue := prologue_of(desc):
        before = [role.removeprefix("input_") for role in prologue.operands] + [op[0] for op in prologue.activations]
        words[0] = f"{', '.join(before)}, then {words[0]}"
    words += [name for name, *_ in getattr(desc, "post_ops", ())]
    return ("" if node.pass_name == "fwd" else f"{node.pass_name} of ") + ", ".join(words)


def _convolution(desc: ConvDescriptor) -> str:
    channels = f"{desc.input_shape[1]}>{desc.output_shape[1]}"
    if not desc.stride:
        return f"fully connected {channels}"
    stride = f"/{_by(desc.stride)}" if max(desc.stride) > 1 else ""
    groups = f" in {desc.groups} groups" if desc.groups > 1 else ""
    return f"{'transposed ' if desc.transposed else ''}conv {_by(desc.filter_shape[2:])}{stride} {channels}{groups}"


def _companion(desc: Any) -> str:
    kind = f"{desc.kind} " if hasattr(desc, "kind") else ""
    return f"{kind}{operation_of(desc).key()['layer']} {desc.input_shape[1]}"


def _method(compiled: CompiledStep) -> str:
    step = compiled.step
    source = next(iter(step.reads.values()))
    result = next(iter(step.writes.values()))
    words = [solver_of(compiled), f"{_where(source)} to {_where(result)}"]
    if any(place.coincides_with(result) for place in step.reads.values()):
        words.append("in place")
    if compiled.planner and compiled.planner.algorithm != "auto":
        words.append(f"algorithm {compiled.planner.algorithm}")
    if compiled.planner and compiled.planner.input_density:
        words.append(f"input density {compiled.planner.input_density}")
    return ", ".join(words)


def _where(place: Place) -> str:
    if place.block.role is not None:
        return f"{place.block.role} in {place.form.layout}"
    return place.form.layout.tag if place.is_whole_block else f"a slice in {place.form.layout.tag}"


def _by(sizes: tuple[int, ...]) -> str:
    return "x".join(f"({size})" if " " in str(size) else str(size) for size in sizes)
