"""A layer's plan and machine code, without any memory. `Layer` adds checked binding to it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from convplan.codegen.compiling.cache import Entry
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.compiled_pass import CompiledPass, LayerPass
from convplan.execution.cpu_pass import CpuCopy, CpuPass, image_entry
from convplan.memory.device import Card, Device, open_device
from convplan.memory.sides import Side
from convplan.planning.decisions import Decided
from convplan.planning.explore import decided_for
from convplan.planning.planner import PassPlanner
from convplan.problem.roles import roles_at


class CompiledLayer:
    def __init__(self, decided: Decided, device: Device, flushes: bool) -> None:
        planner = decided.planner
        self.decided = decided
        self.plan = decided.plan
        self.device = device
        self.descriptor = planner.operation.descriptor
        self.threads = planner.options.threads
        self.roles = planner.operation.roles(planner.options.target)
        self.ranges = planner.operation.ranges
        self.passes = {
            name: compile_pass(each, self.plan.knobs(name), device, flushes) for name, each in planner.passes.items()
        }
        if planner.operation.joins_gradients and {"bwd", "upd"} <= self.passes.keys():
            both = PassPlanner(planner.operation, "bwdupd", planner.options)
            self.passes["bwdupd"] = compile_pass(both, self.plan.knobs("bwd"), device, flushes)

    @property
    def scratch_size(self) -> int:
        """Enough for any of its passes."""
        return max(each.scratch_size for each in self.passes.values())

    def at(self, sizes: Sizes) -> CompiledLayer:
        """The same code, for other run-time sizes or for another thread."""
        other = copy.copy(self)
        other.passes = {name: each.at(sizes) for name, each in self.passes.items()}
        other.roles = roles_at(self.roles, sizes)
        return other


def compile_layer(desc: Any, **keywords: Any) -> CompiledLayer:
    """The keywords are those of `create_layer`."""
    decided = decided_for(desc, **keywords)
    return CompiledLayer(decided, open_device(keywords.get("device", "cpu")), bool(keywords.get("flush_subnormals")))


def kernel_entry(desc: Any, keywords: Mapping[str, Any]) -> Entry:
    """What `compile_layer` will ask the cache for, if it is given one pass on the CPU."""
    decided = decided_for(desc, **keywords)
    ((name, planner),) = decided.planner.passes.items()
    return image_entry(planner, decided.plan.knobs(name))


def compile_copy(source: Side, destination: Side, device: Device, threads: int, flushes: bool) -> CompiledPass:
    if isinstance(device, Card):
        from convplan.execution.gpu_pass import GpuCopy

        return GpuCopy(source, destination, device.gpu, flushes)
    return CpuCopy(source, destination, threads, flushes)


def compile_pass(planner: PassPlanner, knobs: Mapping[str, Any], device: Device, flushes: bool) -> LayerPass:
    if isinstance(device, Card):
        from convplan.execution.gpu_pass import GpuPass  # a process without a GPU need not import its emitters

        return GpuPass(planner.lower(knobs), planner.operation.batch, device.gpu, flushes)
    assert isinstance(planner.target, CpuTarget)
    return CpuPass(planner, knobs, planner.target, flushes)
