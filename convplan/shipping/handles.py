"""`convplan.write_c`, which writes a `Layer` or a `Network` as an object for C programs."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.cpu_pass import CpuLayerPass
from convplan.execution.layer import Layer
from convplan.execution.sections import checked_path
from convplan.layouts.errors import BindError, DescriptorError, UnsupportedError
from convplan.memory.device import HOST
from convplan.memory.forms import form_of
from convplan.network.compiling.cached import image_for_cpu
from convplan.network.compiling.request import Request, constant_arrays
from convplan.network.running.compiled import loaded_constants
from convplan.network.running.handle import Network
from convplan.network.running.image import CONSTANTS
from convplan.network.scheduling.places import span_of
from convplan.planning.explore import describe_target
from convplan.problem.roles import Role
from convplan.shipping.c_files import checked_name, require_linux, write_files
from convplan.shipping.program import CPass, CProgram, CSize, CStep, CTensor


def write_c(handle: Layer | Network, folder: Any, name: str = "net", *, target: Any = None) -> list[Path]:
    """Write `name`.h, `name`.o and `name`.weights in `folder`, and return their paths.

    A network can be compiled again for another `target`: a name such as "neon", or what `describe_target` returns.
    """
    folder, name = checked_path(folder, "folder"), checked_name(name)
    if isinstance(handle, Network):
        program = _of_network(handle, describe_target(target) if isinstance(target, str) else target)
    elif not isinstance(handle, Layer):
        raise DescriptorError(
            f"handle is a {type(handle).__name__}; pass a Layer or a Network, or run `convplan compile`"
        )
    elif target is not None:
        raise UnsupportedError("a layer is written for its own processor; for another target, put it in a Graph")
    else:
        program = _of_layer(handle)
    return write_files(program, folder, name)


def _of_network(network: Network, target: Any) -> CProgram:
    image, model = network._origins()
    graph, options = model.graph, model.options
    if target is not None:
        method = options["algorithm"], options["precision"], options.get("reproducible", False)
        request = Request(require_linux(target), network.threads, *method)
        image = image_for_cpu(graph, request)
    cpu = require_linux(image.target)
    constants: Any = loaded_constants(image, constant_arrays(graph), HOST, runs_here=False)
    passes = {name: CPass.of(*_tensors(image.roles, name), each) for name, each in image.passes.items()}
    sizes = [CSize.of(each.name, each) for each in image.ranges]
    return CProgram(cpu, image.threads, options["flush_subnormals"], sizes, passes, constants.data)


def _of_layer(layer: Layer) -> CProgram:
    """A constant filter goes into the weights as it is bound now, with whatever else is prepared from it."""
    with layer._lock:
        layer._check_open()
        planner = layer._decided.planner
        target: CpuTarget = require_linux(planner.options.target)
        codes = {name: code for name in layer.passes if isinstance(code := layer._passes[name], CpuLayerPass)}
        roles = planner.operation.roles(target)
        constant = {role for code in codes.values() for role in code.prepared_from}
        if planner.options.constant_filter:
            constant |= {role for role in layer.roles if role.startswith("filter")}
        layer._memory.check_changes()
        operands, constants = {role: (role, 0) for role in ("scratch", *layer.roles)}, bytearray()
        for role in sorted(constant):
            if (binding := layer._memory.bindings.get(role)) is None:
                raise BindError(f"{role} is constant, so it goes into the weights; bind it first")
            operands[role] = CONSTANTS, len(constants)
            constants += ctypes.string_at(binding.start, binding.size) + bytes(-binding.size % CACHE_LINE)
    passes = {
        name: CPass(*_tensors(roles, name, constant), [CStep(code.image, operands)]) for name, code in codes.items()
    }
    sizes, flushes = [CSize.of(each.name, each) for each in layer._ranges], codes[layer.passes[0]].flushes
    return CProgram(target, layer.threads, flushes, sizes, passes, memoryview(constants))


def _tensors(
    roles: Mapping[str, Role], pass_name: str, constant: Collection[str] = ()
) -> tuple[list[CTensor], list[CTensor]]:
    """A pass's inputs and outputs. What it both reads and writes is an output."""
    inputs, outputs = list[CTensor](), list[CTensor]()
    for name, role in roles.items():
        if role.is_used_by(pass_name) and name not in constant:
            size = span_of(form_of(role.shape, role.element, role.layout))
            layout = str(role.layout) + (f" with halo {role.layout.halo}" if role.layout._has_halo else "")
            tensor = CTensor(name, name, role.element.name, layout, role.shape, size)
            (outputs if pass_name in role.written_by else inputs).append(tensor)
    return inputs, outputs
