"""Reads a model from a file, bytes or a ModelProto, with the weights that it keeps in other files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from convplan.layouts.errors import DescriptorError, shown
from convplan.memory.arrays import Array
from convplan.onnx.reading.control_flow import graphs_of, nodes_within
from convplan.onnx.reading.functions import with_functions_inlined
from convplan.onnx.reading.limits import check_limits
from convplan.onnx.reading.tensors import INVALID, numbers_of, operator_of


def read_model(source: Any) -> Any:
    """The model with its functions inlined, and external weights unread. It may be the caller's own object."""
    if not isinstance(source, onnx.ModelProto | str | os.PathLike | bytes | bytearray | memoryview):
        kind = type(source).__name__
        raise DescriptorError(f"model is a {kind}; pass the path of a .onnx file, its bytes, or a ModelProto")
    file = file_of(source)
    try:
        if file is not None:
            model = onnx.load(file, format="protobuf", load_external_data=False)
        elif isinstance(source, bytes | bytearray | memoryview):
            model = onnx.load_model_from_string(bytes(source))
        else:
            model = source
    except (OSError, DecodeError, ValueError) as error:
        raise DescriptorError(f"cannot read {file or 'these bytes'} as an ONNX model: {error}") from None
    if not model.HasField("graph"):
        raise DescriptorError(f"{file or 'this'} is not an ONNX model: it has no graph")
    check_limits(model)
    if not model.functions:
        return model
    try:
        return with_functions_inlined(model)
    except INVALID as error:
        raise DescriptorError(f"{file or 'this'} is not a valid ONNX model: {error}") from None


def file_of(source: Any) -> Path | None:
    return Path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else None


def load(source: Any) -> tuple[Any, dict[str, Array]]:
    """A copy of the model without its top-level constants, and those constants by name. All external data is read."""
    model, file = read_model(source), file_of(source)
    graph = model.graph
    _check_names(graph)
    constants = {each.name: array_of(each, file) for each in graph.initializer}
    constants |= {each.values.name: _dense(each, file) for each in graph.sparse_initializer}
    bare = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    bare.graph.input.extend(each for each in graph.input if each.name not in constants)
    bare.graph.output.extend(graph.output)
    for node in graph.node:
        if (value := _constant_of(node, file)) is not None:
            constants[node.output[0]] = value
        else:
            bare.graph.node.append(node)
    for tensor in _tensors_within([bare.graph, *bare.functions]):
        if onnx.external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(_with_own_data(tensor, file))
    return bare, constants


def _check_names(graph: Any) -> None:
    """Refuse names that are not UTF-8, which protobuf returns as bytes."""
    names = [each.name for each in (*graph.input, *graph.output, *graph.initializer)]
    names += [axis.dim_param for each in (*graph.input, *graph.output) for axis in each.type.tensor_type.shape.dim]
    names += [entry.value for each in graph.initializer for entry in each.external_data]
    for node in nodes_within(graph):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [each.name for each in node.attribute]
    for name in names:
        if isinstance(name, bytes):
            raise DescriptorError(f"the name {shown(name)} in this model is not UTF-8; export or download it again")


def _constant_of(node: Any, file: Path | None) -> Array | None:
    if operator_of(node) != "Constant" or not len(node.attribute) == len(node.output) == 1:
        return None
    (attribute,) = node.attribute
    return array_of(attribute.t, file, node.output[0]) if attribute.name == "value" else numbers_of(attribute)


def _tensors_within(bodies: Iterable[Any]) -> Iterator[Any]:
    """The TensorProtos in these graphs and functions, at any depth."""
    for body in bodies:
        yield from getattr(body, "initializer", ())  # a function has none
        sparse = list(getattr(body, "sparse_initializer", ()))
        for node in body.node:
            yield from (each.t for each in node.attribute if each.HasField("t"))
            sparse += [each.sparse_tensor for each in node.attribute if each.HasField("sparse_tensor")]
            yield from _tensors_within(graphs_of(node))
        yield from (part for each in sparse for part in (each.values, each.indices))


def array_of(tensor: Any, file: Path | None, name: str = "") -> Array:
    """The elements of a TensorProto. External data is looked for beside the model's `file`."""
    if onnx.external_data_helper.uses_external_data(tensor):
        tensor = _with_own_data(tensor, file)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return np.asarray(onnx.numpy_helper.to_array(tensor))
    except (*INVALID, TypeError, KeyError) as error:
        raise DescriptorError(
            f"the weight {shown(name or tensor.name)} of shape {shown(list(tensor.dims))} is damaged ({error}); "
            "export or download the model again"
        ) from None


def _dense(sparse: Any, file: Path | None) -> Array:
    values, places = array_of(sparse.values, file), array_of(sparse.indices, file)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError, MemoryError) as error:
        raise DescriptorError(f"the sparse weight {shown(sparse.values.name)} is damaged ({error})") from None
    return dense


def _with_own_data(tensor: Any, file: Path | None) -> Any:
    """A copy of a tensor with external data, which holds that data itself."""
    entries = {each.key: each.value for each in tensor.external_data}
    about = f"the weight {shown(tensor.name)} lies in {shown(entries.get('location', ''))}"
    if file is None:
        raise DescriptorError(f"{about}; pass the model's path, so that this can be found beside it")
    try:
        path = (file.parent / entries.get("location", "")).resolve()
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
        # In a download cache, the model and its data are both symbolic links into another folder.
        if not any(map(path.is_relative_to, (file.parent.resolve(), file.resolve().parent))):
            raise DescriptorError(f"{about}, which is outside the model's folder; save the model with its data there")
        if not path.is_file():
            raise DescriptorError(f"{about}, which is missing; put that file beside {file}")
        if not 0 <= offset <= offset + max(length, 0) <= path.stat().st_size:
            raise DescriptorError(f"{about}, which is too short for it; export or download the model again")
        with path.open("rb") as stream:
            stream.seek(offset)
            data = stream.read(max(length, -1))
    except DescriptorError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise DescriptorError(f"{about}, which cannot be read: {error}") from None
    return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
