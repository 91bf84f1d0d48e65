"""`convplan.write_c`, which writes a `Layer`, a `Network` or a `Stream` as an object for C programs."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import round_up
from convplan.codegen.targets.cpu import CpuTarget
from convplan.execution.compiled_layer import copy_image
from convplan.execution.cpu_pass import CpuLayerPass
from convplan.execution.layer import Layer
from convplan.execution.sections import checked_path
from convplan.layouts.errors import BindError, DescriptorError, UnsupportedError
from convplan.layouts.layout import Placement
from convplan.memory.arrays import Array
from convplan.memory.device import HOST
from convplan.memory.forms import form_of
from convplan.memory.sides import Side
from convplan.native.program import NativePass, NativeProgram, NativeSize, NativeStep, NativeTensor
from convplan.network.compiling.cached import image_for_cpu
from convplan.network.compiling.request import Request, constant_arrays
from convplan.network.running.compiled import loaded_constants
from convplan.network.running.handle import Network
from convplan.network.running.image import CONSTANTS, ConstantImage, NetworkImage
from convplan.network.scheduling.places import span_of
from convplan.planning.explore import describe_target
from convplan.problem.roles import Role
from convplan.shipping.c_files import checked_name, require_linux, write_files
from convplan.streams.compiled import request_of
from convplan.streams.stream import Stream


def write_c(handle: Layer | Network | Stream, folder: Any, name: str = "net", *, target: Any = None) -> list[Path]:
    """Write `name`.h, `name`.o and `name`.weights in `folder`, and return their paths.

    A network or a stream can be compiled again for a `target`: a name such as "neon", or `describe_target`'s result.
    """
    folder, name = checked_path(folder, "folder"), checked_name(name)
    if target is not None and not isinstance(handle, Layer):
        target = require_linux(describe_target(target) if isinstance(target, str) else target)
    if isinstance(handle, Network):
        program = _of_network(handle, target)
    elif isinstance(handle, Stream):
        program = _of_stream(handle, target)
    elif not isinstance(handle, Layer):
        raise DescriptorError(
            f"handle is a {type(handle).__name__}; pass a Layer, a Network or a Stream, or run `convplan compile`"
        )
    elif target is not None:
        raise UnsupportedError("a layer is written for its own processor; for another target, put it in a Graph")
    else:
        program = _of_layer(handle)
    return write_files(program, folder, name)


def _of_network(network: Network, target: Any) -> NativeProgram:
    image, model = network._origins()
    graph, options = model.graph, model.options
    if target is not None:
        reproducible = options.get("reproducible", False)  # older saved files lack it
        request = Request(target, network.threads, options["algorithm"], options["precision"], reproducible)
        image = image_for_cpu(graph, request)
    cpu = require_linux(image.target)
    states = network._present_states()
    # A state that no run changes is among the outputs too, so that `start` can take the same list as `run`.
    roles = {name: role._replace(written_by=("fwd",)) if name in states else role for name, role in image.roles.items()}
    passes = {name: NativePass.of(*_tensors(roles, name), each) for name, each in image.passes.items()}
    if states:
        image, steps = _with_first_states(image, states)
        passes["start"] = NativePass([], passes["fwd"].outputs, steps)
    constants: Any = loaded_constants(image, constant_arrays(graph), HOST, runs_here=False)
    sizes = [NativeSize.of(each.name, each) for each in image.ranges]
    return NativeProgram(cpu, image.threads, options["flush_subnormals"], sizes, passes, constants.data)


def _with_first_states(image: NetworkImage, states: Mapping[str, Array]) -> tuple[NetworkImage, list[NativeStep]]:
    """The image with these values among its constants, and the steps that copy each to its state."""
    constants, size, steps = list(image.constants), image.constant_bytes, []
    for name, values in states.items():
        role = image.roles[name]
        form = form_of(role.shape, role.element, role.layout)
        source = form.side
        if np.ascontiguousarray(values).view(np.uint8).any():
            constants.append(ConstantImage(values, size, source))
            length = span_of(form)
        else:  # such as an optimiser's moments, which need not fill the file
            source, length = Side(role.element, tuple(Placement.plain(each, 0) for each in role.shape)), CACHE_LINE
        operands = {"source": (CONSTANTS, size + source.origin), "destination": (name, form.side.origin)}
        code = copy_image(source, form.side, image.target, image.threads)
        steps.append(NativeStep(code, {**operands, "scratch": ("scratch", 0)}))
        size += round_up(length, CACHE_LINE)
    return image._replace(constants=constants, constant_bytes=size), steps


def _of_stream(stream: Stream, target: Any) -> NativeProgram:
    model, code = stream._model, stream._code
    graph, image = model.model.graph, code.image
    if target is not None:
        image = image_for_cpu(graph, request_of(model.options, code.others)._replace(target=target))
    require_linux(image.target)
    if len({role for role, _ in model.outputs.values()}) < len(model.outputs):
        raise UnsupportedError("this model lists an output twice; remove the second")
    names = [(name, role) for side in (model.inputs, model.outputs) for name, (role, _) in side.items()]
    constants = loaded_constants(image, constant_arrays(graph), HOST, runs_here=False)
    return NativeProgram.of_stream(image, names, model.options["flush_subnormals"], constants)


def _of_layer(layer: Layer) -> NativeProgram:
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
            memory = (ctypes.c_char * binding.size).from_address(binding.start)  # string_at stops at 2 GiB
            constants += memory.raw + bytes(-binding.size % CACHE_LINE)
    passes = {
        name: NativePass(*_tensors(roles, name, constant), [NativeStep(code.image, operands)])
        for name, code in codes.items()
    }
    sizes, flushes = [NativeSize.of(each.name, each) for each in layer._ranges], codes[layer.passes[0]].flushes
    return NativeProgram(target, layer.threads, flushes, sizes, passes, memoryview(constants))


def _tensors(
    roles: Mapping[str, Role], pass_name: str, constant: Collection[str] = ()
) -> tuple[list[NativeTensor], list[NativeTensor]]:
    """A pass's inputs and outputs. What it both reads and writes is an output."""
    inputs, outputs = list[NativeTensor](), list[NativeTensor]()
    for name, role in roles.items():
        if role.is_used_by(pass_name) and name not in constant:
            size = span_of(form_of(role.shape, role.element, role.layout))
            layout = str(role.layout) + (f" with halo {role.layout.halo}" if role.layout._has_halo else "")
            tensor = NativeTensor(name, name, role.element.name, layout, role.shape, size)
            (outputs if pass_name in role.written_by else inputs).append(tensor)
    return inputs, outputs
