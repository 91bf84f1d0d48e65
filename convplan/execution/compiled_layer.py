"""A layer's plan and machine code, without any memory. `Layer` adds checked binding to it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from convplan.codegen.compiling.cache import Entry
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.compiled_pass import CodeImage, LayerPass
from convplan.execution.cpu_pass import CpuLayerPass, KernelImage, image_entry, kernel_for
from convplan.memory.cpu_copy import copy_kernel
from convplan.memory.device import Device, open_device
from convplan.memory.sides import Side
from convplan.planning.decisions import Decided
from convplan.planning.explore import decided_for
from convplan.planning.planner import PassPlanner
from convplan.problem.roles import roles_at

if TYPE_CHECKING:
    from convplan.execution.gpu_pass import GpuProgram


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
        """The bytes of scratch that serve any of its passes."""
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
    """The cache entry that `compile_layer` will look up for one pass on the CPU."""
    decided = decided_for(desc, **keywords)
    ((name, planner),) = decided.planner.passes.items()
    return image_entry(planner, decided.plan.knobs(name))


def compile_pass(planner: PassPlanner, knobs: Mapping[str, Any], device: Device, flushes: bool) -> LayerPass:
    if isinstance(planner.target, CpuTarget):
        return CpuLayerPass(planner, knobs, flushes)
    return _gpu_program(planner.lower(knobs), planner.operation.batch).load(device, flushes)


def pass_image(planner: PassPlanner, knobs: Mapping[str, Any]) -> CodeImage:
    if isinstance(planner.target, CpuTarget):
        return kernel_for(planner, knobs)
    return _gpu_program(planner.lower(knobs), planner.operation.batch)


def copy_image(source: Side, destination: Side, target: Target, threads: int) -> CodeImage:
    """A copy from the role "source" to "destination". It takes the addresses of their first elements."""
    if isinstance(target, CpuTarget):
        image, numbers, useful_threads = copy_kernel(source, destination, target)
        return KernelImage(image, target, 1, threads, min(threads, useful_threads), numbers)
    from convplan.memory.gpu_copy import copy_program

    return _gpu_program(copy_program(source, destination), 1)


def _gpu_program(program: Program, batch: int) -> GpuProgram:
    from convplan.execution.gpu_pass import GpuProgram  # a process without a GPU need not import its emitters

    return GpuProgram(program, batch)
