"""`create_layer`: from a descriptor and options to a plan, and from that to a `Layer`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from convplan.execution.cpu_pass import CompiledPass
from convplan.execution.layer import Layer
from convplan.layouts.checks import flag
from convplan.memory.devices import Device, open_device
from convplan.planning.decide import Decided, Heuristic, decide
from convplan.planning.layer_planner import checked_request
from convplan.planning.plan import Plan
from convplan.planning.planner import PassPlanner
from convplan.problem.conv_descriptor import ConvDescriptor


def create_layer(
    desc: ConvDescriptor,
    *,
    passes: str | Collection[str] | None = None,
    device: str = "cpu",
    threads: int | None = None,
    isa: str | None = None,
    algorithm: str = "auto",
    constant_filter: bool = False,
    flush_subnormals: bool = False,
    plan: Plan | str | None = None,
    heuristic: Heuristic | None = None,
) -> Layer:
    """Plan the passes of `desc` and compile them."""
    place, flushes = open_device(device, isa), flag(flush_subnormals, "flush_subnormals")
    request = checked_request(desc, place.target, passes, threads, algorithm, constant_filter)
    return build_layer(decide(request, plan, heuristic), place, flushes)


def build_layer(decided: Decided, device: Device, flushes: bool) -> Layer:
    (desc, _, threads, planners), plan, _ = decided
    if device.gpu:
        from convplan.execution.gpu_layer import GpuLayer  # a process without a GPU need not import its emitters
        from convplan.execution.gpu_pass import GpuPass

        programs = {name: planner.lower(plan.knobs(name)) for name, planner in planners.items()}
        on_gpu = {name: GpuPass(each, device.gpu, desc.input_shape[0], flushes) for name, each in programs.items()}
        return GpuLayer(desc, device, threads, flushes, plan, on_gpu, decided.explain)
    passes = {name: _compile(planner, plan.knobs(name)) for name, planner in planners.items()}
    return Layer(desc, device, threads, flushes, plan, passes, decided.explain)


def _compile(planner: PassPlanner, knobs: Mapping[str, Any]) -> CompiledPass:
    key, threads = (planner.key, knobs), planner.useful_threads(knobs)
    return CompiledPass(key, lambda: planner.lower(knobs), planner.target, planner.threads, threads)
