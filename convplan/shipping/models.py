"""Makes the program of a C object from a compiled ONNX model. Nothing is loaded, so any target serves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from convplan.codegen.ir.sizes import bounds, ranges_in, varies
from convplan.layouts.errors import DescriptorError, UnsupportedError, shown
from convplan.memory.device import HOST
from convplan.native.program import NativePass, NativeProgram, NativeSize, NativeTensor
from convplan.network.running.compiled import loaded_constants
from convplan.onnx.session.image import NetworkOutput, NetworkPiece, Outline
from convplan.onnx.session.saving import SessionCode, SessionModel
from convplan.shipping.c_files import require_linux


def c_program(model: SessionModel, code: SessionCode) -> NativeProgram:
    """`code` was compiled without a fallback, so each arrangement is one network."""
    if len(code.arrangements) > 1:
        raise UnsupportedError(
            "an If takes both its branches within these sizes; give --size for one side of its condition"
        )
    (piece,) = model.source.decoded(code.arrangements[0]).pieces
    image, outline = piece.network, code.outline
    roles = {name: role for role, name in piece.roles.items()}
    shapes = _input_shapes(outline, piece, model.settings.sizes or {})
    types = {each.described.name: each.dtype for each in outline.inputs}
    inputs = [NativeTensor.dense(name, roles.get(name), shapes[name], dtype) for name, dtype in types.items()]
    outputs = [
        _output(each.name, piece.results[piece.outputs.index(outline.results[each.name])]) for each in outline.outputs
    ]
    if len(set(outputs)) < len(outputs):
        raise UnsupportedError("this model lists an output twice; remove the second")
    constants: Any = loaded_constants(image, piece.constants, HOST, runs_here=False)
    passes = {"fwd": NativePass.of(inputs, outputs, image.passes["fwd"])}
    sizes = _sizes(outline, shapes, model.settings.sizes or {})
    return NativeProgram(require_linux(image.target), image.threads, False, sizes, passes, constants.data)


def _input_shapes(
    outline: Outline, piece: NetworkPiece, given: Mapping[str, tuple[int, int]]
) -> dict[str, tuple[int, ...]]:
    """An input that nothing reads takes the lengths that the others have for its open axes, or else the least."""
    shapes = {name: shape for name, (shape, _) in piece.inputs.items()}
    lengths = {key: least for key, (least, _) in given.items()}
    for port in outline.inputs:
        if shape := shapes.get(port.described.name):
            lengths |= {key: shape[axis] for axis, key in port.keys.items()}
    for port in outline.inputs:
        declared = [
            size if size is not None else lengths.get(port.keys[axis], 1) for axis, size in enumerate(port.shape or ())
        ]
        shapes.setdefault(port.described.name, tuple(declared))
    return shapes


def _sizes(
    outline: Outline, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, tuple[int, int]]
) -> list[NativeSize]:
    """The open axes, in the order of the inputs and of their axes."""
    found = {}
    for port in outline.inputs:
        for axis, key in port.keys.items():
            length = shapes[port.described.name][axis]
            if not varies(length) and axis and key not in given:
                raise DescriptorError(
                    f"convplan has this model only with {shown(key)} fixed; give it, as in --size {key}=64"
                )
            own = [each for each in ranges_in(length) if each.size == length]
            if varies(length):
                found[key, length] = NativeSize.of(key, own[0]) if own else NativeSize(key, *bounds(length), 1, length)
    return list(found.values())


def _output(name: str, result: Any) -> NativeTensor:
    if not isinstance(result, NetworkOutput):
        raise UnsupportedError(
            f"the output {shown(name)} follows from constants and shapes alone; remove it from the model"
        )
    return NativeTensor.dense(name, result.role, result.shape, result.dtype)
